"""One layer's KV as a list of segments across the tiers."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

import torch
from torch import Tensor

from device_maps import placement
from device_maps.errors import KVOffloadError, UnsupportedModelError, other_batch
from device_maps.placement import UNLIMITED, WINDOW_SLACK
from device_maps.resolver import META
from kvoffload.records import Layout, Piece, Tier, allocate_records
from kvoffload.store import sizing, tidying, tiers
from kvoffload.store.ledger import Ledger
from kvoffload.store.pool import CPU
from kvoffload.store.segment import Segment
from kvoffload.transfer.link import Link, gather_rows

# Up to this length a tail is reordered by copying it. A longer one is sealed and shared between rows.
_REORDERED_TOKENS = 256
_NO_LAYOUT = Layout(0, 0, 0, torch.float32, torch.float32)


def window_start(window: int | None, position: int) -> int:
    """The first position that a query at `position` sees."""
    return 0 if window is None else max(0, position - window + 1)


class Store:
    """One layer's KV: `append` writes it, and `pieces` says where it lies.

    New tokens go in place into the last segment, the *tail*, which is on the device and grows while the layer's
    share of the budget allows. From then on the tail is one block, and each full block moves to the next tier.
    """

    is_index = False
    is_prefetched = True
    """Whether the next step is expected to read all of it, so that earlier layers may start to fetch it."""

    def __init__(self, index: int, ledger: Ledger, window: int | None = None) -> None:
        self.index = index
        self.ledger = ledger
        self.window = window
        self.records_past = False
        """Whether tokens that leave the window are kept until the next `crop`."""
        self.records_briefly = False
        """Whether those are only a draft's, for which the window's usual share has room."""
        self.lent = self.lent_in_use = 0
        """The bytes of the layer's share that drafting has borrowed, and those of them that it has allocated."""
        self.is_read_whole = False
        """Whether the model last asked for real tensors, so that prefetch can expect it to again."""
        self.clear()
        ledger.shares.stores[index] = self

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

    def record_format(self, layout: Layout) -> tuple[int, torch.dtype]:
        """The width and the dtype of a stored record."""
        return layout.width, layout.dtype

    def row_bytes(self, layout: Layout) -> int:
        """What one token of one row takes."""
        width, dtype = self.record_format(layout)
        return layout.heads * width * dtype.itemsize

    @property
    def token_bytes(self) -> int:
        return self.batch_size * self.row_bytes(self.layout)

    def needed_bytes(self, token_bytes: int) -> int:
        """The share with which the layer would never spill."""
        if self.window is None or (self.records_past and not self.records_briefly):
            return UNLIMITED
        return placement.window_bytes(self.window, token_bytes)

    def exact_bytes(self, layout: Layout, rows: int, share: int) -> int:
        """The part of `share` that is not for segments."""
        return 0

    @property
    def device_bytes(self) -> int:
        return sum(segment.buffer.nbytes for segment in self.segments if segment.tier is Tier.DEVICE)

    def loose_tensors(self) -> list[Tensor]:
        """What it holds besides its segments."""
        return []

    def park(self) -> None:
        """Moves those tensors to the CPU. From then on the store is only good to `take` from."""

    def window_start(self, position: int) -> int:
        return window_start(self.window, position)

    def pieces(self, first: int = 0) -> list[Piece]:
        return [segment.piece(first) for segment in self.segments if segment.start < segment.end > first]

    @property
    def link(self) -> Link:
        return self.ledger.pool.link(self.device)

    def on_device(self, pieces: list[Piece], upcoming: Iterable[Piece]) -> Iterator[Piece]:
        """Starts bringing offloaded `pieces` to the layer's device, and returns them there, run by run."""
        if self.device == CPU or not pieces:
            return self.on_host(pieces, upcoming)
        ring = self.ledger.ring(self.device, self)
        on_disk = [piece for piece in pieces if piece.tier is Tier.DISK]
        if not on_disk:
            return ring.stream(pieces, (piece for piece in upcoming if piece.tier is Tier.HOST))
        uploading = ring.stream([piece for piece in pieces if piece.tier is Tier.HOST], ())
        return tiers.through_host(ring, uploading, self.on_host(on_disk, upcoming))

    def on_host(self, pieces: list[Piece], upcoming: Iterable[Piece]) -> Iterator[Piece]:
        """Starts reading `pieces` from disk, and returns them in host memory, run by run."""
        if not pieces:
            return iter(())
        return self.ledger.ring(CPU, self).stream(pieces, (piece for piece in upcoming if piece.tier is Tier.DISK))

    def append(self, keys: Tensor, values: Tensor) -> list[Piece]:
        """Stores new tokens, and returns all that their queries see. The new tokens are in the last piece."""
        self._admit(keys, values)
        position, count = self.length, keys.shape[2]
        visible = kept = 0
        if self.window is not None:
            visible = self.window_start(position)
            kept = self.first if self.records_past else self.window_start(position + count - 1)
            self._forget_before(min(visible, kept))
        if kept - visible < WINDOW_SLACK and (slots := self._tail_slots(position, count)) is not None:
            self.layout.pack(keys, values, out=slots)
            self.segments[-1].end = self.length = position + count
            return self.pieces(visible)
        # Taken first: this step then reads what is about to leave the device from where it still is.
        pieces = [*self.pieces(visible), Piece(self.layout.pack(keys, values), position)]
        self._forget_before(kept)
        self.extend(pieces[-1].between(kept, position + count))
        return pieces

    def append_directly(self, keys: Tensor, values: Tensor, lead: "Store") -> Segment | None:
        """`append`, if all tokens are in one resident buffer that has room and no other reader, or else `None`.

        An empty layer that is like `lead`, the first that this step filled, has an equal share and so an equal buffer.
        """
        like = self if self.segments else lead
        if len(like.segments) != 1 or not (type(self) is type(like) is Store and self.window is like.window is None):
            return None
        tail, (heads, key_width, value_width, key_dtype, value_dtype, _) = like.segments[0], like.layout
        if tail.start or tail.rows or len(tail.readers) > 1 or tail.tier is not Tier.DEVICE:
            return None
        buffer, rows, count, end, device = tail.buffer, like.batch_size, keys.shape[2], self.length, keys.device
        if (keys.shape, values.shape) != ((rows, heads, count, key_width), (rows, heads, count, value_width)):
            return None
        if keys.dtype is not key_dtype or values.dtype is not value_dtype or device != like.device:
            return None
        if not 0 < count <= buffer.shape[0] - end or keys.requires_grad or values.requires_grad:
            return None
        if like is not self:
            if end or like.length != count or not self.ledger.is_uniform(self.index, device):
                return None
            self.place(like.layout, rows, device)
            self.ledger.pool.make_room(device, buffer.nbytes)
            buffer = allocate_records(buffer.shape, buffer.dtype, device)
            self.segments.append(tail := Segment(buffer, 0, 0))
            self.ledger.shares.recount()
        width = key_width + value_width
        strides = heads * width, width, rows * heads * width, 1
        torch.cat((keys, values), 3, out=buffer.as_strided((rows, heads, count, width), strides, end * strides[2]))
        tail.end = self.length = end + count
        return tail

    def append_rows(self, keys: Tensor, values: Tensor, rows: slice) -> list[Piece]:
        """One token for some rows. The first rows make its slot for all, and the others must follow in order."""
        if rows.start:
            pieces = self.pieces(self.window_start(self.length - 1))
            self.layout.pack(keys, values, out=pieces[-1].records[-1:, rows])
        else:
            other_rows = (0, 0, 0, 0, 0, 0, 0, self.batch_size - rows.stop)
            pieces = self.append(*(torch.nn.functional.pad(states, other_rows) for states in (keys, values)))
        return [piece._replace(rows=(piece.rows or tuple(range(self.batch_size)))[rows]) for piece in pieces]

    def extend(self, piece: Piece) -> None:
        """Stores records that are on the layer's device, wherever there is room."""
        position, end = piece.start, piece.end
        self._tail_slots(position, end - position, in_place=False)  # This step may still read the old slots.
        while position < end:
            tail = self._tail()
            slots = tail.claim(min(tail.spare, end - position)) if tail and tail.spare else None
            if slots is None:
                room = self.fit_share()
                # A full tail could not be copied to a larger one, so the next one takes all that is left.
                is_last = tail is not None and not tail.is_shared and room.block > 0
                capacity = room.next_tail(self._wanted(position, end - position, unknown=UNLIMITED * is_last))
                if capacity is None and not room.block:
                    raise self.ledger.shares.full(self)
                if capacity is None and end - position > room.block:
                    stop = end - (end - position) % room.block
                    tiers.spill(self.ledger, self, piece.between(position, stop), len(self.segments), room.block)
                    position = stop
                    continue
                self.segments.append(Segment(self._allocate(capacity or room.block), position, position))
                slots = self.segments[-1].buffer[: end - position]
            slots.copy_(piece.between(position, position + slots.shape[0]).records)
            self.segments[-1].end = position = position + slots.shape[0]
        tidying.merge_small(self.ledger, self)
        self.length = end

    def fit_share(self, *, spare_block: bool = True) -> sizing.Room:
        """Moves the newest resident segments on until the rest fit the layer's share, with a block to spare."""
        room = self.ledger.shares.room(self)
        if not room.block and room.resident < spare_block:  # There is no next tier, so no waste can be afforded.
            tidying.trim(self.ledger, self, 0, slack=0)
            room = self.ledger.shares.room(self)
        while room.block and room.resident + room.block < (self._least_block(room.block) if spare_block else 0):
            if not tiers.demote_newest(self.ledger, self, room.block):
                return room
            room = self.ledger.shares.room(self)
        is_short = spare_block and room.block and room.resident < 0
        return room._replace(resident=0, block=room.block + room.resident) if is_short else room

    def _least_block(self, block: int) -> int:
        """A short block is accepted only to keep a larger buffer resident. Small ones that stayed would add up."""
        resident = [segment for segment in self.segments if segment.tier is Tier.DEVICE]
        if not resident or resident[-1].used <= block:
            return block
        return sizing.least_block(block, self.ledger.expected_length - self.segments[-1].end)

    def tidy(self) -> None:
        """Gives back the room that is not going to be used, and merges small segments."""
        if self.segments:
            start = max(self.first, self.segments[-1].start)
            wanted = self._wanted(start, self.segments[-1].end - start)
            tidying.trim(self.ledger, self, wanted)
            tidying.merge_small(self.ledger, self)

    def can_truncate(self, length: int) -> bool:
        """False if the window has dropped tokens that the next query would see."""
        return length == 0 or self.window_start(length) >= self.first

    def truncate(self, length: int) -> None:
        is_shorter = length < self.length
        self.segments = [segment for segment in self.segments if max(segment.start, self.first) < length]
        if self.segments:
            self.segments[-1].cut(length)
        self.length = length
        self.first = min(self.first, length)
        if is_shorter:
            self.tidy()

    def start_at(self, position: int) -> None:
        """Drops every token, so that the next to be stored is that at `position`."""
        self.segments = []
        self.first = self.length = position

    def trim_to_window(self) -> None:
        self._forget_before(self.window_start(self.length))

    def select_rows(self, indices: list[int]) -> None:
        """Makes row `i` what row `indices[i]` was. Only a short tail is copied; the others map rows."""
        tail = self._tail()
        if tail and (tail.is_shared or len(indices) != self.batch_size or tail.used > _REORDERED_TOKENS):
            tail = None
        for segment in self.segments:
            if segment is tail:
                piece = tail.piece()
                piece.records.copy_(gather_rows(piece._replace(rows=tuple(indices))))
            else:
                segment.select_rows(indices)
        self.batch_size = len(indices)

    def take(self, source: "Store") -> None:
        """Makes the contents those of `source`, whose segments are shared from now on."""
        self.clear()
        if source.length:
            self.place(source.layout, source.batch_size, source.device)
            self.segments = [segment.share() for segment in source.segments]
            self.first, self.length = source.first, source.length
            shares = self.ledger.shares
            shares.widest_token = max(shares.widest_token, source.ledger.shares.widest_token)

    def place(self, layout: Layout, batch_size: int, device: torch.device) -> None:
        self.segments = []
        self.layout, self.batch_size, self.device = layout, batch_size, device
        self.ledger.place(self)

    def _admit(self, keys: Tensor, values: Tensor) -> None:
        batch_size, heads, count, key_width = keys.shape
        self.ledger.shares.tokens_in_step = batch_size * count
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
            self.ledger.check_first_step(self, keys.shape[2])
        elif batch_size != self.batch_size:
            raise other_batch(self.batch_size, batch_size)
        else:
            raise KVOffloadError(
                f"Layer {self.index} holds {self.layout} on {self.device} and was given {layout} on "
                f"{keys.device}. Call reset() after changing or moving the model."
            )

    def _tail(self) -> Segment | None:
        last = self.segments[-1] if self.segments else None
        return last if last and last.tier is Tier.DEVICE and last.rows is None else None

    def _tail_slots(self, position: int, count: int, *, in_place: bool = True) -> Tensor | None:
        """Slots for `count` more tokens in a resident tail, if the layer's share allows one."""
        tail = self._tail()
        if tail and (slots := tail.claim(count)) is not None:
            return slots
        if tail is None or tail.is_shared:
            self.tidy()
        room = self.ledger.shares.room(self)
        own = list(takewhile(lambda s: s.tier is Tier.DEVICE and not (s.rows or s.is_shared), self.segments[::-1]))
        if not own:
            capacity = room.next_tail(self._wanted(position, count)) or 0
            if capacity < max(count, 1):
                return None
            self.segments.append(Segment(self._allocate(capacity), position, position))
        elif not any(self._regrow(last, position + count, room, in_place) for last in (own[::-1], own[:1])):
            return None
        return self.segments[-1].claim(count)

    def _regrow(self, last: list[Segment], end: int, room: sizing.Room, in_place: bool) -> bool:
        """Makes one tail that reaches `end` out of the `last` segments."""
        start, capacity = max(self.first, last[0].start), sum(segment.buffer.shape[0] for segment in last)
        needed = end - start
        wanted = self._wanted(start, needed)
        if in_place and len(last) == 1 and needed + (wanted - needed) // 2 <= capacity <= 2 * wanted:
            live = last[0].piece(start)  # A window slides back to the buffer's start.
            last[0].buffer[: live.end - start].copy_(live.records.clone())
            self.segments[-1] = Segment(last[0].buffer, start, live.end)
        elif capacity := room.regrown(capacity, needed, wanted) or 0:
            self.segments[-len(last) :] = [tiers.merged(self.ledger, self, last, capacity)]
        return capacity > 0

    def _wanted(self, start: int, needed: int, unknown: int = 0) -> int:
        """The capacity for a tail that begins at `start`; at least `unknown` if no length is expected."""
        planned = self.ledger.planned_ends(start + needed - 1)[0] - start
        wanted = planned if planned >= needed else max(placement.with_spare(needed), unknown)
        before = [segment for segment in self.segments if segment.end <= start and segment.tier is Tier.DEVICE]
        if before and before[-1].is_shared:
            wanted = max(wanted, needed + sizing.spare_after_forks([segment.used for segment in before]))
        if self.window is not None:
            wanted = min(wanted, placement.with_spare(max(needed, self.window)))
        if needed <= _REORDERED_TOKENS and self.segments and self.segments[-1].rows is not None:
            wanted = min(wanted, _REORDERED_TOKENS + 1)  # Beam search would seal the rest away unused.
        return wanted

    def _allocate(self, capacity: int) -> Tensor:
        width, dtype = self.record_format(self.layout)
        self.ledger.pool.make_room(self.device, capacity * self.token_bytes)
        return allocate_records((capacity, self.batch_size, self.layout.heads, width), dtype, self.device)

    def _forget_before(self, position: int) -> None:
        if position > self.first:
            self.first = position
            self.segments = [segment for segment in self.segments if segment.end > position]
