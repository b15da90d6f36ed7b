"""Timing that is fair on a noisy machine: contenders take turns, and medians are compared."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

OUT_OF_MEMORY = "out of memory"


class Timing(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Timing":
        return cls(statistics.median(seconds), min(seconds), max(seconds))

    def scaled(self, factor: float) -> "Timing":
        return Timing(*(value * factor for value in self))


def seconds(function: Callable[[], object]) -> float:
    _wait_for_gpu()
    start = time.perf_counter()
    function()
    _wait_for_gpu()
    return time.perf_counter() - start


def interleave(contenders: dict[str, Callable[[], object]], repeats: int, *, warm_up: bool = True) -> dict[str, Any]:
    """Runs the contenders in turn, `repeats` times. Each gets a `Timing` in seconds, or `OUT_OF_MEMORY`."""
    runs: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(repeats + warm_up):
        # Whoever runs after a contender with a large footprint finds cold caches, so the order alternates.
        for name in list(runs)[:: -1 if turn % 2 else 1]:
            try:
                runs[name].append(seconds(contenders[name]))
            except torch.OutOfMemoryError:
                del runs[name]
    return {name: Timing.of(runs[name][warm_up:]) if name in runs else OUT_OF_MEMORY for name in contenders}


def scaled(timings: dict[str, Any], factor: float) -> dict[str, Any]:
    return {name: timing.scaled(factor) if isinstance(timing, Timing) else timing for name, timing in timings.items()}


def speedup(timings: dict[str, Any], ours: str, *peers: str) -> float | None:
    """Over the fastest of `peers` that ran."""
    medians = [timings[peer].median for peer in peers if isinstance(timings[peer], Timing)]
    return min(medians) / timings[ours].median if medians and isinstance(timings[ours], Timing) else None


def _wait_for_gpu() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


class TokenClock:
    """A streamer that notes when `generate` hands it the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is buffered."""

    @property
    def first_token(self) -> float:
        return self.times[1] - self.times[0]

    @property
    def per_token(self) -> float:
        return (self.times[-1] - self.times[1]) / (len(self.times) - 2)
