"""A plan, as data: printable, and convertible to and from JSON."""

import json
from dataclasses import asdict, dataclass, field

from device_maps.sizes import format_size

_BAR_WIDTH = 30
READ_RATES = {"gpu": 400e9, "cpu": 60e9, "disk": 3e9}
"""Bytes a second that the estimate of speed assumes: a mid-range card, two channels of DDR5, and an NVMe drive."""
_PLACES = {"gpu": "on the GPUs", "cpu": "in host memory", "disk": "on disk"}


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
    workspace: int = 0
    """For dequantizing weights."""

    @property
    def peak(self) -> int:
        return self.weights + self.kv + self.staging + self.activations + self.workspace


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
    """The longest context whose KV fits on the GPUs (`"gpu"`), with host memory (`"cpu"`) and with the disk
    (`"disk"`), up to `context_length`. `None` is any."""
    context_length: int | None = None
    """The most tokens that the model reads."""
    quantization: str | None = None
    kv_dtype: str | None = None
    read_bytes: dict[str, int] = field(default_factory=dict)
    """The weights and KV that a decoding step reads from each tier at the planned length."""
    notes: list[str] = field(default_factory=list)
    """What the plan takes for granted."""

    @property
    def tokens_per_second(self) -> float | None:
        """An estimate of the most that each row gets from one token a step: `read_bytes` at `READ_RATES`."""
        seconds = sum(size / READ_RATES[tier] for tier, size in self.read_bytes.items())
        return 1 / seconds if seconds else None

    @property
    def budget(self) -> dict[int | str, int]:
        """For `OffloadedCache` or `kvoffload.generate`."""
        return {device.device: device.budget for device in self.devices if device.device != "disk"}

    def to_json(self) -> str:
        return json.dumps(asdict(self) | {"budget": self.budget, "tokens_per_second": self.tokens_per_second}, indent=2)

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        fields = {name: value for name, value in json.loads(text).items() if name in cls.__dataclass_fields__}
        fields["devices"] = [DevicePlan(**device) for device in fields["devices"]]
        return cls(**fields)

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [
            ("device", "layers", "weights (W)", "KV (K)", "staging (s)", "activations (a)", "workspace (w)", "of", "")
        ]
        for device in self.devices:
            last = device.first_layer + device.num_layers - 1
            parts = {"W": device.weights, "K": device.kv, "s": device.staging, "a": device.activations}
            parts["w"] = device.workspace
            bar = "".join(mark * round(_BAR_WIDTH * size / max(device.capacity, 1)) for mark, size in parts.items())
            rows.append(
                (
                    device.device if isinstance(device.device, str) else f"cuda:{device.device}",
                    f"{device.first_layer}-{last}" if device.num_layers else "-",
                    *map(format_size, parts.values()),
                    format_size(device.capacity),
                    f"[{bar[:_BAR_WIDTH]:.<{_BAR_WIDTH}}]",
                )
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
        stored = (self.quantization and f"{self.quantization} weights", self.kv_dtype and f"{self.kv_dtype} KV")
        title = (
            f"{self.batch_size} x {self.tokens:,} tokens in {', '.join(filter(None, (self.dtype, *stored)))}, "
            f"in chunks of {self.prefill_chunk_size:,}"
        )
        return "\n".join([title, *table, self._longest(), *self._speed(), *self.notes])

    def _longest(self) -> str:
        tiers = {"gpu": "on the GPUs", "cpu": "with host memory", "disk": "with the disk"}
        longest = (f"{'any' if n is None else f'{n:,}'} tokens {tiers[tier]}" for tier, n in self.max_tokens.items())
        limit = f" The model reads at most {self.context_length:,}." if self.context_length else ""
        return f"Longest context: {', '.join(longest)}.{limit}"

    def _speed(self) -> list[str]:
        reads = ", ".join(
            f"{format_size(size)} {_PLACES[tier]} at {READ_RATES[tier] / 1e9:.0f} GB/s"
            for tier, size in self.read_bytes.items()
        )
        if self.tokens_per_second is None:
            return []
        speed = f"{self.tokens_per_second:,.{2 if self.tokens_per_second < 10 else 0}f}"
        return [f"Estimated speed: at most {speed} tokens/s without drafting, if a step reads {reads}."]
