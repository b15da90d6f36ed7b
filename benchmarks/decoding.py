"""Time per token in stock `generate`, continuing from a filled cache, beside transformers' caches."""

import itertools
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch

from benchmarks.timing import interleave, scaled, speedup
from benchmarks.workloads import LOGITS, OURS, PEERS, SHAPES, Row, disagreement, fill, llama, prompt, smollm2


class Decoder:
    """One contender: each call decodes `steps` tokens and takes them out of the cache again."""

    def __init__(
        self, model: Any, make: Callable[[], Any], tokens: int, batch_size: int, steps: int, **options: Any
    ) -> None:
        self.logits: torch.Tensor | None = None
        self._fill = lambda: fill(make(), model, tokens, batch_size)
        self._steps = steps
        inputs = prompt(model, tokens + 1, batch_size)
        options = options or {"disable_compile": True}
        self._generate = partial(model.generate, **inputs, max_new_tokens=steps, **LOGITS, **options)

    @cached_property
    def cache(self) -> Any:
        return self._fill()

    def __call__(self) -> None:
        self.logits = self._generate(cache=self.cache).logits[0].cpu()
        self.cache.crop(-self._steps)


def compare(decoders: dict[str, Decoder], steps: int, repeats: int) -> Row:
    """Milliseconds a token for each contender, and how far their logits differ."""
    row = scaled(interleave(dict(decoders), repeats), 1e3 / steps)
    first, *others = (decoder.logits for decoder in decoders.values() if decoder.logits is not None)
    return row | {"error": max((disagreement(other, first) for other in others), default=None)}


def measure(model: Any, tokens: int, batch_size: int = 1, *, steps: int, repeats: int) -> Row:
    makers = {
        name: partial(Decoder, model, partial(make, model, tokens + steps), tokens, batch_size, steps)
        for name, make in (PEERS | OURS).items()
    }
    row = compare({name: make() for name, make in makers.items()}, steps, repeats)
    row |= {f"vs {name}": speedup(row, "OffloadedCache", name) for name in PEERS}
    return {"tokens": tokens, "batch": batch_size, **row}


def on_smollm2() -> Iterator[Row]:
    """Decoding SmolLM2-135M in bf16, ms a token"""
    for tokens, batch_size, repeats in [(16, 1, 21), (64, 1, 21), (500, 1, 9), (2000, 1, 5), (8000, 1, 5)]:
        yield measure(smollm2(), tokens, batch_size, steps=8, repeats=repeats)
    for tokens, batch_size, repeats in [(64, 4, 15), (2000, 4, 3), (64, 32, 5), (500, 32, 3)]:
        yield measure(smollm2(), tokens, batch_size, steps=4, repeats=repeats)


def by_context() -> Iterator[Row]:
    """Decoding Llama-3.1-8B's attention shape in four thin layers, bf16, ms a token"""
    model = llama()
    for tokens in (8192, 16_384, 32_768, 65_536, 81_920):
        yield measure(model, tokens, steps=8 if tokens < 10_000 else 3, repeats=3)


def by_shape() -> Iterator[Row]:
    """Decoding two thin layers with 4 KV heads, ms a token"""
    for (dtype, group, width), (tokens, batch_size) in itertools.product(SHAPES, [(16, 1), (16, 32), (3000, 4)]):
        model = llama(group=group, width=width, kv_heads=4, dtype=getattr(torch, dtype), num_hidden_layers=2)
        row = measure(model, tokens, batch_size, steps=6, repeats=15 if tokens * batch_size < 100 else 3)
        yield {"dtype": dtype, "group": group, "width": width, **row}
