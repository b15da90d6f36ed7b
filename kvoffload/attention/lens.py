"""Stored records as attention is to see them, where that is not how they were stored."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kvoffload.records import Layout, Piece
from kvoffload.transfer.link import gather_rows

Expand = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
_DEQUANTIZED_TOKENS = 4096


class Lens(NamedTuple):
    """Latent attention's records are read as one head's keys, or else expanded to all heads a run at a time."""

    layout: Layout
    """What attention sees."""
    expand: Expand | None = None
    """From the stored halves of a run to its keys and values."""
    run_tokens: int = _DEQUANTIZED_TOKENS

    def converts(self, piece: Piece) -> bool:
        # The halves of an int8 record have a scale each, so they cannot be read as one key.
        return self.expand is not None or piece.records.dtype == torch.int8

    def runs(self, piece: Piece, stored: Layout, position: int) -> Iterator[Piece]:
        """`piece` as records of `layout`. The step's own tokens, from `position` on, stay together."""
        if not self.converts(piece):
            yield piece
            return
        end = max(piece.start, min(position, piece.end))
        for start in range(piece.start, end, self.run_tokens):
            yield self._converted(piece.between(start, min(start + self.run_tokens, end)), stored)
        if end < piece.end:
            yield self._converted(piece.between(end, piece.end), stored)

    def _converted(self, run: Piece, stored: Layout) -> Piece:
        if self.expand is None:
            return Piece(stored.pack(*stored.split(run.records)), run.start, run.rows)
        return Piece(self.layout.pack(*self.expand(*stored.split(gather_rows(run)))), run.start)
