"""Sizes and devices as people type them."""

import math
import re
from collections.abc import Mapping

import torch

Size = int | float | str
DeviceKey = int | str | torch.device

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:([kmgt])(i?))?b?")
_PREFIXES = "kmgt"


def parse_size(size: Size) -> int:
    """Bytes in `8e9`, `"8GB"`, `"8gb"`, `"8G"` or `"1.5 GiB"`.

    accelerate's parser is not used: it reads a lower-case `b` as bits, and has no `G` or `TB`.
    """
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip().lower()):
            number, prefix, binary = match.groups()
            power = _PREFIXES.index(prefix) + 1 if prefix else 0
            return parse_size(float(number) * (1024 if binary else 1000) ** power)
    elif isinstance(size, int | float) and not isinstance(size, bool) and (size == 0 or 1 <= size < math.inf):
        return int(size)
    raise ValueError(f"{size!r} is not a size. Give a number of bytes, or a string like '2GiB' or '500MB'.")


def format_size(num_bytes: float) -> str:
    power = min((int(abs(num_bytes)).bit_length() - 1) // 10, len(_PREFIXES))
    if power < 1:
        return f"{num_bytes:.0f} B"
    return f"{num_bytes / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB"


def parse_device(key: DeviceKey) -> torch.device:
    """The device that `0`, `"0"`, `"cuda:0"` or `"cpu"` names. It need not exist on this machine."""
    name = str(key).strip().lower()
    if name == "cpu":
        return torch.device("cpu")
    if match := re.fullmatch(r"(?:cuda:)?(\d+)|cuda", name):
        return torch.device("cuda", int(match[1] or 0))
    raise ValueError(f"{key!r} is not a device. Use a GPU index like 0, 'cuda:0' or 'cpu'.")


def parse_sizes(sizes: Mapping[DeviceKey, Size]) -> dict[torch.device, int]:
    """A dict keyed like accelerate's `max_memory`, in bytes."""
    parsed = {parse_device(key): parse_size(size) for key, size in sizes.items()}
    if len(parsed) < len(sizes):
        raise ValueError(f"{list(sizes)} names one device twice.")
    return parsed
