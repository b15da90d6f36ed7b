"""Decoding from disk against a plain read of the same file, and what 8-bit KV does to the predictions."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy, kl_div

from benchmarks.timing import Timing, seconds
from benchmarks.workloads import Row, disagreement, fill, llama, real_text, smollm2
from kvoffload import OffloadedCache

_READ_BYTES = 8 << 20


def from_disk() -> Iterator[Row]:
    """Decoding 1 GiB of KV under a budget of 256 MiB, Llama-3.1-8B's attention shape in bf16, GB/s from the file"""
    model, token = llama(), torch.tensor([[5]])
    cache = fill(OffloadedCache(model, budget="256MiB", offload_folder=Path("results")), model, 65_536)
    error = disagreement(*(model(token, cache=c).logits for c in (cache, fill(OffloadedCache(model), model, 65_536))))
    file, buffer = cache.layers[0].store.ledger.pool.file.fileno(), bytearray(_READ_BYTES)

    def read() -> None:
        for offset in range(0, os.fstat(file).st_size, _READ_BYTES):
            os.preadv(file, [buffer], offset)

    for is_cold in (False, True):
        rates: dict[str, list[float]] = {"decoding": [], "read": []}
        for _ in range(5):
            for name, contender in (("decoding", partial(model, token, cache=cache)), ("read", read)):
                if is_cold:
                    os.fsync(file)
                    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
                rates[name].append(cache.stats().disk_bytes / 1e9 / seconds(contender))
        row = {name: Timing.of(each) for name, each in rates.items()}
        share = row["decoding"].median / row["read"].median
        yield {"page cache": "cold" if is_cold else "warm", **row, "of a read": share, "error": error}


def int8_quality() -> Iterator[Row]:
    """SmolLM2-135M in fp32 on 7,000 tokens of real text, read 64 tokens at a time"""
    model, ids = smollm2(torch.float32), real_text(7001)
    caches = {"exact": OffloadedCache(model), "int8": OffloadedCache(model, kv_dtype="int8")}
    losses, divergence = dict.fromkeys(caches, 0.0), 0.0
    for inputs, targets in zip(ids[:, :-1].split(64, dim=1), ids[0, 1:].split(64), strict=True):
        predicted = {name: model(inputs, cache=cache).logits[0].log_softmax(-1) for name, cache in caches.items()}
        for name, logs in predicted.items():
            losses[name] += float(cross_entropy(logs, targets, reduction="sum")) / 7000
        divergence += float(kl_div(predicted["int8"], predicted["exact"], reduction="sum", log_target=True)) / 7000
    exact, int8 = (float(torch.tensor(loss).exp()) for loss in losses.values())
    yield {"perplexity": exact, "with int8": int8, "change, %": 100 * (int8 / exact - 1), "mean KL": divergence}


SUITES = {"disk": from_disk, "int8": int8_quality}
