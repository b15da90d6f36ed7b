"""A store whose segments hold int8 records, behind a few exact ones for the newest tokens."""

import torch
from torch import Tensor

from kvoffload.records import Layout, Piece, allocate
from kvoffload.store.store import Store
from kvoffload.transfer.link import gather_rows

# Between this many and twice as many of the newest tokens are exact, unless the budget is tiny.
_EXACT_TOKENS = 32
_PARTS_OF_SHARE = 5


class QuantizedStore(Store):
    """New tokens gather in a small exact buffer, and are quantized into the segments when it is full."""

    def clear(self) -> None:
        super().clear()
        self._exact = torch.empty(0)
        self._num_exact = 0

    def record_format(self, layout: Layout) -> tuple[int, torch.dtype]:
        return layout.quantized_width, torch.int8

    def exact_bytes(self, layout: Layout, rows: int, share: int) -> int:
        token_bytes = rows * layout.heads * layout.width * layout.dtype.itemsize
        return 2 * token_bytes * min(_EXACT_TOKENS, max(1, share // (2 * _PARTS_OF_SHARE * token_bytes)))

    @property
    def device_bytes(self) -> int:
        return super().device_bytes + self._exact.nbytes

    def loose_tensors(self) -> list[Tensor]:
        return [self._exact]

    def park(self) -> None:
        self._exact = self._exact.cpu()

    def pieces(self, first: int = 0) -> list[Piece]:
        exact = [self._exact_piece().between(first, self.length)] if self._num_exact else []
        return super().pieces(first) + exact

    def append(self, keys: Tensor, values: Tensor) -> list[Piece]:
        self._admit(keys, values)
        count = keys.shape[2]
        if self._num_exact + count <= self._exact.shape[0]:
            self.layout.pack(keys, values, out=self._exact[self._num_exact : self._num_exact + count])
            self._num_exact += count
            self.length += count
            return self.pieces()
        sealed = super().pieces()
        return [*sealed, self._add_exact(self.layout.pack(keys, values))]

    def extend(self, piece: Piece) -> None:
        if piece.records.dtype != torch.int8:
            self._add_exact(piece.records)
            return
        assert not self._num_exact
        super().extend(piece)

    def truncate(self, length: int) -> None:
        self._num_exact = max(0, self._num_exact - (self.length - length))
        super().truncate(length)

    def select_rows(self, indices: list[int]) -> None:
        capacity = self._exact.shape[0]
        if len(indices) != self.batch_size:
            batch_size, self.batch_size = self.batch_size, len(indices)
            capacity, self.batch_size = self._exact_capacity(), batch_size
        if self._num_exact > capacity:  # Quantized now, while the new rows can still share them.
            self._seal(self._exact_piece(), capacity)
        records = gather_rows(self._exact_piece()._replace(rows=tuple(indices)))
        super().select_rows(indices)
        self._hold_exact(records, capacity)

    def take(self, source: Store) -> None:
        super().take(source)
        if isinstance(source, QuantizedStore) and source.length:
            self._hold_exact(source._exact_piece().records, source._exact.shape[0])

    def place(self, layout: Layout, batch_size: int, device: torch.device) -> None:
        self.clear()
        super().place(layout, batch_size, device)
        shape = (self._exact_capacity(), batch_size, layout.heads, layout.width)
        self.ledger.pool.make_room(device, torch.Size(shape).numel() * layout.dtype.itemsize)
        self._exact = allocate(shape, layout.dtype, device=device)

    def _exact_capacity(self) -> int:
        """For the planned batch, so that the buffer stays within its part of the share when the batch grows."""
        layout, shares = self.layout, self.ledger.shares
        rows = max(self.batch_size, shares.planned_rows)
        token_bytes = rows * layout.heads * layout.width * layout.dtype.itemsize
        return self.exact_bytes(layout, rows, shares.room(self).share) // token_bytes

    def _exact_piece(self) -> Piece:
        return Piece(self._exact[: self._num_exact], self.length - self._num_exact)

    def _hold_exact(self, records: Tensor, capacity: int) -> None:
        if self._exact.shape != (shape := (capacity, *records.shape[1:])):
            self.ledger.pool.make_room(self.device, torch.Size(shape).numel() * records.itemsize)
            self._exact = allocate(shape, records.dtype, device=self.device)
        self._num_exact = records.shape[0]
        self._exact[: self._num_exact].copy_(records)

    def _add_exact(self, records: Tensor) -> Piece:
        """Quantizes all but the newest tokens. Returns the tokens that were exact until now, and `records`."""
        before = self._exact_piece()
        exact = Piece(torch.cat((before.records, records)) if self._num_exact else records, before.start)
        self._seal(exact, self._exact.shape[0])
        return exact

    def _seal(self, exact: Piece, capacity: int) -> None:
        """Quantizes the tokens of `exact`, which are the last ones, but for enough to fill half of `capacity`."""
        num_sealed = max(0, exact.records.shape[0] - capacity // 2)
        length = self.length
        try:
            if num_sealed:
                super().extend(Piece(self.layout.quantize(exact.records[:num_sealed]), exact.start))
        except BaseException:
            super().truncate(exact.start)
            self.length = length
            raise
        self._hold_exact(exact.records[num_sealed:], capacity)
        self.length = exact.end
