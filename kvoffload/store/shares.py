"""How much of each device's limit a layer may take, and whether a sequence will fit before it is written."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

import torch

from device_maps import placement
from device_maps.errors import BudgetError
from device_maps.placement import UNLIMITED, WINDOW_SLACK
from device_maps.resolver import DeviceResolver
from device_maps.sizes import format_size
from kvoffload.records import Layout, Tier
from kvoffload.store.limits import Limits
from kvoffload.store.pool import CPU, Keeper
from kvoffload.store.segment import Segment
from kvoffload.store.sizing import Room

# Staging, blocks and exact tokens together leave a layer over a third of its part of a limit.
_AMPLE = 8
_USE_DISK = "keep the rest on disk, with a cache's offload_folder or a store's folder"

OtherState = Callable[[], dict[int, dict[torch.device, int]]]
"""Per layer, the bytes of state that is not in a store, such as recurrent state; empty before its first use.
What is set aside for an assistant has a negative index."""
Spans = Sequence[tuple[int, int]]
"""A sequence as runs of (tokens, stored rows). A prefix that four beams share has one stored row."""


class Holder(Protocol):
    """What accounts need of a layer's store."""

    index: int
    device: torch.device
    layout: Layout
    batch_size: int
    first: int
    length: int
    window: int | None
    segments: list[Segment]
    lent: int
    lent_in_use: int
    is_index: bool

    @property
    def device_bytes(self) -> int: ...
    def row_bytes(self, layout: Layout) -> int: ...
    def needed_bytes(self, token_bytes: int) -> int: ...
    def exact_bytes(self, layout: Layout, rows: int, share: int) -> int: ...
    def select_rows(self, indices: list[int]) -> None: ...
    def fit_share(self, *, spare_block: bool = True) -> Room: ...
    def tidy(self) -> None: ...


class _Division(NamedTuple):
    usable: int
    """A device's limit, less staging and other state."""
    share: int
    index_share: int
    """That of each store of index keys."""


class Shares:
    """Divides one sequence's limits among its layers.

    Free memory is read, and each device divided, at most once a step, so that a layer's question costs the same
    however many layers there are.
    """

    def __init__(
        self,
        resolver: DeviceResolver,
        limits: Limits | None,
        other_state: OtherState,
        activation_bytes: int,
        disk: bool,
    ) -> None:
        self.resolver, self.limits, self.other_state, self.has_disk = resolver, limits, other_state, disk
        # Weak, so that dropping a cache frees it without waiting for the cycle collector.
        self.stores: WeakValueDictionary[int, Holder] = WeakValueDictionary()
        self.staging: dict[torch.device, int] = {}
        self.widest_token = 0
        """The most bytes that a stored token of one layer has, which a staging slot must hold."""
        self.tokens_in_step = 0
        self._index_tokens = 0
        self.planned_rows = 0
        """The batch that the sequence will have, if known. Shares are sized for it from the start."""
        self.planned_tokens = 0
        self.state_rows = 0
        """The batch of the other state, while it is not that of the stores."""
        self.parked_bytes = self.parked_on_disk = 0
        """What checkpoints take of host memory and of the disk."""
        self.keeper: Callable[[], Keeper | None] = lambda: None
        """That of the idle sequences whose memory this one may take."""
        self._activation_bytes = activation_bytes
        self._limits: dict[torch.device, int] = {}
        self._divisions: dict[torch.device, _Division] = {}
        self._step: int | None = None
        self._held: Counter[torch.device | Tier] = Counter()
        self._counted: dict[int, dict[torch.device | Tier, int]] = {}
        self._last_asker = -1

    def forget(self) -> None:
        """Makes the next question read free memory again."""
        self._step = None
        self._limits, self._divisions = {}, {}

    def recount(self) -> None:
        """For a store that has allocated without asking."""
        self._step = None

    def count_parked(self, in_memory: int, on_disk: int) -> None:
        self.parked_bytes, self.parked_on_disk = in_memory, on_disk
        self.forget()

    def expect_index(self, tokens: int) -> None:
        """Sets room aside for the index keys of this many tokens, before the KV gets any."""
        self._index_tokens = tokens
        self.forget()

    def index_stores(self) -> list[Holder]:
        return [store for store in self.stores.values() if store.is_index]

    def spills(self, device: torch.device) -> bool:
        return self.limits is not None and (device.type == "cuda" or self.has_disk)

    def room(self, store: Holder) -> Room:
        if self.limits is None:
            return Room(UNLIMITED, UNLIMITED, 0, UNLIMITED)
        self._catch_up(store)
        device, layout, rows = store.device, store.layout, max(store.batch_size, self.planned_rows)
        if device not in self._divisions:
            layouts = {index: other.layout for index, other in self.stores.items() if other.batch_size}
            self._divisions[device] = self._divide(device, layouts, rows, self._other_state(rows), None)
        usable = self._divisions[device].usable
        share, block, exact = self._parts(store, device, layout, rows, self._divisions[device])
        in_segments = sum(segment.buffer.nbytes for segment in store.segments if segment.tier is Tier.DEVICE)
        held, free = max(store.device_bytes, in_segments + exact), usable - self._held[device]
        token_bytes = store.batch_size * store.row_bytes(layout)
        return Room((min(share - held, free) - block) // token_bytes, free // token_bytes, block // token_bytes, share)

    def host_room(self, store: Holder) -> int:
        """Bytes of host memory that may still be taken for KV."""
        self._catch_up(store)
        return self._host_limit(self.widest_token) - self._held[Tier.HOST] - self._held[CPU]

    def limit(self, device: torch.device) -> int:
        assert self.limits is not None
        if device not in self._limits:
            computes = device != CPU or CPU in map(self.resolver.best_guess, self.stores)
            held = self.held_bytes()
            if (keeper := self.keeper()) is not None:
                held[device] += keeper.idle_bytes(device)
            self._limits[device] = self.limits.limit(
                device,
                computes=computes,
                held=held[device] + (held[Tier.HOST] if device == CPU else 0),
                activations=self._activation_bytes * self.tokens_in_step if computes else 0,
            ) - (self.parked_bytes if device == CPU else 0)
        return self._limits[device]

    def staging_bytes(self, device: torch.device, widest_token: int, other: int = 0) -> int:
        """The size that the staging on `device` has, or will have when it is first needed."""
        allocated = self.staging.get(device, 0)
        if allocated >= placement.staging_bytes(0, widest_token):
            return allocated
        return placement.staging_bytes(self.limit(device) - other, widest_token)

    def held_bytes(self) -> Counter[torch.device | Tier]:
        """Everything that is allocated on each device, and under `Tier.HOST` for the KV behind the GPUs."""
        held: Counter[torch.device | Tier] = Counter({CPU: self.parked_bytes})
        for sizes in (self.staging, *self.other_state().values()):
            held.update(dict(sizes.items()))
        for store in self.stores.values():
            if store.batch_size:
                held.update(_held_by(store))
        return held

    def other_bytes(self, device: torch.device) -> int:
        return sum(state.get(device, 0) for state in self._other_state(self.planned_rows).values())

    def fit(
        self, spans: Spans, layouts: Mapping[int, Layout], other_bytes: Mapping[int, int] | None
    ) -> tuple[int, dict[int, int]]:
        """Refuses `spans` if memory cannot hold them and there is no disk. What is held now counts as free.

        Returns the bytes that will go to disk, and for each layer the bytes that it can afford to waste.
        """
        self.forget()
        rows, tokens = spans[-1][1], sum(count for count, _ in spans)
        other = self._other_state(rows)
        if not (other or other_bytes) and self._is_ample(layouts, rows * (tokens + WINDOW_SLACK)):
            return 0, {}
        if other_bytes is not None:
            other = {index: {self.resolver.best_guess(index): size} for index, size in other_bytes.items()}
            for device in {device for sizes in other.values() for device in sizes}:
                if (size := sum(sizes.get(device, 0) for sizes in other.values())) > self.limit(device):
                    raise self.state_too_large(device, size)
        devices = {index: self.resolver.best_guess(index) for index in layouts}
        divisions = {on: self._divide(on, layouts, rows, other, tokens) for on in set(devices.values())}
        slack, needed, resident_total, for_host, for_disk, widest = {}, 0, 0, 0, 0, 0
        for index, layout in layouts.items():
            store, device = self.stores[index], devices[index]
            share, block, exact = self._parts(store, device, layout, rows, divisions[device])
            row_bytes = store.row_bytes(layout)
            size = row_bytes * sum(count * stored for count, stored in spans)
            if spans[0][1] != rows:  # The tokens that are exact when the rows part are later stored for each.
                size += exact * row_bytes // (layout.heads * layout.width * layout.dtype.itemsize)
            if store.window is not None:
                size = min(size, row_bytes * rows * placement.with_spare(store.window))
            # Only whole tokens are stored. The last block stays on the device unless the rows change under it.
            token_bytes = rows * row_bytes
            resident = (share - block - exact) // token_bytes * token_bytes
            if size <= (with_block := resident + block // token_bytes * token_bytes) and spans[0][1] == rows:
                resident = max(resident, min(size, with_block))
            needed, resident_total = needed + size, resident_total + resident
            slack[index], widest = max(resident - size, 0), max(widest, token_bytes)
            if device.type == "cuda":
                for_host += max(size - resident, 0)
            else:
                for_disk += max(size - resident, 0)
        host = 0
        if any(device.type == "cuda" for device in divisions):
            on_cpu = divisions[CPU].usable if CPU in divisions else 0
            host = max(self._host_limit(widest) - on_cpu, 0)
        for_disk += max(for_host - host, 0)
        if for_disk and not self.has_disk:
            raise self._refusal(
                f"{tokens:,} tokens need {format_size(needed)} of KV, but the budget and free memory allow "
                f"{format_size(min(resident_total + host, needed - for_disk))}. Raise the budget if the machine has "
                f"more, ask for fewer tokens, or {_USE_DISK}."
            )
        spare = UNLIMITED if self.has_disk else max(host - for_host, 0) // max(len(layouts), 1)
        return for_disk + bool(for_disk) * len(layouts) * widest, {index: size + spare for index, size in slack.items()}

    def full(self, store: Holder) -> BudgetError:
        token_bytes = store.batch_size * store.row_bytes(store.layout) * len(self.stores)
        return self._refusal(
            f"The KV has outgrown the {format_size(self.limit(CPU))} of host memory that the cache may "
            f"use, after {store.length:,} tokens of {format_size(token_bytes)} each. Raise the "
            f"budget for 'cpu' if the machine has more, or {_USE_DISK}."
        )

    def state_too_large(self, device: torch.device, size: int) -> BudgetError:
        return self._refusal(
            f"The cache needs {format_size(size)} on {device}, but the budget and free memory allow "
            f"{format_size(self.limit(device))}, and this model has layers whose state cannot be offloaded. Raise the "
            "budget, or use fewer tokens or a smaller batch."
        )

    def _refusal(self, message: str) -> BudgetError:
        """A retry must not be refused on the same reading of free memory."""
        assert self.limits is not None
        self.forget()
        self.limits.forget()
        return BudgetError(message)

    def _is_ample(self, layouts: Mapping[int, Layout], tokens: int) -> bool:
        """Whether any device alone could hold `tokens` many times over, so that a short call need not divide them."""
        widest = max(layout.heads * layout.quantized_width * layout.dtype.itemsize for layout in set(layouts.values()))
        size = _AMPLE * len(self.stores) * tokens * widest
        return all(size <= self.limit(device) for device in set(map(self.resolver.best_guess, layouts)))

    def _catch_up(self, store: Holder) -> None:
        """Brings the totals up to date. A store asks before it allocates, so only the last asker can have grown."""
        stale = [store, self.stores.get(self._last_asker, store)]
        if store.length != self._step:
            self.forget()
            self._step, self._held, self._counted = store.length, Counter(), {}
            stale = list(self.stores.values())
        for each in stale:
            if each.batch_size or each.index in self._counted:
                for place, size in self._counted.get(each.index, {}).items():
                    self._held[place] -= size
                self._counted[each.index] = _held_by(each)
                for place, size in self._counted[each.index].items():
                    self._held[place] += size
        self._last_asker = store.index

    def _host_limit(self, widest_token: int) -> int:
        return self.limit(CPU) - (self.staging_bytes(CPU, widest_token) if self.has_disk else 0)

    def _other_state(self, rows: int) -> dict[int, dict[torch.device, int]]:
        """As it will be with `rows` rows. Layers that have not run are taken to be like the largest that has."""
        state = self.other_state()
        largest = max((sum(sizes.values()) for index, sizes in state.items() if index >= 0), default=0)
        if not largest:
            return state
        present = self.state_rows or max((store.batch_size for store in self.stores.values()), default=0) or rows or 1
        state = {index: sizes or {self.resolver.best_guess(index): largest} for index, sizes in state.items()}
        return {
            index: {device: size * (rows or present) // present for device, size in sizes.items()}
            for index, sizes in state.items()
        }

    def _divide(
        self,
        device: torch.device,
        layouts: Mapping[int, Layout],
        rows: int,
        other: Mapping[int, Mapping[torch.device, int]],
        final_tokens: int | None,
    ) -> _Division:
        """For a whole sequence of `final_tokens`, or else for the present step."""
        is_final = final_tokens is not None
        row_bytes = {index: self.stores[index].row_bytes(layout) for index, layout in layouts.items()}
        # A layer that has not run is taken to be like those with its window. If none has, it could need anything.
        alike = {self.stores[index].window: size for index, size in sorted(row_bytes.items(), key=lambda kv: kv[1])}
        needs = {} if is_final else {index: UNLIMITED for index, sizes in other.items() if not sizes}
        indexes = []
        for index, store in self.stores.items():
            size = row_bytes.get(index) or alike.get(store.window)
            if not store.is_index:
                needs[index] = store.needed_bytes(rows * size) if size else UNLIMITED
            elif self.resolver.may_be_on(index, device):
                tokens = final_tokens or max(self._index_tokens, self.planned_tokens, store.length)
                indexes.append((tokens, rows * store.row_bytes(layouts.get(index) or next(iter(layouts.values())))))
        here = [need for index, need in needs.items() if self.resolver.may_be_on(index, device)]
        state, spills = sum(sizes.get(device, 0) for sizes in other.values()), self.spills(device)
        widest = max(rows * max(row_bytes.values()), 0 if is_final else self.widest_token)
        usable = self.limit(device) - state - (self.staging_bytes(device, widest, state) if spills else 0)
        index_share = placement.index_share(usable, indexes, (len(here) + 1) * widest)
        share = placement.fair_share(usable - len(indexes) * index_share, here or [UNLIMITED], spills=spills)
        return _Division(usable, share, index_share)

    def _parts(
        self, store: Holder, device: torch.device, layout: Layout, rows: int, division: _Division
    ) -> tuple[int, ...]:
        """A layer's share, and the parts of it for the block that moves on and for an 8-bit store's exact tokens."""
        token_bytes = rows * store.row_bytes(layout)
        share = division.index_share if store.is_index else min(division.share, store.needed_bytes(token_bytes))
        if store.lent:  # If free memory has shrunk since, new tokens must still have somewhere to go.
            share = max(share - store.lent, min(share, token_bytes + store.exact_bytes(layout, rows, 0)))
        block = placement.block_bytes(share, token_bytes) if self.spills(device) else 0
        exact = store.exact_bytes(layout, rows, share)
        if share < block + exact:
            layers = sum(self.resolver.may_be_on(index, device) for index in {*self.stores, *self.other_state()})
            least = token_bytes + store.exact_bytes(layout, rows, 0)
            needed = placement.smallest_limit(layers, least) + self.other_bytes(device)
            raise self._refusal(
                f"The cache needs at least {format_size(needed)} ({needed:,} bytes) on {device} for one token of each "
                f"of {layers} layers and for staging, but the budget and free memory allow "
                f"{format_size(self.limit(device))}. Raise the budget, or use a smaller batch."
            )
        return share, block, exact


def _held_by(store: Holder) -> dict[torch.device | Tier, int]:
    in_host = sum(segment.buffer.nbytes for segment in store.segments if segment.tier is Tier.HOST)
    on_device = store.device_bytes + store.lent_in_use
    return {store.device: on_device, Tier.HOST: in_host} if in_host else {store.device: on_device}
