"""One buffer of records and the tokens that it holds."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from device_maps.placement import UNLIMITED
from kvoffload.records import Piece, Tier


@dataclass(slots=True, eq=False)
class Segment:
    buffer: Tensor
    """`[capacity, rows, kv_heads, width]`. On disk, a meta tensor that only gives shapes and offsets."""
    start: int
    end: int
    tier: Tier = Tier.DEVICE
    rows: tuple[int, ...] | None = None
    origin: Any = None
    shared_until: int = 0
    """A fork reads the positions before this one, so their slots must never change."""

    @property
    def used(self) -> int:
        return self.end - self.start

    @property
    def spare(self) -> int:
        return self.buffer.shape[0] - self.end + self.start

    @property
    def used_bytes(self) -> int:
        return self.used * self.buffer.stride(0) * self.buffer.itemsize

    @property
    def can_grow(self) -> bool:
        return self.end >= self.shared_until

    @property
    def is_shared(self) -> bool:
        return self.shared_until > self.start

    def piece(self, first: int = 0) -> Piece:
        first = max(first, self.start)
        records = self.buffer[first - self.start : self.end - self.start]
        return Piece(records, first, self.rows, self.tier, self.origin)

    def next_slots(self, count: int) -> Tensor:
        used = self.end - self.start
        return self.buffer[used : used + count]

    def share(self) -> "Segment":
        """A read-only twin. The original may still append behind what the twin sees."""
        self.shared_until = max(self.shared_until, self.end)
        return replace(self, shared_until=UNLIMITED)

    def select_rows(self, indices: list[int]) -> None:
        rows = tuple(indices if self.rows is None else (self.rows[index] for index in indices))
        self.rows = None if rows == tuple(range(self.buffer.shape[1])) else rows
