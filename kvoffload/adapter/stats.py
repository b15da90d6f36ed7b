"""What a cache holds and what it has moved."""

from dataclasses import dataclass

from device_maps.sizes import format_size
from kvoffload.records import Tier
from kvoffload.store.ledger import CPU
from kvoffload.store.tiers import Tiers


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
    def of(cls, tokens: int, tiers: Tiers) -> "Stats":
        ledger, links = tiers.ledger, tiers.links.values()
        device_bytes = ledger.device_bytes()
        return cls(
            tokens=tokens,
            device_bytes={str(device): size for device, size in device_bytes.items()},
            host_bytes=ledger.stored_bytes(Tier.HOST),
            pinned_bytes=ledger.pinned_bytes() + (0 if CPU in device_bytes else ledger.staging.get(CPU, 0)),
            disk_bytes=ledger.stored_bytes(Tier.DISK),
            uploaded_bytes=sum(link.uploaded_bytes for link in links),
            downloaded_bytes=sum(link.downloaded_bytes for link in links),
        )

    def __str__(self) -> str:
        sizes = {
            **self.device_bytes,
            "host": self.host_bytes,
            "disk": self.disk_bytes,
            "uploaded": self.uploaded_bytes,
            "downloaded": self.downloaded_bytes,
        }
        return ", ".join([f"{self.tokens:,} tokens", *(f"{name} {format_size(size)}" for name, size in sizes.items())])
