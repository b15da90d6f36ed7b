"""The layout of stored KV, which every tier and kernel shares.

A run of tokens is one contiguous tensor of *records*, `[tokens, rows, kv_heads, width]`. One record is a
head's key followed by its value. Tokens come first so that any range of them is a single dense copy.
"""

import enum
import mmap
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from itertools import chain, repeat
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

SCALE_BYTES = 8
"""An int8 record ends with two fp32 scales."""
BLOCK_BYTES = 4 << 20
"""Copies reach the speed of a link or a disk from a few MB up."""
_MAPPED_BYTES = 8 << 20


class Tier(enum.Enum):
    DEVICE = enum.auto()
    """The layer's compute device, which may be the CPU."""
    HOST = enum.auto()
    """Host memory behind a GPU."""
    DISK = enum.auto()


class OnDisk(Protocol):
    """Where disk records are. The `records` of such a piece are a meta tensor, which gives only shape and place."""

    def map(self, place: Tensor) -> Tensor: ...
    def read_some(self, place: Tensor, entries: list[int]) -> Tensor: ...
    def read_ahead(self, place: Tensor, target: Tensor | None) -> Future[Tensor]: ...


class Piece(NamedTuple):
    """Consecutive tokens of one layer, as attention reads them."""

    records: Tensor
    start: int
    """The position of the first token in the sequence."""
    rows: tuple[int, ...] | None = None
    """The stored row that each batch row reads, where rows share KV. `None` is one stored row each."""
    tier: Tier = Tier.DEVICE
    origin: torch.cuda.Event | None = None
    """For host records, the event of the copy that wrote them, which a reader must wait for."""
    on_disk: OnDisk | None = None

    @property
    def end(self) -> int:
        return self.start + self.records.shape[0]

    def between(self, start: int, end: int) -> "Piece":
        """The tokens of this piece whose positions are in `[start, end)`."""
        start = max(start, self.start)
        records = self.records[start - self.start : max(start, end) - self.start]
        return Piece(records, start, self.rows, self.tier, self.origin, self.on_disk)


def runs_of(pieces: Iterable[Piece], max_bytes: int) -> Iterator[Piece]:
    """`pieces`, cut wherever one is larger than `max_bytes`."""
    return chain.from_iterable(map(_runs, pieces, repeat(max_bytes)))


def _runs(piece: Piece, max_bytes: int) -> list[Piece]:
    records, start, rest = piece.records, piece.start, piece[2:]
    if records.nbytes <= max_bytes:
        return [piece] if records.shape[0] else []
    step = max(1, max_bytes * records.shape[0] // records.nbytes)
    return [Piece(records[at : at + step], start + at, *rest) for at in range(0, records.shape[0], step)]


class Layout(NamedTuple):
    """The shape of one layer's KV, apart from batch and length."""

    heads: int
    key_width: int
    value_width: int
    key_dtype: torch.dtype
    value_dtype: torch.dtype
    value_in_key: bool = False
    """Whether the value is the first part of the key, as in folded latent attention, and so is stored once."""

    @classmethod
    def of(cls, keys: Tensor, values: Tensor) -> "Layout":
        return cls(keys.shape[1], keys.shape[3], values.shape[3], keys.dtype, values.dtype)

    @property
    def folded(self) -> "Layout":
        """The same records, read as latent attention does: both halves are the key, and the first is the value."""
        return Layout(self.heads, self.width, self.key_width, self.dtype, self.dtype, value_in_key=True)

    @property
    def dtype(self) -> torch.dtype:
        """The records' dtype, which holds both keys and values exactly."""
        return torch.promote_types(self.key_dtype, self.value_dtype)

    @property
    def value_offset(self) -> int:
        """Where in a record the value starts. The key starts at 0."""
        return 0 if self.value_in_key else self.key_width

    @property
    def width(self) -> int:
        """The elements of a record, not counting an int8 record's padding and scales."""
        return self.key_width if self.value_in_key else self.key_width + self.value_width

    @property
    def quantized_width(self) -> int:
        """An int8 record is padded to a multiple of 4 bytes, and ends with the key's and the value's fp32 scale."""
        return self.width + -self.width % 4 + SCALE_BYTES

    def halves(self, records: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the keys and the values in the last dimension of `records`."""
        return records.narrow(-1, 0, self.key_width), records.narrow(-1, self.value_offset, self.value_width)

    def split(self, records: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values as `[rows, kv_heads, tokens, width]`: views, unless the records are int8."""
        if records.dtype != torch.int8 and not self.value_in_key:
            keys, values = records.permute(1, 2, 0, 3).split_with_sizes((self.key_width, self.value_width), 3)
            return keys, values
        keys, values = self.halves(records)
        if records.dtype == torch.int8:
            keys, values = (
                torch.mul(half, scale, out=half.new_empty(half.shape, dtype=self.dtype))
                for half, scale in zip((keys, values), _scales(records), strict=True)
            )
        return keys.permute(1, 2, 0, 3), values.permute(1, 2, 0, 3)

    def quantize(self, records: Tensor) -> Tensor:
        quantized = records.new_zeros((*records.shape[:3], self.quantized_width), dtype=torch.int8)
        exact, halves = self.halves(records), self.halves(quantized)
        for which, scale in enumerate(_scales(quantized)):
            which = 0 if self.value_in_key else which  # Such a value has its key's scale.
            largest = exact[which].abs().amax(dim=3, keepdim=True)
            scale.copy_(largest).div_(127).clamp_min_(torch.finfo(scale.dtype).tiny)
            halves[which].copy_((exact[which] / scale).round_())
        return quantized

    def pack(self, keys: Tensor, values: Tensor, out: Tensor | None = None) -> Tensor:
        """Records from keys and values of shape `[rows, kv_heads, tokens, width]`."""
        if out is None:
            rows, heads, tokens, _ = keys.shape
            out = keys.new_empty((tokens, rows, heads, self.width), dtype=self.dtype)
        torch.cat((keys,) if self.value_in_key else (keys, values), dim=3, out=out.permute(1, 2, 0, 3))
        return out


def _scales(quantized: Tensor) -> tuple[Tensor, ...]:
    return quantized[..., -SCALE_BYTES:].view(torch.float32).split(1, dim=3)


def allocate(shape: tuple[int, ...], dtype: torch.dtype, **where: Any) -> Tensor:
    """An empty tensor that can be written in place both inside and outside `inference_mode`."""
    if not torch.is_inference_mode_enabled():
        return torch.empty(shape, dtype=dtype, **where)
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, **where)


def allocate_records(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the CPU, pages of their own, which fill sooner and go back to the system when they are freed."""
    size = torch.Size(shape).numel() * dtype.itemsize
    if device.type != "cpu" or size < _MAPPED_BYTES or sys.platform != "linux":
        return allocate(shape, dtype, device=device)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):  # Fewer page faults and TLB misses, where the kernel has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=dtype).view(shape)


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous host tensor."""
    return tensor.view(-1).view(torch.uint8).numpy().data
