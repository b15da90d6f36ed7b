"""The `budget` argument, and the limits that follow from it and from free memory."""

from collections.abc import Mapping

import torch

from device_maps.memory import free_bytes, headroom
from device_maps.sizes import DeviceKey, Size, parse_device, parse_size, parse_sizes

Budget = Size | Mapping[DeviceKey, Size]


class Limits:
    """A parsed budget. Making one raises `ValueError` for a malformed size or a device that is not there."""

    def __init__(self, budget: Budget) -> None:
        self._each: int | None = None
        self._given: dict[torch.device, int] = {}
        self._last: dict[torch.device, int] = {}
        if isinstance(budget, Mapping):
            for key in budget:
                _check_exists(parse_device(key))
            self._given = parse_sizes({key: size for key, size in budget.items() if not _is_auto(size)})
        elif not _is_auto(budget):
            self._each = parse_size(budget)

    def given(self, compute_device: torch.device) -> int | None:
        return self._given.get(compute_device, self._each)

    def limit(self, device: torch.device, *, computes: bool, held: int, activations: int) -> int:
        """The most bytes that the cache may hold on `device`, where it holds `held`, by the free memory of now."""
        available = free_bytes(device) + held
        margin = headroom(available, computes=computes)
        given = self.given(device) if computes else self._given.get(device)
        if given is not None:
            limit = min(given, max(available - activations, margin))
        else:
            limit = max(available - max(margin, activations), margin // 2)
        # Small changes in free memory are not worth moving KV for.
        last = self._last.get(device, 0)
        if limit != given and abs(limit - last) < min(margin, last) // 2:
            limit = last
        self._last[device] = limit
        return limit

    def forget(self) -> None:
        self._last = {}


def split_disk(budget: Budget) -> tuple[Budget, int | None]:
    """The budget for memory, and the size that it gives for `"disk"`."""
    if not isinstance(budget, Mapping):
        return budget, None
    on_disk = budget.get("disk", "auto")
    in_memory = {key: size for key, size in budget.items() if key != "disk"}
    return in_memory, None if _is_auto(on_disk) else parse_size(on_disk)


def _is_auto(size: Size) -> bool:
    return isinstance(size, str) and size.strip().lower() == "auto"


def _check_exists(device: torch.device) -> None:
    if device.type == "cuda" and device.index >= (count := torch.cuda.device_count()):
        raise ValueError(f"The budget names {device}, but this machine has {count} GPU(s).")
