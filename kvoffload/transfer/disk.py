"""The disk tier: one nameless file, written in place and read ahead of attention by a few threads."""

import os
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
from kvoffload.records import Piece, allocate, bytes_of
from kvoffload.transfer.link import pinned
from kvoffload.transfer.read_ahead import view_slot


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
        return Written(self)

    def read(self, source: Tensor, data: memoryview) -> None:
        if os.preadv(self.file.fileno(), [data], self.offset_of(source)) != len(data):
            raise KVOffloadError(f"The KV file in {self.file.folder} is shorter than what was written to it.")

    def offset_of(self, view: Tensor) -> int:
        return self.offset + int(view.storage_offset()) * view.itemsize


class Written(NamedTuple):
    """The origin of disk records."""

    extent: Extent


class DiskReader:
    """Reads runs into a ring of host slots."""

    def __init__(self, *, pin: bool) -> None:
        self._pin = pin
        self._ring = torch.empty(NUM_SLOTS, 0)
        self._reads: dict[int, Future[None]] = {}
        self._threads = ThreadPoolExecutor(NUM_SLOTS, thread_name_prefix="kvoffload-disk")

    @property
    def slot_bytes(self) -> int:
        return self._ring.shape[1]

    def resize(self, slot_bytes: int) -> None:
        self._ring = (pinned if self._pin else allocate)((NUM_SLOTS, slot_bytes), torch.uint8)

    def start(self, slot: int, run: Piece) -> None:
        data = bytes_of(view_slot(self._ring[slot], run))
        self._reads[slot] = self._threads.submit(run.origin.extent.read, run.records, data)

    def finish(self, slot: int, run: Piece) -> Tensor:
        self._reads[slot].result()
        return view_slot(self._ring[slot], run)

    def release(self, slot: int) -> None:
        wait([self._reads[slot]])
