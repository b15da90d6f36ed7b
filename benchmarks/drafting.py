"""Drafting from resident KV: the passes that it saves on a real model, and what it gains or costs by the clock.

With the model on a CPU, the offloaded KV is that on disk. A document's KV takes a minute or two to compute, so the
first run saves it under `results/`.
"""

import ftplib
import functools
import inspect
import smtplib
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvoffload
from benchmarks import gpu
from benchmarks.decoding import Decoder
from benchmarks.timing import Timing, interleave, scaled
from benchmarks.workloads import OFFLOADING_PEERS, Row, fill, llama, prompt
from kvoffload import OffloadedCache
from kvoffload.cache.step import Kind, Step
from kvoffload.generation.draft_policy import Costs, time_per_token
from kvoffload.generation.draft_room import DraftRoom
from kvoffload.transfer.disk import Written

GRANITE = "ibm-granite/granite-4.0-350m"
FOLDER = Path("results")
_TOKENS, _TOKEN_BYTES, _NEW_TOKENS = 16_000, 28 * 4 * 128 * 2, 200
_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.9}
_SLOW_DISK = 1e9
# What `granite_16k` gave. A GPU's speed is modelled from the acceptance that this needs with drafts of any length.
TOKENS_A_PASS = 14.4
_VERIFIED_TOKENS = 16

DOCUMENTS = {
    "reference": lambda: "\n\n".join(topics[name] for name in ("compound", "execmodel", "specialnames")),
    "source": lambda: inspect.getsource(smtplib) + inspect.getsource(ftplib),
}


class Question(NamedTuple):
    kind: str
    document: str
    text: str
    is_sampled: bool


# No constant of the library was chosen on these, or on their documents.
QUESTIONS = [
    Question("summary", "reference", "Summarize this document in three paragraphs.", False),
    Question("summary", "source", "Write a detailed summary of what this code does, for a new maintainer.", True),
    Question("question", "reference", "How does the try statement work? Explain each of its clauses.", True),
    Question("question", "source", "How does the login method of SMTP work? Explain it in prose.", False),
    Question("quotation", "reference", 'Quote the section on the "while" statement word for word.', True),
    Question("quotation", "source", "Quote the docstring of the sendmail method word for word.", False),
    Question("code", "reference", "Write a program that uses each compound statement described above.", False),
    Question("code", "source", "Write a script that logs in and sends an email with this module, with comments.", True),
]


class Disk:
    """Counts the bytes that are read from spill files, and holds all reads together to `rate` bytes a second."""

    def __init__(self, rate: float = float("inf")) -> None:
        self.bytes_read, self._rate, self._busy_until, self._lock = 0, rate, 0.0, threading.Lock()

    @contextmanager
    def watching(self) -> Iterator["Disk"]:
        read = Written.map

        def watched(written: Written, place: torch.Tensor) -> torch.Tensor:
            with self._lock:
                self.bytes_read += place.nbytes
                done = self._busy_until = max(self._busy_until, time.perf_counter()) + place.nbytes / self._rate
            records = read(written, place)
            time.sleep(max(done - time.perf_counter(), 0))
            return records

        with mock.patch.object(Written, "map", watched):
            yield self


@functools.lru_cache(maxsize=1)
def granite() -> tuple[Any, Any]:
    return AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16), AutoTokenizer.from_pretrained(GRANITE)


def _inputs(document: str, tokens: int, question: str) -> Any:
    tokenizer = granite()[1]
    text = tokenizer.decode(tokenizer(DOCUMENTS[document]()).input_ids[:tokens])
    chat = [{"role": "user", "content": f"{text}\n\n{question}"}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def _cache_of(document: str, tokens: int) -> OffloadedCache:
    """With the document read, and a budget of an eighth of its KV."""
    model, path = granite()[0], FOLDER / f"granite-{document}.safetensors"
    if not path.exists():
        FOLDER.mkdir(exist_ok=True)
        with kvoffload.ResidentCache(model) as whole:
            kvoffload.generate(model, **_inputs(document, _TOKENS, ""), cache=whole, max_new_tokens=0)
            whole.save(path)
    cache = OffloadedCache(model, budget=tokens * _TOKEN_BYTES // 8, offload_folder=FOLDER).load(path)
    kvoffload.generate(model, **_inputs(document, tokens, ""), cache=cache, max_new_tokens=0)
    return cache


def answer(question: Question, tokens: int, draft: Any, disk: Disk, new_tokens: int = _NEW_TOKENS) -> Row:
    """Counts from the first token on, so that the question's own pass is left out, up to the end of the call."""
    model, marks, steps = granite()[0], [], []

    def mark(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        marks.append((cache.stats().passes, disk.bytes_read, time.perf_counter()) if not marks else None)
        return scores

    def count(module: Any, args: Any) -> None:
        steps.append((cache.sequence.step.kind, args[0].shape[1]))

    inputs = _inputs(question.document, tokens, question.text)
    options = (_SAMPLING if question.is_sampled else {"do_sample": False}) | {"logits_processor": [mark]}
    with _cache_of(question.document, tokens) as cache, disk.watching():
        with model.model.layers[0].register_forward_pre_hook(count):
            torch.manual_seed(0)
            ids = kvoffload.generate(model, **inputs, cache=cache, draft=draft, max_new_tokens=new_tokens, **options)
        (passes, bytes_read, started), ended = marks[0], time.perf_counter()
        new = ids[0, inputs["input_ids"].shape[1] :].tolist()
        runs = [tuple(new[start : start + 8]) for start in range(len(new) - 7)]
        return {
            "tokens": len(new) - 1,
            "passes": cache.stats().passes - passes,
            "draft steps": sum(kind is Kind.DRAFT for kind, _ in steps),
            "verified": sum(length for kind, length in steps if kind is Kind.VERIFY),
            "MB read": (disk.bytes_read - bytes_read) / 1e6,
            "seconds": ended - started,
            "repeated 8-grams": 1 - len(set(runs)) / max(len(runs), 1),
        }


def passes_saved(tokens: int, new_tokens: int) -> Iterator[Row]:
    # Without drafts every step reads the same, but for the answer's own tokens. A short answer errs in their favour.
    plain = answer(QUESTIONS[0], tokens, False, Disk(), new_tokens=4)
    total = dict.fromkeys(("tokens", "passes", "draft steps", "verified", "MB read"), 0)

    def summary(row: Row) -> Row:
        saved = plain["MB read"] / plain["tokens"] / (row["MB read"] / row["tokens"])
        return {name: row[name] for name in total} | {"tokens a pass": row["tokens"] / row["passes"], "x fewer": saved}

    for question in QUESTIONS:
        row = answer(question, tokens, True, Disk(), new_tokens)
        total = {name: total[name] + row[name] for name in total}
        cells = {"prompt": f"{question.kind} of {question.document}", "sampled": question.is_sampled}
        yield cells | summary(row) | {"repeated 8-grams": row["repeated 8-grams"]}
    yield {"prompt": "all"} | summary(total)


def granite_16k() -> Iterator[Row]:
    """granite-4.0-350m on 16,000 tokens with a budget of an eighth of the KV: tokens a pass, and bytes a token"""
    return passes_saved(_TOKENS, _NEW_TOKENS)


def granite_7k() -> Iterator[Row]:
    """The same on the first 7,500 tokens of each document, with answers of half the length"""
    return passes_saved(7500, _NEW_TOKENS // 2)


def slow_disk() -> Iterator[Row]:
    """granite-4.0-350m on 16,000 tokens, by the clock, with disk reads held to 1 GB/s by this benchmark"""
    plain = answer(QUESTIONS[0], _TOKENS, False, Disk(_SLOW_DISK), new_tokens=16)
    rate = plain["tokens"] / plain["seconds"]
    yield {"draft": False, "tokens": plain["tokens"], "tokens/s": rate}
    rows = {question.kind: answer(question, _TOKENS, "auto", Disk(_SLOW_DISK)) for question in QUESTIONS[:3:2]}
    rows["both"] = {name: sum(row[name] for row in rows.values()) for name in ("tokens", "passes", "seconds")}
    for kind, row in rows.items():
        cells = {"draft": "auto", "prompt": kind, "tokens": row["tokens"], "passes": row["passes"]}
        yield cells | {"tokens/s": row["tokens"] / row["seconds"], "speed": row["tokens"] / row["seconds"] / rate}


def failing_drafts() -> Iterator[Row]:
    """Random weights, whose drafts fail, with 128 MiB of KV on a disk at full speed: ms a token over 200"""
    model, tokens = llama(initializer_range=0.2), 8192
    inputs, origin = prompt(model, tokens), OffloadedCache(model, budget="16MiB", offload_folder=FOLDER)
    kvoffload.generate(model, **inputs, cache=origin, max_new_tokens=0)
    passes = {}

    def generate(draft: Any) -> None:
        kvoffload.generate(model, **inputs, cache=(cache := origin.fork()), draft=draft, max_new_tokens=_NEW_TOKENS)
        passes[f"passes of {draft}"] = cache.stats().passes

    timings = interleave({str(draft): functools.partial(generate, draft) for draft in (False, "auto")}, 3)
    median, best, _ = (100 * (ours / plain - 1) for ours, plain in zip(timings["auto"], timings["False"], strict=True))
    yield scaled(timings, 1e3 / _NEW_TOKENS) | {"slower, %": median, "of the best runs, %": best} | passes


def fast_disk() -> Iterator[Row]:
    """granite-4.0-350m on 16,000 tokens with its disk at full speed, where a pass is cheap: ms a token over 200"""
    runs: dict[Any, list[float]] = {False: [], "auto": []}
    for draft in (False, "auto", "auto", False):
        row = answer(QUESTIONS[1], _TOKENS, draft, Disk())
        runs[draft].append(1e3 * row["seconds"] / row["tokens"])
    timings = {str(draft): Timing.of(each) for draft, each in runs.items()}
    yield timings | {"slower, %": 100 * (timings["auto"].median / timings["False"].median - 1)}


def on_a_gpu(scale: gpu.Scale) -> Iterator[Row]:
    """A draft step and a verifying pass with an eighth of the KV as budget, and the speed MODELLED from them"""
    model, link, timings = gpu.model_of(scale), gpu.upload_rate(scale.budget // 4), {}
    yield scale.describe() | {"tokens a pass, assumed": TOKENS_A_PASS}
    budget = scale.budget if scale.is_simulated else 2 * scale.budget
    for decode in ("prefetch", "auto"):
        with fill(OffloadedCache(model, budget=budget, decode=decode), model, scale.tokens) as cache:
            link_limit = link / cache.stats().host_bytes
            draft, verify = _time_steps(model, cache)
        costs = Costs(plain=1 / link_limit, draft=draft.median, verify=verify.median, per_token=0.0)
        timings[decode] = 1 / time_per_token(costs, 1 - 1 / TOKENS_A_PASS)
        cells = {"contender": decode, "draft step, ms": draft.scaled(1e3), "verifying pass, ms": verify.scaled(1e3)}
        yield cells | {"modelled tokens/s": timings[decode], "modelled vs the link": timings[decode] / link_limit}
        gpu.release_memory()
    peer = Decoder(model, functools.partial(OFFLOADING_PEERS["offloaded"], model, 0), scale.tokens, 1, 1)
    step = interleave({"peer": peer}, 3)["peer"]
    faster = timings["auto"] * step.median if isinstance(step, Timing) else step
    yield {"contender": "transformers' offloaded cache", "modelled vs transformers": faster}


def _time_steps(model: Any, cache: OffloadedCache) -> tuple[Timing, Timing]:
    room = DraftRoom(cache)
    room.open()

    def step(kind: Kind, length: int) -> None:
        # New tokens each time, so that the working sets have something to replace.
        ids = torch.randint(model.config.vocab_size, (1, min(length, room.max_draft + 1))).to(model.device)
        with cache.sequence.running(Step(kind, working_sets=room.working_sets)):
            model(ids, cache=cache).logits[0, -1].argmax().item()

    def verify() -> None:
        room.settle()
        step(Kind.VERIFY, _VERIFIED_TOKENS)
        room.length += 1

    verifying = interleave({"verify": verify}, 5)["verify"]
    room.settle()
    drafting = interleave({"draft": functools.partial(step, Kind.DRAFT, 1)}, min(9, room.max_draft - 1))["draft"]
    room.close(refills=False)
    return drafting, verifying


SUITES = {
    "draft_passes": granite_16k,
    "draft_passes_7k": granite_7k,
    "draft_slow_disk": slow_disk,
    "draft_fast_disk": fast_disk,
    "draft_failing": failing_drafts,
}
GPU_SUITES = {"gpu_drafting": on_a_gpu}
