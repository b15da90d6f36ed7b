"""The KV of one batch of token sequences, and the rules for changing it."""

import enum
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

from device_maps.errors import KVOffloadError, over_capacity
from kvoffload.cache.step import PassEnded, Step
from kvoffload.records import Piece
from kvoffload.store.ledger import Ledger
from kvoffload.store.store import Store


class Status(enum.Enum):
    """Each value says why the sequence cannot be used."""

    READY = ""
    BROKEN = "An earlier step on this cache was interrupted and cannot be undone. Call reset() before using it again."
    INTERRUPTED = (
        "An earlier step on this cache was interrupted, and its sliding or recurrent layers cannot undo it. Call "
        "reset() before using it again."
    )
    CLOSED = "This cache is closed. Make a new one."


Runs = list[tuple[int, list[int]]]
"""Runs of tokens, each as its end and, for each row, the first row that has the same KV up to there."""
Snapshot = dict[int, dict[str, object]]


class State(Protocol):
    """What layers keep outside their stores, such as recurrent state. It cannot be cut back to an earlier token."""

    @property
    def length(self) -> int: ...
    @property
    def batch_size(self) -> int: ...
    def crop(self, count: int) -> None: ...
    def select_rows(self, indices: list[int]) -> None: ...
    def clear(self) -> None: ...
    def snapshot(self) -> Snapshot: ...
    def restore(self, snapshot: Snapshot) -> None: ...
    def held(self) -> list[Tensor]: ...
    def move(self, *, to_host: bool) -> None: ...
    def tensors(self) -> dict[str, Tensor]: ...
    def fill(self, tensors: dict[str, Tensor], length: int) -> None: ...


class Follower(Protocol):
    """Something that is kept for each token and row, and so must be cut and reordered with the KV."""

    def truncate(self, length: int) -> None: ...
    def select_rows(self, indices: list[int]) -> None: ...


class Sequence:
    """Keeps all layers at one length and one batch size, and owns the status.

    A forward pass runs inside `running`, which keeps other threads out and undoes the pass if it fails. What cannot
    be undone leaves the sequence unusable until `reset`. Between passes, `crop` and `rewind` shorten it and
    `select_rows` changes its batch; each either succeeds or changes nothing.
    """

    def __init__(self, ledger: Ledger, capacity: int | None) -> None:
        self.ledger = ledger
        self.stores: list[Store] = []
        self.cross_stores: list[Store] = []
        """For cross-attention. Their length is an image's or a source's, not the sequence's."""
        self.state: State | None = None
        self.capacity = capacity
        self.lead: Store | None = None
        """The first store that a pass fills, whose length is the sequence's. A model may leave some stores empty."""
        self.followers: list[Follower] = []
        self.step: Step | None = None
        self.prepared: dict[Hashable, Any] = {}
        """What the layers of the running step have worked out for one another. It ends with the step."""
        self._status = Status.READY
        self._lock = threading.RLock()
        self._kept = 0  # The length that a failed pass goes back to.
        self._has_seen_inference_mode = False

    @property
    def length(self) -> int:
        if self.lead is None:
            return self.state.length if self.state else 0
        self.lead.catch_up()
        return self.lead.length

    @property
    def batch_size(self) -> int:
        """-1 while the sequence is empty."""
        holder = self.lead or self.state
        return holder.batch_size if holder and self.length else -1

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Refuses other threads meanwhile, and refuses at once a sequence that cannot be used."""
        self._acquire()
        try:
            self.check_room(0)
            yield
        finally:
            self._lock.release()

    @contextmanager
    def running(self, step: Step) -> Iterator[None]:
        """Declares `step`. Inside another, it is a part of that one whose result stays if a later part fails."""
        self._acquire()
        outer = self.step
        try:
            self.check_room(0)
            if outer is None:
                self.ledger.check_process()
                self._kept = self.length
                if self._has_seen_inference_mode and not torch.is_inference_mode_enabled():
                    self._leave_inference_mode()
            self.step = step
            try:
                try:
                    yield
                except PassEnded:
                    self._fit_state()
                    raise
                self._fit_state()
            except PassEnded:
                raise
            except BaseException:
                self._undo()
                raise
        finally:
            self.step, self.prepared = outer, {}
            self._lock.release()

    def is_reserved_here(self) -> bool:
        """Given that some thread has reserved the sequence, whether it is this one."""
        if is_free := self._lock.acquire(blocking=False):
            self._lock.release()
        return is_free

    def length_for_model(self, store: Store | None) -> int:
        """The position at which the next tokens that the model gives `store` begin. `None` is a layer without KV."""
        step = self.step
        if store is not None:
            store.catch_up()
        length = store.length if store is not None else self.length if step is None else self._kept
        if step is None:
            return length
        if step.rows is not None and step.rows.start:
            return length - 1  # The first group of rows has made room for the others' token.
        return length - step.repeated if length == self._kept else length

    def keep(self) -> None:
        """Inside a step, makes the present length the one that a failure goes back to."""
        self._kept = self.length

    def check_room(self, length: int) -> None:
        if self._status is not Status.READY:
            raise KVOffloadError(self._status.value)
        if self.capacity is not None and length > self.capacity:
            raise over_capacity(length, self.capacity)

    @property
    def is_interrupted(self) -> bool:
        """Whether only `refilling` or `reset` can make it usable again."""
        return self._status is Status.INTERRUPTED

    def mark_broken(self) -> None:
        if self._status in (Status.READY, Status.INTERRUPTED):
            self._status = Status.BROKEN

    def shared_runs(self) -> Runs:
        """The first tokens, for as long as some rows share the KV of all full layers."""
        by_layer = [store.pieces() for store in self.stores if store.length and store.window is None]
        ends = sorted({piece.end for pieces in by_layer for piece in pieces if piece.rows})
        runs: dict[tuple[int, ...], int] = {}
        paths: list[tuple[int, ...]] = [()] * self.batch_size
        for start, end in pairwise([0, *ends]):
            maps = {
                p.rows or range(len(paths)) for pieces in by_layer for p in pieces if p.start < end and p.end > start
            }
            paths = [(paths.index(path), *(rows[row] for rows in maps)) for row, path in enumerate(paths)]
            if len(set(paths)) < len(paths):
                runs[tuple(map(paths.index, paths))] = end
        return [(end, list(leaders)) for leaders, end in runs.items()]

    def can_rewind(self, length: int) -> bool:
        if length in (0, self.length):
            return True
        return self.state is None and all(store.can_truncate(length) for store in self.stores)

    def rewind(self, length: int) -> None:
        """Keeps the first `length` tokens, which `can_rewind` must allow."""
        if not length and (self.length or any(store.length for store in self.cross_stores)):
            self._empty()
        self._truncate(length)

    @contextmanager
    def refilling(self, length: int) -> Iterator[None]:
        """Goes back to `length` tokens. Meanwhile the caller gives sliding layers and the state what they had there."""
        self._acquire()
        try:
            self._status = Status.INTERRUPTED  # Until every layer is whole again.
            self.ledger.settle()
            if self.state:
                self.state.clear()
            self._truncate(length)
            yield
            self._status = Status.READY
        finally:
            self._lock.release()

    def crop(self, count: int) -> None:
        """Takes back the last `count` tokens of a draft, and lets go of what was recorded to make that possible."""
        with self.reserved():
            if count:  # Compiled decoding crops nothing at every step, and must not wait for the length.
                self._check_crop(count)
            length = self.length - count if count else None
            if self.state:
                self.state.crop(count)  # First, since it refuses before it changes anything.
            if length is not None:
                self._truncate(length)
            for store in self.stores:
                store.trim_to_window()

    def select_rows(self, indices: list[int]) -> None:
        """Makes row `i` what row `indices[i]` was."""
        with self.reserved():
            batch_size = self.batch_size
            if batch_size < 0 or indices == list(range(batch_size)):
                return
            if not indices or not all(0 <= index < batch_size for index in indices):
                raise ValueError(f"Cannot select rows {indices} of a batch of {batch_size}.")
            self._catch_up()
            self._status = Status.BROKEN  # Until every layer has the same rows again.
            try:
                self.ledger.select_rows(indices)
            except KVOffloadError:  # A refusal, before any change.
                self._status = Status.READY
                raise
            if self.state:
                self.state.select_rows(indices)
            for follower in self.followers:
                follower.select_rows(indices)
            self._status = Status.READY

    def rewrite(self, store: Store, records: Tensor) -> None:
        """Replaces what `store` holds with `records`, which end at the same token. Forks keep the old KV."""
        with self.reserved():
            start, self._status = store.length - len(records), Status.BROKEN  # Until the store is whole again.
            store.truncate(0)
            store.start_at(start)
            store.extend(Piece(records, start))
            self._status = Status.READY

    def take(self, source: "Sequence") -> None:
        """Becomes equal to `source`, sharing its stored KV."""
        with source.reserved():
            source._catch_up()
            pairs = zip(self.stores + self.cross_stores, source.stores + source.cross_stores, strict=True)
            for store, original in pairs:
                store.take(original)
                self.lead = store if original is source.lead else self.lead
            if self.state and source.state:
                self.state.restore(source.state.snapshot())

    def loose_tensors(self) -> list[Tensor]:
        """What it holds outside its stores' segments."""
        in_stores = [tensor for store in self.stores for tensor in store.loose_tensors()]
        return in_stores + (self.state.held() if self.state else [])

    def park(self) -> None:
        """Moves those tensors to the CPU. From then on the sequence is only good to `take` from."""
        for store in self.stores:
            store.park()
        if self.state:
            self.state.move(to_host=True)

    def reset(self) -> None:
        self._acquire()
        try:
            self._empty()
            self._truncate(0)
            self.ledger.expect(0)
            self._status = Status.CLOSED if self._status is Status.CLOSED else Status.READY
        finally:
            self._lock.release()

    def close(self) -> None:
        self._acquire()
        try:
            self._status = Status.CLOSED
            self.ledger.settle()
            for store in self.stores + self.cross_stores:
                store.release()
            self._empty()
            for follower in self.followers:
                follower.truncate(0)
            self.ledger.expect(0)
        finally:
            self._lock.release()

    def _acquire(self) -> None:
        if not self._lock.acquire(blocking=False):
            raise KVOffloadError("This cache is in use by another thread. Give each thread its own cache or a fork().")
        if self.state and torch.is_inference_mode_enabled():
            self._has_seen_inference_mode = True

    def _leave_inference_mode(self) -> None:
        """A model writes its state in place, which outside that mode it cannot do to tensors that were made in it."""
        if self.state and any(tensor.is_inference() for tensor in self.state.held()):
            self.state.restore(self.state.snapshot())
        self._has_seen_inference_mode = False

    def _catch_up(self) -> None:
        for store in self.stores:
            store.catch_up()

    def _check_crop(self, count: int) -> None:
        length = self.length
        if not 0 <= count <= length:
            raise ValueError(
                f"crop({-count}) on a cache of {length} tokens: pass minus the number of tokens to remove, from "
                f"0 to {-length}."
            )
        for store in self.stores:
            if not store.can_truncate(length - count):
                raise KVOffloadError(
                    f"Cannot crop {count} of {length} tokens: layer {store.index} slides a window of {store.window} "
                    f"and has dropped those before {store.first}. Call activate_past_recording() before adding "
                    "tokens that may be cropped."
                )

    def _truncate(self, length: int) -> None:
        for store in self.stores:
            store.truncate(length if store.is_behind else min(length, store.length))
        for follower in self.followers:
            follower.truncate(length)
        self._kept = length

    def _empty(self) -> None:
        self.ledger.settle()
        for store in self.stores + self.cross_stores:
            store.clear()
        self.ledger.clear()
        if self.state:
            self.state.clear()

    def _fit_state(self) -> None:
        """The size of recurrent state is known only after the first tokens, when KV has been placed already."""
        if self.state:
            if not self._kept:
                self.ledger.free_staging()
                self.ledger.rebalance()
            self.ledger.check_other_state()

    def _undo(self) -> None:
        if self._status is not Status.READY:
            return
        self._status, kept = Status.BROKEN, self._kept  # Stays so if the undoing is interrupted in turn.
        self.ledger.settle()
        if not kept:
            self._empty()
        if (self.state and self.state.length != kept) or not all(store.can_truncate(kept) for store in self.stores):
            self._status = Status.INTERRUPTED
        else:
            self._truncate(kept)
            self._status = Status.READY
