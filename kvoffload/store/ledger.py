"""One sequence's account: what it holds in each tier, what it is going to hold, and what it has moved."""

import operator
import os
import threading
import weakref
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import torch

from device_maps import placement
from device_maps.errors import BudgetError, KVOffloadError
from device_maps.memory import free_bytes
from device_maps.placement import UNLIMITED
from device_maps.resolver import META, DeviceResolver
from kvoffload.records import Layout, Tier
from kvoffload.store.limits import Budget, Limits
from kvoffload.store.pool import CPU, Pool, Staging
from kvoffload.store.shares import Holder, OtherState, Shares, Spans
from kvoffload.transfer.disk import Extent
from kvoffload.transfer.read_ahead import NUM_SLOTS, ReadAhead, Traffic


class Usage(NamedTuple):
    """What one sequence holds, shared buffers included, and what it has moved."""

    device_bytes: dict[torch.device, int]
    host_bytes: int
    pinned_bytes: int
    disk_bytes: int
    uploaded_bytes: int
    downloaded_bytes: int


class Ledger:
    """Keeps the stores of one sequence within its budget, and does what concerns them all.

    A call that fills a cache goes: `check_fits`, which may refuse; then dropping what is not reused; `expect`; the
    steps; and `expect(0)` at the end. Steps also work unannounced, and then a full tier is an error in the step.
    """

    def __init__(
        self,
        pool: Pool,
        resolver: DeviceResolver,
        budget: Budget | None,
        other_state: OtherState,
        activation_bytes: int,
    ) -> None:
        self.pool, self.resolver, self.activation_bytes = pool, resolver, activation_bytes
        for device in resolver.devices() if pool.folder is not None else ():
            if device.type not in ("cpu", "cuda", "meta"):
                raise KVOffloadError(
                    f"offload_folder needs a model on CUDA GPUs or the CPU, but this one runs on {device}. Leave it "
                    f"out to keep the KV on {device}."
                )
        limits = None if budget is None else Limits(budget)
        self.shares = Shares(resolver, limits, other_state, activation_bytes, pool.folder is not None)
        self.uploads, self.downloads = Traffic(), Traffic()
        self.expected_length = 0
        self.slack: dict[int, int] = {}
        """The bytes that each layer can waste and still hold what `check_fits` has promised."""
        self._spans: Spans = ()
        self._is_checked = True
        self._reserved: Extent | None = None
        self._staging: Staging | None = None
        self._placed: dict[torch.device, list[weakref.ref[Holder]]] = {}
        self._layouts_seen: set[tuple[object, ...]] = set()
        self._other_bytes = 0
        self._process = pool.process

    def given(self, device: torch.device) -> int | None:
        """The budget that the user named for a compute device."""
        return self.shares.limits.given(device) if self.shares.limits else None

    def expect(self, length: int) -> None:
        """Sizes new buffers for `length` tokens. With 0 the plan is over, and the room that it left unused goes."""
        self.expected_length = self.shares.planned_tokens = length
        if not length:
            self._plan((), {}, None)
            for store in self.shares.stores.values():
                if store.segments:
                    store.tidy()

    def check_fits(
        self,
        spans: Spans,
        layouts: Mapping[int, Layout] | None = None,
        other_bytes: Mapping[int, int] | None = None,
    ) -> None:
        """Raises `BudgetError`, and changes nothing, unless the tiers can hold `spans` in place of what they hold now.

        Room on the disk is reserved until `expect(0)`. `layouts` and `other_bytes` describe the layers, where they
        will not be as they are. An empty cache has nothing to lose, and is checked when its first layer arrives.
        """
        stores = self.shares.stores
        spans = [span for span in spans if span[0]] or spans[-1:]
        if layouts is None and (known := {index: s.layout for index, s in stores.items() if s.batch_size}):
            layouts = dict.fromkeys(stores, next(iter(known.values()))) | known
        slack: dict[int, int] = {}
        reserved = None
        if (layouts or other_bytes) and spans and self.shares.limits is not None:
            for_disk, slack = self.shares.fit(spans, layouts or {}, other_bytes)
            self._reserved = None
            own = (s for store in stores.values() for s in store.segments if s.tier is Tier.DISK and not s.is_shared)
            if (more := for_disk - sum(segment.buffer.nbytes for segment in own)) > 0:
                reserved = self.pool.extent(more, reserves=True)
        self._plan(spans, slack, reserved)
        self._is_checked = layouts is not None

    def can_park(self, size: int, length: int, rows: int = 0) -> bool:
        """Whether host memory has room for `size` more bytes, now and with the KV of `length` tokens all in memory."""
        shares = self.shares
        if shares.limits is None:
            return size <= free_bytes(CPU) // 4
        shares.forget()
        held, layouts = shares.held_bytes(), {i: s.layout for i, s in shares.stores.items() if s.batch_size}
        if held[CPU] + held[Tier.HOST] + size > shares.limit(CPU) + shares.parked_bytes:
            return False
        rows = rows or max([1, shares.planned_rows, *(store.batch_size for store in shares.stores.values())])
        shares.parked_bytes += size
        try:
            return not shares.fit([(length, rows)], layouts, None)[0]
        except BudgetError:
            return False
        finally:
            shares.count_parked(shares.parked_bytes - size, shares.parked_on_disk)

    def check_plan(self) -> None:
        """`check_fits` for the same tokens again, after the layers' shares have changed."""
        self.check_fits(self._spans)

    def may_offload(self) -> bool:
        return self.shares.limits is not None and (self.shares.has_disk or torch.cuda.is_initialized())

    def check_process(self) -> None:
        """Before a step: in a forked worker, refuses KV that is on the parent's disk before torch computes anything."""
        if os.getpid() != self._process:
            for store in self.shares.stores.values():
                for on_disk in filter(None, (segment.on_disk for segment in store.segments)):
                    on_disk.extent.file.fileno()
            self._process = os.getpid()

    def check_other_state(self) -> None:
        """After a step: moves KV on if state outside the stores has grown, or raises if the budget cannot hold it."""
        before, state = self._other_bytes, self.shares.other_state()
        self._other_bytes = sum(sum(sizes.values()) for sizes in state.values())
        if self._other_bytes != before and (keeper := self.shares.keeper()) is not None:
            keeper.make_room_everywhere()
        if self._other_bytes == before or not self._over_budget():
            return
        self.free_staging()
        self._other_bytes = 0  # So that the next step is checked too, if this one is refused.
        self.rebalance()
        for device, held in self._over_budget().items():
            raise self.shares.state_too_large(device, held)

    def select_rows(self, indices: list[int]) -> None:
        """Makes row `i` of every store what row `indices[i]` was, or raises and leaves them all as they were."""
        stores = [store for store in self.shares.stores.values() if store.length]
        if not stores or len(indices) == stores[0].batch_size:
            for store in stores:
                store.select_rows(indices)
            return
        # Shared segments are never written over, so these copies of the stores' fields stay true.
        before = [vars(store) | {"segments": [segment.share() for segment in store.segments]} for store in stores]
        old_rows, state_rows = stores[0].batch_size, self.shares.state_rows
        self.shares.state_rows = state_rows or old_rows
        self.shares.forget()
        try:
            for store in stores:
                store.select_rows(indices)
            if len(indices) > old_rows:
                self._measure_tokens()
                for store in stores:
                    room = store.fit_share(spare_block=False)
                    if room.resident < -room.block:
                        raise self.shares.full(store)
        except BaseException:
            for store, fields in zip(stores, before, strict=True):
                vars(store).update(fields)
            raise
        else:
            before.clear()
            for store in stores:
                store.tidy()
        finally:
            self.shares.state_rows = state_rows
            self._measure_tokens()

    def rebalance(self) -> None:
        """Moves KV on where layers' shares have shrunk since it was placed."""
        self._measure_tokens()
        for store in self.shares.stores.values():
            if store.length:
                store.fit_share(spare_block=False)

    def settle(self) -> None:
        """Waits out the reads that an interrupted step left running, before their sources can change."""
        self.shares.forget()
        if self._staging is not None:
            self._staging.settle()

    def free_staging(self) -> None:
        """It is taken again when it is needed, at the size that then fits."""
        self.settle()
        self._staging = None
        self.shares.staging.clear()

    def clear(self) -> None:
        """For when the stores are emptied. What `check_fits` and `expect` were told still holds."""
        self.free_staging()
        self.pool.free_relays()
        self._layouts_seen.clear()
        self.shares.widest_token = self._other_bytes = 0
        self.shares.expect_index(0)
        if self.shares.limits is not None:
            self.shares.limits.forget()

    def usage(self) -> Usage:
        held, stores = self.shares.held_bytes(), list(self.shares.stores.values())
        devices = [store.device for store in stores if store.device != META]
        devices += [device for state in self.shares.other_state().values() for device in state]
        segments = [segment for store in stores for segment in store.segments]
        host, disk = (sum(s.used * s.token_bytes for s in segments if s.tier is t) for t in (Tier.HOST, Tier.DISK))
        pinned = held[Tier.HOST] + (0 if CPU in devices else held[CPU])
        on_devices = {device: held[device] for device in devices}
        disk += self.shares.parked_on_disk
        return Usage(on_devices, host, pinned, disk, self.uploads.bytes, self.downloads.bytes)

    def stores_on(self, device: torch.device) -> list[Holder]:
        if device not in self._placed:
            self._placed[device] = [weakref.ref(s) for s in self.shares.stores.values() if s.device == device]
        return list(filter(None, map(operator.call, self._placed[device])))

    # The rest is for the stores.

    def place(self, store: Holder) -> None:
        """Notes the layout, the batch and the device that `store` has been given."""
        shares, kind = self.shares, (store.window, store.layout, store.batch_size)
        if kind not in self._layouts_seen or self.resolver.expected_device(store.index) != store.device:
            shares.forget()  # The shares were divided on a guess that this layer proves wrong.
        self._layouts_seen.add(kind)
        self.resolver.place(store.index, store.device)
        self._placed = {}
        rows = max(store.batch_size, shares.planned_rows)
        shares.widest_token = max(shares.widest_token, rows * store.row_bytes(store.layout))

    def is_uniform(self, index: int, device: torch.device) -> bool:
        """Whether all layers so far are of one kind, and the one at `index` was expected on `device`."""
        return len(self._layouts_seen) == 1 and self.resolver.expected_device(index) == device

    def check_first_step(self, store: Holder, num_tokens: int) -> None:
        """Refuses at the first layer of an empty cache what the tiers could not hold."""
        if not self._is_checked:
            self.check_fits(self._spans)
        elif not self._spans and self.shares.limits is not None and store is next(iter(self.shares.stores.values())):
            self.shares.fit([(num_tokens, store.batch_size)], dict.fromkeys(self.shares.stores, store.layout), None)

    def planned_ends(self, position: int) -> tuple[int, int]:
        """For a buffer that holds `position`: up to where it is expected to be filled, and up to where it can be."""
        end = 0
        for (tokens, rows), (_, next_rows) in pairwise([*self._spans, (0, self.shares.planned_rows)]):
            end += tokens
            if end > position and rows != next_rows:
                return min(self.expected_length, end), end
        return self.expected_length, end if end > position else UNLIMITED

    def disk_extent(self, size: int, unit: int) -> Extent:
        """Up to `size` bytes of the spill file in whole `unit`s, from the reserved part while that lasts."""
        reserved = self._reserved
        if reserved is not None and reserved.size >= unit:
            return reserved.split(min(size, reserved.size // unit * unit))
        return self.pool.extent(size)

    def ring(self, device: torch.device, store: Holder) -> ReadAhead:
        """The calling thread's staging on `device`, at the size that this sequence's budget gives it."""
        if self._staging is None or self._staging.thread != (os.getpid(), threading.get_ident()):
            self._staging = self.pool.staging()
        shares, key = self.shares, (device, store.device == CPU)
        size = shares.staging.get(device, 0)
        if size < NUM_SLOTS * shares.widest_token:
            other = shares.other_bytes(device) if device == store.device else 0
            size = shares.staging[device] = shares.staging_bytes(device, shares.widest_token, other)
        ring = self._staging.rings.get(key) or self._staging.add_ring(*key)
        if ring.slot_bytes != size // NUM_SLOTS:
            self.pool.make_room(device, 0)  # It is counted already.
            ring.resize(size // NUM_SLOTS)
        if device != CPU:
            ring.traffic = self.uploads
        return ring

    def _plan(self, spans: Spans, slack: dict[int, int], reserved: Extent | None) -> None:
        self._spans, self.slack, self._reserved, self._is_checked = spans, slack, reserved, True
        self.shares.planned_rows = spans[-1][1] if spans else 0
        self.shares.forget()

    def _measure_tokens(self) -> None:
        """After a change of batch. Staging that was sized for a wider token goes."""
        shares = self.shares
        stores = [store for store in shares.stores.values() if store.batch_size]
        widths = [max(s.batch_size, shares.planned_rows) * s.row_bytes(s.layout) for s in stores]
        widest = max([0, *widths, *(segment.token_bytes for store in stores for segment in store.segments)])
        if widest != shares.widest_token and placement.staging_bytes(0, shares.widest_token) in shares.staging.values():
            self.free_staging()
        shares.widest_token = widest
        shares.forget()

    def _over_budget(self) -> dict[torch.device, int]:
        held = self.usage().device_bytes
        return {on: size for on, size in held.items() if (given := self.given(on)) is not None and size > given}
