"""Lends part of each layer's share of its device to a working set, and takes it back afterwards."""

from collections.abc import Mapping
from contextlib import suppress

import torch

from device_maps.errors import KVOffloadError
from kvoffload.records import Tier, allocate_records
from kvoffload.store import tiers
from kvoffload.store.ledger import Ledger
from kvoffload.store.segment import Segment
from kvoffload.store.store import Store

# What is left of a segment whose end comes back gets copied, which is not worth it for a much larger one.
_MOST_CUT = 4


def lend(ledger: Ledger, sizes: Mapping[Store, int]) -> None:
    """Moves KV on until `sizes` are free. Raises `BudgetError` first if the next tiers could not then hold the call."""
    for store, size in sizes.items():
        store.lent = size
    ledger.check_plan()
    for store in sizes:
        _demote_shared(store)
        store.fit_share(spare_block=False)
        store.tidy()  # Now, since in a step it would change the runs that are being read ahead.
        _refill(store)  # Segments move whole, which may have freed far more than was asked for.


def take_back(ledger: Ledger, stores: list[Store], *, refills: bool) -> None:
    """Without `refills`, what was moved on stays there, and every later step would read that much more."""
    for store in stores:
        store.lent = store.lent_in_use = 0
    ledger.settle()
    for store in stores if refills else ():
        with suppress(KVOffloadError, torch.OutOfMemoryError):  # The KV is right where it is.
            _refill(store)


def _demote_shared(store: Store) -> None:
    """A `PrefixStore` would otherwise get another copy of a document's resident KV with each question."""
    keeper, shares = store.ledger.pool.keeper(), store.ledger.shares
    for segment in store.segments if keeper is not None and store.device.type == "cuda" else ():
        room, is_shared = shares.room(store), segment.tier is Tier.DEVICE and segment.is_shared
        if keeper and is_shared and room.resident < -room.block and segment.buffer.nbytes <= shares.host_room(store):
            keeper.demote_for_all(segment)


def _refill(store: Store) -> None:
    """Brings back the first offloaded segments, which are those that `lend` moved, as far as the share has room."""
    segments, shares = store.segments, store.ledger.shares
    places = [place for place, segment in enumerate(segments) if segment.tier is not Tier.DEVICE]
    if not places:
        return
    room, tail = shares.room(store), segments[-1]
    count = room.resident + (min(len(tail.buffer), room.block) if tail.tier is Tier.DEVICE else 0)
    first = last = places[0]
    like = segments[first]
    if count < max(room.block, 1) or like.used > _MOST_CUT * count:
        return
    while last + 1 in places and segments[last + 1].end - like.start <= count and _is_alike(segments[last + 1], like):
        last += 1
    end = segments[last].end
    start = max(end - count, like.start, store.first)
    store.ledger.pool.make_room(store.device, (end - start) * like.token_bytes)
    buffer = allocate_records((end - start, *like.buffer.shape[1:]), like.buffer.dtype, store.device)
    for run in store.on_device([segment.piece(start) for segment in segments[first : last + 1]], ()):
        buffer[run.start - start : run.end - start].copy_(run.records)
    left = [segments[first].share()] if max(like.start, store.first) < start else []
    was_shared = len(segments[first].readers) > 1 + len(left)
    for segment in left:
        segment.cut(start)
    if left and not was_shared and left[0].tier is Tier.HOST:
        with suppress(KVOffloadError):
            if left[0].used * left[0].token_bytes <= shares.host_room(store):  # Or its end would be wasted for good.
                left = [tiers.merged(store.ledger, store, left, left[0].used)]
    brought = Segment(buffer, start, end, rows=like.rows)
    store.segments = [*segments[:first], *left, brought, *segments[last + 1 :]]


def _is_alike(segment: Segment, other: Segment) -> bool:
    return (segment.rows, segment.buffer.shape[1]) == (other.rows, other.buffer.shape[1])
