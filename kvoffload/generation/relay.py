"""Lets the GPUs of a device map work on different chunks of a prompt at once.

The host already runs ahead of the GPUs. What makes them take turns is that a copy between two GPUs fences
both, and accelerate copies the positions, rotary embeddings and mask from the first GPU for every layer.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from device_maps import compat
from device_maps.resolver import META, execution_device
from kvoffload.hf.mask import DeferredMask
from kvoffload.hf.model import ModelView
from kvoffload.prefix.probe import in_this_thread


@contextmanager
def overlapped(view: ModelView) -> Iterator[None]:
    is_dispatched = bool(view.layers) and compat.accelerate_hook(view.layers[0]) is not None
    devices = [execution_device(layer) for layer in view.layers if is_dispatched]
    with ExitStack() as stack:
        if len(set(devices)) > 1 and META not in devices:
            relay = _Relay(dict(zip(view.layers, devices, strict=True)))
            for layer in view.layers:
                stack.enter_context(layer.register_forward_pre_hook(relay.move, with_kwargs=True))
            _rotate_on(devices[0], view.decoder, stack)
        yield


class _Relay:
    """Hands what all layers share from each stage to the next, once a chunk and along with the hidden states."""

    def __init__(self, devices: dict[nn.Module, Any]) -> None:
        self._devices = devices
        self._first = next(iter(devices))
        self._is_ours = in_this_thread()
        self._device: torch.device | None = None
        self._latest: dict[int, tuple[Any, Any]] = {}  # By id: the original, and its copy on the current stage.

    def move(self, layer: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        if not self._is_ours():
            return None
        if layer is self._first:
            self._latest = {}
        if (device := self._devices[layer]) != self._device:
            # Also what this layer does not take, such as another kind of mask: a later copy would fence.
            self._latest = {key: (value, moved.to(device)) for key, (value, moved) in self._latest.items()}
            self._device = device
        shared, kwargs = compat.tree_map_only((Tensor, DeferredMask), self._moved, (args[1:], kwargs))
        return (*args[:1], *shared), kwargs

    def _moved(self, value: Any) -> Any:
        if id(value) not in self._latest:
            self._latest[id(value)] = value, value.to(self._device)
        return self._latest[id(value)][1]


def _rotate_on(device: Any, decoder: nn.Module, stack: ExitStack) -> None:
    """Automatic maps put the rotary embedding on the last GPU, which the first would then wait for."""
    for name, module in list(decoder.named_children()):
        if "RotaryEmbedding" in type(module).__name__ and any(b.device != device for b in module.buffers()):
            replica = compat.replica_of(module)
            for key, buffer in module.named_buffers(recurse=False):
                setattr(replica, key, buffer.to(device))
            stack.callback(setattr, decoder, name, module)
            setattr(decoder, name, replica)
