"""Writing records to the tiers behind a layer's device, and copying segments into better-fitting ones."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from kvoffload.records import BLOCK_BYTES, Piece, Tier, allocate_records, runs_of
from kvoffload.store import sizing
from kvoffload.store.ledger import Ledger
from kvoffload.store.pool import CPU
from kvoffload.store.segment import Segment
from kvoffload.store.shares import Holder
from kvoffload.transfer.disk import Written
from kvoffload.transfer.host_memory import allocate_host
from kvoffload.transfer.link import Link, gather_rows, wait_until_written
from kvoffload.transfer.read_ahead import ReadAhead

# Stands for a fork that reads all of an adopted buffer, which is therefore never written or regrown.
_OWNER = 0


def demote_newest(ledger: Ledger, store: Holder, block: int) -> bool:
    """Moves the last resident segment to the next tiers. False if there is none."""
    places = [place for place, segment in enumerate(store.segments) if segment.tier is Tier.DEVICE]
    if not places:
        return False
    segments, place = list(store.segments), places[-1]
    previous_end = segments[place - 1].end
    try:
        spill(ledger, store, segments[place].piece(store.first), place, block)
    except BaseException:  # The next tier is full: the resident copy stays the only one.
        store.segments = segments
        segments[place - 1].cut(previous_end)
        raise
    store.segments.remove(segments[place])
    return True


def spill(ledger: Ledger, store: Holder, piece: Piece, place: int, block: int) -> None:
    """Writes `piece` to the next tiers, as segments from `place` on in the store's list."""
    while piece.start < piece.end:
        previous = store.segments[place - 1] if place else None
        slab = _spill_part(ledger, store, piece, previous, block)
        if slab is not previous:
            store.segments.insert(place, slab)
            place += 1
        piece = piece.between(slab.end, piece.end)


def through_host(ring: ReadAhead, uploading: Iterator[Piece], read: Iterator[Piece]) -> Iterator[Piece]:
    """The runs that are `uploading`, and then those `read` from disk, each uploaded before its slot is read into."""
    assert isinstance(ring.mover, Link)
    yield from uploading
    for run in read:
        yield from ring.stream([run], ())
        ring.mover.wait_for_uploads()


def adopt(ledger: Ledger, store: Holder, runs: Iterable[Tensor]) -> None:
    """Appends runs of records as they are, without a copy, while the layer's share allows. They are never written."""
    for records in runs:
        if len(records) > ledger.shares.room(store).resident:
            return
        ledger.pool.make_room(store.device, records.nbytes)
        end = store.length + len(records)
        store.segments.append(Segment(records, store.length, end, readers={_OWNER: end}))
        store.length = end


def is_adopted(segment: Segment) -> bool:
    return _OWNER in segment.readers


def downloaded(ledger: Ledger, buffer: Tensor) -> tuple[Tensor, torch.cuda.Event]:
    """A copy of a GPU's buffer in host memory, and the event of its arrival."""
    copy = allocate_host(buffer.shape, buffer.dtype, buffer.device)
    ledger.downloads.bytes += buffer.nbytes
    return copy, ledger.pool.download(buffer, copy)


def uploaded(ledger: Ledger, segment: Segment, tokens: int, device: torch.device) -> Tensor:
    """A copy on `device` of the first slots of a host segment's buffer."""
    source = segment.buffer[:tokens]
    copy = allocate_records(source.shape, source.dtype, device)
    ledger.pool.upload(source, copy, segment.origin)
    ledger.uploads.bytes += source.nbytes
    return copy


def distinct_rows(segments: Sequence[Segment], batch_size: int) -> tuple[list[tuple[int, ...]], tuple[int, ...] | None]:
    """The rows of one buffer for all of `segments`, each as its stored row in each; and the batch's map to them."""
    paths = list(zip(*(segment.rows or range(batch_size) for segment in segments), strict=True))
    numbers = {path: number for number, path in enumerate(dict.fromkeys(paths))}
    return list(numbers), None if len(numbers) == batch_size else tuple(numbers[path] for path in paths)


def merged(ledger: Ledger, store: Holder, segments: Sequence[Segment], capacity: int) -> Segment:
    """One new segment in the tier of `segments`, with only the tokens and the rows that are still read."""
    paths, rows = distinct_rows(segments, store.batch_size)
    like, start = segments[0].buffer, max(store.first, segments[0].start)
    target = _empty(ledger, store, segments[0].tier, (capacity, len(paths), *like.shape[2:]), like.dtype, start, rows)
    for segment, kept in zip(segments, zip(*paths, strict=True), strict=True):
        piece = segment.piece(start)._replace(rows=None if kept == tuple(range(segment.buffer.shape[1])) else kept)
        if piece.tier is Tier.HOST:
            wait_until_written(piece)
        is_plain = piece.rows is None and piece.on_disk is None
        for run in [piece] if is_plain else runs_of([piece], BLOCK_BYTES):
            records = gather_rows(run._replace(records=run.on_disk.map(run.records)) if run.on_disk else run)
            _write(ledger, target, records, target.buffer[run.start - start : run.end - start])
    return target


def _spill_part(ledger: Ledger, store: Holder, piece: Piece, previous: Segment | None, block: int) -> Segment:
    """Writes the first tokens of `piece` behind `previous` if that has room, or else to a new slab."""
    records, slab, slots = piece.records, previous, None
    if store.device != CPU:
        ledger.ring(store.device, store)  # Taken now, so that the peak does not come in mid-answer.
    continues = slab and (slab.end, slab.rows, slab.buffer.shape[1:]) == (piece.start, piece.rows, records.shape[1:])
    if continues and slab and slab.spare and slab.tier is not Tier.DEVICE:
        slots = slab.claim(min(slab.spare, records.shape[0]))
    if slab is None or slots is None:
        slab = _new_slab(ledger, store, piece, block)
        slots = slab.buffer[: records.shape[0]]
    _write(ledger, slab, records[: slots.shape[0]], slots)
    return slab


def _new_slab(ledger: Ledger, store: Holder, piece: Piece, block: int) -> Segment:
    records = piece.records
    token_bytes = records.nbytes // records.shape[0]
    offloaded = sum(s.used * s.token_bytes for s in store.segments if s.tier is not Tier.DEVICE) // token_bytes
    expected, possible = ledger.planned_ends(piece.start)
    # The last block stays on the device, and a window lets go of slabs only once it has passed them.
    certain = 0 if store.window else expected - block - piece.start
    tokens = sizing.slab_tokens(records.shape[0], offloaded, certain, possible - piece.start, token_bytes)
    if store.device != CPU and (room := ledger.shares.host_room(store) // token_bytes) > 0:
        shape = (min(tokens, room), *records.shape[1:])
        return _empty(ledger, store, Tier.HOST, shape, records.dtype, piece.start, piece.rows)
    if not ledger.shares.has_disk:
        raise ledger.shares.full(store)
    extent = ledger.disk_extent(tokens * token_bytes, token_bytes)
    buffer = records.new_empty((extent.size // token_bytes, *records.shape[1:]), device="meta")
    return Segment(buffer, piece.start, piece.start, Tier.DISK, piece.rows, on_disk=Written(extent))


def _empty(
    ledger: Ledger,
    store: Holder,
    tier: Tier,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    start: int,
    rows: tuple[int, ...] | None,
) -> Segment:
    if tier is not Tier.DISK:
        ledger.pool.make_room(store.device if tier is Tier.DEVICE else CPU, torch.Size(shape).numel() * dtype.itemsize)
    if tier is Tier.DEVICE:
        return Segment(allocate_records(shape, dtype, store.device), start, start, tier, rows)
    if tier is Tier.HOST:  # An event that was never recorded has nothing to wait for.
        return Segment(allocate_host(shape, dtype, store.device), start, start, tier, rows, torch.cuda.Event())
    buffer = torch.empty(shape, dtype=dtype, device="meta")
    return Segment(buffer, start, start, tier, rows, on_disk=Written(ledger.pool.extent(buffer.nbytes)))


def _write(ledger: Ledger, segment: Segment, records: Tensor, slots: Tensor) -> None:
    leaves_gpu = segment.tier is not Tier.DEVICE and not records.is_cpu
    if segment.on_disk is not None:
        segment.on_disk = segment.on_disk.write(records.cpu(), slots)
    elif leaves_gpu:
        segment.origin = ledger.pool.download(records, slots)
    else:
        slots.copy_(records)
    ledger.downloads.bytes += records.nbytes * leaves_gpu
    segment.end += records.shape[0]
