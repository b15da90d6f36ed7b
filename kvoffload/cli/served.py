"""What the server adds around each call of `generate`: a line of figures, and an end to a prefill nobody waits for."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.generation import BaseStreamer
from transformers.utils import logging

from kvoffload import BudgetError, PrefixStore
from kvoffload.cli import text
from kvoffload.cli.answers import passes
from kvoffload.generation.drafting import Draft

_OTHER_CACHES = ("cache_implementation", "use_cache")


class _HungUp(Exception):
    """The client has gone."""


class Requests:
    """Stands in for the `generate` of a model on which `store` is enabled."""

    def __init__(self, generate: Callable[..., Tensor], store: PrefixStore, draft: Draft) -> None:
        self._generate, self._store, self._draft = generate, store, draft

    def __call__(self, **arguments: Any) -> Tensor:
        # kvoffload comes back to the model's `generate` with a cache, and a transcription has no ids.
        is_request = "input_ids" in arguments and "cache" not in arguments
        return self._answer(**arguments) if is_request else self._generate(**arguments)

    def _answer(self, input_ids: Tensor, **arguments: Any) -> Tensor:
        start = time.perf_counter()
        # A request that set these would go around the store, and so around the budget.
        arguments = {name: value for name, value in arguments.items() if name not in _OTHER_CACHES}

        def stop_if_hung_up() -> None:
            if _has_hung_up(input_ids, arguments.get("streamer"), arguments.get("stopping_criteria", ())):
                raise _HungUp

        try:
            with _after_each_chunk(stop_if_hung_up):
                output = self._generate(input_ids=input_ids, **{"draft": self._draft} | arguments)
        except _HungUp:
            text.warn("The client hung up while its prompt was being read. What was read is kept.")
            return input_ids
        except BudgetError as error:  # The server answers a ValueError with status 400, and others with 500.
            message = text.in_flags(error, "--folder")
            text.warn(f"Refused: {message}")
            raise ValueError(message) from error
        stats, length = self._store.stats(), input_ids.shape[1]
        text.warn(
            f"Prompt: {stats.reused_tokens:,} tokens reused, {stats.computed_tokens:,} computed. "
            f"Answer: {output.shape[1] - length:,} tokens{passes(stats)}. {time.perf_counter() - start:.2f} s in all."
        )
        return output


def _has_hung_up(ids: Tensor, streamer: BaseStreamer | None, criteria: Sequence[Callable[..., Tensor]]) -> bool:
    """The server shows it in two ways: its streamer raises, or, if it does not stream, its criterion says to stop."""
    try:
        if streamer is not None:
            streamer.put(torch.empty(0, dtype=torch.long))
    except Exception:
        return True
    return any(criterion(ids, None).any() for criterion in criteria)


@contextmanager
def _after_each_chunk(call: Callable[[], None]) -> Iterator[None]:
    """Prefill updates its progress bar once a chunk is safely in the cache, and at no other time."""

    def make_bar(factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bar = factory(*args, **kwargs)
        advance = bar.update

        def update(count: int = 1) -> None:
            advance(count)
            call()

        bar.update = update
        return bar

    previous = logging.set_tqdm_hook(make_bar)
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
