"""A plan, as data: printable, and convertible to and from JSON."""

import json
from dataclasses import asdict, dataclass

from device_maps.sizes import format_size

_BAR_WIDTH = 30


@dataclass(frozen=True)
class DevicePlan:
    """What lies on one device at the planned length, in bytes."""

    device: int | str
    capacity: int
    first_layer: int
    num_layers: int
    weights: int
    kv: int
    staging: int
    activations: int
    """Of a prefill chunk, with logits, token ids and masks."""
    budget: int

    @property
    def peak(self) -> int:
        return self.weights + self.kv + self.staging + self.activations


@dataclass(frozen=True)
class Plan:
    tokens: int
    batch_size: int
    dtype: str
    device_map: dict[str, int | str]
    """For `from_pretrained`."""
    devices: list[DevicePlan]
    prefill_chunk_size: int
    max_tokens: dict[str, int | None]
    """The longest context whose KV fits on the GPUs (`"gpu"`), and with host memory (`"cpu"`). `None` is any."""

    @property
    def budget(self) -> dict[int | str, int]:
        """For `OffloadedCache` or `kvoffload.generate`."""
        return {device.device: device.budget for device in self.devices}

    def to_json(self) -> str:
        return json.dumps(asdict(self) | {"budget": self.budget}, indent=2)

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        fields = json.loads(text)
        del fields["budget"]
        return cls(**fields | {"devices": [DevicePlan(**device) for device in fields["devices"]]})

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [
            ("device", "layers", "weights (W)", "KV (K)", "staging (s)", "activations (a)", "of", "")
        ]
        for device in self.devices:
            last = device.first_layer + device.num_layers - 1
            parts = {"W": device.weights, "K": device.kv, "s": device.staging, "a": device.activations}
            bar = "".join(mark * round(_BAR_WIDTH * size / max(device.capacity, 1)) for mark, size in parts.items())
            rows.append(
                (
                    "cpu" if device.device == "cpu" else f"cuda:{device.device}",
                    f"{device.first_layer}-{last}" if device.num_layers else "-",
                    *map(format_size, parts.values()),
                    format_size(device.capacity),
                    f"[{bar[:_BAR_WIDTH]:.<{_BAR_WIDTH}}]",
                )
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
        tiers = {"gpu": "on the GPUs", "cpu": "with host memory"}
        longest = (f"{'any' if n is None else f'{n:,}'} tokens {tiers[tier]}" for tier, n in self.max_tokens.items())
        title = f"{self.batch_size} x {self.tokens:,} tokens in {self.dtype}, in chunks of {self.prefill_chunk_size:,}"
        return "\n".join([title, *table, f"Longest context: {', '.join(longest)}"])
