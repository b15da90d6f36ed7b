"""The state that stays in transformers' own layers: recurrent state, and the compressed KV of sparse attention."""

import copy
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from device_maps.errors import UnsupportedModelError
from device_maps.resolver import DeviceResolver
from kvoffload.cache.sequence import Sequence, Snapshot


class StockState:
    """Does to those layers what a `Sequence` does to its stores. Each layer's state is some of its attributes."""

    def __init__(self, resolver: DeviceResolver) -> None:
        self._resolver = resolver
        self._layers: dict[int, Any] = {}
        self._kinds: dict[int, Any] = {}
        self._blank: Snapshot = {}
        self.set_aside: weakref.WeakKeyDictionary[Sequence, dict[torch.device, int]] = weakref.WeakKeyDictionary()
        """Parts of the budget that others use for as long as they live."""

    def add(self, index: int, layer: Any, *, is_hybrid: bool) -> None:
        """A hybrid layer also has a store. Only its recurrent half is meant here."""
        # Weakly, since it refers to the sequence, and in a cycle a dropped cache would wait for the collector.
        self._layers[index] = weakref.proxy(layer) if is_hybrid else layer
        self._kinds[index] = LinearAttentionLayer if is_hybrid else type(layer)
        self._blank[index] = copy.deepcopy(vars(LinearAttentionLayer(layer.number_of_states) if is_hybrid else layer))

    @property
    def length(self) -> int:
        return next((length for i, layer in self._layers.items() if (length := self._length_of(i, layer))), 0)

    @property
    def batch_size(self) -> int:
        return next((len(tensor) for layer in self._layers.values() for tensor in _tensors_in(vars(layer))), -1)

    def bytes_by_layer(self) -> dict[int, dict[torch.device, int]]:
        sizes: dict[int, dict[torch.device, int]] = {index: Counter() for index in self._layers}
        for index, layer in self._layers.items():
            held: object = vars(layer)
            if self._kinds[index] is LinearAttentionLayer:  # What it records for a draft goes with the next crop.
                convs = [(state, layer.conv_kernel_size[number]) for number, state in layer.conv_states.items()]
                held = [layer.recurrent_states, *(state[..., -size:] for state, size in convs if state is not None)]
            for tensor in _tensors_in(held):
                sizes[index][tensor.device] += tensor.nbytes
        return sizes | {-1 - number: held for number, held in enumerate(self.set_aside.values())}

    def crop(self, count: int) -> None:
        for index, layer in self._layers.items():
            self._kinds[index].crop(layer, -count)

    def select_rows(self, indices: list[int]) -> None:
        rows = torch.tensor(indices, device="cpu")
        for index, layer in self._layers.items():
            self._kinds[index].reorder_cache(layer, rows)

    def clear(self) -> None:
        self.restore(self._blank)  # A stock layer's own `reset` keeps its batch size.

    def snapshot(self) -> Snapshot:
        return {index: copy.deepcopy(self._attributes(index, layer)) for index, layer in self._layers.items()}

    @torch.inference_mode(False)  # The next call may be outside that mode, and writes to these tensors in place.
    def restore(self, snapshot: Snapshot) -> None:
        """Leaves on the recording of the past, which assisted decoding starts before its first pass."""
        for index, layer in self._layers.items():
            is_recording, to_keep = getattr(layer, "record_past", False), getattr(layer, "recurrent_states_to_keep", 0)
            for name, value in copy.deepcopy(snapshot[index]).items():
                setattr(layer, name, value)
            if is_recording:
                self._kinds[index].activate_past_recording(layer, recurrent_states_to_keep=to_keep)
            elif hasattr(layer, "record_past"):
                layer.record_past = False

    def held(self) -> list[Tensor]:
        return list(_tensors_in([self._attributes(index, layer) for index, layer in self._layers.items()]))

    def move(self, *, to_host: bool) -> None:
        """To the CPU, or back to each layer's device."""
        for index, layer in self._layers.items():
            attributes, device = self._attributes(index, layer), "cpu" if to_host else self._resolver.best_guess(index)
            moved = {id(tensor): tensor.to(device) for tensor in _tensors_in(attributes)}
            vars(layer).update(copy.deepcopy(attributes, moved))

    def tensors(self) -> dict[str, Tensor]:
        """By their names in a saved file."""
        tensors: dict[str, Tensor] = {}
        for index, layer in self._layers.items():
            if self._kinds[index] is not LinearAttentionLayer:
                raise UnsupportedModelError(
                    f"The file format has no place for layer {index}, a {type(layer).__name__}. Use fork() to keep "
                    "this cache within a process."
                )
            # While the past is recorded, a convolution's state is longer than its kernel.
            convs = {n: s[..., -layer.conv_kernel_size[n] :] for n, s in layer.conv_states.items() if s is not None}
            for kind, states in (("conv", convs), ("recurrent", layer.recurrent_states)):
                tensors |= {f"layers.{index}.{kind}.{n}": state for n, state in states.items() if state is not None}
        return tensors

    def fill(self, tensors: dict[str, Tensor], length: int) -> None:
        for name, tensor in tensors.items():
            _, index, kind, number = name.split(".")
            layer = self._layers[int(index)]
            update = layer.update_conv_state if kind == "conv" else layer.update_recurrent_state
            update(tensor.to(self._resolver.best_guess(int(index))), int(number))
            layer.cumulative_length_linear.fill_(length)

    def _length_of(self, index: int, layer: Any) -> int:
        return int(self._kinds[index].get_seq_length(layer))

    def _attributes(self, index: int, layer: Any) -> dict[str, object]:
        if type(layer) is self._kinds[index]:
            return vars(layer)
        return {name: value for name, value in vars(layer).items() if name in self._blank[index] or "states" in name}


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.ndim:  # Scalars are counters and handles.
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
