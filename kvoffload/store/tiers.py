"""The tiers behind the compute devices: writing KV out to them, and streaming it back."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from device_maps import placement
from kvoffload.records import Piece, Tier
from kvoffload.store.pool import CPU
from kvoffload.store.segment import Segment
from kvoffload.transfer.disk import DiskMapper, DiskReader, SpillFile, Written
from kvoffload.transfer.link import Fetch, Link, pinned
from kvoffload.transfer.read_ahead import Mover, ReadAhead


class Tiers:
    def __init__(self, ledger: Any, folder: Path | None) -> None:
        self.ledger = ledger
        self.links: dict[torch.device, Link] = {}
        self._folder = folder
        # Opened now, so that a folder that cannot be written to is refused before any work is done.
        self._file = SpillFile(folder) if folder is not None else None
        self._rings: dict[torch.device, ReadAhead] = {}

    def link(self, device: torch.device) -> Link:
        if device not in self.links:
            self.links[device] = Link(device)
        return self.links[device]

    def spill(self, holder: Any, piece: Piece, previous: Segment | None) -> Segment:
        """Writes the first tokens of `piece` behind `previous` if that has room, or else to a new slab."""
        continues = (
            previous is not None
            and previous.tier is not Tier.DEVICE
            and previous.can_grow
            and (previous.end, previous.rows) == (piece.start, piece.rows)
            and previous.buffer.shape[1:] == piece.records.shape[1:]
        )
        last = previous if continues else None
        slab = last if last and last.spare else self._new_slab(holder, piece, last.buffer.nbytes if last else 0)
        source = piece.records[: slab.spare]
        target = slab.next_slots(source.shape[0])
        if holder.device != CPU:
            self._ring(holder.device, holder)  # Taken now, so that the peak does not come in mid-answer.
        if slab.tier is Tier.HOST:
            slab.origin = self.link(holder.device).download(source, target)
        else:
            if holder.device != CPU:
                self.link(holder.device).downloaded_bytes += source.nbytes
                (source,) = Fetch(source).result()
            slab.origin = slab.origin.extent.write(source, target)
        slab.end += source.shape[0]
        return slab

    def on_device(self, holder: Any, pieces: list[Piece], upcoming: Iterable[Piece]) -> Iterator[Piece]:
        """Starts bringing offloaded `pieces` to the layer's device, and returns them there, run by run."""
        if holder.device == CPU or not pieces:
            return self.on_host(holder, pieces, upcoming)
        ring = self._ring(holder.device, holder)
        on_disk = [piece for piece in pieces if piece.tier is Tier.DISK]
        if not on_disk:
            return ring.stream(pieces, (piece for piece in upcoming if piece.tier is Tier.HOST))
        uploading = ring.stream([piece for piece in pieces if piece.tier is Tier.HOST], ())
        return self._through_host(holder, uploading, self.on_host(holder, on_disk, upcoming))

    def on_host(self, holder: Any, pieces: list[Piece], upcoming: Iterable[Piece]) -> Iterator[Piece]:
        """Starts reading `pieces` from disk, and returns them in host memory, run by run."""
        if not pieces:
            return iter(())
        return self._ring(CPU, holder).stream(pieces, (piece for piece in upcoming if piece.tier is Tier.DISK))

    def settle(self) -> None:
        """Waits out the reads that an interrupted step left running, before their sources can change."""
        for ring in self._rings.values():
            ring.forget()
        for link in self.links.values():
            link.wait_for_uploads()

    def free_staging(self) -> None:
        """It is allocated again when it is needed, at the size that then fits."""
        self.settle()
        for ring in self._rings.values():
            ring.resize(0)
        self._rings.clear()
        self.ledger.staging.clear()

    def clear(self) -> None:
        """Frees the staging buffers and the file. Extents that forks still read stay alive."""
        self.free_staging()
        self.ledger.widest_token = 0
        self._file = None
        if self.ledger.limits is not None:
            self.ledger.limits.forget()

    def _through_host(self, holder: Any, uploading: Iterator[Piece], read: Iterator[Piece]) -> Iterator[Piece]:
        yield from uploading
        for run in read:
            yield from self._ring(holder.device, holder).stream([run], ())
            self.link(holder.device).wait_for_uploads()

    def _ring(self, device: torch.device, holder: Any) -> ReadAhead:
        if device not in self._rings:
            mover: Mover = (
                self.link(device) if device != CPU else DiskMapper() if holder.device == CPU else DiskReader()
            )
            self._rings[device] = ReadAhead(mover)
        ring = self._rings[device]
        if ring.mover.slot_bytes < self.ledger.widest_token:
            ring.resize(self.ledger.slot_bytes(device, holder))
            self.ledger.staging[device] = ring.held_bytes
        return ring

    def _new_slab(self, holder: Any, piece: Piece, previous_bytes: int) -> Segment:
        records = piece.records
        token_bytes = records[0].nbytes
        room = self.ledger.host_room(holder) if holder.device != CPU else 0
        if tokens := placement.slab_bytes(records.nbytes, token_bytes, previous_bytes, room) // token_bytes:
            buffer = pinned((tokens, *records.shape[1:]), records.dtype)
            return Segment(buffer, piece.start, piece.start, Tier.HOST, piece.rows)
        if self._folder is None:
            raise self.ledger.full(holder)
        self._file = self._file or SpillFile(self._folder)
        size = placement.slab_bytes(records.nbytes, token_bytes, previous_bytes, placement.UNLIMITED)
        buffer = records.new_empty((size // token_bytes, *records.shape[1:]), device="meta")
        return Segment(buffer, piece.start, piece.start, Tier.DISK, piece.rows, Written(self._file.reserve(size)))
