"""A store of fixed capacity and fixed addresses, which a CUDA graph can append to without Python."""

import torch
from torch import Tensor

from device_maps import compat
from device_maps.errors import BudgetError
from kvoffload.records import Layout, Piece, allocate
from kvoffload.store.ledger import Ledger
from kvoffload.store.segment import Segment
from kvoffload.store.store import Store
from kvoffload.transfer.link import gather_rows


class FixedStore(Store):
    """One buffer for `capacity` tokens that never moves, and a counter of them on the device."""

    def __init__(self, index: int, ledger: Ledger, capacity: int) -> None:
        self.capacity = capacity
        self.buffer: Tensor | None = None
        """One slot more than the capacity: a replay past the end writes there."""
        self.counter: Tensor | None = None
        """The length as a graph sees it."""
        self.graph_has_run = False
        self.is_captured = False
        """A plain CUDA graph replays unannounced, so from its capture on only the counter knows the length."""
        super().__init__(index, ledger)

    def clear(self) -> None:
        if self.buffer is None:
            super().clear()
        else:
            self.truncate(0)
            self._zero()

    def release(self) -> None:
        self.buffer = self.counter = None
        self.graph_has_run = self.is_captured = False
        super().release()

    @property
    def is_behind(self) -> bool:
        return self.graph_has_run or self.is_captured

    def catch_up(self) -> None:
        if self.counter is None or not self.is_behind:
            return
        self.graph_has_run = False
        counted = int(self.counter)
        self.segments[0].end = self.length = min(counted, self.capacity)
        if counted > self.capacity:
            for holder in self.ledger.shares.stores.values():
                if isinstance(holder, FixedStore) and holder.counter is not None:
                    holder.truncate(self.capacity)
            raise BudgetError(
                f"A compiled step ran {counted - self.capacity} token(s) past max_cache_len={self.capacity}. "
                "They were not stored, and their outputs are wrong. Raise max_cache_len."
            )

    def note_step(self, length: int) -> None:
        """Takes the caller's word that one compiled step made it `length` long, so the counter need not be read."""
        if self.graph_has_run and length == self.length + 1 <= self.capacity:
            self.segments[0].end = self.length = length
            self.graph_has_run = False

    def append(self, keys: Tensor, values: Tensor) -> list[Piece]:
        pieces = super().append(keys, values)
        self._publish_length()
        return pieces

    def extend(self, piece: Piece) -> None:
        super().extend(piece)
        self._publish_length()

    def truncate(self, length: int) -> None:
        if self.segments:
            self.segments[0].end = self.length = length
            self.graph_has_run = False
            self._publish_length()

    def start_at(self, position: int) -> None:
        assert not position  # It has no window.
        self.truncate(0)

    def tidy(self) -> None:
        """The buffer keeps its size."""

    def select_rows(self, indices: list[int]) -> None:
        if self.segments:
            self._refill(self.segments[0].piece()._replace(rows=tuple(indices)), len(indices))

    def take(self, source: Store) -> None:
        self.clear()
        if source.length:
            self.place(source.layout, source.batch_size, source.device)
            self._refill(source.segments[0].piece(), source.batch_size)

    def place(self, layout: Layout, batch_size: int, device: torch.device) -> None:
        if self.buffer is not None and (layout, batch_size, device) == (self.layout, self.batch_size, self.device):
            return  # A captured graph has these addresses.
        self.buffer = self.counter = None
        super().place(layout, batch_size, device)
        self.buffer = self._allocate(self.capacity + 1)
        self._zero()
        self.segments = [Segment(self.buffer, 0, 0)]
        self.counter = allocate((1,), torch.int32, device=device).zero_()
        for tensor in (self.buffer, self.counter):
            compat.mark_static_address(tensor, guard=False)

    def _refill(self, piece: Piece, batch_size: int) -> None:
        records = gather_rows(piece)
        self.place(self.layout, batch_size, self.device)
        self.truncate(0)
        self.extend(Piece(records, 0))

    def _zero(self) -> None:
        """ROCm's kernels cannot read a length, so they see the whole capacity under a mask, and 0 * NaN is NaN."""
        if self.buffer is not None and self.buffer.is_cuda:
            self.buffer.zero_()

    def _publish_length(self) -> None:
        if self.counter is not None:
            self.counter.fill_(self.length)
