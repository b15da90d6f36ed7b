"""Llama-3.1-8B's shape with random weights on one GPU. At toy size the suites also run on the simulator."""

import functools
import gc
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import StaticCache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import kvoffload
from benchmarks.decoding import Decoder, compare
from benchmarks.timing import interleave, seconds, speedup
from benchmarks.workloads import (
    LLAMA_8B,
    LOGITS,
    OFFLOADING_PEERS,
    Row,
    compile_config,
    disagreement,
    fill,
    llama,
    prompt,
)
from kvoffload import OffloadedCache, ResidentCache

_STEPS = 4
_PCIE_5 = 50e9
_LAUNCH_SECONDS = 10e-6


class Scale(NamedTuple):
    model: tuple[tuple[str, int], ...]
    tokens: int
    budget: int
    room: int
    """What the capped process has beside the weights."""
    short: int
    full: int
    trace: Path | None


FULL = Scale(tuple(LLAMA_8B.items()), 131_072, 1 << 30, 5 << 30, 1000, 8192, Path("results/prefetch-trace.json"))
TOY = Scale(
    (("num_hidden_layers", 2), ("kv_heads", 2), ("group", 2), ("hidden_size", 64)), 256, 200_000, 2 << 20, 20, 60, None
)


@functools.lru_cache(maxsize=1)
def _model(scale: Scale) -> Any:
    return llama(device="cuda", **dict(scale.model))


def offloaded_decoding(scale: Scale) -> Iterator[Row]:
    """Decoding with nearly all KV on the host, ms a token"""
    model, tokens = _model(scale), scale.tokens
    source = torch.empty(scale.budget // 4, dtype=torch.uint8, pin_memory=True)
    upload = partial(torch.empty_like(source, device="cuda").copy_, source, non_blocking=True)
    link = source.nbytes / interleave({"upload": upload}, 9)["upload"].median
    caches = {name: partial(make, model, tokens + _STEPS) for name, make in OFFLOADING_PEERS.items()}
    caches |= {m: partial(OffloadedCache, model, budget=scale.budget, decode=m) for m in ("prefetch", "host", "auto")}
    decoders = {name: Decoder(model, make, tokens, 1, _STEPS) for name, make in caches.items()}
    row = compare(decoders, _STEPS, 2)
    streamed = decoders["prefetch"].cache.stats().host_bytes
    yield row | {
        "upload GB/s": link / 1e9,
        "prefetch, of the link": streamed / link / (row["prefetch"].median / 1e3),
        "auto vs transformers": speedup(row, "auto", *OFFLOADING_PEERS),
        "auto vs the link": streamed / link / (row["auto"].median / 1e3),
        "auto vs fixed modes": speedup(row, "auto", "prefetch", "host"),
    }
    if scale.trace is not None:
        with torch.profiler.profile() as profiler:
            decoders["prefetch"]()
        scale.trace.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(scale.trace))


def offloaded_prefill(scale: Scale) -> Iterator[Row]:
    """Prefill, seconds"""
    model, logits = _model(scale), {}

    def prefill(name: str, make: Any) -> None:
        inputs = prompt(model, scale.tokens)
        logits[name] = kvoffload.generate(model, **inputs, cache=make(model), max_new_tokens=1, **LOGITS).logits[0]

    caches = {"resident": ResidentCache, "offloaded": partial(OffloadedCache, budget=scale.budget)}
    row = interleave({name: partial(prefill, name, make) for name, make in caches.items()}, 1, warm_up=False)
    yield row | {
        "offloaded vs resident": speedup(row, "offloaded", "resident"),
        "error": disagreement(*logits.values()),
    }


def graphs(scale: Scale) -> Iterator[Row]:
    """Resident decoding under reduce-overhead, ms a token"""
    model, steps, replays = _model(scale), 4 * _STEPS, mock.Mock()
    replay = torch.cuda.CUDAGraph.replay
    for tokens, capacity in [(scale.full - steps, scale.full), (scale.short, scale.tokens)]:
        caches = {
            "ResidentCache": partial(ResidentCache, model, max_cache_len=capacity),
            "StaticCache": partial(StaticCache, model.config, capacity),
        }
        options = {"compile_config": compile_config(dynamic=False)}
        decoders = {name: Decoder(model, make, tokens, 1, steps, **options) for name, make in caches.items()}
        row = compare(decoders, steps, 3)
        replays.reset_mock()
        with mock.patch.object(torch.cuda.CUDAGraph, "replay", lambda graph: (replays(), replay(graph))):
            decoders["ResidentCache"]()
        ratio = speedup(row, "ResidentCache", "StaticCache")
        yield {"tokens": tokens, "capacity": capacity, **row, "vs static": ratio, "replays": replays.call_count}


def longest(scale: Scale) -> Iterator[Row]:
    """Four times the tokens in a capped process, with the first layer checked against fp32 attention"""
    model, seen = _model(scale), {}
    attention, cache = model.model.layers[0].self_attn, OffloadedCache(model)
    cap = model.get_memory_footprint() + scale.room
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        with (
            attention.register_forward_pre_hook(lambda module, args, kwargs: seen.update(kwargs), with_kwargs=True),
            attention.o_proj.register_forward_pre_hook(lambda module, args: seen.update(output=args[0])),
        ):
            inputs = prompt(model, 4 * scale.tokens)
            elapsed = seconds(partial(kvoffload.generate, model, **inputs, cache=cache, max_new_tokens=_STEPS))
        peak = torch.cuda.max_memory_reserved()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    query = attention.q_proj(seen["hidden_states"]).view(1, 1, -1, attention.head_dim).transpose(1, 2)
    query, _ = apply_rotary_pos_emb(query, query, *seen["position_embeddings"])
    keys, values = cache.layers[0].keys.float(), cache.layers[0].values.float()
    scores = query.float().view(1, keys.shape[1], -1, attention.head_dim) @ keys.mT * attention.scaling
    error = disagreement(seen["output"].flatten(), (scores.softmax(-1) @ values).flatten(), 0.02)
    yield {
        "tokens": cache.get_seq_length(),
        "seconds": elapsed,
        "cap GiB": cap / 2**30,
        "peak GiB": peak / 2**30,
        "error": error,
    }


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
    "gpu_prefill": offloaded_prefill,
    "gpu_graphs": graphs,
    "gpu_longest": longest,
}
