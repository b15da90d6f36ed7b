"""Two gloo ranks with one thread each, beside transformers' own `pp_size=2`."""

import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, DistributedConfig, DynamicCache

import kvoffload
from benchmarks.processes import in_fresh_process
from benchmarks.timing import Timing, TokenClock, speedup
from benchmarks.workloads import LOGITS, SMOLLM2, Row, disagreement, real_text
from kvoffload import ResidentCache

_WAYS = ("stock", "in stock generate", "kvoffload")


def two_ranks() -> Iterator[Row]:
    """SmolLM2-135M on two ranks: ms for a prefill, or for a step of decoding"""
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        ranks = [pool.submit(in_fresh_process, on_rank, folder, RANK=r, LOCAL_RANK=r, **environment) for r in "01"]
        for row in ranks[1].result():
            row |= {way: Timing.of(row[way]).scaled(1e3) for way in _WAYS}
            yield row | {f"vs {way}": speedup(row, "kvoffload", way) for way in _WAYS[:2]}


def on_rank(folder: str) -> list[Row]:
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), rank=int(os.environ["RANK"]), world_size=2)
    rows = []
    for dtype in ("bfloat16", "float32"):
        model = AutoModelForCausalLM.from_pretrained(
            SMOLLM2, dtype=dtype, distributed_config=DistributedConfig(pp_size=2)
        )
        model.generation_config.eos_token_id = None
        kvoffload.generate(model, real_text(40), max_new_tokens=2)
        rows += [{"dtype": dtype, **work(model)} for work in (_prefill, _decoding)]
    return rows


def _race(ways: dict[str, Any], measure: str, repeats: int) -> Row:
    row: Row = {way: [] for way in ways}
    outputs = {}
    for _ in range(repeats):
        for way, generate in ways.items():
            dist.barrier()
            outputs[way] = generate(streamer=(clock := TokenClock()), **LOGITS)
            row[way].append(getattr(clock, measure))
    stock, ours = outputs["stock"], outputs["kvoffload"]
    # In bf16 a near tie can go either way, and the rows then part for good.
    same = (ours.sequences == stock.sequences)[:, -len(ours.logits) :].float().mean()
    return row | {"equal tokens": float(same), "error": disagreement(ours.logits[0], stock.logits[0])}


def _prefill(model: Any) -> Row:
    inputs = {"inputs": real_text(4096), "max_new_tokens": 1}
    ways = [
        partial(model.generate, **inputs),
        lambda **options: model.generate(**inputs, cache=ResidentCache(model), prefill_chunk_size=256, **options),
        partial(kvoffload.generate, model, **inputs),
    ]
    return {"work": "prefill of 4,096 tokens", **_race(dict(zip(_WAYS, ways, strict=True)), "first_token", 2)}


def _decoding(model: Any) -> Row:
    ids, steps = real_text(8 * 2000).view(8, -1), 12
    cache, stock = ResidentCache(model), DynamicCache(config=model.config)
    kvoffload.generate(model, ids, cache=cache, max_new_tokens=1)
    cache.crop(-1)
    for index, layer in enumerate(cache.layers):  # Stock would take minutes for this prefill.
        if (keys := layer.keys) is not None:
            stock.update(keys, layer.values, index)
    # Stock `generate` asks layer 0 for the length, which a later rank must then have.
    if not stock.get_seq_length():
        stock.update(*[torch.zeros(8, 1, 1999, 1)] * 2, 0)

    def resume(generate: Any, cache: Any, **options: Any) -> Any:
        output = generate(ids, cache=cache, max_new_tokens=steps, **options)
        for layer in cache.layers if cache is stock else [cache]:
            layer.crop(min(0, 1999 - layer.get_seq_length()))
        return output

    ways = [(model.generate, stock), (model.generate, cache), (partial(kvoffload.generate, model), cache)]
    contenders = {name: partial(resume, *way) for name, way in zip(_WAYS, ways, strict=True)}
    return {"work": "decoding 8 rows at 2,000", **_race(contenders, "per_token", 2)}
