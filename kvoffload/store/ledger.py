"""What one cache holds in each tier, and how much more each layer may take."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary, proxy

import torch

from device_maps import placement
from device_maps.errors import BudgetError
from device_maps.placement import NUM_SLOTS, UNLIMITED, Room
from device_maps.resolver import META, DeviceResolver
from device_maps.sizes import format_size
from kvoffload.records import Layout, Tier
from kvoffload.store.limits import Budget, Limits
from kvoffload.store.pool import CPU, Pool
from kvoffload.store.segment import Segment
from kvoffload.store.tiers import Tiers

OtherState = Callable[[], dict[int, dict[torch.device, int]]]
"""Per layer, the bytes of state that is not in a store, such as recurrent state; empty before its first use."""


class Holder(Protocol):
    """What the ledger needs to know of a layer's store."""

    index: int
    device: torch.device
    batch_size: int
    length: int
    window: int | None
    segments: list[Segment]

    @property
    def token_bytes(self) -> int: ...
    @property
    def needed_bytes(self) -> int: ...
    @property
    def device_bytes(self) -> int: ...
    def select_rows(self, indices: list[int]) -> None: ...
    def fit_share(self, *, spare_block: bool = True) -> Room: ...


class Usage(NamedTuple):
    """What one sequence holds, and what it has moved."""

    device_bytes: dict[torch.device, int]
    host_bytes: int
    pinned_bytes: int
    disk_bytes: int
    uploaded_bytes: int
    downloaded_bytes: int


class Ledger:
    def __init__(
        self,
        pool: Pool,
        resolver: DeviceResolver,
        budget: Budget | None,
        other_state: OtherState,
        activation_bytes: int,
    ) -> None:
        self.resolver = resolver
        self.pool = pool
        self.limits = None if budget is None else Limits(budget)
        self.tiers = Tiers(proxy(self), pool.folder)
        # Weak, so that dropping a cache frees it without waiting for the cycle collector.
        self.holders: WeakValueDictionary[int, Holder] = WeakValueDictionary()
        self.staging: dict[torch.device, int] = {}
        self.tokens_in_step = 0
        self.expected_length = 0
        """The length that the caller plans to reach, if known: buffers are then allocated once."""
        self.required_length = 0
        self.reclaimable: Callable[[torch.device], int] | None = None
        """For a trial on behalf of another cache: what that one holds, and would free first."""
        self.widest_token = 0
        """The most bytes that a stored token of one layer has, which a staging slot must hold."""
        self._other_state = other_state
        self.activation_bytes = activation_bytes
        self._has_disk = pool.folder is not None

    def given(self, device: torch.device) -> int | None:
        """The budget that the user named for a compute device."""
        return self.limits.given(device) if self.limits else None

    def expect(self, length: int) -> None:
        """Sizes new buffers for `length` tokens; 0 if it is unknown."""
        self.expected_length = length
        if not length:
            self.required_length = 0

    def check_fits(
        self,
        spans: Sequence[tuple[int, int]],
        layouts: Mapping[int, Layout] | None = None,
        other_bytes: Mapping[int, int] | None = None,
    ) -> None:
        """Refuses content of (tokens, stored rows) spans at which the tiers would be full."""
        self.required_length = sum(tokens for tokens, _ in spans)
        first = next(iter(self.holders.values()), None)
        if first is not None and first.length:
            self.check_length(first)

    def check_other_state(self) -> None:
        """Refuses state outside the stores that has outgrown the budget."""

    def select_rows(self, indices: list[int]) -> None:
        """Makes row `i` of every store what row `indices[i]` was."""
        filled = [holder for holder in self.holders.values() if holder.length]
        grows = any(len(indices) > holder.batch_size for holder in filled)
        for holder in filled:
            holder.select_rows(indices)
        if grows:
            self.rebalance()

    def rebalance(self) -> None:
        """Moves KV on where layers' shares have shrunk since it was placed."""
        for holder in self.holders.values():
            if holder.length and self.spills(holder.device):
                holder.fit_share(spare_block=False)

    def settle(self) -> None:
        self.tiers.settle()

    def free_staging(self) -> None:
        self.tiers.free_staging()

    def clear(self) -> None:
        self.tiers.clear()

    def usage(self) -> Usage:
        device_bytes, links = self.device_bytes(), self.tiers.links.values()
        return Usage(
            device_bytes=device_bytes,
            host_bytes=self.stored_bytes(Tier.HOST),
            pinned_bytes=self.pinned_bytes() + (0 if CPU in device_bytes else self.staging.get(CPU, 0)),
            disk_bytes=self.stored_bytes(Tier.DISK),
            uploaded_bytes=sum(link.uploaded_bytes for link in links),
            downloaded_bytes=sum(link.downloaded_bytes for link in links),
        )

    def spills(self, device: torch.device) -> bool:
        return self.limits is not None and (device.type == "cuda" or self._has_disk)

    def room(self, holder: Holder) -> Room:
        if self.limits is None:
            return Room(UNLIMITED, UNLIMITED, 0)
        device, token_bytes = holder.device, holder.token_bytes
        usable = self._usable(device, holder)
        share = min(self._share(device, usable), holder.needed_bytes)
        free = usable - sum(other.device_bytes for other in self.stores_on(device))
        block = placement.block_tokens(share, token_bytes) if self.spills(device) else 0
        if share < block * token_bytes:
            raise self._too_small(holder)
        return Room(min(share - holder.device_bytes, free) // token_bytes - block, free // token_bytes, block)

    def host_room(self, holder: Holder) -> int:
        """Bytes that may still be pinned for KV."""
        staging = NUM_SLOTS * self.slot_bytes(CPU, holder) if self._has_disk else 0
        return self.limit(CPU, holder) - staging - self.pinned_bytes() - self._compute_bytes(CPU)

    def slot_bytes(self, device: torch.device, holder: Holder) -> int:
        """The size that the staging slots on `device` have, or will have when they are first needed."""
        token_bytes = self.widest_token
        allocated = self.staging.get(device, 0) // NUM_SLOTS
        if allocated >= token_bytes:
            return allocated
        size = placement.slot_bytes(self.limit(device, holder) - self._other_bytes(device), token_bytes)
        pinned = device == CPU != holder.device
        return (
            max(placement.power_of_two_above(size) // 2, placement.power_of_two_above(token_bytes)) if pinned else size
        )

    def limit(self, device: torch.device, holder: Holder) -> int:
        assert self.limits is not None
        computes = device != CPU or holder.device == CPU
        return self.limits.limit(
            device,
            computes=computes,
            held=lambda: (self.reclaimable or self.held_bytes)(device),
            activations=self.activation_bytes * self.tokens_in_step if computes else 0,
            step=holder.length,
        )

    def stores_on(self, device: torch.device) -> list[Holder]:
        return [holder for holder in self.holders.values() if holder.device == device]

    def held_bytes(self, device: torch.device) -> int:
        pinned = self.pinned_bytes() if device == CPU else 0
        return self._compute_bytes(device) + self.staging.get(device, 0) + pinned

    def device_bytes(self) -> dict[torch.device, int]:
        """Everything that the cache has allocated on each compute device, staging included."""
        devices = [holder.device for holder in self.holders.values() if holder.device != META]
        devices += [device for state in self._other_state().values() for device in state]
        return {device: self._compute_bytes(device) + self.staging.get(device, 0) for device in devices}

    def stored_bytes(self, tier: Tier) -> int:
        return sum(segment.used_bytes for segment in self._segments(tier))

    def pinned_bytes(self) -> int:
        return sum(placement.power_of_two_above(s.buffer.nbytes) for s in self._segments(Tier.HOST))

    def full(self, holder: Holder) -> BudgetError:
        return BudgetError(
            f"The KV has outgrown the {format_size(self.limit(CPU, holder))} of host memory that the cache may "
            f"use, after {holder.length:,} tokens of {format_size(self._token_bytes(holder))} each. Raise the "
            "budget for 'cpu' if the machine has more, or pass offload_folder to keep the rest on disk."
        )

    def check_length(self, holder: Holder, tokens: int = 0) -> None:
        """Refuses now a length at which the tiers would be full, taking layers not yet seen to be like `holder`."""
        if self.limits is None or self._has_disk or holder is not next(iter(self.holders.values())):
            return
        tokens = max(tokens, self.required_length)
        needed = sum(
            min(tokens, other.window or tokens) * (other.token_bytes or holder.token_bytes)
            for other in self.holders.values()
        )
        devices = {holder.device, *map(self.resolver.expected_device, self.holders)} - {META}
        allowed = sum(self._usable(device, holder) for device in devices)
        allowed += 0 if CPU in devices else self.limit(CPU, holder)
        if needed > allowed:
            raise BudgetError(
                f"{tokens:,} tokens need {format_size(needed)} of KV, but the budget and free memory allow "
                f"{format_size(allowed)}. Raise the budget if the machine has more, ask for fewer tokens, or "
                "pass offload_folder to keep the rest on disk."
            )

    def _segments(self, tier: Tier) -> Iterator[Segment]:
        return (segment for holder in self.holders.values() for segment in holder.segments if segment.tier is tier)

    def _other_bytes(self, device: torch.device) -> int:
        return sum(state.get(device, 0) for state in self._other_state().values())

    def _compute_bytes(self, device: torch.device) -> int:
        return sum(holder.device_bytes for holder in self.stores_on(device)) + self._other_bytes(device)

    def _usable(self, device: torch.device, holder: Holder) -> int:
        staging = NUM_SLOTS * self.slot_bytes(device, holder) if self.spills(device) else 0
        return self.limit(device, holder) - staging - self._other_bytes(device)

    def _share(self, device: torch.device, usable: int) -> int:
        return placement.fair_share(usable, self._needs(device), spills=self.spills(device))

    def _needs(self, device: torch.device) -> list[int]:
        # A layer that has not run yet could need anything, so shares only grow as layers become known.
        needs = {index: UNLIMITED for index, state in self._other_state().items() if not state}
        needs |= {i: h.needed_bytes if h.batch_size else UNLIMITED for i, h in self.holders.items()}
        return [need for index, need in needs.items() if self.resolver.may_be_on(index, device)]

    def _token_bytes(self, holder: Holder) -> int:
        return sum(other.token_bytes or holder.token_bytes for other in self.holders.values())

    def _too_small(self, holder: Holder) -> BudgetError:
        device = holder.device
        layers = len(self._needs(device))
        needed = placement.smallest_limit(layers, holder.token_bytes) + self._other_bytes(device)
        return BudgetError(
            f"The cache needs at least {format_size(needed)} ({needed:,} bytes) on {device} for one token of each "
            f"of {layers} layers and for staging, but the budget and free memory allow "
            f"{format_size(self.limit(device, holder))}. Raise the budget, or use a smaller batch."
        )
