"""Compiles decoding layer by layer. Equal layers share one graph, and no graph spans two devices."""

import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CompileConfig, PreTrainedModel

from device_maps import compat
from kvoffload.cache.sequence import Sequence
from kvoffload.hf.cache import BlockCache
from kvoffload.hf.layer import BlockLayer
from kvoffload.hf.mask import DeferredMask
from kvoffload.hf.states import stand_ins
from kvoffload.hf.wrappers import wrappers_of

_COMPILED: "weakref.WeakKeyDictionary[PreTrainedModel, dict[str, Callable[..., Any]]]" = weakref.WeakKeyDictionary()
_RUNNERS: "dict[Sequence, _Runner]" = {}


@contextmanager
def by_layer(cache: BlockCache, config: CompileConfig) -> Iterator[None]:
    model, layers = cache.view.model, cache.view.layers
    if getattr(getattr(model, "hf_quantizer", None), "is_compileable", True) and len(layers) == len(cache.layers):
        for layer in layers:
            wrappers_of(model).wrap(layer, compat.forward_inside_accelerate(layer), _forward_layer)
        _RUNNERS[cache.sequence] = _Runner(cache, config)
    try:
        yield
    finally:
        _RUNNERS.pop(cache.sequence, None)


def _forward_layer(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for argument in () if torch.compiler.is_compiling() else (kwargs.get("cache"), *args[1:]):
        if isinstance(argument, BlockCache) and (runner := _RUNNERS.get(argument.sequence)):
            return runner(layer, forward, argument, args, kwargs)
    return forward(*args, **kwargs)


class _OneLayer:
    """The cache as a compiled layer sees it. A graph that looked at `layer_idx` would serve no other layer."""

    def __init__(self, layer: BlockLayer) -> None:
        self.layer = layer

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return stand_ins(self.layer, key_states, value_states, None)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.layer.get_seq_length()


def _forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(module).forward(module, *args, **kwargs)


class _Runner:
    """Calls each decoder layer, compiled where that is possible."""

    def __init__(self, cache: BlockCache, config: CompileConfig) -> None:
        self._model, self._config = cache.view.model, config
        self._cached = dict(zip(cache.view.layers, cache.layers, strict=True))
        self._calls: dict[nn.Module, tuple[Callable[..., Any], nn.Module, _OneLayer] | None] = {}
        self._first: nn.Module | None = None

    def __call__(
        self, layer: nn.Module, forward: Callable[..., Any], cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not (args and args[0].shape[1] == 1 and (call := self._call_for(layer))):
            return forward(*args, **kwargs)
        function, module, stand_in = call
        self._first = self._first or layer
        if layer is self._first:
            # Otherwise each layer's CUDA graph would count as a step, and reuse the memory of the one before.
            torch.compiler.cudagraph_mark_step_begin()
        for mask in (*args, *kwargs.values()):
            if isinstance(mask, DeferredMask) and mask.padding is not None:
                compat.maybe_mark_dynamic(mask.padding, 1)
        args = tuple(stand_in if value is cache else value for value in args)
        return function(module, args, {name: stand_in if value is cache else value for name, value in kwargs.items()})

    def _call_for(self, layer: nn.Module) -> Any:
        """`None` for a layer that stays eager: one with other state, whole KV, or offloaded weights."""
        cached = self._cached[layer]
        if type(cached) is not BlockLayer or not cached.store.length or cached.store.is_read_whole:
            return None
        if layer not in self._calls:
            is_loaded = not any(weight.is_meta for weight in layer.parameters())
            function = self._function(f"{cached.device} {cached.sliding_window} {self._config}")
            module = compat.replica_of(layer) if any(map(compat.accelerate_hook, layer.modules())) else layer
            self._calls[layer] = (function, module, _OneLayer(cached)) if is_loaded else None
        return self._calls[layer]

    def _function(self, key: str) -> Callable[..., Any]:
        functions = _COMPILED.setdefault(self._model, {})
        if key not in functions:
            # Dynamo keeps a few graphs for each code object, and all models and devices must not share those few.
            own = types.FunctionType(_forward.__code__.replace(), globals())
            functions[key] = torch.compile(own, **self._config.to_dict())
        return functions[key]
