"""How `decode="auto"` divides host-held KV between the link and the CPU."""

import statistics
from collections import defaultdict
from typing import NamedTuple

import torch

from kvoffload.records import Piece

_NUM_SAMPLES = 5
# Below this a layer's KV says more about overheads and CPU caches than about bandwidth.
_REPRESENTATIVE_BYTES = 32 << 20
_EVEN = 0.5


class Sample(NamedTuple):
    link_rate: float
    """Bytes a second, uploaded and attended to on the GPU."""
    cpu_rate: float
    round_trip: float
    """Seconds to get the queries to the CPU and its result back."""


class Split:
    """Learns the rates from the first few layers that it splits, so measuring moves no extra KV."""

    def __init__(self) -> None:
        self._samples: list[Sample] = []
        self._rates: Sample | None = None
        self._measured_bytes = 0

    def wants_sample(self, num_bytes: int) -> bool:
        if torch.are_deterministic_algorithms_enabled():
            return False
        if self._rates is not None and 8 * self._measured_bytes < min(num_bytes, 8 * _REPRESENTATIVE_BYTES):
            self._rates = None
        return self._rates is None

    def add(self, sample: Sample, num_bytes: int) -> None:
        self._samples.append(sample)
        if len(self._samples) == _NUM_SAMPLES:
            # The median, since the first sample includes loading the kernels.
            self._rates = Sample(*map(statistics.median, zip(*self._samples, strict=True)))
            self._samples, self._measured_bytes = [], num_bytes

    def cpu_share(self, num_bytes: int) -> float:
        """The part of `num_bytes` that the CPU takes, so that it and the link finish together."""
        if self._rates is None or torch.are_deterministic_algorithms_enabled():
            return _EVEN
        link_rate, cpu_rate, round_trip = self._rates
        return max(0.0, (1 / link_rate - round_trip / num_bytes) / (1 / link_rate + 1 / cpu_rate))


class Splits:
    """A `Split` for each device and each amount of arithmetic on a byte of KV.

    The CPU reads at the speed of memory for a few queries on a KV head, and ten times slower for a hundred.
    """

    def __init__(self) -> None:
        self._splits: dict[tuple[torch.device, torch.dtype, int, int, int], Split] = defaultdict(Split)

    def of(self, device: torch.device, piece: Piece, num_queries: int) -> Split:
        """For `num_queries` tokens in each batch row, attending to KV like `piece`, a layer's first in host memory."""
        records = piece.records
        _, stored_rows, heads, width = records.shape
        readers = -(-len(piece.rows) // stored_rows) if piece.rows else 1
        # By powers of two, since drafts come in every length and each split takes a few layers to measure.
        return self._splits[device, records.dtype, heads, width, (num_queries * readers - 1).bit_length()]
