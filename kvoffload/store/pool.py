"""The memory behind the compute devices, which several sequences can share."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from kvoffload.store.segment import Segment
from kvoffload.transfer.disk import DiskMapper, DiskReader, Extent, SpillFile
from kvoffload.transfer.link import Link
from kvoffload.transfer.read_ahead import Mover, ReadAhead

CPU = torch.device("cpu")


class Keeper(Protocol):
    """Holds idle sequences within the budget of the running one, and so is asked before each allocation."""

    def idle_bytes(self, place: torch.device) -> int: ...
    def make_room(self, place: torch.device, size: int) -> None: ...
    def make_room_everywhere(self) -> None: ...
    def demote_for_all(self, segment: Segment) -> None: ...
    def spilling(self, size: int) -> AbstractContextManager[None]: ...


class Staging:
    """The rings through which one thread reads offloaded KV.

    A thread attends to one layer of one sequence at a time, so all the sequences that it runs can use the same
    rings without a lock.
    """

    def __init__(self) -> None:
        self.thread = os.getpid(), threading.get_ident()
        self.rings: dict[tuple[torch.device, bool], ReadAhead] = {}
        """By the device of the slots, and by whether the CPU computes the layer that they serve."""
        self._links: list[Link] = []

    def add_ring(self, device: torch.device, cpu_computes: bool) -> ReadAhead:
        if device != CPU:
            self._links.append(Link(device))
        mover: Mover = self._links[-1] if device != CPU else DiskMapper() if cpu_computes else DiskReader()
        return self.rings.setdefault((device, cpu_computes), ReadAhead(mover))

    def settle(self) -> None:
        """Waits out the reads that were started and never asked for. Another thread's rings are left to it."""
        if self.thread == (os.getpid(), threading.get_ident()):
            for ring in self.rings.values():
                ring.forget()
        for link in list(self._links):
            link.wait_for_uploads()


class Pool:
    """What a cache and its forks have in common: the streams to the host, staging, and one spill file.

    It holds no KV itself. A buffer or a range of the file goes back to the system when the last segment that
    reads it is dropped, and a thread's staging when the last ledger lets go of it. Any thread may use a pool.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self.process = os.getpid()
        self.keeper: Callable[[], Keeper | None] = lambda: None
        """A weak reference, since the keeper's sequences refer to the pool."""
        self._files: WeakValueDictionary[int, SpillFile] = WeakValueDictionary()
        if folder is not None:
            SpillFile(folder)  # A folder that cannot be written to is refused before any work is done.
        self._links: dict[torch.device, Link] = {}
        self._downloading = threading.Lock()
        self._staging: WeakValueDictionary[tuple[int, int], Staging] = WeakValueDictionary()

    @property
    def file(self) -> SpillFile:
        """The spill file, which is open while it holds something. A forked process opens one of its own."""
        assert self.folder is not None
        return self._files.get(os.getpid()) or self._files.setdefault(os.getpid(), SpillFile(self.folder))

    def make_room(self, device: torch.device, size: int) -> None:
        """Before `size` bytes are allocated there."""
        if (keeper := self.keeper()) is not None:
            keeper.make_room(device, size)

    def extent(self, size: int, *, reserves: bool = False) -> Extent:
        """A range of the spill file. If it `reserves`, the disk is known to have the room."""
        with keeper.spilling(size) if (keeper := self.keeper()) is not None else nullcontext():
            return self.file.reserve(size) if reserves else self.file.take(size)

    def spilled_bytes(self) -> int:
        file = self._files.get(os.getpid())
        return 0 if file is None else file.used_bytes

    def link(self, device: torch.device) -> Link:
        return self._links.get(device) or self._links.setdefault(device, Link(device))

    def download(self, source: Tensor, target: Tensor) -> torch.cuda.Event:
        """All downloads from a GPU go in order through one link, so a slab's last one vouches for the others."""
        with self._downloading:  # The link's relay to pageable memory carries one copy at a time.
            return self.link(source.device).download(source, target)

    def upload(self, source: Tensor, target: Tensor, origin: torch.cuda.Event | None) -> None:
        with self._downloading:
            self.link(target.device).upload(source, target, origin)

    def free_relays(self) -> None:
        for link in list(self._links.values()):
            with self._downloading:
                link.resize(0)

    def staging(self) -> Staging:
        """That of the calling thread."""
        fresh = Staging()
        return self._staging.setdefault(fresh.thread, fresh)
