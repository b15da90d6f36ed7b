"""The disk tier: one nameless file, written in place and read ahead of attention by a few threads."""

import ctypes
import errno
import functools
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from device_maps.errors import BudgetError, KVOffloadError
from device_maps.placement import NUM_SLOTS
from device_maps.sizes import format_size
from kvoffload.records import Piece, bytes_of
from kvoffload.transfer.link import pinned
from kvoffload.transfer.read_ahead import view_slot

_MADV_POPULATE_READ = 22
_TRIM_BYTES = 256 << 10
_libc = functools.cache(lambda: ctypes.CDLL(None, use_errno=True))


class SpillFile:
    """Only its owner can read it, and having no name it vanishes however the process ends."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._size = 0
        self._vacant: dict[int, list[int]] = defaultdict(list)
        self._lock = threading.Lock()  # Forks share a file and may run on different threads.

    def reserve(self, size: int) -> "Extent":
        with self._lock:
            vacant = self._vacant[size]
            if not vacant:
                vacant.append(self._size)
                self._size += size
            extent = Extent(self, vacant.pop())
        weakref.finalize(extent, vacant.append, extent.offset)
        return extent

    def fileno(self) -> int:
        return self._file.fileno()


class Extent:
    """A range of the file, which is reused once no segment or read refers to it."""

    def __init__(self, file: SpillFile, offset: int) -> None:
        self.file = file
        self.offset = offset

    def write(self, source: Tensor, target: Tensor) -> "Written":
        """Writes host records to the place of `target`, a view of the meta tensor that stands for the extent."""
        data, offset = bytes_of(source), self.offset_of(target)
        try:
            while data:
                written = os.pwrite(self.file.fileno(), data, offset)
                data, offset = data[written:], offset + written
        except OSError as error:
            raise BudgetError(
                f"Cannot write {format_size(source.nbytes)} more of KV to {self.file.folder}: "
                f"{error.strerror}. Free some space there, or pass another offload_folder."
            ) from error
        if source.nbytes >= _TRIM_BYTES and hasattr(_libc(), "malloc_trim"):
            # Memory is short, and glibc would keep several times the budget in the holes that prefill leaves.
            _libc().malloc_trim(0)
        return Written(self)

    def read(self, source: Tensor, target: Tensor) -> Tensor:
        if os.preadv(self.file.fileno(), [bytes_of(target)], self.offset_of(source)) != target.nbytes:
            raise KVOffloadError(f"The KV file in {self.file.folder} is shorter than what was written to it.")
        return target

    def map(self, source: Tensor) -> Tensor:
        """The records in the page cache, read from the disk by the time this returns."""
        offset = self.offset_of(source)
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        memory = mmap.mmap(self.file.fileno(), skipped + source.nbytes, offset=offset - skipped)
        pages = torch.frombuffer(memory, dtype=torch.uint8)
        # Huge pages make it read megabytes at a time. Python's own `madvise` would hold the GIL meanwhile.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_POPULATE_READ) if sys.platform == "linux" else ():
            failed = _libc().madvise(ctypes.c_void_p(pages.data_ptr()), ctypes.c_size_t(pages.nbytes), advice)
            if failed and ctypes.get_errno() == errno.EFAULT:
                raise KVOffloadError(f"The KV file in {self.file.folder} cannot be read. Check the disk.")
        return pages[skipped:].view(source.dtype).view(source.shape)

    def offset_of(self, view: Tensor) -> int:
        return self.offset + int(view.storage_offset()) * view.itemsize


class Written(NamedTuple):
    """The origin of disk records."""

    extent: Extent


class DiskReader:
    """Reads runs into a ring of pinned slots, from which a GPU can take them."""

    def __init__(self) -> None:
        self.slot_bytes = 0
        self._ring = torch.empty(0)
        self._reads: dict[int, Future[Tensor]] = {}
        self._threads = ThreadPoolExecutor(NUM_SLOTS, thread_name_prefix="kvoffload-disk")

    def resize(self, slot_bytes: int) -> None:
        self._ring = pinned((NUM_SLOTS, slot_bytes), torch.uint8)
        self.slot_bytes = slot_bytes

    def start(self, slot: int, run: Piece) -> None:
        self._reads[slot] = self._threads.submit(run.origin.extent.read, run.records, view_slot(self._ring[slot], run))

    def finish(self, slot: int, run: Piece) -> Tensor:
        return self._reads[slot].result()

    def release(self, slot: int) -> None:
        wait([self._reads.pop(slot)])


class DiskMapper(DiskReader):
    """Maps each run for as long as it has a slot. Where the CPU computes, a copy would cost more than attending."""

    def resize(self, slot_bytes: int) -> None:
        self.slot_bytes = slot_bytes

    def start(self, slot: int, run: Piece) -> None:
        self._reads[slot] = self._threads.submit(run.origin.extent.map, run.records)
