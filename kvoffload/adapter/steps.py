"""Makes a forward pass all or nothing: one that fails is undone, or else the cache refuses further use."""

import threading
from typing import Any

from transformers import PreTrainedModel
from transformers.cache_utils import DummyLayer

from device_maps.errors import KVOffloadError
from kvoffload.adapter.layer import BlockLayer, Traits
from kvoffload.store.tiers import Tiers

INTERRUPTED = "An earlier step on this cache was interrupted and cannot be undone. Call reset() before using it again."


class Steps:
    def __init__(self, layers: list[Any], traits: Traits, tiers: Tiers) -> None:
        self._layers = layers
        self._traits = traits
        self._tiers = tiers
        self._lock = threading.Lock()
        self._thread: int | None = None
        self._lengths: list[int] = []
        self._announced: object = None

    def begin(self, model: PreTrainedModel) -> None:
        if self._thread == threading.get_ident():  # Ctrl-C skips the hook that would have ended the step.
            self._traits.refusal = self._traits.refusal or INTERRUPTED
        if self._traits.refusal:
            raise KVOffloadError(self._traits.refusal)
        if id(model) not in self._traits.module_ids:
            raise KVOffloadError("This cache was made for another model. Make one for the model that is called.")
        if not self._lock.acquire(blocking=False):
            raise KVOffloadError(
                "This cache is in use by another thread. Give each thread its own cache or a fork(). If that "
                "thread was interrupted, call reset()."
            )
        self._thread = threading.get_ident()
        self.checkpoint()

    def checkpoint(self) -> None:
        """Makes the present state the one that a failure goes back to."""
        self._lengths = [holder.length for holder in self._stores()]
        self._announced = self._traits.announced

    def end(self, *, succeeded: bool) -> None:
        if self._thread != threading.get_ident():
            return
        if not succeeded and not self._traits.refusal:
            self._undo()
        self.forget()

    def forget(self) -> None:
        self._thread = None
        self._lock = threading.Lock()

    def _stores(self) -> list[Any]:
        return [layer.store for layer in self._layers if isinstance(layer, BlockLayer)]

    def _undo(self) -> None:
        stores = self._stores()
        has_begun = self._traits.announced is not self._announced or not stores
        if not has_begun and self._lengths == [store.length for store in stores]:
            return
        self._traits.refusal = INTERRUPTED
        self._tiers.settle()
        if not all(type(layer) is BlockLayer or not has_state(layer) for layer in self._layers):
            return
        if all(store.can_truncate(length) for store, length in zip(stores, self._lengths, strict=True)):
            for store, length in zip(stores, self._lengths, strict=True):
                store.truncate(length)
            self._traits.refusal = None


def has_state(layer: Any) -> bool:
    """False for the placeholders of layers that have no attention, or share another layer's KV."""
    return not isinstance(layer, DummyLayer)
