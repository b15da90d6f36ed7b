"""Fixed capacities and compiled decoding, beside `StaticCache`."""

import tempfile
from collections.abc import Iterator
from functools import partial

from transformers import StaticCache

import kvoffload
from benchmarks.decoding import Decoder, compare
from benchmarks.processes import in_fresh_process
from benchmarks.timing import seconds, speedup
from benchmarks.workloads import Row, compile_config, prompt, smollm2
from kvoffload import OffloadedCache, ResidentCache
from kvoffload.generation import compiled as layers

_STEPS = 8


class _ByLayer(Decoder):
    """Compiled as `kvoffload.generate` does it, which would not trust a cache that `fill` has filled."""

    def __call__(self) -> None:
        with layers.by_layer(self.cache, compile_config()):
            super().__call__()


def by_capacity() -> Iterator[Row]:
    """Decoding SmolLM2-135M in bf16 at 64 tokens, by the cache's capacity, ms a token"""
    model = smollm2()
    caches = {f"ours {size}": partial(ResidentCache, model, max_cache_len=size) for size in (256, 32_768)}
    caches["StaticCache 32768"] = partial(StaticCache, model.config, 32_768)
    row = compare({name: Decoder(model, make, 64, 1, _STEPS) for name, make in caches.items()}, _STEPS, 7)
    yield row | {f"vs {other}": speedup(row, "ours 32768", other) for other in ("ours 256", "StaticCache 32768")}


def compiled() -> Iterator[Row]:
    """Compiled decoding of SmolLM2-135M in bf16, ms a token"""
    model, whole = smollm2(), {"compile_config": compile_config()}
    for tokens in (64, 8000):
        sizes = tokens, 1, _STEPS
        fixed = partial(ResidentCache, model, max_cache_len=tokens + _STEPS)
        decoders = {
            "eager": Decoder(model, partial(OffloadedCache, model), *sizes),
            "by layer": _ByLayer(model, partial(OffloadedCache, model), *sizes),
            "whole": Decoder(model, fixed, *sizes, **whole),
            "StaticCache": Decoder(model, partial(StaticCache, model.config, tokens + _STEPS), *sizes, **whole),
        }
        row = compare(decoders, _STEPS, 7)
        for ours in ("by layer", "whole"):
            row |= {f"{ours} vs {other}": speedup(row, ours, other) for other in ("eager", "StaticCache")}
        yield {"tokens": tokens, **row}


def cold_start() -> Iterator[Row]:
    """The first compiled call on SmolLM2-135M with an empty Inductor cache, seconds"""
    row = {}
    for name in ("kvoffload.generate", "StaticCache"):
        with tempfile.TemporaryDirectory() as folder:
            row[name] = in_fresh_process(first_compiled_call, name, TORCHINDUCTOR_CACHE_DIR=folder)
    yield row | {"ratio": row["kvoffload.generate"] / row["StaticCache"]}


def first_compiled_call(name: str) -> float:
    model = smollm2()
    options = {**prompt(model, 64), "max_new_tokens": 4, "compile_config": compile_config()}
    if name == "StaticCache":
        return seconds(partial(model.generate, cache=StaticCache(model.config, 128), **options))
    return seconds(partial(kvoffload.generate, model, **options))
