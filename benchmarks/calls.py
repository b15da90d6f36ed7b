"""Whole calls, from the prompt to the last token, through stock `generate` and through `kvoffload.generate`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import kvoffload
from benchmarks.timing import interleave, scaled, speedup
from benchmarks.workloads import LOGITS, OURS, PEERS, SHAPES, Row, disagreement, llama, prompt, real_text, smollm2

_DRAFT = 8
_GRANITE = "ibm-granite/granite-4.0-350m"


def measure(model: Any, inputs: dict[str, Any], new_tokens: int, repeats: int, **options: Any) -> Row:
    batch_size, tokens = inputs["input_ids"].shape
    options |= {**inputs, **LOGITS, "max_new_tokens": new_tokens, "disable_compile": True}
    logits = {}

    def call(name: str, generate: Any) -> None:
        logits[name] = generate().logits[0]

    def with_cache(make: Any) -> Any:
        return model.generate(cache=make(model, tokens + new_tokens + _DRAFT), **options)

    ways = {name: partial(with_cache, make) for name, make in (PEERS | OURS).items()}
    ways["kvoffload.generate"] = partial(kvoffload.generate, model, **options)
    contenders = {name: partial(call, name, way) for name, way in ways.items()}
    row = scaled(interleave(contenders, repeats, warm_up=repeats > 2), 1e3)
    return {
        "tokens": tokens,
        "batch": batch_size,
        "new": new_tokens,
        **row,
        "cache vs best": speedup(row, "OffloadedCache", *PEERS),
        "generate vs best": speedup(row, "kvoffload.generate", *PEERS),
        "error": max(disagreement(each, logits["DynamicCache"]) for each in logits.values()),
    }


def on_smollm2() -> Iterator[Row]:
    """Whole calls on SmolLM2-135M in bf16, ms"""
    model = smollm2()
    one_row = [(16, 1, 61), (64, 1, 21), (256, 1, 11), (2000, 1, 3), (7000, 1, 1)]
    for tokens, batch_size, repeats in [*one_row, (500, 4, 2), (64, 32, 3)]:
        inputs = prompt(model, tokens, batch_size) | {"input_ids": real_text(tokens * batch_size).view(batch_size, -1)}
        yield {"mode": "prefill", **measure(model, inputs, 1, repeats)}
    for tokens, repeats in [(16, 5), (1500, 1)]:
        inputs = {"input_ids": real_text(tokens)}
        yield {"mode": "4 beams", **measure(model, inputs, 16, repeats, num_beams=4)}
        yield {"mode": "assisted", **measure(model, inputs, 16, repeats, prompt_lookup_num_tokens=_DRAFT)}


def by_shape() -> Iterator[Row]:
    """Prefill of two thin layers with 4 KV heads, ms"""
    for dtype, group, width in SHAPES:
        model = llama(group=group, width=width, kv_heads=4, dtype=getattr(torch, dtype), num_hidden_layers=2)
        for tokens, batch_size, repeats in [(16, 1, 21), (16, 32, 3), (300, 4, 3), (2500, 1, 1)]:
            row = measure(model, prompt(model, tokens, batch_size), 1, repeats)
            yield {"dtype": dtype, "group": group, "width": width, **row}


def long_prefill(tokens: int = 8000) -> Iterator[Row]:
    """Prefill of 8,000 tokens on granite-4.0-350m in bf16, tokens a second"""
    model = AutoModelForCausalLM.from_pretrained(_GRANITE, dtype=torch.bfloat16)
    ways, logits = {"stock": model.generate, "kvoffload.generate": partial(kvoffload.generate, model)}, {}

    def call(name: str, length: int) -> None:
        logits[name] = ways[name](**prompt(model, length), **LOGITS, max_new_tokens=1).logits[0]

    for name in ways:  # loads the weights and the kernels
        call(name, 300)
    timings = interleave({name: partial(call, name, tokens) for name in ways}, 1, warm_up=False)
    yield {
        **{name: tokens / timing.median for name, timing in timings.items()},
        "vs stock": speedup(timings, "kvoffload.generate", "stock"),
        "error": disagreement(logits["kvoffload.generate"], logits["stock"]),
    }


SUITES = {"long_prefill": long_prefill}
