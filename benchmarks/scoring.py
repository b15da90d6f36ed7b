"""Log-probabilities of a long text, and of several options after it."""

from collections.abc import Iterator

import torch

import kvoffload
from benchmarks.timing import interleave, speedup
from benchmarks.workloads import Row, disagreement, real_text, smollm2

_OPTIONS, _OPTION_TOKENS = 4, 4


def options() -> Iterator[Row]:
    """Scoring with SmolLM2-135M in bf16, seconds"""
    for tokens, repeats in [(100, 5), (7000, 1)]:
        yield {"tokens": tokens, **_measure(tokens, repeats)}


def _measure(tokens: int, repeats: int) -> Row:
    model, text, scores = smollm2(), real_text(tokens + _OPTIONS * _OPTION_TOKENS), {}
    ids = torch.cat((text[:, :tokens].expand(_OPTIONS, -1), text[:, tokens:].view(_OPTIONS, -1)), dim=1)

    def stock() -> None:
        logits = model(ids[:1], use_cache=False).logits[:, :-1]
        scores["stock"] = logits.log_softmax(2, dtype=torch.float32).gather(2, ids[:1, 1:, None])[..., 0]

    def in_turn(count: int) -> None:
        with kvoffload.PrefixStore(model) as store:
            for row in ids[:count]:
                kvoffload.score(model, row[None], cache=store, last=_OPTION_TOKENS)

    contenders = {
        "stock": stock,
        "score": lambda: scores.update(ours=kvoffload.score(model, ids[:1])),
        "one option": lambda: in_turn(1),
        "four in turn": lambda: in_turn(_OPTIONS),
        "four in a batch": lambda: kvoffload.score(model, ids, last=_OPTION_TOKENS),
    }
    row = interleave(contenders, repeats, warm_up=repeats > 1)
    ratios = {f"{name} / one": row[name].median / row["one option"].median for name in contenders if "four" in name}
    return row | {"vs stock": speedup(row, "score", "stock"), **ratios, "error": disagreement(*scores.values())}


SUITES = {"scoring": options}
