"""Copies between one GPU and host memory, and the order that makes them safe."""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from kvoffload.records import BLOCK_BYTES, Piece, allocate
from kvoffload.transfer.host_memory import Pages, allocate_host
from kvoffload.transfer.read_ahead import NUM_SLOTS, view_slot

_NUM_RELAYS = 2


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a small host tensor to `device` without making the host wait."""
    if device.type != "cuda":
        return tensor.to(device)
    return _staging_like(tensor).copy_(tensor).to(device, non_blocking=True)


def _staging_like(tensor: Tensor) -> Tensor:
    """From torch's pinned allocator, which is quick but keeps what it hands out, and so suits only small tensors."""
    try:
        return allocate(tensor.shape, tensor.dtype, device="cpu", pin_memory=True)
    except RuntimeError:  # Nothing more can be pinned. The driver stages the copy, and waits if it must.
        return allocate(tensor.shape, tensor.dtype, device="cpu")


def gather_rows(piece: Piece) -> Tensor:
    """The records of `piece` with one row for each batch row."""
    if piece.rows is None:
        return piece.records
    return piece.records.index_select(1, send(torch.tensor(piece.rows, device="cpu"), piece.records.device))


def wait_until_written(piece: Piece) -> None:
    """Lets the CPU read a host piece."""
    assert piece.origin is not None
    piece.origin.synchronize()


def is_capturing(device: torch.device) -> bool:
    """Whether work on `device` is being recorded into a CUDA graph instead of being run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def copy_async(target: Tensor, source: Tensor, stream: torch.cuda.Stream) -> torch.cuda.Event | None:
    """Queues a copy between a GPU and pinned memory, and returns its event. With pageable memory it does nothing.

    The host's tensor is from `allocate_host`, and may be dropped while the copy is in flight.
    """
    pages: Pages = vars((target if target.is_cpu else source).untyped_storage())["pages"]
    with pages.lock:
        if not pages.is_pinned:
            return None
        try:
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
        finally:  # An interrupt must not leave a copy that nothing waits for.
            done = pages.last_copies[stream] = stream.record_event()
        return done


class Fetch:
    """Small tensors on their way to the host, behind the work that is queued so far and no later work."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [_staging_like(t).copy_(t.contiguous(), non_blocking=True) for t in tensors]
        self._arrived = torch.cuda.current_stream(tensors[0].device).record_event()

    def result(self) -> list[Tensor]:
        self._arrived.synchronize()
        return self._copies


class _Relay:
    """Pinned buffers that take turns to carry pageable memory, which a GPU cannot copy in the background."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.nbytes = _NUM_RELAYS * size
        self._size = size
        buffers = allocate_host((_NUM_RELAYS, size), torch.uint8, device, may_use_spare=True)
        self._buffers = deque((buffer, torch.cuda.Event()) for buffer in buffers)

    def copy(self, target: Tensor, source: Tensor, stream: torch.cuda.Stream) -> torch.cuda.Event:
        """Both are contiguous. The host's side of the copy is over when this returns."""
        targets, sources = (tensor.view(-1).view(torch.uint8).split(self._size) for tensor in (target, source))
        for into, part in zip(targets, sources, strict=True):
            self._buffers.rotate()
            buffer, idle = self._buffers[0]
            buffer = buffer[: part.numel()]
            idle.synchronize()
            ends = (buffer, part) if target.is_cpu else (into, buffer.copy_(part))
            if copy_async(*ends, stream) is None:  # Not even the relay could be pinned.
                with torch.cuda.stream(stream):
                    ends[0].copy_(ends[1])
            idle.record(stream)
            if target.is_cpu:
                idle.synchronize()
                into.copy_(buffer)
        return stream.record_event()


class _Slot(NamedTuple):
    memory: Tensor
    free: torch.cuda.Event


class Link:
    """One GPU's side streams and its ring of staging slots.

    Downloads have a stream of their own: they wait for compute, and uploads must not queue behind that.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._uploads = torch.cuda.Stream(device)
        self._downloads = torch.cuda.Stream(device)
        self._slots: list[_Slot] = []
        self._filled: dict[int, tuple[Tensor, torch.cuda.Event]] = {}
        self._relay: _Relay | None = None

    @property
    def slot_bytes(self) -> int:
        return self._slots[0].memory.nbytes if self._slots else 0

    def resize(self, slot_bytes: int) -> None:
        self._slots, self._filled, self._relay = [], {}, None
        if not slot_bytes:
            return
        ring = allocate((NUM_SLOTS, slot_bytes), torch.uint8, device=self.device)
        ring.record_stream(self._uploads)  # It may be dropped while an upload is in flight.
        # The allocator may have recycled memory that queued kernels still use, so a slot starts as not free.
        compute = torch.cuda.current_stream(self.device)
        self._slots = [_Slot(memory, compute.record_event()) for memory in ring]

    def start(self, slot: int, run: Piece) -> None:
        """Uploads `run` once it is on the host and the slot's last reader is done."""
        memory, free = self._slots[slot]
        self._uploads.wait_event(free)
        if run.origin is not None:
            self._uploads.wait_event(run.origin)
        copy = (records := view_slot(memory, run)), run.records, self._uploads
        self._filled[slot] = records, copy_async(*copy) or self._relayed(*copy)

    def finish(self, slot: int) -> Tensor:
        """The uploaded records, for kernels that are queued from now on."""
        records, arrival = self._filled[slot]
        torch.cuda.current_stream(self.device).wait_event(arrival)
        return records

    def release(self, slot: int) -> None:
        """Frees the slot once the kernels that are queued so far have read it."""
        self._slots[slot].free.record(torch.cuda.current_stream(self.device))

    def download(self, source: Tensor, target: Tensor) -> torch.cuda.Event:
        """Copies `source` into memory from `allocate_host`, and returns the event of its arrival.

        The caller may drop either tensor at once.
        """
        source = source.contiguous()
        self._downloads.wait_stream(torch.cuda.current_stream(self.device))
        source.record_stream(self._downloads)
        return copy_async(target, source, self._downloads) or self._relayed(target, source, self._downloads)

    def upload(self, source: Tensor, target: Tensor, origin: torch.cuda.Event | None) -> None:
        """Copies memory from `allocate_host` once `origin` has written it, for kernels that are queued from now on."""
        compute = torch.cuda.current_stream(self.device)
        if origin is not None:
            origin.synchronize()  # Pageable memory is read by the host.
        if copy_async(target, source, compute) is None:
            self._relayed(target, source, compute)

    def wait_for_uploads(self) -> None:
        """Lets the CPU overwrite what the uploads so far were reading."""
        self._uploads.synchronize()

    def drain(self) -> None:
        """Makes the host wait for the caller's stream, so that a measurement sees only its own work."""
        torch.cuda.current_stream(self.device).synchronize()

    def _relayed(self, target: Tensor, source: Tensor, stream: torch.cuda.Stream) -> torch.cuda.Event:
        # With a slot to each buffer, the host stays two runs ahead of the GPU.
        self._relay = self._relay or _Relay(self.slot_bytes or BLOCK_BYTES, self.device)
        return self._relay.copy(target, source, stream)
