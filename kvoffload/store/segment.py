"""One buffer of records and the tokens that it holds."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kvoffload.records import Piece, Tier
from kvoffload.transfer.disk import Written


@dataclass(slots=True, eq=False)
class Segment:
    """One sequence's view of a buffer: the tokens from `start` to `end`, in the buffer's first slots.

    Forks have segments of their own on the same buffer. A slot that one of them reads never changes, and the free
    slots behind go to whichever claims them first, so a chain of forks goes on filling one buffer.
    """

    buffer: Tensor
    """`[capacity, rows, kv_heads, width]`. On disk, a meta tensor that only gives shapes and offsets."""
    start: int
    end: int
    tier: Tier = Tier.DEVICE
    rows: tuple[int, ...] | None = None
    origin: torch.cuda.Event | None = None
    on_disk: Written | None = None
    readers: dict[int, int] = field(default_factory=dict)
    """How far each segment on this buffer reads, by its `id`. They all hold this one dict."""

    def __post_init__(self) -> None:
        self.readers[id(self)] = self.end

    def __del__(self) -> None:
        self.readers.pop(id(self), None)

    @property
    def used(self) -> int:
        return self.end - self.start

    @property
    def spare(self) -> int:
        return self.buffer.shape[0] - self.end + self.start

    @property
    def token_bytes(self) -> int:
        return self.buffer.nbytes // self.buffer.shape[0]

    @property
    def is_shared(self) -> bool:
        return len(self.readers) > 1

    def piece(self, first: int = 0) -> Piece:
        first = max(first, self.start)
        records = self.buffer[first - self.start : self.end - self.start]
        return Piece(records, first, self.rows, self.tier, self.origin, self.on_disk)

    def claim(self, count: int) -> Tensor | None:
        """The slots for `count` more tokens, unless they are lacking or a fork reads them. The caller moves `end`."""
        used = self.end - self.start
        if not 0 <= count <= self.buffer.shape[0] - used:
            return None
        if len(self.readers) > 1:
            # Announced before looking, so of two threads at least one sees the other and backs off.
            self.readers[id(self)] = self.end + count
            if sorted([0, *self.readers.values()])[-2] > self.end:
                self.readers[id(self)] = self.end
                return None
        return self.buffer[used : used + count]

    def cut(self, end: int) -> None:
        self.readers[id(self)] = self.end = min(self.end, end)

    def move_to(self, buffer: Tensor, tier: Tier, origin: torch.cuda.Event | None) -> None:
        """`buffer` is a copy of the present one, which no view may keep alive."""
        self.buffer, self.tier, self.origin = buffer, tier, origin

    def share(self) -> "Segment":
        self.readers[id(self)] = self.end
        return replace(self)

    def select_rows(self, indices: list[int]) -> None:
        rows = tuple(indices if self.rows is None else (self.rows[index] for index in indices))
        self.rows = None if rows == tuple(range(self.buffer.shape[1])) else rows
