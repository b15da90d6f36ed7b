"""Compiles decoding layer by layer. Equal layers share one graph, and no graph spans two devices."""

import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CompileConfig, PreTrainedModel

from device_maps.resolver import decoder_layers, decoder_of
from kvoffload.adapter import hooks
from kvoffload.adapter.contents import Contents
from kvoffload.adapter.layer import BlockLayer
from kvoffload.adapter.mask import DeferredMask
from kvoffload.generation.stages import without_hooks

_COMPILED: "weakref.WeakKeyDictionary[PreTrainedModel, dict[str, Callable[..., Any]]]" = weakref.WeakKeyDictionary()


@contextmanager
def by_layer(contents: Contents, config: CompileConfig) -> Iterator[None]:
    model, module_ids = contents.model, contents.traits.module_ids
    layers = decoder_layers(decoder_of(model))
    is_compileable = getattr(getattr(model, "hf_quantizer", None), "is_compileable", True)
    if is_compileable and len(layers) == len(contents.layers):
        hooks.route_layers(model, layers)
        contents.run_layer = _Runner(contents, layers, config)
    try:
        yield
    finally:
        contents.run_layer, contents.traits.module_ids = None, module_ids


class _OneLayer:
    """The cache as a compiled layer sees it. A graph that looked at `layer_idx` would serve no other layer."""

    def __init__(self, layer: BlockLayer) -> None:
        self.layer = layer

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return self.layer.update(key_states, value_states)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.layer.get_seq_length()


def _forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(module).forward(module, *args, **kwargs)


class _Runner:
    def __init__(self, contents: Contents, layers: nn.ModuleList, config: CompileConfig) -> None:
        self._model, self._config = contents.model, config
        self._cached = dict(zip(layers, contents.layers, strict=True))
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
                torch._dynamo.maybe_mark_dynamic(mask.padding, 1)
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
            module = without_hooks(layer)
            cached.traits.module_ids |= frozenset(map(id, module.modules()))
            self._calls[layer] = (function, module, _OneLayer(cached)) if is_loaded else None
        return self._calls[layer]

    def _function(self, key: str) -> Callable[..., Any]:
        functions = _COMPILED.setdefault(self._model, {})
        if key not in functions:
            # Dynamo keeps a few graphs for each code object, and all models and devices must not share those few.
            own = types.FunctionType(_forward.__code__.replace(), globals())
            functions[key] = torch.compile(own, **self._config.to_dict())
        return functions[key]
