"""Makes a forward pass all or nothing: one that fails is undone, or else the cache refuses further use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from device_maps.errors import KVOffloadError
from kvoffload.adapter import stock
from kvoffload.adapter.contents import Contents
from kvoffload.adapter.traits import INTERRUPTED, another_model
from kvoffload.transfer.link import is_capturing


class Steps:
    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self._num_positions = stock.learned_positions(contents.model)
        self._lock = threading.Lock()
        self._thread: int | None = None
        self._reservation = threading.Lock()
        self._owner: int | None = None
        self._lengths: list[int] = []
        self._announced: object = None

    def begin(self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._check(model)
        if self.contents.blocks and is_capturing(self.contents.blocks[0].store.device):
            return  # Nothing runs now, and no length can be read.
        if not model.config.is_encoder_decoder:
            self._check_tokens(args, kwargs)
        if not self._lock.acquire(blocking=False):
            raise _in_use()
        self._thread = threading.get_ident()
        self._note_lengths()

    def end(self, *, succeeded: bool) -> None:
        if self._thread != threading.get_ident():
            return
        if not succeeded and not self.contents.traits.refusal:
            self._undo()
        self._forget()
        if succeeded:
            self._fit_new_state()

    @contextmanager
    def reserved(self, model: PreTrainedModel) -> Iterator[Contents]:
        """Keeps other threads out between steps too, and undoes a step that Ctrl-C has ended."""
        self._check(model)
        if not self._reservation.acquire(blocking=False):
            raise _in_use()
        self._owner = threading.get_ident()
        try:
            yield self.contents
        finally:
            self.end(succeeded=False)
            self._owner = None
            self._reservation.release()

    def idle(self) -> Contents:
        """The contents, if no step is under way or was left unfinished."""
        traits = self.contents.traits
        if self._thread == threading.get_ident():  # Ctrl-C skips the hook that would have ended the step.
            traits.refusal = traits.refusal or INTERRUPTED
        self.contents.check_usable()
        self._check_thread(self._thread)
        return self.contents

    def reset(self) -> None:
        # Another thread's step may be one that Ctrl-C ended, so only a reservation stands in the way.
        self._check_thread(None)
        self._forget()
        self.contents.reset()

    def checkpoint(self) -> None:
        """Between the chunks of a step: makes the present state the one that a failure goes back to."""
        self._fit_new_state()
        self._note_lengths()

    def _fit_new_state(self) -> None:
        """The size of recurrent state is known only after the first tokens, when KV has been placed already."""
        if self._lengths and not any(self._lengths) and not self.contents.has_only_blocks:
            self.contents.ledger.free_staging()
            self.contents.ledger.rebalance()

    def _note_lengths(self) -> None:
        self._lengths = self._current_lengths()
        self._announced = self.contents.traits.announced

    def _check_thread(self, stepping: int | None) -> None:
        if {self._owner, stepping} - {None, threading.get_ident()}:
            raise _in_use()

    def _forget(self) -> None:
        self._thread = None
        self._lock = threading.Lock()

    def _current_lengths(self) -> list[int]:
        # Graphs run all layers alike, so one counter is read and not one for each layer.
        stores = [layer.store for layer in self.contents.blocks]
        return [self.contents.length if store.is_behind else store.length for store in stores]

    def _check(self, model: PreTrainedModel) -> None:
        if id(model) not in self.idle().traits.module_ids:
            raise another_model()

    def _check_tokens(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        candidates = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        tokens = next((candidate for candidate in candidates if candidate is not None), None)
        if tokens is None or tokens.ndim < 2:
            return
        check_not_empty(tokens)
        # Past the table a GPU would hit a device assert, which ends every later use of it.
        if self._num_positions and (needed := self.contents.length + tokens.shape[1]) > self._num_positions:
            if (positions := kwargs.get("position_ids")) is not None:
                needed = int(positions.max()) + 1
            if needed > self._num_positions:
                raise ValueError(
                    f"The sequence reaches {needed:,} tokens, but this model has embeddings for "
                    f"{self._num_positions:,} positions. Shorten the prompt, or ask for fewer new tokens."
                )

    def _undo(self) -> None:
        traits, stores = self.contents.traits, [layer.store for layer in self.contents.blocks]
        has_begun = traits.announced is not self._announced or not stores
        if not has_begun and self._lengths == self._current_lengths():
            return
        traits.refusal = INTERRUPTED
        self.contents.ledger.settle()
        before = list(zip(stores, self._lengths, strict=True))
        if self.contents.has_only_blocks and all(store.can_truncate(length) for store, length in before):
            for store, length in before:
                store.truncate(length)
            self.contents.forget_after(int(self.contents.length))
            traits.refusal = None


def check_not_empty(prompt: Tensor) -> None:
    if not prompt.numel():
        raise ValueError(f"The prompt is empty: its shape is {tuple(prompt.shape)}.")


def steps_of(cache: Any) -> Steps | None:
    """The way into one of our caches from outside its class; `None` for any other object."""
    steps = getattr(cache, "_steps", None)
    return steps if isinstance(steps, Steps) else None


def _in_use() -> KVOffloadError:
    return KVOffloadError(
        "This cache is in use by another thread. Give each thread its own cache or a fork(). If that thread was "
        "interrupted, call reset()."
    )
