"""A store whose segments hold int8 records, behind a few exact ones for the newest tokens."""

import torch
from torch import Tensor

from kvoffload.records import Layout, Piece, allocate, pack
from kvoffload.store.store import Store
from kvoffload.transfer.link import gather_rows

# Between this many and twice as many of the newest tokens are exact, unless the budget is tiny.
_EXACT_TOKENS = 32


class QuantizedStore(Store):
    def clear(self) -> None:
        super().clear()
        self._exact = torch.empty(0)
        self._num_exact = 0

    @property
    def record_shape(self) -> tuple[int, int, int]:
        return self.batch_size, self.layout.heads, self.layout.quantized_width

    @property
    def record_dtype(self) -> torch.dtype:
        return torch.int8

    @property
    def device_bytes(self) -> int:
        return super().device_bytes + self._exact.nbytes

    def pieces(self, first: int = 0) -> list[Piece]:
        exact = [self._exact_piece().between(first, self.length)] if self._num_exact else []
        return super().pieces(first) + exact

    def append(self, keys: Tensor, values: Tensor) -> list[Piece]:
        self._admit(keys, values)
        count = keys.shape[2]
        if self._num_exact + count <= self._exact.shape[0]:
            pack(keys, values, out=self._exact[self._num_exact : self._num_exact + count])
            self._num_exact += count
            self.length += count
            return self.pieces()
        sealed = super().pieces()
        return [*sealed, self._add_exact(pack(keys, values))]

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
        records = gather_rows(self._exact_piece()._replace(rows=tuple(indices)))
        super().select_rows(indices)
        self._hold_exact(records, self._exact.shape[0])

    def take(self, source: Store) -> None:
        super().take(source)
        if isinstance(source, QuantizedStore) and source.length:
            self._hold_exact(source._exact_piece().records, source._exact.shape[0])

    def place(self, layout: Layout, batch_size: int, device: torch.device) -> None:
        self.clear()
        super().place(layout, batch_size, device)
        # An exact token takes up to four times the bytes, and they should be a small part of the share.
        count = min(_EXACT_TOKENS, max(1, self.ledger.room(self).resident // 32))
        width = layout.key_width + layout.value_width
        self._exact = allocate((2 * count, batch_size, layout.heads, width), layout.dtype, device=device)

    def _exact_piece(self) -> Piece:
        return Piece(self._exact[: self._num_exact], self.length - self._num_exact)

    def _hold_exact(self, records: Tensor, capacity: int) -> None:
        if self._exact.shape != (shape := (capacity, *records.shape[1:])):
            self._exact = allocate(shape, records.dtype, device=self.device)
        self._num_exact = records.shape[0]
        self._exact[: self._num_exact].copy_(records)

    def _add_exact(self, records: Tensor) -> Piece:
        """Quantizes all but the newest tokens. Returns the tokens that were exact until now, and `records`."""
        before = self._exact_piece()
        exact = Piece(torch.cat((before.records, records)) if self._num_exact else records, before.start)
        num_sealed = max(0, exact.records.shape[0] - self._exact.shape[0] // 2)
        length = self.length
        try:
            if num_sealed:
                super().extend(Piece(self.layout.quantize(exact.records[:num_sealed]), exact.start))
        except BaseException:
            super().truncate(exact.start)
            self.length = length
            raise
        self._hold_exact(exact.records[num_sealed:], self._exact.shape[0])
        self.length = exact.end
        return exact
