"""A store of many prompts: how soon it answers, what its folder costs, and whether it stays flat under load."""

import random
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

import kvoffload
from benchmarks.processes import in_fresh_process
from benchmarks.timing import Timing, TokenClock, seconds
from benchmarks.workloads import LOGITS, Row, disagreement, real_text, smollm2
from kvoffload import PrefixStore

_DOCUMENT, _QUESTION = 7000, 20
_TINY = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 8192}
_TINY |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_LINEAR = {f"linear_{size}": 2 for size in ("num_key_heads", "num_value_heads")}
_LINEAR |= {f"linear_{size}": 8 for size in ("key_head_dim", "value_head_dim")}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
_KINDS: dict[str, tuple[str, dict[str, Any]]] = {
    "full": ("llama", {}),
    "sliding": ("gemma3_text", {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}),
    "recurrent": ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"], **_LINEAR}),
    "latent": ("deepseek_v3", {"num_key_value_heads": 4, "head_dim": 8, "first_k_dense_replace": 2, **_LATENT}),
}


def first_token() -> Iterator[Row]:
    """Time to the first token of a question about 7,000 tokens, SmolLM2-135M in fp32, ms"""
    model, text = smollm2(torch.float32), real_text(_DOCUMENT + 10 * _QUESTION)
    with tempfile.TemporaryDirectory() as folder:
        with PrefixStore(model, folder=folder) as store:
            fresh, _ = _first_token(model, _question(text, 0), store)
            store.flush()
            from_memory = [_first_token(model, _question(text, number), store) for number in range(1, 6)]
        from_disk = [in_fresh_process(from_the_folder, folder, number) for number in (6, 7)]
    clock = TokenClock()
    expected = model.generate(_question(text, 7), max_new_tokens=1, streamer=clock, **LOGITS).logits[0]
    memory = Timing.of([time * 1e3 for time, _ in from_memory])
    disk, opening = (Timing.of([each[name] * 1e3 for each in from_disk]) for name in ("first token", "opening"))
    best = min(fresh, clock.first_token) * 1e3
    yield {
        "fresh": fresh * 1e3,
        "fresh, stock": clock.first_token * 1e3,
        "from memory": memory,
        "from disk, new process": disk,
        "making the store": opening,
        "memory vs fresh": best / memory.median,
        "disk vs fresh": best / disk.median,
        "with the store's making": best / (disk.median + opening.median),
        "error": disagreement(torch.tensor(from_disk[-1]["logits"]), expected, 1e-3),
    }


def from_the_folder(folder: str, number: int) -> dict[str, Any]:
    model, ids, stores = smollm2(torch.float32), _question(real_text(_DOCUMENT + 10 * _QUESTION), number), []
    opening = seconds(lambda: stores.append(PrefixStore(model, folder=folder)))
    with stores[0] as store:
        time, logits = _first_token(model, ids, store)
    return {"opening": opening, "first token": time, "logits": logits.tolist()}


def while_writing() -> Iterator[Row]:
    """48 tokens of decoding that begin with the write of a prompt of 7,000 tokens, SmolLM2-135M in fp32, ms a step"""
    model, text = smollm2(torch.float32), real_text(_DOCUMENT)
    cache = kvoffload.OffloadedCache(model)
    kvoffload.generate(model, text, cache=cache, max_new_tokens=0)
    times: dict[bool, list[float]] = {False: [], True: []}
    for writes in 3 * [False, True, True, False]:
        with tempfile.TemporaryDirectory() as folder, PrefixStore(model, folder=folder if writes else None) as store:
            with store.lend() as lent:  # As if the store had just read the prompt, which would take far longer.
                lent.take(cache)
            time = seconds(partial(kvoffload.generate, model, text, cache=store, max_new_tokens=48))
            times[writes].append(time / 48 * 1e3)
    without, during = Timing.of(times[False]), Timing.of(times[True])
    yield {"no folder": without, "writing": during, "slower by, %": 100 * (during.median / without.median - 1)}


def lookup() -> Iterator[Row]:
    """Finding the longest prefix of 7,000 tokens among 1,000 stored prompts of that length, ms"""
    model, document = _tiny("full", num_hidden_layers=1), _ids(_DOCUMENT, 0)
    with tempfile.TemporaryDirectory() as folder:
        with PrefixStore(model, folder=folder) as store:
            for number in range(1000):  # Prompts that differ only at their ends take the longest to tell apart.
                kvoffload.generate(model, _asking(document, number), cache=store, max_new_tokens=0)
            store.flush()
            yield {"prompts": "in memory", **_lookups(model, store, document)}
        stores: list[PrefixStore] = []
        opening = seconds(lambda: stores.append(PrefixStore(model, folder=folder)))
        with stores[0] as store:
            yield {"prompts": "on disk", **_lookups(model, store, document), "making the store": opening * 1e3}


def _lookups(model: Any, store: PrefixStore, document: Tensor) -> Row:
    """The time includes all that the store does before prefill: with a hit in memory, sharing its KV."""
    times: list[float] = []

    def timed(fill: Callable[..., int], *query: Any) -> int:
        start = perf_counter()
        parting = fill(*query)
        times.append(perf_counter() - start)
        return parting

    for number in range(1000, 1021):
        with store.lend() as cache:
            cache.supplier = partial(timed, cache.supplier)
            kvoffload.generate(model, _asking(document, number), cache=cache, max_new_tokens=0)
        store.flush()
        if store.stats().computed_tokens > 128:
            raise AssertionError("The document was not found")
    return {"first, with loading": times[0] * 1e3, "lookup": Timing.of(times[1:]).scaled(1e3)}


def ten_documents() -> Iterator[Row]:
    """Ten documents of 4,000 tokens in random order, with memory for three, before and after a restart; tiny models"""
    for kind in _KINDS:
        model, documents = _tiny(kind), [_ids(4000, seed) for seed in range(10)]
        one = _size_of_one(model, documents[0])
        budget, order = {"cpu": 3 * one, "disk": 16 * one}, random.Random(0)
        seen, computed, errors, memory, disk = set(), [], [], [], []
        with tempfile.TemporaryDirectory() as folder:
            for questions in (order.sample(2 * list(range(10)), 20), order.sample(range(10), 10)):
                with PrefixStore(model, budget=budget, folder=folder) as store:
                    for number in questions:
                        ids = _asking(documents[number], len(errors))
                        errors.append(disagreement(_logits(model, ids, store), _logits(model, ids), 1e-3))
                        stats = store.stats()
                        computed += [max(4000 - stats.reused_tokens, 0)] * (number in seen)
                        seen.add(number)
                        store.flush()
                        memory.append(stats.device_bytes["cpu"])
                        disk.append(max(store.stats().disk_bytes, _files(folder)[1]))
        row = {"layers": kind, "most document tokens computed": max(computed), "error": max(errors)}
        yield row | {"of memory budget": max(memory) / budget["cpu"], "of disk budget": max(disk) / budget["disk"]}


def under_load() -> Iterator[Row]:
    """500 requests about ten documents, with memory for three and disk for six; the most held in each half"""
    with tempfile.TemporaryDirectory() as folder:
        yield {"load": "8 threads", **requests(folder, 8, 500, 0)}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as starter:
        start = partial(in_fresh_process, requests, folder, 1, 250, OMP_NUM_THREADS="1")
        yield from ({"load": "one of 2 processes", **row} for row in starter.map(start, (1, 2)))


def requests(folder: str, num_threads: int, count: int, seed: int) -> Row:
    model, documents, process = _tiny("full"), [_ids(500, seed) for seed in range(10)], psutil.Process()
    one = _size_of_one(model, documents[0])

    def ask(number: int) -> tuple[float, ...]:
        ids = _asking(documents[random.Random(number).randrange(10)], number)
        error = disagreement(_logits(model, ids, store), _logits(model, ids), 1e-3)
        return error, process.memory_info().rss / 2**20, _files(folder)[0], process.num_fds(), threading.active_count()

    store = PrefixStore(model, budget={"cpu": 3 * one, "disk": 6 * one}, folder=folder)
    with store, ThreadPoolExecutor(num_threads) as threads:
        errors, *held = zip(*threads.map(ask, range(seed * count, (seed + 1) * count)), strict=True)
    halves = (f"{max(each[: count // 2]):.0f}, {max(each[count // 2 :]):.0f}" for each in held)
    return {"error": max(errors), **dict(zip(("RSS MiB", "files", "descriptors", "threads"), halves, strict=True))}


def _question(text: Tensor, number: int) -> Tensor:
    return torch.cat((text[:, :_DOCUMENT], text[:, _DOCUMENT:].split(_QUESTION, dim=1)[number]), dim=1)


def _first_token(model: Any, ids: Tensor, store: PrefixStore) -> tuple[float, Tensor]:
    """The whole call, so shelving the prompt counts too."""
    outputs = []
    time = seconds(lambda: outputs.append(kvoffload.generate(model, ids, cache=store, max_new_tokens=1, **LOGITS)))
    return time, outputs[0].logits[0]


def _tiny(kind: str, **changes: int) -> Any:
    family, settings = _KINDS[kind]
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **_TINY | settings | changes)).eval()


def _ids(count: int, seed: int) -> Tensor:
    return torch.randint(3, _TINY["vocab_size"], (1, count), generator=torch.Generator().manual_seed(seed))


def _asking(document: Tensor, number: int) -> Tensor:
    return torch.cat((document, _ids(_QUESTION, 100 + number)), dim=1)


def _logits(model: Any, ids: Tensor, store: PrefixStore | None = None) -> Tensor:
    generate = model.generate if store is None else partial(kvoffload.generate, model, cache=store)
    return torch.stack(generate(ids, max_new_tokens=3, **LOGITS).logits)


def _size_of_one(model: Any, document: Tensor) -> int:
    with PrefixStore(model) as store:
        _logits(model, _asking(document, 0), store)
        return store.stats().device_bytes["cpu"]


def _files(folder: str) -> tuple[int, int]:
    """How many there are, and their bytes. Some may go while they are counted."""
    sizes = []
    for path in Path(folder).iterdir():
        with suppress(FileNotFoundError):
            sizes.append(path.stat().st_size)
    return len(sizes), sum(sizes)


SUITES = {
    "store": first_token,
    "store_writing": while_writing,
    "store_lookup": lookup,
    "store_documents": ten_documents,
    "store_load": under_load,
}
