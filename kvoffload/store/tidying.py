"""Gives back the room that a layer no longer uses, and merges its small segments. The KV stays the same."""

from contextlib import suppress
from itertools import groupby

import torch

from device_maps.errors import KVOffloadError
from device_maps.placement import HOST_SPARE_PARTS, UNLIMITED
from kvoffload.records import BLOCK_BYTES, Tier
from kvoffload.store import sizing, tiers
from kvoffload.store.ledger import Ledger
from kvoffload.store.segment import Segment
from kvoffload.store.shares import Holder

# A copy of what is left is worth going over the budget for, for a moment, if it is this many times smaller.
_MUCH_SMALLER = 8
_SMALL = {Tier.DEVICE: UNLIMITED, Tier.HOST: sizing.SLAB_BYTES * 3 // 4, Tier.DISK: BLOCK_BYTES}


def trim(ledger: Ledger, store: Holder, tail_capacity: int, slack: int = UNLIMITED) -> None:
    """Copies each segment that wastes much into a smaller one. Beyond `slack` bytes in all, any waste is much."""
    slack = min(slack, ledger.slack.get(store.index, UNLIMITED))
    offloaded = [segment for segment in store.segments if segment.tier is not Tier.DEVICE]
    tolerated = sum(segment.used * segment.token_bytes for segment in offloaded) // HOST_SPARE_PARTS
    for segment in [segment for segment in store.segments if segment.used]:
        start, size = max(store.first, segment.start), segment.buffer.nbytes
        tokens, is_resident = segment.end - start, segment.tier is Tier.DEVICE
        is_tail = is_resident and segment is store.segments[-1] and segment.rows is None and not segment.is_shared
        capacity = max(tokens, tail_capacity) if is_tail else tokens
        if offloaded and segment is offloaded[-1] and segment.rows is None and not segment.is_shared:
            capacity = max(tokens, min(ledger.planned_ends(segment.end)[0] - start, segment.used + segment.spare))
        row_bytes = segment.token_bytes // segment.buffer.shape[1]
        stored_rows = len(set(segment.rows)) if segment.rows else store.batch_size
        needed = capacity * stored_rows * row_bytes
        if segment.is_shared:  # A copy frees nothing while a fork reads the buffer.
            is_wasteful = needed * 2 * _MUCH_SMALLER < size and segment.start == start
        else:
            is_wasteful = (
                size > max(needed, 2 * tokens * stored_rows * row_bytes) if is_resident else size - needed > tolerated
            )
        is_urgent = size - needed > slack and not is_tail
        if not ((is_wasteful or is_urgent) and _replace(ledger, store, [segment], capacity, is_urgent, is_tail)):
            slack -= max(size - needed, 0) * (not is_tail)


def merge_small(ledger: Ledger, store: Holder) -> None:
    """Each segment costs attention a call, so a long row of neighbours becomes one."""

    def kind(segment: Segment) -> Tier | None:
        return segment.tier if segment.buffer.nbytes < _SMALL[segment.tier] else None

    for tier, neighbours in groupby(list(store.segments), kind):
        group = list(neighbours)
        if tier and (count := sizing.num_to_merge([segment.used for segment in group])):
            capacity = group[-1].end - max(store.first, group[-count].start)
            _replace(ledger, store, group[-count:], capacity + group[-1].spare * (not group[-1].is_shared))


def _replace(
    ledger: Ledger,
    store: Holder,
    segments: list[Segment],
    capacity: int,
    is_urgent: bool = False,
    is_tail: bool = False,
) -> bool:
    """Puts one segment in place of `segments`, if that takes no more memory and there is room for the copy."""
    like, before = segments[0], sum(segment.buffer.nbytes for segment in segments)
    size = capacity * len(tiers.distinct_rows(segments, store.batch_size)[0]) * like.token_bytes // like.buffer.shape[1]
    with suppress(KVOffloadError, torch.OutOfMemoryError):  # The segments are right as they are.
        room = UNLIMITED
        if like.tier is Tier.HOST:
            room = ledger.shares.host_room(store)
        elif like.tier is Tier.DEVICE:
            on_device = ledger.shares.room(store)
            room = on_device.momentary * store.batch_size * store.row_bytes(store.layout)
            if is_tail and on_device.resident < 0 and like.buffer.shape[0] <= on_device.block:
                return False  # It is the block in which new tokens gather.
        if size <= before and (size <= room or size * _MUCH_SMALLER <= before or is_urgent):
            place = store.segments.index(like)
            store.segments[place : place + len(segments)] = [tiers.merged(ledger, store, segments, capacity)]
            return True
    return False
