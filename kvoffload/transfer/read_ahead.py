"""Keeps a ring of staging slots full with the runs that attention will ask for next."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from typing import Protocol

from torch import Tensor

from kvoffload.records import Piece, runs_of

NUM_SLOTS = 4


def view_slot(memory: Tensor, run: Piece) -> Tensor:
    """The start of a slot's bytes, shaped like the records of `run`."""
    return memory[: run.records.nbytes].view(run.records.dtype).view(run.records.shape)


class Mover(Protocol):
    """Brings runs into `NUM_SLOTS` slots in the background."""

    def resize(self, slot_bytes: int) -> None: ...
    def start(self, slot: int, run: Piece) -> None: ...
    def finish(self, slot: int) -> Tensor: ...
    def release(self, slot: int) -> None: ...


@dataclass
class Traffic:
    bytes: int = 0


class ReadAhead:
    """Hands out runs in order, while a `Mover` brings the next ones into the slots that have been read."""

    def __init__(self, mover: Mover) -> None:
        self.mover = mover
        self.slot_bytes = 0
        self.traffic = Traffic()
        """Counts what is started from now on."""
        self._started: deque[tuple[int, Piece]] = deque()
        self._next_slot = 0

    def resize(self, slot_bytes: int) -> None:
        self.forget()
        self.slot_bytes = 0
        self.mover.resize(slot_bytes)
        self.slot_bytes = slot_bytes

    def forget(self) -> None:
        """Gives up the runs that were started and never asked for."""
        while self._started:
            self.mover.release(self._started.popleft()[0])

    def stream(self, pieces: Iterable[Piece], upcoming: Iterable[Piece]) -> Iterator[Piece]:
        """Starts moving `pieces`, then `upcoming`, and returns the staged runs of `pieces`.

        A staged run is valid until the next one is asked for. `upcoming` is a guess at the next calls'
        pieces: a wrong one costs time, never correctness.
        """
        runs = list(runs_of(pieces, self.slot_bytes))
        wanted = chain(runs, runs_of(upcoming, self.slot_bytes))
        expected = list(islice(wanted, len(self._started)))
        for (_, started), run in zip_longest(self._started, expected):
            # Every write gives its segment a new `origin` or `on_disk`, so with the same one the bytes are the same.
            is_same = run is not None and run.origin is started.origin and run.on_disk is started.on_disk
            is_same = is_same and (run.start, run.rows) == (started.start, started.rows)
            if not is_same or run.records.shape != started.records.shape:
                self.forget()
                wanted = chain(expected, wanted)
                break
        self._fill(wanted)
        return self._staged(len(runs), wanted)

    def _staged(self, num_runs: int, wanted: Iterator[Piece]) -> Iterator[Piece]:
        for _ in range(num_runs):
            slot, run = self._started[0]
            yield Piece(self.mover.finish(slot), run.start, run.rows)
            self.mover.release(self._started.popleft()[0])
            self._fill(wanted)

    def _fill(self, wanted: Iterator[Piece]) -> None:
        for run in islice(wanted, NUM_SLOTS - len(self._started)):
            self.mover.start(self._next_slot, run)
            self._started.append((self._next_slot, run))
            self._next_slot = (self._next_slot + 1) % NUM_SLOTS
            self.traffic.bytes += run.records.nbytes
