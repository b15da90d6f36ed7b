"""Which tokens and rows of a prompt each forward pass of prefill computes, in plain integers."""

from collections.abc import Container
from typing import NamedTuple


class Phase(NamedTuple):
    """Up to `end`, rows that are equal so far are computed and stored once."""

    end: int
    leaders: list[int]
    """For each row of the batch, the first row that is equal to it."""

    @property
    def rows(self) -> list[int]:
        return sorted(set(self.leaders))


class Chunk(NamedTuple):
    start: int
    end: int
    phase: Phase


def cut_before(position: int, uncuttable: Container[int]) -> int:
    while position in uncuttable:
        position -= 1
    return max(position, 0)


def split_at(phases: list[Phase], stops: list[int]) -> list[Phase]:
    """The same phases, with one ending at each of `stops`."""
    ends = sorted({*stops, *(phase.end for phase in phases)})
    return [next(phase for phase in phases if phase.end >= end)._replace(end=end) for end in ends]


def schedule(phases: list[Phase], start: int, last_start: int, size: int, uncuttable: Container[int]) -> list[Chunk]:
    """Chunks of about `size` from `start` on. The last is of the last phase, and begins by `last_start`."""
    chunks = []
    for phase in phases:
        while start < phase.end:
            end = start + (phase.end - start - 1) % size + 1  # The short chunk comes first.
            while end in uncuttable:
                end += 1
            end = min(end, phase.end)
            if start < last_start < end < phases[-1].end:
                end = last_start
            elif start >= last_start:
                end = phase.end
            chunks.append(Chunk(start, end, phase))
            start = end
    return chunks
