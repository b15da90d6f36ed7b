"""The disk tier: one nameless file, written in place and read ahead of attention by a few threads.

It needs only `seek`, `write`, `truncate` and `mmap`, which every system has. What Linux adds is used if it is there.
"""

import ctypes
import errno
import functools
import mmap
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from device_maps.errors import BudgetError, KVOffloadError
from device_maps.sizes import format_size
from kvoffload.records import Piece, bytes_of
from kvoffload.transfer.host_memory import allocate_host
from kvoffload.transfer.read_ahead import NUM_SLOTS, view_slot

_MADV_HUGEPAGE, _MADV_POPULATE_READ = 14, 22
_TRIM_BYTES = 256 << 10
# Every extent starts at a multiple of this, as the records in it must when they are mapped.
_ALIGNMENT = 16


@functools.cache
def _libc() -> ctypes.CDLL | None:
    with suppress(OSError, TypeError):
        return ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
    return None


class SpillFile:
    """Hands out ranges of one file, and gives their space back to the system when they are dropped.

    Only its owner can read the file, and having no name it vanishes however the process ends.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._process = os.getpid()
        self._size = 0
        self._vacant: list[tuple[int, int]] = []
        self._dropped: deque[tuple[int, int]] = deque()
        self._lock = threading.Lock()  # Forks share a file and may run on different threads.
        self.readers = ThreadPoolExecutor(NUM_SLOTS, thread_name_prefix="kvoffload-disk")

    @property
    def used_bytes(self) -> int:
        with self._locked():
            return self._size - sum(end - start for start, end in self._vacant)

    def fileno(self) -> int:
        if os.getpid() != self._process:  # The parent goes on reusing the file, and its threads and locks are not here.
            raise KVOffloadError(
                f"Part of this cache is in {self.folder}, in a file of the parent process that a forked worker "
                "cannot use. Call save() in the parent, and load() the file into a cache in the worker."
            )
        return self._file.fileno()

    def take(self, size: int) -> "Extent":
        """The first vacant range that is large enough, or else one at the end."""
        size = _aligned(size)
        with self._locked():
            for index, (start, end) in enumerate(self._vacant):
                if end - start >= size:
                    self._vacant[index : index + 1] = [(start + size, end)] * (end - start > size)
                    return Extent(self, start, size)
            self._size += size
            return Extent(self, self._size - size, size)

    def reserve(self, size: int) -> "Extent":
        """A range that the disk's free space and the limit on a file's size are known to allow."""
        extent = self.take(size)
        try:
            with self._locked(), self._writing(size):
                if shutil.disk_usage(self.folder).free < size:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                self._file.truncate(self._size)
                if hasattr(os, "posix_fallocate"):
                    try:
                        os.posix_fallocate(self.fileno(), extent.offset, size)
                    except OSError as error:
                        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # As on ZFS, which cannot reserve.
                            raise
            return extent
        finally:
            del extent  # The error's traceback must not keep the range.

    def write(self, offset: int, data: memoryview) -> None:
        with self._locked(), self._writing(data.nbytes):
            self._file.seek(offset)
            while data:
                data = data[self._file.write(data) :]

    def drop(self, start: int, end: int) -> None:
        """The collector can call this in the middle of any other method, so it never waits for the lock."""
        if start < end and os.getpid() == self._process:
            self._dropped.append((start, end))
            self._free_dropped()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.fileno()  # In a forked process this raises, where the lock may never be released.
        try:
            with self._lock:
                yield
        finally:
            self._free_dropped()

    @contextmanager
    def _writing(self, size: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BudgetError(
                f"Cannot write {format_size(size)} more of KV to {self.folder}: {error.strerror}. Free some space "
                "there, or pass another offload_folder."
            ) from error

    def _free_dropped(self) -> None:
        while self._dropped and self._lock.acquire(blocking=False):
            try:
                while self._dropped:
                    self._free(*self._dropped.popleft())
            finally:
                self._lock.release()

    def _free(self, start: int, end: int) -> None:
        touching = [vacant for vacant in self._vacant if vacant[1] == start or vacant[0] == end]
        self._vacant = [vacant for vacant in self._vacant if vacant not in touching]
        low, high = min([start, *(each[0] for each in touching)]), max([end, *(each[1] for each in touching)])
        # Windows cannot shorten a file that is mapped, and only Linux has holes. The range is then just reused.
        with suppress(OSError, ValueError, AttributeError):
            if high == self._size:
                self._size = low
                self._file.truncate(min(low, self._file.seek(0, os.SEEK_END)))
                return
            self._vacant = sorted([*self._vacant, (low, high)])
            page = mmap.ALLOCATIONGRANULARITY
            start, end = max(start - start % page, low + -low % page), min(end + -end % page, high - high % page)
            if (end := min(end, self._file.seek(0, os.SEEK_END))) > start:
                with mmap.mmap(self._file.fileno(), end - start, offset=start) as pages:
                    pages.madvise(mmap.MADV_REMOVE)


class Extent:
    """A range of the file, which is free again once no segment or read refers to it."""

    def __init__(self, file: SpillFile, offset: int, size: int) -> None:
        self.file, self.offset, self.size = file, offset, size

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.file.drop(self.offset, self.offset + self.size)

    def split(self, size: int) -> "Extent":
        """Gives away its first bytes."""
        size = _aligned(size)
        self.offset, self.size = self.offset + size, self.size - size
        return Extent(self.file, self.offset - size, size)


class Written(NamedTuple):
    """An extent as one write left it. Places in it are given as views of the meta tensor that stands for it."""

    extent: Extent

    def write(self, source: Tensor, place: Tensor) -> "Written":
        self.extent.file.write(self._offset_of(place), bytes_of(source))
        if source.nbytes >= _TRIM_BYTES and (trim := getattr(_libc(), "malloc_trim", None)):
            trim(0)  # Memory is short, and glibc would keep several times the budget in the holes that prefill leaves.
        return Written(self.extent)

    def map(self, place: Tensor) -> Tensor:
        """The records in the page cache, read from the disk by the time this returns."""
        file, offset = self.extent.file, self._offset_of(place)
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        try:
            memory = mmap.mmap(file.fileno(), skipped + place.nbytes, offset=offset - skipped)
            pages = torch.frombuffer(memory, dtype=torch.uint8)
            _read_in(pages)
        except (OSError, ValueError) as error:
            raise KVOffloadError(f"The KV file in {file.folder} cannot be read ({error}). Check the disk.") from error
        return pages[skipped:].view(place.dtype).view(place.shape)

    def read_some(self, place: Tensor, entries: list[int]) -> Tensor:
        """`place[entries]`, for ascending entries. Neighbours are read together, and nothing else is read."""
        file, offset, size = self.extent.file, self._offset_of(place), place[0].nbytes
        target = torch.empty((len(entries), *place.shape[1:]), dtype=place.dtype, device="cpu")
        memory, number = bytes_of(target), file.fileno()
        starts = [at for at, entry in enumerate(entries) if not at or entry != entries[at - 1] + 1]
        for start, end in pairwise([*starts, len(entries)]):
            if not hasattr(os, "preadv"):  # Windows
                target[start:end] = self.map(place[entries[start] : entries[end - 1] + 1])
                continue
            try:
                if os.preadv(number, [part := memory[start * size : end * size]], offset + entries[start] * size) < len(
                    part
                ):
                    raise OSError(errno.EIO, "it is too short")
            except OSError as error:
                raise KVOffloadError(
                    f"The KV file in {file.folder} cannot be read ({error}). Check the disk."
                ) from error
        return target

    def read_ahead(self, place: Tensor, target: Tensor | None) -> Future[Tensor]:
        """Starts mapping the records, and copying them to `target` if there is one."""
        self.extent.file.fileno()  # In a forked process this raises, where no thread would ever answer.
        return self.extent.file.readers.submit(self._read, place, target)

    def _read(self, place: Tensor, target: Tensor | None) -> Tensor:
        if target is None:
            return self.map(place)
        # Unlike torch's copy, this starts no further threads.
        numpy.copyto(numpy.asarray(bytes_of(target)), numpy.asarray(bytes_of(self.map(place))))
        return target

    def _offset_of(self, place: Tensor) -> int:
        return self.extent.offset + int(place.storage_offset()) * place.itemsize


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _read_in(pages: Tensor) -> None:
    if libc := _libc():
        # Huge pages make it read megabytes at a time. Python's own `madvise` would hold the GIL meanwhile.
        address, size = ctypes.c_void_p(pages.data_ptr()), ctypes.c_size_t(pages.nbytes)
        libc.madvise(address, size, _MADV_HUGEPAGE)
        if not libc.madvise(address, size, _MADV_POPULATE_READ):
            return
        if ctypes.get_errno() == errno.EFAULT:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
    pages[:: mmap.PAGESIZE].sum()


class DiskMapper:
    """Maps each run for as long as it has a slot. Where the CPU computes, a copy would cost more than attending."""

    def __init__(self) -> None:
        self._reads: dict[int, Future[Tensor]] = {}

    def resize(self, slot_bytes: int) -> None:
        pass

    def start(self, slot: int, run: Piece, target: Tensor | None = None) -> None:
        assert run.on_disk is not None
        self._reads[slot] = run.on_disk.read_ahead(run.records, target)

    def finish(self, slot: int) -> Tensor:
        return self._reads[slot].result()

    def release(self, slot: int) -> None:
        if not (read := self._reads.pop(slot)).done():
            wait([read])


class DiskReader(DiskMapper):
    """Reads runs into a ring of host slots, from which a GPU can take them."""

    _ring = torch.empty(0, device="cpu")

    def resize(self, slot_bytes: int) -> None:
        self._ring = DiskReader._ring  # The old one goes first.
        self._ring = allocate_host((NUM_SLOTS, slot_bytes), torch.uint8)

    def start(self, slot: int, run: Piece, target: Tensor | None = None) -> None:
        super().start(slot, run, view_slot(self._ring[slot], run))
