"""Keeps a ring of staging slots full with the runs that attention will ask for next."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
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
    def finish(self, slot: int, run: Piece) -> Tensor: ...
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
        self._started: deque[Piece] = deque()
        self._first_slot = 0

    def resize(self, slot_bytes: int) -> None:
        self.forget()
        self.slot_bytes = 0
        self.mover.resize(slot_bytes)
        self.slot_bytes = slot_bytes

    def forget(self) -> None:
        """Gives up the runs that were started and never asked for."""
        while self._started:
            self._release_first()

    def stream(self, pieces: Iterable[Piece], upcoming: Iterable[Piece]) -> Iterator[Piece]:
        """Starts moving `pieces`, then `upcoming`, and returns the staged runs of `pieces`.

        A staged run is valid until the next one is asked for. `upcoming` is a guess at the next calls'
        pieces: a wrong one costs time, never correctness.
        """
        runs = list(runs_of(pieces, self.slot_bytes))
        wanted = chain(runs, runs_of(upcoming, self.slot_bytes))
        expected = list(islice(wanted, len(self._started)))
        if list(map(_identity, expected)) != list(map(_identity, self._started)):
            self.forget()
            wanted = chain(expected, wanted)
        self._fill(wanted)
        return self._staged(len(runs), wanted)

    def _staged(self, num_runs: int, wanted: Iterator[Piece]) -> Iterator[Piece]:
        for _ in range(num_runs):
            run = self._started[0]
            yield Piece(self.mover.finish(self._first_slot, run), run.start, run.rows)
            self._release_first()
            self._fill(wanted)

    def _fill(self, wanted: Iterator[Piece]) -> None:
        for run in islice(wanted, NUM_SLOTS - len(self._started)):
            self.mover.start((self._first_slot + len(self._started)) % NUM_SLOTS, run)
            self._started.append(run)
            self.traffic.bytes += run.records.nbytes

    def _release_first(self) -> None:
        self.mover.release(self._first_slot)
        self._started.popleft()
        self._first_slot = (self._first_slot + 1) % NUM_SLOTS


def _identity(run: Piece) -> tuple[object, ...]:
    # Every write gives its segment a new `origin` or `on_disk`, so equal identities mean equal bytes.
    return id(run.origin or run.on_disk), run.start, run.records.shape[0], run.rows
