"""Llama-3.1-8B's shape with random weights on one GPU. At toy size the suites also run on the simulator.

One contender's cache exists at a time, and the model loses layers, and then the context tokens, until it fits.
"""

import functools
import gc
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import StaticCache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import kvoffload
from benchmarks.decoding import Decoder
from benchmarks.timing import OUT_OF_MEMORY, Timing, interleave, scaled, seconds, speedup
from benchmarks.workloads import (
    LLAMA_8B,
    LOGITS,
    OFFLOADING_PEERS,
    OURS,
    PEERS,
    Row,
    compile_config,
    disagreement,
    fill,
    llama,
    prompt,
)
from device_maps.memory import free_bytes
from kvoffload import OffloadedCache, ResidentCache

_STEPS = 4
_PCIE_5 = 50e9
_LAUNCH_SECONDS = 10e-6
_LAYER_WEIGHT_BYTES = 502_000_000  # With a layer's share of the embeddings and the head.
_LAYER_TOKEN_BYTES = 4096
_STOCK_PINS = 4.4  # Times its KV, as transformers' offloaded cache grows past a power of two.


class Scale(NamedTuple):
    model: tuple[tuple[str, Any], ...]
    tokens: int
    budget: int
    room: int
    """What the capped process has beside the weights."""
    short: int
    full: int
    folder: Path = Path("results")
    """For files that a suite writes."""
    is_simulated: bool = False

    @classmethod
    def fitting(cls, vram: int, ram: int, dtype: torch.dtype = torch.bfloat16) -> "Scale":
        """At most `FULL`. Weights and resident KV each take about a third of `vram`."""
        most = LLAMA_8B["num_hidden_layers"]
        layers = max(2, min(most, vram // 3 // _LAYER_WEIGHT_BYTES))
        tokens, token_bytes = FULL.tokens, layers * _LAYER_TOKEN_BYTES
        while tokens > FULL.full and tokens * token_bytes > min(0.4 * vram, 0.8 * ram / _STOCK_PINS):
            tokens //= 2
        sizes = {"num_hidden_layers": layers, "vocab_size": LLAMA_8B["vocab_size"] * layers // most // 64 * 64}
        return FULL._replace(
            model=tuple((LLAMA_8B | sizes | {"dtype": dtype}).items()),
            tokens=tokens,
            budget=tokens * token_bytes // 16,
            room=min(FULL.room, (vram - layers * _LAYER_WEIGHT_BYTES) // 2),
        )

    @classmethod
    def of_this_machine(cls) -> "Scale":
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        return cls.fitting(free_bytes(torch.device("cuda", 0)), free_bytes(torch.device("cpu")), dtype)

    def describe(self) -> Row:
        return {"layers": dict(self.model)["num_hidden_layers"], "tokens": self.tokens}


GpuSuite = Callable[[Scale], Iterator[Row]]
FULL = Scale(tuple(LLAMA_8B.items()), 131_072, 1 << 30, 5 << 30, 1000, 8192)
_TOY_MODEL = {"num_hidden_layers": 2, "kv_heads": 2, "group": 2, "hidden_size": 64}
TOY = Scale(tuple(_TOY_MODEL.items()), 256, 200_000, 2 << 20, 20, 60, is_simulated=True)


def at_this_machines_scale(suite: GpuSuite) -> Callable[[], Iterator[Row]]:
    @functools.wraps(suite)
    def scaled_suite() -> Iterator[Row]:
        release_memory()
        return suite(Scale.of_this_machine())

    return scaled_suite


def model_of(scale: Scale) -> Any:
    return llama(device="cuda", **dict(scale.model))


def release_memory() -> None:
    """Also the pinned blocks that torch keeps, which after stock offloading can be most of the RAM."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    if hasattr(torch._C, "_host_emptyCache"):  # Only CUDA builds have it, and torch 2.11 has no public name for it.
        torch._C._host_emptyCache()


@contextmanager
def capped(model: Any, room: int) -> Iterator[int]:
    """Leaves the process `room` bytes of GPU memory beside the weights. Gives the sum."""
    cap = model.get_memory_footprint() + room
    release_memory()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(min(1.0, cap / torch.cuda.mem_get_info()[1]))
    try:
        yield cap
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


Contender = Callable[[], tuple[Any, torch.Tensor | None, Row]]
"""Makes its own cache. Gives its timing, its logits, and more cells for its row."""


def one_at_a_time(contenders: dict[str, Contender], unit: str, timings: Row, **cells: Any) -> Iterator[Row]:
    """A row for each, whose timing also goes in `timings`. A failure is raised after the others have had a turn."""
    first_logits, failures = None, []
    for name, contender in contenders.items():
        row = {**cells, "contender": name}
        try:
            row[unit], logits, more = contender()
            row |= more
            first_logits = logits if first_logits is None else first_logits
            row["error"] = None if logits is None else disagreement(logits, first_logits)
        except torch.OutOfMemoryError:
            row[unit] = OUT_OF_MEMORY
        except Exception as error:
            traceback.print_exc()
            row["failure"] = repr(error)[:200]
            failures.append(name)
        timings[name] = row.get(unit)
        if timings[name] == OUT_OF_MEMORY and name not in PEERS | OFFLOADING_PEERS:
            failures.append(name)  # The scale is chosen so that ours fit.
        yield row
        release_memory()
    if failures:
        raise RuntimeError(f"These contenders failed: {', '.join(failures)}")


def _decoding(model: Any, make: Callable[[], Any], tokens: int, steps: int, **options: Any) -> Contender:
    def contender() -> tuple[Any, torch.Tensor | None, Row]:
        decoder, cells = Decoder(model, make, tokens, 1, steps, **options), {}
        timing = scaled(interleave({"decoder": decoder}, 3), 1e3 / steps)["decoder"]
        if isinstance(timing, Timing) and hasattr(decoder.cache, "stats"):
            cells["host GB"] = decoder.cache.stats().host_bytes / 1e9
            if options:
                replay = torch.cuda.CUDAGraph.replay
                with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as replays:
                    decoder()
                cells["replays"] = replays.call_count
        return timing, decoder.logits, cells

    return contender


def upload_rate(nbytes: int) -> float:
    """Bytes a second, from pinned memory."""
    source = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
    upload = partial(torch.empty_like(source, device="cuda").copy_, source, non_blocking=True)
    return nbytes / interleave({"upload": upload}, 9)["upload"].median


def offloaded_decoding(scale: Scale) -> Iterator[Row]:
    """Decoding with nearly all KV on the host"""
    model, link, timings = model_of(scale), upload_rate(scale.budget // 4), {}
    yield scale.describe() | {"upload GB/s": link / 1e9}
    # transformers' caches come last: they take the most memory, and so are the likeliest to be killed.
    caches = {m: partial(OffloadedCache, model, budget=scale.budget, decode=m) for m in ("prefetch", "host", "auto")}
    caches |= {name: partial(make, model, scale.tokens + _STEPS) for name, make in OFFLOADING_PEERS.items()}
    contenders = {name: _decoding(model, make, scale.tokens, _STEPS) for name, make in caches.items()}
    for row in one_at_a_time(contenders, "ms a token", timings):
        if row.get("host GB"):
            row["vs the link"] = row["host GB"] * 1e9 / link / (row["ms a token"].median / 1e3)
        yield row
    yield {
        "auto vs transformers": speedup(timings, "auto", *OFFLOADING_PEERS),
        "auto vs fixed modes": speedup(timings, "auto", "prefetch", "host"),
    }


def prefill(scale: Scale) -> Iterator[Row]:
    """Prefill: offloaded, resident, and at a quarter of the tokens beside stock `generate`"""
    model = model_of(scale)
    yield scale.describe()

    def reading(tokens: int, generate: Callable[..., Any], make: Callable[[], Any]) -> Contender:
        def contender() -> tuple[Any, torch.Tensor | None, Row]:
            def call(length: int) -> None:
                output = generate(**prompt(model, length), cache=make(), max_new_tokens=1, **LOGITS)
                logits.append(output.logits[0].cpu())

            logits: list[torch.Tensor] = []
            call(scale.full)  # The first call loads kernels.
            return Timing.of([seconds(partial(call, tokens))]), logits[-1], {}

        return contender

    ours = partial(kvoffload.generate, model)
    resident = (ours, partial(ResidentCache, model))
    offloaded = (ours, partial(OffloadedCache, model, budget=scale.budget))
    stock = (model.generate, partial(PEERS["DynamicCache"], model, 0))
    for tokens, ways in [
        (scale.tokens // 4, {"resident": resident, "DynamicCache": stock}),
        (scale.tokens, {"offloaded": offloaded, "resident": resident}),
    ]:
        contenders, timings = {name: reading(tokens, *way) for name, way in ways.items()}, {}
        yield from one_at_a_time(contenders, "seconds", timings, tokens=tokens)
        yield {"tokens": tokens, "contender": " vs ".join(ways), "speed": speedup(timings, *ways)}


def resident_decoding(scale: Scale) -> Iterator[Row]:
    """Eager decoding with all KV on the GPU"""
    model, steps = model_of(scale), 4 * _STEPS
    yield scale.describe()
    caches = OURS | {"DynamicCache": PEERS["DynamicCache"]}
    for tokens in (scale.short, scale.tokens // 4):
        timings: Row = {}
        contenders = {name: _decoding(model, partial(make, model, 0), tokens, steps) for name, make in caches.items()}
        yield from one_at_a_time(contenders, "ms a token", timings, tokens=tokens)
        yield {"tokens": tokens, "contender": " vs ".join(caches), "speed": speedup(timings, *caches)}


def graphs(scale: Scale) -> Iterator[Row]:
    """Resident decoding under reduce-overhead, counting the replays of Inductor's CUDA graphs"""
    model, steps = model_of(scale), 4 * _STEPS
    yield scale.describe()
    backend = {"backend": "eager", "mode": None} if scale.is_simulated else {}
    options = {"compile_config": compile_config(dynamic=False, **backend)}
    lengths = [(scale.short, scale.tokens), (scale.full - steps, scale.full)]
    for tokens, capacity in lengths[: 1 if scale.is_simulated else None]:
        caches = {
            "ResidentCache": partial(ResidentCache, model, max_cache_len=capacity),
            "StaticCache": partial(StaticCache, model.config, capacity),
        }
        timings: Row = {}
        contenders = {name: _decoding(model, make, tokens, steps, **options) for name, make in caches.items()}
        for row in one_at_a_time(contenders, "ms a token", timings, tokens=tokens, capacity=capacity):
            yield row
            if row.get("replays") == 0 and not scale.is_simulated:
                raise AssertionError("No CUDA graph was replayed")
        yield {"tokens": tokens, "contender": " vs ".join(caches), "speed": speedup(timings, *caches)}


def longest(scale: Scale) -> Iterator[Row]:
    """Up to four times the tokens in a capped process, with the first layer checked against fp32 attention"""
    model = model_of(scale)
    for tokens in (scale.tokens, 4 * scale.tokens):
        yield scale.describe() | _capped_answer(model, tokens, scale.room)


def _capped_answer(model: Any, tokens: int, room: int) -> Row:
    attention, seen = model.model.layers[0].self_attn, {}
    with OffloadedCache(model) as cache:
        with (
            capped(model, room) as cap,
            attention.register_forward_pre_hook(lambda module, args, kwargs: seen.update(kwargs), with_kwargs=True),
            attention.o_proj.register_forward_pre_hook(lambda module, args: seen.update(output=args[0])),
        ):
            inputs = prompt(model, tokens)
            elapsed = seconds(partial(kvoffload.generate, model, **inputs, cache=cache, max_new_tokens=1))
            model(inputs["input_ids"][:, :1], cache=cache)
            peak = torch.cuda.max_memory_reserved()
        keys, values = cache.layers[0].keys[0].cpu(), cache.layers[0].values[0].cpu()
    query = attention.q_proj(seen["hidden_states"]).view(1, 1, -1, attention.head_dim).transpose(1, 2)
    query, _ = apply_rotary_pos_emb(query, query, *seen["position_embeddings"])
    heads = zip(query.cpu().float().view(len(keys), -1, attention.head_dim), keys, values, strict=True)
    expected = torch.stack([(q @ k.float().T * attention.scaling).softmax(-1) @ v.float() for q, k, v in heads])
    error = disagreement(seen["output"].cpu().flatten(), expected.flatten(), 0.02)
    return {"tokens": tokens, "seconds": elapsed, "cap GiB": cap / 2**30, "peak GiB": peak / 2**30, "error": error}


def trace(scale: Scale) -> Iterator[Row]:
    """A profiler's trace of one token, decoded with prefetch"""
    model, path = model_of(scale), scale.folder / "prefetch-trace.json.gz"
    make = partial(OffloadedCache, model, budget=scale.budget, decode="prefetch")
    decoder = Decoder(model, make, scale.tokens, 1, 1)
    decoder()
    with torch.profiler.profile() as profiler:
        decoder()
    path.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(path))
    yield scale.describe() | {"file": path.name, "MB": path.stat().st_size / 1e6}


def simulated_launches() -> Iterator[Row]:
    """Launches for one token at 128K tokens and a budget of 1 GiB, counted on the simulator"""
    from tests.simulator import Machine

    with Machine(num_gpus=1, compute=False) as machine:
        model = llama(device="cuda", num_hidden_layers=32)
        cache = fill(OffloadedCache(model, budget=FULL.budget, decode="prefetch"), model, FULL.tokens)
        for _ in range(2):
            machine.log.clear()
            model(torch.tensor([[5]], device="cuda"), cache=cache)
        launches, streamed = len(machine.log), cache.stats().host_bytes
    share = launches * _LAUNCH_SECONDS / (streamed / _PCIE_5)
    yield {"launches": launches, "GB streamed": streamed / 1e9, "modelled share of PCIe 5's time": share}


SUITES = {"launches": simulated_launches}
GPU_SUITES = {
    "gpu_decoding": offloaded_decoding,
    "gpu_prefill": prefill,
    "gpu_resident": resident_decoding,
    "gpu_graphs": graphs,
    "gpu_longest": longest,
    "gpu_trace": trace,
}
