"""The layout of stored KV, which every tier and kernel shares.

A run of tokens is one contiguous tensor of *records*, `[tokens, rows, kv_heads, width]`. One record is a
head's key followed by its value. Tokens come first so that any range of them is a single dense copy.
"""

import enum
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Tier(enum.Enum):
    DEVICE = enum.auto()
    """The layer's compute device, which may be the CPU."""
    HOST = enum.auto()
    """Pinned memory behind a GPU."""
    DISK = enum.auto()


class Piece(NamedTuple):
    """Consecutive tokens of one layer, as attention reads them."""

    records: Tensor
    start: int
    """The position of the first token in the sequence."""
    rows: tuple[int, ...] | None = None
    """The stored row that each batch row reads, where rows share KV. `None` is one stored row each."""
    tier: Tier = Tier.DEVICE
    origin: Any = None
    """What a reader needs first: the event of the copy that wrote host records, or the place of disk records."""

    @property
    def end(self) -> int:
        return self.start + self.records.shape[0]

    def between(self, start: int, end: int) -> "Piece":
        """The tokens of this piece whose positions are in `[start, end)`."""
        start = max(start, self.start)
        records = self.records[start - self.start : max(start, end) - self.start]
        return Piece(records, start, self.rows, self.tier, self.origin)


def runs_of(pieces: Iterable[Piece], max_bytes: int) -> Iterator[Piece]:
    """`pieces`, cut wherever one is larger than `max_bytes`."""
    for piece in pieces:
        step = max(1, max_bytes * piece.records.shape[0] // piece.records.nbytes)
        for start in range(piece.start, piece.end, step):
            yield piece.between(start, start + step)


class Layout(NamedTuple):
    """The shape of one layer's KV, apart from batch and length."""

    heads: int
    key_width: int
    value_width: int
    key_dtype: torch.dtype
    value_dtype: torch.dtype

    @classmethod
    def of(cls, keys: Tensor, values: Tensor) -> "Layout":
        return cls(keys.shape[1], keys.shape[3], values.shape[3], keys.dtype, values.dtype)

    @property
    def dtype(self) -> torch.dtype:
        """The records' dtype, which holds both keys and values exactly."""
        return torch.promote_types(self.key_dtype, self.value_dtype)

    def split(self, records: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the keys and the values as `[rows, kv_heads, tokens, width]`."""
        states = records.permute(1, 2, 0, 3)
        return states[..., : self.key_width], states[..., self.key_width :]


def pack(keys: Tensor, values: Tensor, out: Tensor | None = None) -> Tensor:
    """Records from keys and values of shape `[rows, kv_heads, tokens, width]`."""
    if out is None:
        rows, heads, tokens, _ = keys.shape
        width = keys.shape[3] + values.shape[3]
        out = keys.new_empty((tokens, rows, heads, width), dtype=Layout.of(keys, values).dtype)
    return torch.cat((keys.permute(2, 0, 1, 3), values.permute(2, 0, 1, 3)), dim=3, out=out)


def allocate(shape: tuple[int, ...], dtype: torch.dtype, **where: Any) -> Tensor:
    """An empty tensor that can be written in place both inside and outside `inference_mode`."""
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, **where)


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous host tensor."""
    return tensor.view(-1).view(torch.uint8).numpy().data
