"""Safetensors files that are written and read a part at a time, atomically and with a checksum.

The safetensors library needs every tensor in memory to write a file, and maps the whole file to read it.
"""

import json
import mmap
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import torch
from torch import Tensor

from device_maps.errors import KVOffloadError
from kvoffload.records import bytes_of

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_CHECKSUM_BYTES = 4
_PART_BYTES = 1 << 20
_ALIGNMENT = 64  # A cache line, for data that is read where it is mapped.
_MAX_HEADER_BYTES = 100_000_000


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: Iterable[Tensor]
    """Host tensors that make up the whole along its first dimension. Each is written before the next is asked for."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Entry":
        # A copy, since torch calls a tensor of one element contiguous whatever its strides.
        return cls(
            tuple(tensor.shape),
            tensor.dtype,
            [torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)],
        )


def _header(entries: dict[str, Entry], metadata: dict[str, str]) -> tuple[bytes, int]:
    """The header, and the size of the data that follows it."""
    header: dict[str, object] = {"__metadata__": metadata}
    size = 0
    for name, (shape, dtype, _) in {
        **entries,
        "checksum": Entry((_CHECKSUM_BYTES,), torch.uint8, ()),
    }.items():
        start, size = size, size + torch.Size(shape).numel() * dtype.itemsize
        header[name] = {"dtype": _NAMES[dtype], "shape": shape, "data_offsets": (start, size)}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-(8 + len(encoded)) % _ALIGNMENT)
    return len(encoded).to_bytes(8, "little") + encoded, size


def size_of(entries: dict[str, Entry], metadata: dict[str, str]) -> int:
    """Of the file that `write` would write."""
    header, size = _header(entries, metadata)
    return len(header) + size


def write(path: Path, entries: dict[str, Entry], metadata: dict[str, str], *, in_background: bool = False) -> None:
    """Replaces `path` once the new file is complete and on the disk. Only its owner can read it.

    In the background it starts no threads: they would slow the model, and none can start while Python exits.
    """

    def contents() -> Iterator[bytes | memoryview]:
        yield _header(entries, metadata)[0]
        for entry in entries.values():
            yield from (bytes_of(part.contiguous()) for part in entry.parts if part.numel())

    try:
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".partial")
        try:
            with open(descriptor, "wb") as file:
                file.writelines(contents())
                file.flush()
                file.write(_checksum(descriptor, file.tell(), in_background))
                file.flush()
                os.fsync(descriptor)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)
    except OSError as error:
        raise KVOffloadError(f"Cannot save to {path}: {error.strerror}. Any earlier file there is intact.") from error


def _checksum(descriptor: int, size: int, in_this_thread: bool = False) -> bytes:
    """The CRC-32 of the CRC-32s of each MiB, which threads can compute at the speed of a fast disk."""

    def of_part(start: int) -> bytes:
        # Mapped, since Windows has no read that takes an offset.
        with mmap.mmap(descriptor, min(_PART_BYTES, size - start), access=mmap.ACCESS_READ, offset=start) as part:
            return zlib.crc32(part).to_bytes(4, "little")

    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as threads:
        starts = range(0, size, _PART_BYTES)
        parts = map(of_part, starts) if in_this_thread or len(starts) == 1 else threads.map(of_part, starts)
        return zlib.crc32(b"".join(parts)).to_bytes(4, "little")


class Tensors(Protocol):
    """What is read of a `TensorFile`, or of several that stand for one."""

    metadata: dict[str, str]

    def __contains__(self, name: str) -> bool: ...
    def __iter__(self) -> Iterator[str]: ...
    def describe(self, name: str) -> Tensor: ...
    def read(self, name: str, start: int = 0, end: int | None = None) -> Tensor: ...
    def views(self, name: str) -> Iterator[Tensor]:
        """Runs at the start of the entry that are mapped, and so can be used without being read."""


class Stamp(NamedTuple):
    """Tells whether a file is still as it was."""

    path: str
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> "Stamp":
        return cls(path, status.st_ino, status.st_size, status.st_mtime_ns)

    def is_current(self) -> bool:
        try:
            return self == Stamp.of(self.path, os.stat(self.path))
        except OSError:
            return False


class TensorFile:
    """An open file's header, from which entries are read one at a time."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.stamp = Stamp.of(file.name, os.fstat(file.fileno()))
        self._size = self.stamp.size
        self._pages: Tensor | None = None
        header_bytes = int.from_bytes(file.read(8), "little")
        self._data_start = 8 + header_bytes
        try:
            self._header = json.loads(file.read(min(header_bytes, _MAX_HEADER_BYTES)))
            self.metadata: dict[str, str] = dict(self._header.pop("__metadata__", {}))
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise KVOffloadError(
                f"{file.name} is not a saved cache, or is truncated or damaged: it has no safetensors header."
            ) from error

    def __contains__(self, name: str) -> bool:
        return name in self._header

    def __iter__(self) -> Iterator[str]:
        return iter(self._header)

    def verify(self) -> None:
        """Checks every byte, the header's included, so that nothing after this needs to doubt the file."""
        self._file.seek(end := self._size - _CHECKSUM_BYTES)
        if self._file.read() != _checksum(self._file.fileno(), end):
            raise KVOffloadError(f"{self._file.name} is truncated or damaged: its checksum is wrong. Save it again.")

    def map(self) -> None:
        """From now on `views` gives the page cache itself, which is good only while `stamp` is current."""
        self._pages = torch.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8)

    def views(self, name: str) -> Iterator[Tensor]:
        like, offset = self.describe(name), self._data_start + self._header[name]["data_offsets"][0]
        if self._pages is not None and not offset % (_ALIGNMENT // 4):
            yield self._pages[offset : offset + like.nbytes].view(like.dtype).view(like.shape)

    def describe(self, name: str) -> Tensor:
        """A meta tensor of the entry's shape and dtype."""
        entry = self._header[name]
        return torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta")

    def read(self, name: str, start: int = 0, end: int | None = None) -> Tensor:
        """The entry, or a range of its first dimension."""
        wanted = self.describe(name)[start:end]
        offset = self._header[name]["data_offsets"][0] + int(wanted.storage_offset()) * wanted.itemsize
        tensor = torch.empty_like(wanted, device="cpu")
        self._file.seek(self._data_start + offset)
        if self._file.readinto(bytes_of(tensor)) != tensor.nbytes:  # type: ignore[attr-defined]
            raise KVOffloadError(f"{self._file.name} was truncated while it was being read.")
        return tensor
