"""What the product assumes about a GPU, and the simulator cannot tell."""

import time
from collections.abc import Iterator
from contextlib import suppress

import torch

import kvoffload
from benchmarks.gpu import Scale, capped, model_of
from benchmarks.timing import Timing
from benchmarks.workloads import Row, prompt
from device_maps.memory import free_bytes

_PREFETCHES = 8


def small_upload(scale: Scale) -> Iterator[Row]:
    """Whether an upload of 4 KiB queues behind prefetches on another stream, in microseconds"""
    large = torch.zeros(min(32 << 20, scale.budget), dtype=torch.uint8).pin_memory()
    small = torch.zeros(4096, dtype=torch.uint8).pin_memory()
    staging, side = torch.empty_like(large, device="cuda"), torch.cuda.Stream()
    for prefetches in (0, 1, _PREFETCHES):
        small_seconds, all_seconds = [], []
        for _ in range(9):
            torch.cuda.synchronize()
            with torch.cuda.stream(side):
                for _ in range(prefetches):
                    staging.copy_(large, non_blocking=True)
            start = time.perf_counter()
            small.to("cuda", non_blocking=True)
            torch.cuda.current_stream().synchronize()
            small_seconds.append(time.perf_counter() - start)
            side.synchronize()
            all_seconds.append(time.perf_counter() - start)
        small_time, all_time = Timing.of(small_seconds).scaled(1e6), Timing.of(all_seconds).scaled(1e6)
        yield {
            "prefetches ahead": prefetches,
            "MiB each": large.nbytes / 2**20,
            "small arrives": small_time,
            "all arrive": all_time,
            "waits for all": small_time.median > 0.8 * all_time.median if prefetches else None,
        }


def fragmentation(scale: Scale) -> Iterator[Row]:
    """How much of `free_bytes` can be had in a fragmented process, and whether an automatic budget then holds"""
    model, device = model_of(scale), torch.device("cuda", 0)

    def blocks(nbytes: int, most: int) -> list[torch.Tensor]:
        taken: list[torch.Tensor] = []
        with suppress(torch.OutOfMemoryError):
            while len(taken) < most:
                taken.append(torch.empty(nbytes, dtype=torch.uint8, device=device))
        return taken

    # At full size, half of the room becomes holes of 15 MiB, in one segment that the allocator cannot give back.
    crumb, block = scale.room // 1024, scale.room // 128
    with capped(model, scale.room):
        blocks(512 * crumb, 1)
        kept = blocks(crumb, 512)[::4]
        promised, usable = free_bytes(device), len(blocks(block, 128)) * block
        yield {"free_bytes GiB": promised / 2**30, "usable GiB": usable / 2**30, "in blocks of MiB": block / 2**20}
        # Enough KV to fill the room.
        tokens = min(scale.tokens, scale.tokens * scale.room // (16 * scale.budget))
        with kvoffload.OffloadedCache(model) as cache:
            kvoffload.generate(model, **prompt(model, tokens), cache=cache, max_new_tokens=4)
            yield {"tokens answered": tokens, "host GiB": cache.stats().host_bytes / 2**30}
        del kept


GPU_SUITES = {"gpu_small_upload": small_upload, "gpu_fragmentation": fragmentation}
