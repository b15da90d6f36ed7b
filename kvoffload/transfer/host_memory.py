"""Host memory behind a GPU: of the exact size, pinned where the system allows, and returned when it is dropped.

torch's pinned allocator rounds up to a power of two and keeps all that is freed. So KV lives in pages of our own,
which are registered with the driver.
"""

import functools
import logging
import math
import mmap
import sys
import threading
from contextlib import suppress
from weakref import WeakSet

import torch
from torch import Tensor

from device_maps.errors import BudgetError
from device_maps.sizes import format_size

logger = logging.getLogger(__name__)

_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable
# Under a pinning limit this much stays free for the relay, and for what torch and transformers pin.
_MAX_SPARE_BYTES = 192 << 20


def allocate_host(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | None = None, *, may_use_spare: bool = False
) -> Tensor:
    """An empty tensor for copies to and from `device`. Its storage has the attribute `pages`, which is its `Pages`."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    try:
        pages = Pages(-1, size) if sys.platform == "win32" else Pages(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise BudgetError(
            f"The system refused {format_size(size)} more of host memory. Set budget={{'cpu': ...}} to what it "
            "allows, and pass offload_folder for the rest."
        ) from error
    with torch.inference_mode(False):  # It is written both inside and outside that mode.
        tensor = torch.frombuffer(pages, dtype=dtype).view(shape)
    vars(tensor.untyped_storage())["pages"] = pages
    _pinner().pin(pages, tensor.data_ptr(), device, may_use_spare)
    return tensor


class Pages(mmap.mmap):
    """Anonymous memory that waits for its copies, and is unpinned, before it is unmapped.

    Whoever queues a copy holds `lock`, and notes the copy's event in `last_copies`.
    """

    is_pinned = False

    def __init__(self, *_args: int) -> None:
        self.lock = threading.Lock()
        self.last_copies: dict[torch.cuda.Stream, torch.cuda.Event] = {}
        if sys.platform == "linux":
            with suppress(OSError):  # Huge pages are pinned sooner, and spare the host kernel TLB misses.
                self.madvise(mmap.MADV_HUGEPAGE)

    def pin(self, address: int, device: torch.device | None) -> bool:
        # On the GPU that is served, since the call would make a context of some 300 MB on another.
        self._address, self._on_device, self._runtime = address, torch.cuda.device(device), torch.cuda.cudart()
        with self._on_device:
            self.is_pinned = True  # An interrupt during the call is raised before its result is stored.
            self.is_pinned = not int(self._runtime.cudaHostRegister(address, len(self), _FOR_EVERY_GPU))
            if not self.is_pinned:
                # CUDA holds the error for the next kernel to report, and torch has no call that clears it.
                with suppress(RuntimeError):
                    torch.ones(1, device="cuda")
        return self.is_pinned

    def unpin(self) -> None:
        with self.lock, self._on_device:
            for done in self.last_copies.values():
                done.synchronize()
            self.is_pinned = False
            self._runtime.cudaHostUnregister(self._address)

    def __del__(self) -> None:
        if not self.is_pinned or sys.is_finalizing() or not torch.cuda.is_initialized():  # A forked child has no CUDA.
            return
        try:
            if not torch.cuda.is_current_stream_capturing():  # The collector can run there, where waiting is an error.
                self.unpin()
        finally:
            if self.is_pinned:  # Were it unmapped now, the driver would copy the wrong pages for its successor.
                _pinner().postponed.append(self)


class _Pinner:
    """Learns how much the system lets this process pin. Under WSL2 that can be as little as 0.5 GiB."""

    def __init__(self) -> None:
        self.postponed: list[Pages] = []
        self._pinned: WeakSet[Pages] = WeakSet()
        self._limit: int | None = None
        self._has_warned = False
        self._lock = threading.Lock()

    def pin(self, pages: Pages, address: int, device: torch.device | None, may_use_spare: bool) -> None:
        with self._lock:
            while self.postponed:
                self.postponed.pop().unpin()
            if not self._pinned:
                self._limit = None  # What stood in the way may have gone.
            if self._limit is not None and not may_use_spare and self._pinned_bytes() + len(pages) > self._limit:
                return
            if pages.pin(address, device):
                self._pinned.add(pages)
            elif not may_use_spare:
                self._back_off()

    def _pinned_bytes(self) -> int:
        return sum(map(len, self._pinned))

    def _back_off(self) -> None:
        reached = self._pinned_bytes()
        self._limit = reached - min(reached // 2, _MAX_SPARE_BYTES)
        for pages in list(self._pinned):
            if self._pinned_bytes() > self._limit:
                pages.unpin()
                self._pinned.remove(pages)
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"The system refused to pin more than {format_size(reached)} of host memory, as WSL2 does. Further KV "
                "is kept in pageable memory. Results are the same, but it reaches the GPU more slowly."
            )


_pinner = functools.cache(_Pinner)
