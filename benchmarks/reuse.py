"""Reading a document once: a second question, a saved file, and samples that share a prompt."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import kvoffload
from benchmarks.timing import Timing, TokenClock, interleave, scaled, seconds, speedup
from benchmarks.workloads import LOGITS, PEERS, Row, disagreement, real_text, smollm2
from kvoffload import OffloadedCache

_DOCUMENT, _QUESTION, _SAMPLES, _ANSWER, _STEPS = 7000, 20, 8, 32, 5


def second_question() -> Iterator[Row]:
    """Time to the first token of a question about 7,000 tokens, SmolLM2-135M in fp32, ms"""
    model, text = smollm2(torch.float32), real_text(_DOCUMENT + 20 * _QUESTION)
    questions = (torch.cat((text[:, :_DOCUMENT], part), dim=1) for part in text[:, _DOCUMENT:].split(_QUESTION, dim=1))

    def ask(cache: Any) -> None:
        kvoffload.generate(model, next(questions), cache=cache, max_new_tokens=1)

    cache = OffloadedCache(model)
    fresh = seconds(partial(ask, cache))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kv"
        contenders = {
            "save": partial(cache.save, path),
            "fork": cache.fork,
            "cached": partial(ask, cache),
            "load": lambda: OffloadedCache(model).load(path),
            "from a file": lambda: ask(OffloadedCache(model).load(path)),
        }
        row = interleave(contenders, 3)
        ids = next(questions)
        answers = [kvoffload.generate(model, ids, cache=c, max_new_tokens=8) for c in (cache, cache.fork().load(path))]
    clock = TokenClock()
    expected, stock = model.generate(ids, max_new_tokens=8, streamer=clock), clock.first_token
    if not all(torch.equal(answer, expected) for answer in answers):
        raise AssertionError("The tokens differ from stock generate's")
    ratios = {f"{name} vs fresh": min(fresh, stock) / row[name].median for name in ("cached", "from a file")}
    yield {"fresh": fresh * 1e3, "fresh, stock": stock * 1e3, **scaled(row, 1e3), **ratios}


def eight_samples() -> Iterator[Row]:
    """Eight samples from a prompt of 7,000 tokens, SmolLM2-135M in bf16, ms a step"""
    model, ids = smollm2(), real_text(_DOCUMENT)
    cache = OffloadedCache(model)
    kvoffload.generate(model, ids, cache=cache, max_new_tokens=_ANSWER, do_sample=True)
    one_sample = cache.stats().device_bytes["cpu"]
    kvoffload.generate(model, ids, cache=cache, max_new_tokens=_ANSWER, do_sample=True, num_return_sequences=_SAMPLES)
    all_samples = cache.stats().device_bytes["cpu"]
    cache.crop(-_ANSWER)
    caches = {name: make(model, _DOCUMENT + _STEPS) for name, make in PEERS.items()}
    for index, layer in enumerate(cache.layers):  # Prefill of eight rows would take the peers minutes.
        for peer in caches.values():
            peer.update(layer.keys, layer.values, index)
    caches["OffloadedCache"], logits = cache, {}
    times: dict[str, list[float]] = {name: [] for name in caches}
    options = {"max_new_tokens": _STEPS, "do_sample": True, "disable_compile": True, **LOGITS}
    for name, each in 3 * list(caches.items()):
        clock = TokenClock()
        logits[name] = model.generate(ids.expand(_SAMPLES, -1), cache=each, streamer=clock, **options).logits[0]
        each.crop(-_STEPS)
        times[name].append(clock.per_token * 1e3)
    row = {name: Timing.of(each) for name, each in times.items()}
    error = max(disagreement(each, logits["DynamicCache"]) for each in logits.values())
    yield row | {
        "vs best": speedup(row, "OffloadedCache", *PEERS),
        "vs StaticCache": speedup(row, "OffloadedCache", "StaticCache"),
        "KV vs one sample": all_samples / one_sample,
        "error": error,
    }
