"""Which device each cache layer lives on."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from device_maps import compat

META = torch.device("meta")


class DeviceResolver:
    """A layer is on `meta` until its first key states arrive, and on their device from then on.

    The model's own layout is only a hint, good for dividing a budget before every layer has run: offloaded
    weights are on `meta`, and a cache index is not always a module's `layer_idx`.
    """

    def __init__(self, decoder: nn.Module) -> None:
        self.indexed_parts = _with_layer_index(decoder)
        """The modules that name a cache layer: attention, for the most part."""
        layers = dict(enumerate(decoder_layers(decoder))) | {vars(p)["layer_idx"]: p for p in self.indexed_parts}
        self._hints = {index: next(execution_devices(part), META) for index, part in layers.items()}
        self._first_device = next(execution_devices(decoder), META)
        self._devices: dict[int, torch.device] = {}

    def devices(self) -> set[torch.device]:
        """All that the model's layout suggests."""
        return {self._first_device, *self._hints.values()}

    def expected_device(self, layer: int) -> torch.device:
        """Where `layer` is, or else where the model's layout suggests; `meta` if it suggests nothing."""
        return self._devices.get(layer, self._hints.get(layer, META))

    def best_guess(self, layer: int) -> torch.device:
        """Where to put KV that has no key states to follow, such as that of a file."""
        expected = self.expected_device(layer)
        return self._first_device if expected == META else expected

    def place(self, layer: int, device_of_keys: torch.device) -> None:
        if device_of_keys == META:
            raise ValueError(f"Layer {layer} gave keys on the meta device: the model's weights are not loaded.")
        self._devices[layer] = device_of_keys

    def may_be_on(self, layer: int, device: torch.device) -> bool:
        """Whether `layer` is on `device`, or could still turn out to be."""
        return self.expected_device(layer) in (device, META)


def parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """`module.modules()` without the cost of naming each."""
    waiting, seen = [module], set[nn.Module]()
    while waiting:
        if (part := waiting.pop()) is not None and part not in seen:
            seen.add(part)
            yield part
            waiting += reversed(compat.own_modules(part).values())  # type: ignore[arg-type]


def execution_devices(module: nn.Module) -> Iterator[torch.device]:
    """Where the parts of `module` compute, which for offloaded weights is not where they are kept."""
    for part in parts_of(module):
        for weight in compat.own_parameters(part).values():
            if weight is not None and not weight.is_meta:
                yield weight.device
            elif (
                weight is not None
                and (device := getattr(compat.accelerate_hook(part), "execution_device", None)) is not None
            ):
                yield torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def decoder_of(model: Any) -> Any:
    """The stack of decoder layers, without the head. For some families `get_decoder` gives the head or the whole."""
    named = model.get_decoder()
    if named is not model and decoder_layers(named):
        return named
    inner = (child for child in model.children() if hasattr(child, "get_decoder") and decoder_layers(child))
    return next(inner, model)


def decoder_layers(decoder: nn.Module) -> nn.ModuleList:
    """The longest list of modules in the decoder that is not inside another."""
    lists = [child for child in decoder.children() if isinstance(child, nn.ModuleList)]
    nested = (decoder_layers(child) for child in decoder.children())
    return max(lists or nested, key=len, default=nn.ModuleList())


def _with_layer_index(decoder: nn.Module) -> list[nn.Module]:
    """Inner modules come after outer ones. Every call of `generate` pays for this walk."""
    parts: list[Any] = [decoder]
    for part in parts:
        if part is not None:
            parts += compat.own_modules(part).values()
    return [part for part in parts if part is not None and isinstance(part.__dict__.get("layer_idx"), int)]
