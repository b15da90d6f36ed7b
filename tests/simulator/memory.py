"""The accounts of torch's device allocator. Fragmentation is not modelled."""

import weakref
from collections import deque

import torch

from . import active

DEVICE_GRANULE = 512
# Larger buffers stay untouched, so that the system never has to back them with real pages.
MAX_POISONED_BYTES = 256 * 2**20


def block_of(tensor):
    """The block behind a real CPU tensor, or `None` for ordinary host memory."""
    if tensor.layout is not torch.strided:
        return None
    storage = tensor.untyped_storage()
    block = getattr(storage, "block", None)
    if block is None and type(tensor) is torch.Tensor and not storage.resizable():
        return active.machine and active.machine.host.registered.get(storage.data_ptr())
    return block


def poison(tensor):
    """Set every bit, which reads as NaN in any float type that the bytes are later viewed as."""
    storage = tensor.untyped_storage()
    if storage.nbytes() <= MAX_POISONED_BYTES and not tensor.is_meta:
        storage.fill_(1 if tensor.dtype is torch.bool else 0xFF)


class Block:
    """One allocation. `stream` is the stream that made it, or `None` for pinned memory."""

    __slots__ = ("lease", "nbytes", "pool", "recorded_streams", "stream")

    def __init__(self, pool, nbytes, stream):
        self.pool = pool
        self.nbytes = nbytes
        self.stream = stream
        self.recorded_streams = ()

    def __str__(self):
        place = "pinned" if self.stream is None else self.stream.device
        return f"a {self.nbytes}-byte {place} block"


class Lease:
    """Held by every view of a block, which is freed when the last of them dies."""

    __slots__ = ("__weakref__", "block")

    def __init__(self, block):
        self.block = block
        block.lease = weakref.ref(self)

    def __del__(self):
        # The collector can run this in the middle of any bookkeeping, so only leave a note.
        self.block.pool.dropped.append(self.block)


class Pool:
    def __init__(self, detector):
        self.dropped = deque()
        self._allocated = 0
        self._detector = detector

    @property
    def allocated(self):
        while self.dropped:
            block = self.dropped.popleft()
            self._allocated -= block.nbytes
            self._free(block)
        return self._allocated

    def _free(self, block):
        self._detector.on_free(block)

    def _lease(self, storage, nbytes, stream):
        self._allocated += nbytes
        storage.block = Block(self, nbytes, stream)
        return Lease(storage.block)


class DeviceMemory(Pool):
    def __init__(self, detector, index, total):
        super().__init__(detector)
        self.index = index
        self.total = total
        self.fraction = 1.0
        self.peak_allocated = self.reserved = self.peak_reserved = 0

    def allocate(self, storage, stream):
        nbytes = -(-storage.nbytes() // DEVICE_GRANULE) * DEVICE_GRANULE
        self.make_room(nbytes)
        lease = self._lease(storage, nbytes, stream)
        if nbytes:
            self._detector.on_allocate(lease.block)
        return lease

    def make_room(self, nbytes):
        needed = self.allocated + nbytes
        if nbytes and needed > self.total * self.fraction:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {nbytes} bytes. GPU {self.index} has a total "
                f"capacity of {self.total} bytes, of which {needed - nbytes} are allocated."
            )
        if needed > self.peak_allocated:
            self.peak_allocated = needed
        # Freed memory stays reserved, and so missing from `mem_get_info`, until `empty_cache`.
        if needed > self.reserved:
            self.reserved = needed
            self.peak_reserved = max(self.peak_reserved, needed)

    def empty_cache(self):
        self.reserved = self.allocated

    def reset_peaks(self):
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved
