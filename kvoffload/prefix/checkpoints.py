"""Lets sliding and recurrent layers go back to an earlier token, exactly, from copies of what they held there."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from device_maps.errors import BudgetError
from device_maps.placement import UNLIMITED
from kvoffload.cache.sequence import Sequence
from kvoffload.prefix.probe import on_host
from kvoffload.records import BLOCK_BYTES, Piece, Tier, runs_of
from kvoffload.store.parked import Parked
from kvoffload.store.store import Store
from kvoffload.transfer.link import gather_rows, send
from kvoffload.transfer.tensor_file import Entry

MAX_CHECKPOINTS = 6
# A later prompt most often parts from this one in its question, or in a template's last few tokens.
_BEFORE_THE_END = (1024, 192, 96)
# Computing this many tokens again costs less than a checkpoint.
_MIN_GAP = 16
# Checkpoints leave the KV room for this many more tokens, and then look again.
_LOOK_AHEAD = 64


class Checkpoint(NamedTuple):
    """The windows and the recurrent state after `length` tokens."""

    length: int
    earliest: int
    """The least length that it can restore, which is below `length` only until a window has slid."""
    rows: tuple[int, ...]
    """Its row for each row of the batch as that is now."""
    contents: Parked
    is_passing: bool = False
    """Whether it only keeps a finished chunk from an interrupt, and goes when the next is taken."""


def stops(start: int, parting: int, end: int) -> list[int]:
    """Where to take checkpoints while reading from `start` to `end` a prompt that left the last one at `parting`."""
    chosen = [start]
    for position in sorted([parting, *(end - distance for distance in _BEFORE_THE_END)]):
        if position - chosen[-1] >= _MIN_GAP:
            chosen.append(position)
    return chosen[1:]


def least_useful(lengths: list[int]) -> int:
    """The index of the checkpoint whose loss would cost the fewest tokens. The last two are spared if others remain."""
    gaps = [length - before for before, length in zip([0, *lengths], lengths, strict=False)]
    return gaps.index(min(gaps[:-2] or gaps))


class Checkpoints:
    """The checkpoints of one sequence, shortest first. They follow its changes of length and rows.

    They count in the host's budget, but take only the room that the KV leaves. When the KV needs that room, they
    move to disk if there is one, and otherwise go.
    """

    def __init__(self, sequence: Sequence) -> None:
        self._sequence: Sequence = weakref.proxy(sequence)  # It refers to its followers.
        self.held: list[Checkpoint] = []
        self.horizon = UNLIMITED
        """The length past which `make_room` is due."""

    def are_needed(self, length: int) -> bool:
        """Whether a sequence that reaches `length` could not go back without them."""
        windows = [store.window for store in self._sequence.stores if store.window]
        return self._sequence.state is not None or min(windows, default=length + 1) <= length

    def latest_start(self, length: int) -> int:
        """The greatest length up to `length` that `rewind` can reach."""
        if self._sequence.can_rewind(length):
            return length
        return max((min(each.length, length) for each in self.held if each.earliest <= length), default=0)

    def rewind(self, length: int) -> None:
        """Keeps the first `length` tokens, which `latest_start` must have given."""
        if not self._sequence.can_rewind(length):
            self._restore(next(each for each in self.held if each.earliest <= length <= each.length))
        self._sequence.rewind(length)

    def recover(self) -> None:
        """After an interrupt that the sequence could not undo, goes back to the last checkpoint, or to the start."""
        if self.held and self._sequence.is_interrupted:
            self._restore(self.held[-1])
        elif self._sequence.is_interrupted:
            self._sequence.reset()

    def take(self, *, is_passing: bool = False) -> None:
        """Copies what the layers hold now, between two passes."""
        sequence, length = self._sequence, self._sequence.length
        if length - max((each.length for each in self.held if not each.is_passing), default=0) < _MIN_GAP:
            return
        windows = [store for store in sequence.stores if store.window and store.length]
        state = sequence.state.tensors() if sequence.state else {}
        entries = {name: Entry(tuple(tensor.shape), tensor.dtype, [tensor]) for name, tensor in state.items()}
        entries |= {_window_name(store): _window_of(store) for store in windows}
        has_slid = sequence.state is not None or any(store.window_start(length) for store in windows)
        self._hold([each for each in self.held if not each.is_passing])
        self.add(length, length if has_slid else 1, tuple(range(sequence.batch_size)), entries, is_passing)

    def add(
        self, length: int, earliest: int, rows: tuple[int, ...], entries: Mapping[str, Entry], is_passing: bool = False
    ) -> None:
        """Keeps a checkpoint that is later than all the others, if there is room for it."""
        ledger, size = self._sequence.ledger, Parked.size_of(entries)
        if not size:  # The layers that need it are in other processes.
            return
        end, has_disk = max(self._sequence.length, ledger.expected_length) + _LOOK_AHEAD, ledger.pool.folder is not None
        if len(self.held) >= MAX_CHECKPOINTS:
            self._drop_one(length)
        while not (in_memory := ledger.can_park(size, end)) and not has_disk:
            if not self.held:
                return
            self._drop_one(length)
        gpu = next((device for device in ledger.usage().device_bytes if device.type == "cuda"), None)
        with suppress(BudgetError):  # A full disk must not fail a call that has room for its KV.
            contents = Parked(ledger.pool, entries, on_disk=not in_memory, gpu=gpu)
            self._hold([*self.held, Checkpoint(length, earliest, rows, contents, is_passing)])
            self.horizon = min(self.horizon, end) if in_memory else self.horizon

    def make_room(self, length: int, rows: int = 0) -> None:
        """Gives up the host memory that the KV of `length` tokens needs."""
        ledger, end = self._sequence.ledger, length + _LOOK_AHEAD
        while ledger.shares.parked_bytes and not ledger.can_park(0, end, rows):
            in_memory = [each for each in self.held if not each.contents.is_on_disk]
            leaving, moved = in_memory[least_useful([each.length for each in in_memory])], []
            if ledger.pool.folder is not None:
                with suppress(BudgetError):
                    contents = Parked(ledger.pool, leaving.contents.entries(), on_disk=True, gpu=None)
                    moved = [leaving._replace(contents=contents)]
            place = self.held.index(leaving)
            self._hold([*self.held[:place], *moved, *self.held[place + 1 :]])
        self.horizon = end if ledger.shares.parked_bytes else UNLIMITED

    @contextmanager
    def yielding(self) -> Iterator[None]:
        """Around a check of whether KV fits, which must not count the room that checkpoints would give up."""
        self._sequence.ledger.shares.count_parked(0, 0)
        try:
            yield
        finally:
            self._hold(self.held)

    def share(self, source: "Checkpoints") -> None:
        self._hold(source.held)
        self.horizon = 0 if self.held else UNLIMITED

    def truncate(self, length: int) -> None:
        if self.held and self.held[-1].length > length:
            self._hold([each for each in self.held if each.length <= length])

    def select_rows(self, indices: list[int]) -> None:
        self.held = [each._replace(rows=tuple(each.rows[index] for index in indices)) for each in self.held]

    def _hold(self, held: list[Checkpoint]) -> None:
        self.held = held
        sizes = (sum(c.contents.nbytes for c in held if c.contents.is_on_disk == on_disk) for on_disk in (False, True))
        self._sequence.ledger.shares.count_parked(*sizes)

    def _drop_one(self, coming: int) -> None:
        place = min(least_useful([*(each.length for each in self.held), coming]), len(self.held) - 1)
        self._hold(self.held[:place] + self.held[place + 1 :])

    def _restore(self, checkpoint: Checkpoint) -> None:
        sequence, length, rows = self._sequence, checkpoint.length, checkpoint.rows
        tensors = {name: next(iter(entry.parts)) for name, entry in checkpoint.contents.entries().items()}
        with sequence.refilling(length):
            for store in sequence.stores:
                if (records := tensors.pop(_window_name(store), None)) is not None:
                    store.start_at(length - len(records))
                    for run in runs_of([Piece(records, store.length, rows)], BLOCK_BYTES):
                        store.extend(Piece(send(gather_rows(run), store.device), run.start))
            if sequence.state:
                chosen = torch.tensor(rows, device="cpu")
                sequence.state.fill({name: tensor[chosen] for name, tensor in tensors.items()}, length)


def _window_name(store: Store) -> str:
    return f"layers.{store.index}.window"


def _window_of(store: Store) -> Entry:
    def parts() -> Iterator[Tensor]:
        for piece in store.pieces(first):
            yield from [gather_rows(piece)] if piece.tier is Tier.DEVICE else on_host(store, [piece])

    first, layout = store.window_start(store.length), store.layout
    return Entry((store.length - first, store.batch_size, layout.heads, layout.width), layout.dtype, parts())
