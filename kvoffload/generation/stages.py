"""Lets the GPUs of a device map work on different chunks of a prompt at once.

The host already runs ahead of the GPUs. What makes them take turns is that a copy between two GPUs fences
both, and accelerate copies the positions, rotary embeddings and mask from the first GPU for every layer.
"""

import copy
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from device_maps.resolver import decoder_layers, execution_devices
from kvoffload.adapter.mask import DeferredMask


@contextmanager
def overlapped(decoder: nn.Module) -> Iterator[None]:
    layers = decoder_layers(decoder)
    devices = [next(execution_devices(layer), None) for layer in layers]
    with ExitStack() as stack:
        if len(set(devices)) > 1 and None not in devices:
            relay = _Relay(dict(zip(layers, devices, strict=True)))
            stack.enter_context(decoder.register_forward_pre_hook(relay.begin))
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(relay.move, with_kwargs=True))
            _rotate_on(devices[0], decoder, stack)
        yield


class _Relay:
    """Hands what all layers share from each stage to the next, once a chunk and along with the hidden states."""

    def __init__(self, devices: dict[nn.Module, Any]) -> None:
        self._devices = devices
        self._thread = threading.get_ident()
        self._device = None
        self._latest: dict[int, tuple[Any, Any]] = {}  # By id: the original, and its copy on the current stage.

    def begin(self, decoder: nn.Module, args: Any) -> None:
        if self._is_ours():
            self._device, self._latest = None, {}

    def move(self, layer: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        if not self._is_ours():
            return None
        if (device := self._devices[layer]) != self._device:
            # Also what this layer does not take, such as another kind of mask: a later copy would fence.
            self._latest = {key: (value, moved.to(device)) for key, (value, moved) in self._latest.items()}
            self._device = device
        shared, kwargs = tree_map_only((Tensor, DeferredMask), self._moved, (args[1:], kwargs))
        return (*args[:1], *shared), kwargs

    def _moved(self, value: Any) -> Any:
        if id(value) not in self._latest:
            self._latest[id(value)] = value, value.to(self._device)
        return self._latest[id(value)][1]

    def _is_ours(self) -> bool:
        return not torch.compiler.is_compiling() and threading.get_ident() == self._thread


def without_hooks(module: nn.Module) -> nn.Module:
    """A module with the same weights, whose parts do not move their arguments as accelerate makes them."""
    if not any("_hf_hook" in vars(part) for part in module.modules()):
        return module
    replica = copy.copy(module)
    for name in ("_hf_hook", "_old_forward", "forward"):
        vars(replica).pop(name, None)
    replica._modules = {name: child and without_hooks(child) for name, child in module._modules.items()}
    return replica


def _rotate_on(device: Any, decoder: nn.Module, stack: ExitStack) -> None:
    """Automatic maps put the rotary embedding on the last GPU, which the first would then wait for."""
    for name, module in list(decoder.named_children()):
        if "RotaryEmbedding" in type(module).__name__ and any(b.device != device for b in module.buffers()):
            replica = copy.copy(without_hooks(module))
            replica._buffers = {key: buffer.to(device) for key, buffer in module.named_buffers(recurse=False)}
            stack.callback(setattr, decoder, name, module)
            setattr(decoder, name, replica)
