"""Host memory: torch's pinned allocator, memory registered with the driver, and what the system has left."""

import enum
import mmap
import threading
import weakref
from collections import Counter

import torch

from .memory import Block, Pool


class CudaError(enum.Enum):
    """Like torch's binding, always true, and a number only through `int`."""

    success = 0
    invalid_value = 1
    out_of_memory = 2
    already_registered = 712
    not_registered = 713

    def __int__(self):
        return self.value


class HostMemory(Pool):
    """Stands in for `torch.cuda.cudart()` too. A registration must begin where its tensor's storage does."""

    def __init__(self, machine):
        super().__init__(machine.detector)
        self.total = None
        self.registered = {}
        self._machine = machine
        self._kept = Counter()
        self._mapped = weakref.WeakKeyDictionary()
        self._thread = threading.local()

    @property
    def pinned_in_use(self):
        return self.allocated + sum(block.nbytes for block in self.registered.values())

    @property
    def pinned(self):
        return self.pinned_in_use + sum(size * count for size, count in self._kept.items())

    @property
    def held(self):
        pageable = (size for address, size in self._mapped.values() if address not in self.registered)
        return self.pinned + sum(pageable)

    def pin(self, tensor):
        """torch's allocator rounds up, and reuses a freed block only for the same rounded size."""
        storage = tensor.untyped_storage()
        nbytes = 1 << (storage.nbytes() - 1).bit_length() if storage.nbytes() else 0
        has_room = self._can_pin(nbytes)
        if self._kept[nbytes]:
            self._kept[nbytes] -= 1
        elif not has_room:
            raise torch.AcceleratorError("CUDA error: out of memory")
        storage.lease = self._lease(storage, nbytes, stream=None)

    def note_buffer(self, buffer, tensor):
        """Counts anonymous mappings as used. Other pageable memory is too small, and too much, to follow."""
        if isinstance(buffer, mmap.mmap):
            try:
                buffer.size()
            except OSError:  # No file is behind it.
                with self._machine.lock:
                    self._mapped[buffer] = tensor.data_ptr(), len(buffer)

    def cudaHostRegister(self, address, size, _flags):
        self._machine.refuse_during_capture("cudaHostRegister")
        with self._machine.lock:
            if not size:
                return self._fail(CudaError.invalid_value)
            if any(start < address + size and address < start + b.nbytes for start, b in self.registered.items()):
                return self._fail(CudaError.already_registered)
            if not self._can_pin(size):
                return self._fail(CudaError.out_of_memory)
            block = self.registered[address] = Block(self, size, stream=None)
            block.lease = lambda: self.registered.get(address)
        return CudaError.success

    def cudaHostUnregister(self, address):
        self._machine.refuse_during_capture("cudaHostUnregister")
        with self._machine.lock:
            if address not in self.registered:
                return self._fail(CudaError.not_registered)
            self._detector.on_unregister(self.registered.pop(address))
        return CudaError.success

    def raise_pending_error(self):
        """The runtime keeps a thread's last error, and torch reads it after every kernel launch."""
        error = vars(self._thread).pop("error", None)
        if error is not None:
            raise torch.AcceleratorError(f"CUDA error: {error.name.replace('_', ' ')}")

    def _fail(self, error):
        self._thread.error = error
        return error

    def _can_pin(self, nbytes):
        pinned = self.pinned
        return all(limit is None or pinned + nbytes <= limit for limit in (self._machine.pin_limit, self.total))

    def _free(self, block):
        super()._free(block)
        self._kept[block.nbytes] += 1
