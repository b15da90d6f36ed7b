"""Hooks that a model carries while one of our caches for it exists. They act only on calls with such a cache."""

import functools
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from kvoffload.adapter import stock
from kvoffload.adapter.continuing import continue_from
from kvoffload.adapter.stage import stage_of
from kvoffload.adapter.steps import Steps, steps_of

_LOCK = threading.RLock()  # Re-entrant: a cache can be collected while another is being attached.
_ATTACHED: "weakref.WeakKeyDictionary[PreTrainedModel, _Hooks]" = weakref.WeakKeyDictionary()


class _Hooks(ExitStack):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.num_caches = 0
        self.routes_layers = False
        if _before_step not in model._forward_pre_hooks.values():  # A copy of a hooked model has them already.
            self.enter_context(model.register_forward_pre_hook(_before_step, with_kwargs=True))
            self.enter_context(model.register_forward_hook(_after_step, with_kwargs=True, always_call=True))
        if model.config.is_encoder_decoder and hasattr(model, "generate"):
            self.wrap(model, "_prepare_cache_for_generation", _begin_seq2seq)
        elif hasattr(model, "prepare_inputs_for_generation"):
            self.wrap(model, "prepare_inputs_for_generation", _prepare_inputs)
        if stock.is_pipelined(model):
            self.wrap(model, "forward", _forward_stage)

    def wrap(self, module: nn.Module, name: str, function: Callable[..., Any]) -> None:
        """Makes the method call `function(module, method, ...)`."""
        method, was_own = getattr(module, name), name in vars(module)
        wrapper = functools.update_wrapper(functools.partial(function, module, method), method)
        setattr(module, name, wrapper)

        @self.callback
        def unwrap() -> None:
            if vars(module).get(name) is wrapper:
                setattr(module, name, method) if was_own else delattr(module, name)


def attach(model: PreTrainedModel, cache: object) -> Callable[[], Any]:
    """Hooks `model` until `cache` is dropped or the returned function is called."""
    with _LOCK:
        hooks = _ATTACHED.get(model) or _ATTACHED.setdefault(model, _Hooks(model))
        hooks.num_caches += 1
    return weakref.finalize(cache, _detach, model)


def route_layers(model: PreTrainedModel, layers: nn.ModuleList) -> None:
    """Makes `layers` go through `Contents.run_layer` where it is set, after accelerate has moved the arguments."""
    with _LOCK:
        hooks = _ATTACHED[model]
        for layer in () if hooks.routes_layers else layers:
            hooks.wrap(layer, "_old_forward" if hasattr(layer, "_hf_hook") else "forward", _forward_layer)
        hooks.routes_layers = True


def cache_in(kwargs: dict[str, Any] | None) -> Any:
    # A hook that is added or removed while another thread calls the model may be run without keywords.
    return None if kwargs is None else kwargs.get("cache", kwargs.get("past_key_values"))


def _detach(model: PreTrainedModel) -> None:
    with _LOCK:
        _ATTACHED[model].num_caches -= 1
        if not _ATTACHED[model].num_caches:
            _ATTACHED.pop(model).close()


def _steps_in(kwargs: Any) -> Steps | None:
    return None if torch.compiler.is_compiling() or not isinstance(kwargs, dict) else steps_of(cache_in(kwargs))


def _before_step(model: PreTrainedModel, args: Any, kwargs: Any = None) -> None:
    if steps := _steps_in(kwargs):
        steps.begin(model, args, kwargs)


def _after_step(model: PreTrainedModel, args: Any, kwargs: Any, output: Any = None) -> None:
    if steps := _steps_in(kwargs):
        steps.end(succeeded=output is not None)


def _forward_stage(model: PreTrainedModel, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if steps := _steps_in(kwargs):
        return stage_of(model).forward(model, steps.contents, cache_in(kwargs), args, kwargs)
    return forward(*args, **kwargs)


def _forward_layer(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for argument in () if torch.compiler.is_compiling() else (kwargs.get("cache"), *args[1:]):
        if (steps := steps_of(argument)) and steps.contents.run_layer is not None:
            return steps.contents.run_layer(layer, forward, argument, args, kwargs)
    return forward(*args, **kwargs)


def _begin_seq2seq(
    model: PreTrainedModel,
    prepare: Callable[..., Any],
    /,
    generation_config: Any,
    model_kwargs: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Nothing says that the source is the last call's, and Whisper calls `generate` for each segment and retry."""
    if _steps_in(model_kwargs) and not generation_config.is_assistant:
        cache_in(model_kwargs).reset()
    return prepare(generation_config, model_kwargs, *args, **kwargs)


def _prepare_inputs(model: PreTrainedModel, prepare: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (steps := _steps_in(kwargs)):
        return prepare(*args, **kwargs)
    if kwargs.get("is_first_iteration") and args and steps.contents.length:
        continue_from(steps.contents, args[0], kwargs)
    inputs = prepare(*args, **kwargs)
    if cache_in(inputs) is not None or not hasattr(model.config, "original_max_position_embeddings"):
        return inputs
    # Phi-3 starts again with a stock cache when its RoPE changes. Start again with ours instead.
    steps.contents.rewind(0)
    return inputs | {"cache": cache_in(kwargs)}
