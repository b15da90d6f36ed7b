"""What a cache holds and what it has moved."""

from dataclasses import dataclass

from device_maps.sizes import format_size
from kvoffload.store.ledger import Ledger


@dataclass(frozen=True)
class Stats:
    tokens: int
    device_bytes: dict[str, int]
    """Allocated on each compute device, such as `"cuda:0"`: KV, spare capacity, staging and recurrent state."""
    host_bytes: int
    """KV in the host memory behind the GPUs. Where the CPU computes, its KV is in `device_bytes["cpu"]`."""
    pinned_bytes: int
    """Allocated to hold `host_bytes` and to stage reads from disk. This is what the `"cpu"` budget bounds."""
    disk_bytes: int
    uploaded_bytes: int
    """KV copied to the GPUs since the cache was made."""
    downloaded_bytes: int

    @classmethod
    def of(cls, tokens: int, ledger: Ledger) -> "Stats":
        device_bytes, *others = ledger.usage()
        return cls(tokens, {str(device): size for device, size in device_bytes.items()}, *others)

    def __str__(self) -> str:
        sizes = {
            **self.device_bytes,
            "host": self.host_bytes,
            "disk": self.disk_bytes,
            "uploaded": self.uploaded_bytes,
            "downloaded": self.downloaded_bytes,
        }
        return ", ".join([f"{self.tokens:,} tokens", *(f"{name} {format_size(size)}" for name, size in sizes.items())])
