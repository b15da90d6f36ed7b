"""Copies between one GPU and pinned host memory, and the order that makes them safe."""

from typing import NamedTuple

import torch
from torch import Tensor

from device_maps.errors import BudgetError
from device_maps.placement import NUM_SLOTS
from device_maps.sizes import format_size
from kvoffload.records import Piece, allocate
from kvoffload.transfer.read_ahead import view_slot


def pinned(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    try:
        return allocate(shape, dtype, pin_memory=True)
    except RuntimeError as error:
        size = format_size(torch.Size(shape).numel() * dtype.itemsize)
        raise BudgetError(
            f"The system refused to pin {size} more of host memory. Set budget={{'cpu': ...}} to what it "
            "allows, and pass offload_folder for the rest."
        ) from error


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a small host tensor to `device` without making the host wait."""
    if device.type != "cuda":
        return tensor.to(device)
    return pinned(tensor.shape, tensor.dtype).copy_(tensor).to(device, non_blocking=True)


def gather_rows(piece: Piece) -> Tensor:
    """The records of `piece` with one row for each batch row."""
    if piece.rows is None:
        return piece.records
    return piece.records.index_select(1, send(torch.tensor(piece.rows), piece.records.device))


def wait_until_written(piece: Piece) -> None:
    """Lets the CPU read a host piece."""
    piece.origin.synchronize()


def is_capturing(device: torch.device) -> bool:
    """Whether work on `device` is being recorded into a CUDA graph instead of being run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Fetch:
    """Small tensors on their way to the host, behind the work that is queued so far and no later work."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [pinned(t.shape, t.dtype).copy_(t.contiguous(), non_blocking=True) for t in tensors]
        self._arrived = torch.cuda.current_stream(tensors[0].device).record_event()

    def result(self) -> list[Tensor]:
        self._arrived.synchronize()
        return self._copies


class _Slot(NamedTuple):
    memory: Tensor
    filled: torch.cuda.Event
    free: torch.cuda.Event


class Link:
    """One GPU's side streams and its ring of staging slots.

    Downloads have a stream of their own: they wait for compute, and uploads must not queue behind that.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.uploaded_bytes = 0
        self.downloaded_bytes = 0
        self._uploads = torch.cuda.Stream(device)
        self._downloads = torch.cuda.Stream(device)
        self._slots: list[_Slot] = []

    @property
    def slot_bytes(self) -> int:
        return self._slots[0].memory.nbytes if self._slots else 0

    def resize(self, slot_bytes: int) -> None:
        self._slots = []
        if not slot_bytes:
            return
        ring = allocate((NUM_SLOTS, slot_bytes), torch.uint8, device=self.device)
        ring.record_stream(self._uploads)  # It may be dropped while an upload is in flight.
        # The allocator may have recycled memory that queued kernels still use, so a slot starts as not free.
        compute = torch.cuda.current_stream(self.device)
        self._slots = [_Slot(memory, torch.cuda.Event(), compute.record_event()) for memory in ring]

    def start(self, slot: int, run: Piece) -> None:
        """Uploads `run` once it is on the host and the slot's last reader is done."""
        memory, filled, free = self._slots[slot]
        self._uploads.wait_event(free)
        if run.origin is not None:
            self._uploads.wait_event(run.origin)
        with torch.cuda.stream(self._uploads):
            view_slot(memory, run).copy_(run.records, non_blocking=True)
        filled.record(self._uploads)
        self.uploaded_bytes += run.records.nbytes

    def finish(self, slot: int, run: Piece) -> Tensor:
        """The uploaded records, for kernels that are queued from now on."""
        memory, filled, _ = self._slots[slot]
        torch.cuda.current_stream(self.device).wait_event(filled)
        return view_slot(memory, run)

    def release(self, slot: int) -> None:
        """Frees the slot once the kernels that are queued so far have read it."""
        self._slots[slot].free.record(torch.cuda.current_stream(self.device))

    def download(self, source: Tensor, target: Tensor) -> torch.cuda.Event:
        """Copies `source`, which the caller may drop at once, and returns the event of its arrival."""
        self._downloads.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._downloads):
            target.copy_(source, non_blocking=True)
        source.record_stream(self._downloads)
        self.downloaded_bytes += source.nbytes
        return self._downloads.record_event()

    def wait_for_uploads(self) -> None:
        """Lets the CPU overwrite what the uploads so far were reading."""
        self._uploads.synchronize()

    def drain(self) -> None:
        """Makes the host wait for the caller's stream, so that a measurement sees only its own work."""
        torch.cuda.current_stream(self.device).synchronize()
