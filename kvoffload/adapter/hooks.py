"""Hooks that a model carries while one of our caches for it exists. They act only on calls with such a cache."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from kvoffload.adapter.steps import Steps

_LOCK = threading.RLock()  # Re-entrant: a cache can be collected while another is being attached.
_ATTACHED: "weakref.WeakKeyDictionary[PreTrainedModel, _Hooks]" = weakref.WeakKeyDictionary()


class _Hooks:
    def __init__(self, model: PreTrainedModel) -> None:
        self.num_caches = 0
        self.handles = [
            model.register_forward_pre_hook(_before_step, with_kwargs=True),
            model.register_forward_hook(_after_step, with_kwargs=True, always_call=True),
        ]
        self.keeps_cache = hasattr(model.config, "original_max_position_embeddings") and (
            "prepare_inputs_for_generation" not in vars(model)
        )
        if self.keeps_cache:
            wrapper: Any = functools.partial(_prepare_inputs, model)
            wrapper.__signature__ = inspect.signature(model.prepare_inputs_for_generation)
            model.prepare_inputs_for_generation = wrapper


def attach(model: PreTrainedModel, cache: object) -> Callable[[], Any]:
    """Hooks `model` until `cache` is dropped or the returned function is called."""
    with _LOCK:
        hooks = _ATTACHED.get(model) or _ATTACHED.setdefault(model, _Hooks(model))
        hooks.num_caches += 1
    return weakref.finalize(cache, _detach, model)


def cache_in(kwargs: dict[str, Any] | None) -> Any:
    # A hook that is added or removed while another thread calls the model may be run without keywords.
    return None if kwargs is None else kwargs.get("cache", kwargs.get("past_key_values"))


def _detach(model: PreTrainedModel) -> None:
    with _LOCK:
        hooks = _ATTACHED[model]
        hooks.num_caches -= 1
        if hooks.num_caches:
            return
        del _ATTACHED[model]
        for handle in hooks.handles:
            handle.remove()
        if hooks.keeps_cache:
            del model.prepare_inputs_for_generation


def _steps_in(kwargs: Any) -> Steps | None:
    if torch.compiler.is_compiling() or not isinstance(kwargs, dict):
        return None
    steps = getattr(cache_in(kwargs), "_steps", None)
    return steps if isinstance(steps, Steps) else None


def _before_step(model: PreTrainedModel, args: Any, kwargs: dict[str, Any] | None = None) -> None:
    if steps := _steps_in(kwargs):
        steps.begin(model)


def _after_step(model: PreTrainedModel, args: Any, kwargs: Any, output: Any = None) -> None:
    if steps := _steps_in(kwargs):
        steps.end(succeeded=output is not None)


def _prepare_inputs(model: PreTrainedModel, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Phi-3 starts again with a stock cache when its RoPE changes. Start again with ours instead."""
    inputs = type(model).prepare_inputs_for_generation(model, *args, **kwargs)
    cache = cache_in(kwargs)
    if _steps_in(kwargs) and inputs.get("cache") is None:
        cache._rewind(0)
        inputs["cache"] = cache
    return inputs
