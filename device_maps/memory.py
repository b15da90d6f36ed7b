"""How much memory a process can still take."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from device_maps.sizes import DeviceKey, Size

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_NO_LIMIT = 1 << 62
# For each controller name (v2 has none): the limit, the usage, and the usage that the kernel can reclaim.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}


def free_bytes(device: torch.device) -> int:
    """Bytes that can be allocated on `device` now, within any container limit or per-process cap."""
    if device.type == "cpu":
        return max(0, min(psutil.virtual_memory().available, *_cgroup_room(), _NO_LIMIT))
    if device.type not in ("cuda", "xpu"):  # Apple GPUs and the like share the host's memory.
        return free_bytes(torch.device("cpu"))
    gpus = getattr(torch, device.type)
    free, total = gpus.mem_get_info(device)
    reserved = gpus.memory_reserved(device)
    with suppress(AttributeError, RuntimeError):  # Not every allocator backend reports a cap.
        free = min(free, int(gpus.get_per_process_memory_fraction(device) * total) - reserved)
    return max(0, free + reserved - gpus.memory_allocated(device))


def free_on_gpus() -> dict[DeviceKey, Size]:
    return {index: free_bytes(torch.device("cuda", index)) for index in range(torch.cuda.device_count())}


def headroom(available: int, *, computes: bool = True) -> int:
    """The part of a device's available memory that automatic budgets leave free.

    Host memory behind a GPU `computes` nothing, and so needs no room for activations.
    """
    return min(available // (2 if computes else 8), max(available // 10, 1 << 30))


def _cgroup_room() -> Iterator[int]:
    """What is left under the limit of this process's cgroup and of each of its parents."""
    for folder, controller in _limited_cgroups(_CGROUP_ROOT, _OWN_CGROUPS):
        limit_file, usage_file, reclaimable = _CGROUP_FILES[controller]
        with suppress(OSError, ValueError):  # The limit was lifted.
            room = int((folder / limit_file).read_text()) - int((folder / usage_file).read_text())
            counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            yield room + sum(int(counters.get(name, 0)) for name in reclaimable)


@functools.cache
def _limited_cgroups(root: Path, own: Path) -> list[tuple[Path, str]]:
    limited = []
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controller, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (root / controller / name for name in (group, *group.parents) if controller in _CGROUP_FILES):
            with suppress(OSError, ValueError):  # No such file, or a limit of "max".
                if int((folder / _CGROUP_FILES[controller][0]).read_text()) < _NO_LIMIT:
                    limited.append((folder, controller))
    return limited
