"""Which device each cache layer lives on."""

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
        self._first_device = first = execution_device(decoder)
        self._hints = dict(enumerate(map(execution_device, decoder_layers(decoder))))
        # Every call of `generate` comes here, so the whole model is searched only if it spans devices.
        self._otherwise = first if set(self._hints.values()) == {first} else META
        for part in modules_in(decoder) if self._otherwise == META else ():
            if isinstance(index := vars(part).get("layer_idx"), int):
                self._hints[index] = execution_device(part)
        self._devices: dict[int, torch.device] = {}

    def devices(self) -> set[torch.device]:
        """All that the model's layout suggests."""
        return {self._first_device, *self._hints.values()}

    def expected_device(self, layer: int) -> torch.device:
        """Where `layer` is, or else where the model's layout suggests; `meta` if it suggests nothing."""
        return self._devices.get(layer, self._hints.get(layer, self._otherwise))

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


def modules_in(module: nn.Module) -> list[nn.Module]:
    """`module.modules()` without the cost of naming each, and with inner modules after all outer ones."""
    parts, level = {module: None}, [module]
    while level:
        inner = (compat.own_modules(part).values() for part in level)
        level = [child for children in inner for child in children if child is not None and child not in parts]
        parts |= dict.fromkeys(level)
    return list(parts)


def execution_device(module: nn.Module) -> torch.device:
    """Where the first weight of `module` computes, which for an offloaded one is not where it is kept; or `meta`."""
    for weight in compat.own_parameters(module).values():
        if weight is not None and not weight.is_meta:
            return weight.device
        device = getattr(compat.accelerate_hook(module), "execution_device", None)
        if weight is not None and device is not None:
            return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    for child in compat.own_modules(module).values():
        if child is not None and (found := execution_device(child)) is not META:
            return found
    return META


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
