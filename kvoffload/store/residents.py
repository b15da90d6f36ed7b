"""Idle sequences that share one budget with the sequence that is running, and give way to it."""

import itertools
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from device_maps.errors import BudgetError
from device_maps.placement import UNLIMITED
from kvoffload.records import Tier
from kvoffload.store import tiers
from kvoffload.store.ledger import Ledger
from kvoffload.store.pool import CPU
from kvoffload.store.segment import Segment

Place = torch.device | Tier
"""A device, where the host tier is on the CPU, or `Tier.DISK` for the spill file."""


class Resident(Protocol):
    """An idle sequence. Nothing but `Residents` changes it."""

    @property
    def ledger(self) -> Ledger: ...
    def loose_tensors(self) -> Iterable[Tensor]:
        """What it holds outside its segments, such as recurrent state."""

    def park(self) -> None:
        """Moves those tensors to the CPU."""

    def wait(self) -> None:
        """Returns once no other thread reads it."""

    def evict(self) -> None:
        """Frees it."""


R = TypeVar("R", bound=Resident)


@dataclass(eq=False)
class _Held(Generic[R]):
    """One buffer or loose tensor, and the segment on it of each resident that holds it."""

    tensor: Tensor
    place: Place
    owners: dict[R, Segment | None] = field(default_factory=dict)


class Residents(Generic[R]):
    """The running sequence is placed as if it had the budget to itself. Before each of its allocations, the least
    recently used residents move from the GPUs to the host, and from there they are evicted.

    A buffer counts once however many sequences read it, and moves for all of them at once.
    """

    def __init__(self, running: Ledger, shared_tensors: Callable[[], list[Tensor]]) -> None:
        """`shared_tensors` gives the loose tensors of the running sequence that residents may hold too."""
        self.lock = threading.RLock()
        self.running, self._shared_tensors = running, shared_tensors
        running.pool.keeper = running.shares.keeper = weakref.ref(self)
        self.room_on_disk: Callable[[int, Callable[[], bool]], AbstractContextManager[None]] = lambda *_: nullcontext()
        """Keeps room for the spill file to grow by some bytes, and may call the function to evict a resident."""
        # The model allocates its state without asking, so room is kept for as much as the last call had.
        self._state_per_row: Counter[Place] = Counter()
        self._num_rows = 0
        self._clock = itertools.count()
        self._last_used: dict[R, int] = {}
        self._holdings: dict[R, list[_Held[R]]] = {}
        # By the tensor's id. Like `_last_used`, each has the least recently used first.
        self._held: dict[Place, dict[int, _Held[R]]] = defaultdict(dict)
        self._sizes: Counter[Place] = Counter()
        # At least what is held in all, so that most allocations need no count.
        self._at_most: dict[torch.device, int] = {}

    def __contains__(self, resident: R) -> bool:
        return resident in self._last_used

    def oldest_first(self) -> list[R]:
        return list(self._last_used)

    def add(self, resident: R) -> None:
        with self.lock:
            self._count(resident)
            self.touch(resident)
            self._state_per_row = Counter()
            for sizes in resident.ledger.shares.other_state().values():
                self._state_per_row.update(dict(sizes.items()))

    def touch(self, resident: R) -> None:
        with self.lock:
            self._last_used.pop(resident, None)
            self._last_used[resident] = next(self._clock)
            for held in self._holdings[resident]:
                in_place = self._held[held.place]
                in_place[id(held.tensor)] = in_place.pop(id(held.tensor))

    def evict(self, resident: R) -> None:
        resident.wait()
        with self.lock:
            self._uncount(resident)
            del self._last_used[resident]
            resident.evict()

    def idle_bytes(self, place: Place) -> int:
        """What the residents hold there and the running sequence does not."""
        with self.lock:
            in_place = self._held[place]
            return self._sizes[place] and self._sizes[place] - sum(
                in_place[key].tensor.nbytes for key in self._in_use() & in_place.keys()
            )

    def expect_rows(self, num_rows: int) -> None:
        self._num_rows = num_rows
        self.make_room_everywhere()

    def make_room_everywhere(self, copies: int = 1) -> None:
        """For what the running sequence holds now, with this many copies of its state."""
        with self.lock:
            self._at_most.clear()
            for place in {place for place in self._sizes if isinstance(place, torch.device)} - {CPU}:
                self.make_room(place, (copies - 1) * self._state_bytes(place))
            self.make_room(CPU, (copies - 1) * self._state_bytes(CPU))

    def make_room(self, place: torch.device, size: int) -> None:
        """For `size` more bytes, as far as the residents can give way."""
        with self.lock:
            if not self._sizes[place]:
                self._at_most.pop(place, None)
                return
            if size and self._at_most.get(place, UNLIMITED) + size <= self.running.shares.limit(place):
                self._at_most[place] += size
                return
            in_use, excess = self._in_use(), self._excess(place, size)
            self._at_most[place] = self.running.shares.limit(place) + excess
            while excess > 0 and (held := self._oldest(place, in_use)) is not None:
                before = self._sizes[place]
                if place == CPU:
                    self.evict(self._oldest_resident(place, in_use))
                else:
                    self._demote(held)
                del held
                excess -= before - self._sizes[place]

    def spilling(self, size: int) -> AbstractContextManager[None]:
        return self.room_on_disk(size, self._evict_from_disk)

    def promote(self, length: int) -> None:
        """Brings the running sequence's first `length` tokens back to their GPUs, as far as its shares allow."""
        shares = self.running.shares
        with self.lock:
            for store in shares.stores.values():
                for place, segment in enumerate(store.segments):
                    if segment.tier is not Tier.HOST or (needed := min(segment.end, length) - segment.start) <= 0:
                        continue
                    is_whole = 2 * needed >= segment.used
                    tokens = len(segment.buffer) if is_whole else needed
                    room = shares.room(store).resident * store.batch_size * store.row_bytes(store.layout)
                    if tokens * segment.token_bytes > room:
                        break
                    self.make_room(store.device, tokens * segment.token_bytes)
                    buffer = tiers.uploaded(self.running, segment, tokens, store.device)
                    if not is_whole:  # A short prefix is not worth the room of the document behind it.
                        store.segments[place] = Segment(buffer, segment.start, length, rows=segment.rows)
                        continue
                    if (held := self._held[CPU].get(id(segment.buffer))) is not None:
                        self._move(held, buffer, Tier.DEVICE, None)
                    segment.move_to(buffer, Tier.DEVICE, None)
            shares.forget()

    def demote_for_all(self, segment: Segment) -> None:
        """Moves a segment of the running sequence from its GPU to the host, if residents share it, and so still do."""
        with self.lock:
            self.make_room(CPU, segment.buffer.nbytes)
            if (held := self._held[segment.buffer.device].get(id(segment.buffer))) is not None:
                buffer, origin = tiers.downloaded(self.running, held.tensor)
                self._move(held, buffer, Tier.HOST, origin)
                segment.move_to(buffer, Tier.HOST, origin)

    def _evict_from_disk(self) -> bool:
        """Evicts the oldest resident with KV of its own in the spill file, if there is one."""
        with self.lock:
            if is_found := self._oldest(Tier.DISK, in_use := self._in_use()) is not None:
                self.evict(self._oldest_resident(Tier.DISK, in_use))
            return is_found

    def _in_use(self) -> set[int]:
        buffers = {id(segment.buffer) for store in self.running.shares.stores.values() for segment in store.segments}
        return buffers | set(map(id, self._shared_tensors()))

    def _state_bytes(self, place: torch.device) -> int:
        return sum(sizes.get(place, 0) for sizes in self.running.shares.other_state().values())

    def _excess(self, place: torch.device, size: int) -> int:
        shares = self.running.shares
        held = shares.held_bytes()
        own = held[place] + (held[Tier.HOST] - shares.parked_bytes) * (place == CPU)  # The limit leaves those out.
        own += max(self._state_per_row[place] * self._num_rows - self._state_bytes(place), 0)
        return own + self.idle_bytes(place) + size - shares.limit(place)

    def _oldest(self, place: Place, in_use: set[int]) -> _Held[R] | None:
        return next((held for key, held in self._held[place].items() if key not in in_use), None)

    def _oldest_resident(self, place: Place, in_use: set[int]) -> R:
        return next(
            resident
            for resident in self._last_used
            if any(held.place == place and id(held.tensor) not in in_use for held in self._holdings[resident])
        )

    def _demote(self, held: _Held[R]) -> None:
        """Moves it to the host in place of older residents. If those are too few, it is the one to go."""
        newest = max(held.owners, key=self._last_used.__getitem__)
        for owner in held.owners:
            owner.wait()
        is_loose, in_use = held.owners[newest] is None, self._in_use()
        size = sum(t.nbytes for t in newest.loose_tensors() if not t.is_cpu) if is_loose else held.tensor.nbytes
        while held.owners and self._excess(CPU, size) > 0:
            older = self._oldest_resident(CPU, in_use) if self._oldest(CPU, in_use) else None
            is_older = older is not None and self._last_used[older] <= self._last_used[newest]
            self.evict(older if older is not None and is_older else next(iter(held.owners)))
        if held.owners and is_loose:
            newest.park()
            self._count(newest)
        elif held.owners:
            try:
                buffer, origin = tiers.downloaded(self.running, held.tensor)
            except BudgetError:  # The system has less host memory than the budget says.
                self.evict(next(iter(held.owners)))
            else:
                self._move(held, buffer, Tier.HOST, origin)

    def _move(self, held: _Held[R], buffer: Tensor, tier: Tier, origin: torch.cuda.Event | None) -> None:
        for owner in held.owners:
            owner.wait()
        self._unlist(held)
        held.tensor, held.place = buffer, buffer.device
        self._list(held)
        for segment in filter(None, held.owners.values()):
            segment.move_to(buffer, tier, origin)

    def _count(self, resident: R) -> None:
        """What it held already keeps its place in the order."""
        stores = resident.ledger.shares.stores.values()
        tensors: list[tuple[Tensor, Segment | None]] = [(s.buffer, s) for store in stores for s in store.segments]
        holdings = {}
        for tensor, segment in [*tensors, *((tensor, None) for tensor in resident.loose_tensors())]:
            place = Tier.DISK if tensor.is_meta else tensor.device
            if (held := self._held[place].get(id(tensor))) is None:
                self._list(held := _Held(tensor, place))
            held.owners[resident] = segment
            holdings[id(tensor)] = held
        self._uncount(resident, keeping=holdings)
        self._holdings[resident] = list(holdings.values())

    def _uncount(self, resident: R, keeping: Iterable[int] = ()) -> None:
        for held in self._holdings.pop(resident, ()):
            if id(held.tensor) not in keeping:
                del held.owners[resident]
                if not held.owners:
                    self._unlist(held)

    def _list(self, held: _Held[R]) -> None:
        self._at_most.clear()
        self._held[held.place][id(held.tensor)] = held
        self._sizes[held.place] += held.tensor.nbytes

    def _unlist(self, held: _Held[R]) -> None:
        del self._held[held.place][id(held.tensor)]
        self._sizes[held.place] -= held.tensor.nbytes
