"""What a cache holds and what it has done."""

from dataclasses import dataclass

from device_maps.sizes import format_size
from kvoffload.cache.sequence import Sequence


@dataclass
class Tally:
    """The last call of `generate` on a cache."""

    reused_tokens: int = 0
    computed_tokens: int = 0
    earlier_passes: int = 0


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
    reused_tokens: int = 0
    """Of each row of the last call's prompt, those whose KV was there already."""
    computed_tokens: int = 0
    passes: int = 0
    """The forward passes of the last call that read offloaded KV."""

    @classmethod
    def of(cls, sequence: Sequence, tally: Tally, num_passes: int) -> "Stats":
        device_bytes, host, pinned, disk, uploaded, downloaded = sequence.ledger.usage()
        by_name = {str(device): size for device, size in device_bytes.items()}
        last_call = tally.reused_tokens, tally.computed_tokens, num_passes - tally.earlier_passes
        return cls(sequence.length, by_name, host, pinned, disk, uploaded, downloaded, *last_call)

    def __str__(self) -> str:
        sizes = {
            **self.device_bytes,
            "host": self.host_bytes,
            "disk": self.disk_bytes,
            "uploaded": self.uploaded_bytes,
            "downloaded": self.downloaded_bytes,
        }
        parts = [f"{self.tokens:,} tokens", *(f"{name} {format_size(size)}" for name, size in sizes.items())]
        return ", ".join(parts + [f"the last call reused {self.reused_tokens:,}"] * bool(self.reused_tokens))
