"""The layout of stored KV, which every tier and kernel shares.

A run of tokens is one contiguous tensor of *records*, `[tokens, rows, kv_heads, width]`. One record is a
head's key followed by its value. Tokens come first so that any range of them is a single dense copy.
"""

from typing import NamedTuple

from torch import Tensor


class Piece(NamedTuple):
    """Consecutive tokens of one layer, as attention reads them."""

    records: Tensor
    start: int
    """The position of the first token in the sequence."""
    rows: tuple[int, ...] | None = None
    """The stored row that each batch row reads, where rows share KV. `None` is one stored row each."""
