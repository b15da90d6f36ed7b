"""A model, its cache and a document, answering one question after another."""

import itertools
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import TextStreamer

import kvoffload
from device_maps.sizes import format_size
from kvoffload.cli import text
from kvoffload.cli.text import Message


@dataclass
class Conversation:
    tokenizer: Any
    document: str | None
    raw: bool
    max_new_tokens: int
    temperature: float

    def __post_init__(self) -> None:
        self._messages: list[Message] = []

    def prompt_for(self, question: str) -> list[int]:
        return text.encode(self.tokenizer, [*self._messages, self._message(question)], raw=self.raw)

    def read_document(self, model: Any, cache: Any, path: Path, question: str) -> None:
        """Fills `cache` with what every question has in common, from `path` if it is there already.

        The file ends before the question, so that even a model that cannot roll back can reuse it.
        """
        ids = self.prompt_for(question)[:-1]
        if self.document is not None:
            pairs = zip(self.prompt_for("A"), self.prompt_for("?"), strict=False)
            ids = [first for first, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)][:-1]
        if path.exists():
            cache.load(path)
        inputs = _inputs(model, ids)
        if ids and cache.stats().tokens != len(ids):
            kvoffload.generate(model, **inputs, cache=cache, max_new_tokens=1, do_sample=False, num_beams=1)
            cache.save(path)
            text.note(f"Saved {len(ids):,} tokens to {path}")

    def answer(self, model: Any, cache: Any, question: str, *, is_speaker: bool) -> None:
        ids = self.prompt_for(question)
        sampling = {"do_sample": True, "temperature": self.temperature} if self.temperature else {"do_sample": False}
        printer = _Printer(self.tokenizer, is_speaker)
        output = kvoffload.generate(
            model,
            **_inputs(model, ids),
            cache=cache,
            max_new_tokens=self.max_new_tokens,
            num_beams=1,
            streamer=printer,
            **sampling,
        )
        reply = self.tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)
        self._messages += [self._message(question), {"role": "assistant", "content": reply}]
        if is_speaker:
            text.note(f"\n{printer.figures(len(ids))}\nCache: {cache.stats()}\nPeak memory: {_peak_memory()}")

    def _message(self, question: str) -> Message:
        parts = [question] if self._messages else [self.document, question]
        return {"role": "user", "content": "\n\n".join(filter(None, parts))}


class _Printer(TextStreamer):
    def __init__(self, tokenizer: Any, is_speaker: bool) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._is_speaker = is_speaker
        self._times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self._times.append(time.perf_counter())  # The prompt first, then each token.
        super().put(value)

    def on_finalized_text(self, answer: str, stream_end: bool = False) -> None:
        if self._is_speaker:
            print(text.printable(answer), end="\n" if stream_end else "", flush=True)

    def figures(self, prompt_tokens: int) -> str:
        start, first, last, count = self._times[0], self._times[1], self._times[-1], len(self._times) - 1
        speed = f" at {(count - 1) / (last - first):.1f} tokens/s" if count > 1 else ""
        return (
            f"Prompt: {prompt_tokens:,} tokens in {first - start:.2f} s ({prompt_tokens / (first - start):,.0f} "
            f"tokens/s). Answer: {count:,} tokens{speed}."
        )


def _inputs(model: Any, ids: list[int]) -> dict[str, Any]:
    input_ids = torch.tensor([ids], dtype=torch.long, device="cpu" if model.device.type == "meta" else model.device)
    return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}


def _peak_memory() -> str:
    peaks = {f"cuda:{index}": torch.cuda.max_memory_allocated(index) for index in range(torch.cuda.device_count())}
    if os.name == "nt":
        peaks["process"] = psutil.Process().memory_info().peak_wset  # type: ignore[attr-defined]
    else:
        import resource

        peaks["process"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
    return ", ".join(f"{name} {format_size(size)}" for name, size in peaks.items() if size)
