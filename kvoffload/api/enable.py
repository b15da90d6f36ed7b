"""One line that puts a `PrefixStore` behind `model.generate`."""

import logging
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from device_maps.errors import KVOffloadError, UnsupportedModelError
from kvoffload.api.generate import generate
from kvoffload.api.prefix_store import PrefixStore
from kvoffload.hf.model import pretrained_in
from kvoffload.hf.stats import Stats
from kvoffload.hf.wrappers import Wrappers

_logger = logging.getLogger("kvoffload")
_STORES: dict[nn.Module, tuple[nn.Module, PrefixStore]] = {}
"""By the module whose `generate` is wrapped: the model as the user gave it, and its store."""


def enable(model: nn.Module, **options: Any) -> PrefixStore:
    """Makes `model.generate`, and so pipelines and harnesses, go through `kvoffload.generate` on a new store.

    A call that brings its own cache, `cache_implementation` or `use_cache=False` runs as it did before. So
    does a model that takes no cache, with a warning.

    Args:
        model: A transformers model, on any devices.
        **options: Those of `PrefixStore`.

    Returns:
        The store. Closing it leaves the model as it was.
    """
    pretrained = pretrained_in(model)
    owner = model if hasattr(type(model), "generate") else pretrained
    if any(pretrained_in(enabled) is pretrained for enabled in list(_STORES)):
        raise KVOffloadError("kvoffload is already enabled on this model. Close the store that enable() returned.")
    try:
        store = PrefixStore(model, **options)
    except UnsupportedModelError as error:
        _logger.warning(f"kvoffload leaves this model as it is. {error}")
        return _Unused(error)
    _STORES[owner] = model, store
    store.closing.callback(_STORES.pop, owner)
    store.closing.enter_context(Wrappers()).wrap(owner, "generate", _generate)
    return store


class _Unused(PrefixStore):
    """What `enable` returns for a model that takes no cache, so that one script serves every model."""

    def __init__(self, reason: UnsupportedModelError) -> None:
        self._reason = str(reason)

    def stats(self) -> Stats:
        return Stats(0, {}, 0, 0, 0, 0, 0)

    def close(self) -> None:
        """It holds nothing."""

    def lend(self) -> NoReturn:
        raise UnsupportedModelError(self._reason)


def _generate(owner: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    model, store = _STORES.get(owner, (owner, None))  # A copy of the model has the wrapper, but no store.
    cache = kwargs.get("past_key_values") if kwargs.get("cache") is None else kwargs["cache"]
    if isinstance(cache, PrefixStore):
        return generate(model, *args, **kwargs)
    has_own_way = cache is not None or kwargs.get("use_cache") is False or kwargs.get("cache_implementation")
    if store is None or has_own_way or _is_assistant(kwargs) or store.is_lent_here():
        return stock(*args, **kwargs)
    kwargs["cache"] = store
    return generate(model, *args, **kwargs)


def _is_assistant(kwargs: dict[str, Any]) -> bool:
    """The model that it drafts for keeps the cache that it returns."""
    return bool(getattr(kwargs.get("generation_config"), "is_assistant", False))
