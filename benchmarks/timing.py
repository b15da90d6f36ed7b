"""Timing that is fair on a noisy machine: contenders take turns, and medians are compared."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Timing(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Timing":
        return cls(statistics.median(seconds), min(seconds), max(seconds))

    def scaled(self, factor: float) -> "Timing":
        return Timing(*(value * factor for value in self))


def interleave(contenders: dict[str, Callable[[], object]], repeats: int) -> dict[str, Timing]:
    """Runs each contender once to warm up, then `repeats` times in turn. The timings are in seconds."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats + 1):
        for name, contender in contenders.items():
            start = time.perf_counter()
            contender()
            seconds[name].append(time.perf_counter() - start)
    return {name: Timing.of(runs[1:]) for name, runs in seconds.items()}
