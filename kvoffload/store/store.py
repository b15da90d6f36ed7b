"""One layer's KV as a list of segments across the tiers.

New tokens go in place into the last segment, the *tail*, which is on the device and grows while the
layer's share of the budget allows. From then on the tail is one block, and each full block moves on.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from device_maps import placement
from device_maps.errors import KVOffloadError, UnsupportedModelError
from device_maps.placement import FEW_TOKENS, UNLIMITED
from device_maps.resolver import META
from kvoffload.records import Layout, Piece, Tier, allocate_records, pack
from kvoffload.store.ledger import Ledger
from kvoffload.store.segment import Segment
from kvoffload.transfer.link import Link, gather_rows

# Up to this length a tail is reordered by copying it. A longer one is sealed and shared between rows.
_REORDERED_TOKENS = 256
_NO_LAYOUT = Layout(0, 0, 0, torch.float32, torch.float32)


def window_start(window: int | None, position: int) -> int:
    """The first position that a query at `position` sees."""
    return 0 if window is None else max(0, position - window + 1)


class Store:
    def __init__(self, index: int, ledger: Ledger, window: int | None = None) -> None:
        self.index = index
        self.ledger = ledger
        self.window = window
        self.records_past = False
        """Whether tokens that leave the window are kept until the next `crop`."""
        self.is_read_whole = False
        """Whether the model last asked for real tensors, so that prefetch can expect it to again."""
        self.clear()
        ledger.holders[index] = self

    def clear(self) -> None:
        self.segments: list[Segment] = []
        self.device = META
        self.layout = _NO_LAYOUT
        self.batch_size = 0
        self.first = 0
        self.length = 0

    def release(self) -> None:
        """Clears the store and frees all that it holds."""
        self.clear()

    @property
    def is_behind(self) -> bool:
        """Whether a graph may have appended tokens that `length` does not count."""
        return False

    def catch_up(self) -> None:
        """Makes `length` count them."""

    @property
    def record_shape(self) -> tuple[int, int, int]:
        return self.batch_size, self.layout.heads, self.layout.width

    @property
    def record_dtype(self) -> torch.dtype:
        return self.layout.dtype

    @property
    def token_bytes(self) -> int:
        rows, heads, width = self.record_shape
        return rows * heads * width * self.record_dtype.itemsize

    @property
    def needed_bytes(self) -> int:
        if self.window is None or self.records_past:
            return UNLIMITED
        return placement.window_bytes(self.window, self.token_bytes)

    @property
    def device_bytes(self) -> int:
        return sum(segment.buffer.nbytes for segment in self.segments if segment.tier is Tier.DEVICE)

    def window_start(self, position: int) -> int:
        return window_start(self.window, position)

    def pieces(self, first: int = 0) -> list[Piece]:
        return [segment.piece(first) for segment in self.segments if segment.start < segment.end > first]

    @property
    def link(self) -> Link:
        return self.ledger.tiers.link(self.device)

    def on_device(self, pieces: list[Piece], upcoming: Iterable[Piece]) -> Iterator[Piece]:
        """Starts bringing offloaded `pieces` to the layer's device, and returns them there, run by run."""
        return self.ledger.tiers.on_device(self, pieces, upcoming)

    def on_host(self, pieces: list[Piece], upcoming: Iterable[Piece]) -> Iterator[Piece]:
        """Starts reading `pieces` from disk, and returns them in host memory, run by run."""
        return self.ledger.tiers.on_host(self, pieces, upcoming)

    def append(self, keys: Tensor, values: Tensor) -> list[Piece]:
        """Stores new tokens, and returns all that their queries see. The new tokens are in the last piece."""
        self._admit(keys, values)
        position, count = self.length, keys.shape[2]
        visible = kept = 0
        if self.window is not None:
            visible = self.window_start(position)
            kept = self.first if self.records_past else self.window_start(position + count - 1)
            self._forget_before(min(visible, kept))
        if kept - visible < FEW_TOKENS and (tail := self._tail_with_room(position, count)):
            pack(keys, values, out=tail.next_slots(count))
            tail.end = self.length = position + count
            return self.pieces(visible)
        # Taken first: this step then reads what is about to leave the device from where it still is.
        pieces = [*self.pieces(visible), Piece(pack(keys, values), position)]
        self._forget_before(kept)
        self.extend(pieces[-1].between(kept, position + count))
        return pieces

    def append_rows(self, keys: Tensor, values: Tensor, rows: slice) -> list[Piece]:
        """One token for some rows. The first rows make its slot for all, and the others must follow in order."""
        if rows.start:
            pieces = self.pieces(self.window_start(self.length - 1))
            pack(keys, values, out=pieces[-1].records[-1:, rows])
        else:
            other_rows = (0, 0, 0, 0, 0, 0, 0, self.batch_size - rows.stop)
            pieces = self.append(*(torch.nn.functional.pad(states, other_rows) for states in (keys, values)))
        return [piece._replace(rows=(piece.rows or tuple(range(self.batch_size)))[rows]) for piece in pieces]

    def extend(self, piece: Piece) -> None:
        """Stores records that are on the layer's device, wherever there is room."""
        position, end = piece.start, piece.end
        self._tail_with_room(position, end - position, in_place=False)  # This step may still read the old slots.
        while position < end:
            tail = self._tail()
            if tail is None or not tail.spare:
                room = self.fit_share()
                # A full tail could not be copied to a larger one, so the next one takes all that is left.
                wanted = self._wanted(position, end - position, unknown=UNLIMITED if tail and room.block else 0)
                capacity = room.next_tail(wanted)
                if capacity is None and not room.block:
                    raise self.ledger.full(self)
                if capacity is None and end - position > room.block:
                    stop = end - (end - position) % room.block
                    self._spill(piece.between(position, stop), len(self.segments))
                    position = stop
                    continue
                tail = self._add_tail(position, capacity or room.block)
            part = piece.between(position, position + tail.spare)
            tail.next_slots(part.end - position).copy_(part.records)
            tail.end = position = part.end
        self.length = end

    def fit_share(self, *, spare_block: bool = True) -> placement.Room:
        """Moves the newest resident segments on until the rest fit the layer's share, with a block to spare."""
        while True:
            room = self.ledger.room(self)
            excess = -room.resident if spare_block else -room.resident - room.block
            if excess <= 0 or not room.block or not self._demote_newest():
                return room

    def can_truncate(self, length: int) -> bool:
        """False if the window has dropped tokens that the next query would see."""
        return length == 0 or self.window_start(length) >= self.first

    def truncate(self, length: int) -> None:
        self.segments = [segment for segment in self.segments if segment.start < length]
        if self.segments:
            self.segments[-1].end = min(self.segments[-1].end, length)
        self.length = length
        self.first = min(self.first, length)

    def trim_to_window(self) -> None:
        self._forget_before(self.window_start(self.length))

    def select_rows(self, indices: list[int]) -> None:
        """Makes row `i` what row `indices[i]` was. Sealed segments only change their map of rows."""
        tail = self._tail()
        if tail and (tail.is_shared or len(indices) != self.batch_size or tail.used > _REORDERED_TOKENS):
            tail = None
        for segment in self.segments:
            if segment is tail:
                piece = tail.piece()
                piece.records.copy_(gather_rows(piece._replace(rows=tuple(indices))))
            else:
                segment.select_rows(indices)
        self._set_batch_size(len(indices))

    def take(self, source: "Store") -> None:
        """Makes the contents those of `source`, whose segments are shared from now on."""
        self.clear()
        if source.length:
            self.place(source.layout, source.batch_size, source.device)
            self.segments = [segment.share() for segment in source.segments]
            self.first, self.length = source.first, source.length
            ledger = self.ledger
            ledger.widest_token = max(ledger.widest_token, source.ledger.widest_token)

    def place(self, layout: Layout, batch_size: int, device: torch.device) -> None:
        self.ledger.resolver.place(self.index, device)
        self.segments = []
        self.layout, self.device = layout, device
        self._set_batch_size(batch_size)

    def _admit(self, keys: Tensor, values: Tensor) -> None:
        batch_size, heads, count, key_width = keys.shape
        self.ledger.tokens_in_step = batch_size * count
        fields = heads, key_width, values.shape[3], keys.dtype, values.dtype, False
        if fields == self.layout and batch_size == self.batch_size and keys.device == self.device:
            return
        layout = Layout.of(keys, values)
        if keys.shape[:3] != values.shape[:3]:
            raise UnsupportedModelError(
                f"Layer {self.index} caches keys of shape {tuple(keys.shape)} with values of shape "
                f"{tuple(values.shape)}; only their widths may differ. Use transformers' own cache."
            )
        if self.length == 0:
            self.place(layout, batch_size, keys.device)
            self.ledger.check_length(self, keys.shape[2])
        elif batch_size != self.batch_size:
            raise KVOffloadError(
                f"The cache holds a batch of {self.batch_size} and was given a batch of {batch_size}. Call "
                "reset() first, or batch_repeat_interleave() or batch_select_indices() to change its rows."
            )
        else:
            raise KVOffloadError(
                f"Layer {self.index} holds {self.layout} on {self.device} and was given {layout} on "
                f"{keys.device}. Call reset() after changing or moving the model."
            )

    def _set_batch_size(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.ledger.widest_token = max(self.ledger.widest_token, self.token_bytes)

    def _tail(self) -> Segment | None:
        last = self.segments[-1] if self.segments else None
        return last if last and last.tier is Tier.DEVICE and last.rows is None and last.can_grow else None

    def _tail_with_room(self, position: int, count: int, *, in_place: bool = True) -> Segment | None:
        """A resident tail that takes `count` more tokens, if the layer's share allows one."""
        tail = self._tail()
        if tail and tail.spare >= count:
            return tail
        room = self.ledger.room(self)
        if tail is None:
            capacity = room.next_tail(self._wanted(position, count)) or 0
            return self._add_tail(position, capacity) if capacity >= count else None
        live, old_capacity = tail.piece(self.first), tail.buffer.shape[0]
        needed = position - live.start + count
        wanted = self._wanted(live.start, needed)
        fits_in_place = needed + (wanted - needed) // 2 <= old_capacity <= 2 * wanted
        if in_place and fits_in_place and not tail.is_shared:
            buffer, records = tail.buffer, live.records.clone()  # A window slides back to the buffer's start.
        elif new_capacity := room.regrown(old_capacity, needed, wanted):
            buffer, records = self._allocate(new_capacity), live.records
        else:
            return None
        buffer[: records.shape[0]].copy_(records)
        self.segments[-1] = Segment(buffer, live.start, live.end)
        return self.segments[-1]

    def _wanted(self, start: int, needed: int, unknown: int = 0) -> int:
        """The capacity for a tail that begins at `start`; at least `unknown` if no length is expected."""
        planned = self.ledger.expected_length - start
        wanted = planned if planned >= needed else max(placement.with_spare(needed), unknown)
        if self.window is not None:
            wanted = min(wanted, placement.with_spare(max(needed, self.window)))
        if needed <= _REORDERED_TOKENS and self.segments and self.segments[-1].rows is not None:
            wanted = min(wanted, _REORDERED_TOKENS + 1)  # Beam search would seal the rest away unused.
        return wanted

    def _allocate(self, capacity: int) -> Tensor:
        return allocate_records((capacity, *self.record_shape), self.record_dtype, self.device)

    def _add_tail(self, start: int, capacity: int) -> Segment:
        self.segments.append(Segment(self._allocate(capacity), start, start))
        return self.segments[-1]

    def _demote_newest(self) -> bool:
        resident = [segment for segment in self.segments if segment.tier is Tier.DEVICE]
        if not resident:
            return False
        segment = resident[-1]
        before = self.segments[: self.segments.index(segment)]
        segments, end = list(self.segments), before[-1].end if before else 0
        try:
            self._spill(segment.piece(self.first), len(before))
        except BaseException:  # The next tier is full: the resident copy stays the only one.
            self.segments = segments
            if before:
                before[-1].end = end
            raise
        self.segments.remove(segment)
        return True

    def _spill(self, piece: Piece, place: int) -> None:
        """Writes `piece` to the next tiers, as segments from `place` on in the list."""
        while piece.start < piece.end:
            previous = self.segments[place - 1] if place else None
            slab = self.ledger.tiers.spill(self, piece, previous)
            if slab is not previous:
                self.segments.insert(place, slab)
                place += 1
            piece = piece.between(slab.end, piece.end)

    def _forget_before(self, position: int) -> None:
        if position > self.first:
            self.first = position
            self.segments = [segment for segment in self.segments if segment.end > position]
