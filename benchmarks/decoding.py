"""Time per token in stock `generate`, continuing from a filled cache, beside transformers' caches."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.timing import interleave
from benchmarks.workloads import OURS, PEERS, MakeCache, Row, disagreement, fill, llama, prompt, smollm2


class Decoder:
    """One contender: each call decodes `steps` tokens and takes them out of the cache again."""

    def __init__(self, model: Any, cache: Any, tokens: int, batch_size: int, steps: int, **options: Any) -> None:
        self.cache = fill(cache, model, tokens, batch_size)
        self._steps = steps
        settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        settings |= options or {"disable_compile": True}
        self._generate = partial(
            model.generate, **prompt(model, tokens + 1, batch_size), max_new_tokens=steps, **settings
        )

    def __call__(self) -> None:
        self.logits = self._generate(cache=self.cache).logits[0].cpu()
        self.cache.crop(-self._steps)


def compare(decoders: dict[str, Callable[[], Decoder]], steps: int, repeats: int) -> Row:
    """Milliseconds a token for each contender: the median, and the range. One that does not fit stays as such."""
    ready, row = {}, {}
    for name, make in decoders.items():
        try:
            ready[name] = make()
            ready[name]()
        except torch.OutOfMemoryError:
            ready.pop(name, None)
            row[name] = "out of memory"
    for name, timing in interleave(ready, repeats).items():
        row[name] = timing.scaled(1e3 / steps)
    first, *others = ready.values()
    return row | {"error": max(disagreement(other.logits, first.logits) for other in others)}


def measure(
    model: Any,
    tokens: int,
    batch_size: int = 1,
    *,
    steps: int = 12,
    repeats: int = 5,
    ours: dict[str, MakeCache] = OURS,
) -> Row:
    decoders = {
        name: lambda make=make: Decoder(model, make(model, tokens + steps), tokens, batch_size, steps)
        for name, make in (PEERS | ours).items()
    }
    row = compare(decoders, steps, repeats)
    speedups = {f"vs {name}": row[name].median / row["OffloadedCache"].median for name in PEERS}
    return {"tokens": tokens, "batch": batch_size, **row, **speedups}


def on_smollm2() -> Iterator[Row]:
    """Decoding SmolLM2-135M in bf16, ms a token"""
    for tokens, batch_size in [
        (16, 1),
        (64, 1),
        (500, 1),
        (2000, 1),
        (8000, 1),
        (64, 4),
        (2000, 4),
        (64, 32),
        (500, 32),
    ]:
        yield measure(smollm2(), tokens, batch_size, repeats=7 if batch_size == 1 else 3)


def by_context() -> Iterator[Row]:
    """Decoding Llama-3.1-8B's attention shape in four thin layers, bf16, ms a token"""
    model = llama()
    for tokens in (16, 1024, 8192, 32_768, 65_536, 81_920):
        yield measure(model, tokens, steps=12 if tokens < 10_000 else 4, repeats=5)


def by_shape() -> Iterator[Row]:
    """Decoding two thin layers with 4 KV heads, ms a token"""
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    shapes = itertools.product(dtypes, zip((1, 4, 7, 8), (256, 80, 128, 64), strict=True))
    for dtype, (group, width) in shapes:
        model = llama(group=group, width=width, kv_heads=4, dtype=dtype, num_hidden_layers=2)
        for tokens, batch_size in [(16, 1), (16, 32), (3000, 4), (20_000, 1)]:
            row = measure(model, tokens, batch_size, steps=6, ours={"OffloadedCache": OURS["OffloadedCache"]})
            yield {"dtype": str(dtype).removeprefix("torch."), "group": group, "width": width, **row}
