"""Prints an answer as it is made, and the figures of it."""

import os
import sys
import time
from typing import NamedTuple

import psutil
import torch
from transformers import PreTrainedTokenizerBase, TextStreamer

from device_maps.sizes import format_size
from kvoffload import OffloadedCache
from kvoffload.cli import text
from kvoffload.hf.stats import Stats


class Work(NamedTuple):
    """What was spent on a prompt before its answer began."""

    tokens: int = 0
    seconds: float = 0.0

    def figures(self, prompt_tokens: int) -> str:
        reused = prompt_tokens - self.tokens
        return f"Prompt: {reused:,} tokens reused, {self.tokens:,} computed in {self.seconds:.2f} s."


class Printer(TextStreamer):
    """Streams an answer to stdout, and keeps its tokens and their times, also when it is cut short."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, is_speaker: bool) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._is_speaker = is_speaker
        self._times = [time.perf_counter()]
        self.ids: list[int] = []

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self._times.append(time.perf_counter())
            self.ids += value.flatten().tolist()
        super().put(value)

    def on_finalized_text(self, answer: str, stream_end: bool = False) -> None:
        if self._is_speaker:
            print(text.printable(answer), end="\n" if stream_end else "", flush=True)

    def figures(self, cache: OffloadedCache, prompt_tokens: int, earlier: Work, most_tokens: int) -> str:
        stats, count = cache.stats(), len(self.ids)
        start, first, last = self._times[0], self._times[1], self._times[-1]
        computed = min(prompt_tokens, prompt_tokens - stats.reused_tokens + earlier.tokens)
        work = Work(computed, earlier.seconds + first - start)
        speed = f" at {(count - 1) / (last - first):.1f} tokens/s" if last > first else ""
        cut = ", cut off by --max-new-tokens" if count == most_tokens else ""
        held = {**stats.device_bytes, "host": stats.host_bytes, "disk": stats.disk_bytes}
        return (
            f"{work.figures(prompt_tokens)} Answer: {count:,} tokens{speed}{passes(stats)}{cut}. "
            f"Cache: {_sizes(held)}. Peak memory: {_sizes(_peaks())}."
        )


def passes(stats: Stats) -> str:
    """Shows what drafting gains, where any KV is offloaded."""
    return f", {stats.passes:,} passes over offloaded KV" if stats.passes else ""


def _sizes(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items())


def _peaks() -> dict[str, int]:
    peaks = {f"cuda:{index}": torch.cuda.max_memory_allocated(index) for index in range(torch.cuda.device_count())}
    if os.name == "nt":
        peaks["process"] = psutil.Process().memory_info().peak_wset  # type: ignore[attr-defined]
    else:
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        peaks["process"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return {name: size for name, size in peaks.items() if size}
