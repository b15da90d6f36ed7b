"""Which processor reads which part of a layer's KV: its own device, or the CPU where the KV lies."""

import statistics
from collections import defaultdict
from typing import Literal, NamedTuple

import torch

from device_maps.compat import has_matrix_units
from kvoffload.records import Piece, Tier
from kvoffload.store.store import Store

Decode = Literal["auto", "prefetch", "host"]

# On AMD EPYC Zen 5 the kernel does prefill about 1.5 times as fast as torch. Matrix units would turn that round.
_BEATS_TORCH_AT_PREFILL = torch.backends.cpu.get_cpu_capability() == "AVX512" and not has_matrix_units()
# The CPU attends to a prompt of this many tokens in about the time that uploading the KV would take.
_SHORT_PROMPT = 16
_NUM_SAMPLES = 5
# Below this a layer's KV says more about overheads and CPU caches than about bandwidth.
_REPRESENTATIVE_BYTES = 32 << 20
_EVEN = 0.5


def is_worth_moving_to(num_queries: int, decodes: bool) -> bool:
    """Whether the CPU may be given a step of a layer that is on a GPU."""
    return decodes or num_queries <= _SHORT_PROMPT


def suits_host_kernel(store: Store, num_queries: int, decodes: bool) -> bool:
    """Whether the CPU's part of a step should go to the host kernel. `decodes` is false for prefill."""
    is_faster = is_worth_moving_to(num_queries, decodes) or (_BEATS_TORCH_AT_PREFILL and store.device.type == "cpu")
    return is_faster and torch.float64 not in (store.layout.key_dtype, store.layout.value_dtype)


class Sample(NamedTuple):
    link_rate: float
    """Bytes a second, uploaded and attended to on the GPU."""
    cpu_rate: float
    round_trip: float
    """Seconds to get the queries to the CPU and its result back."""


class Split:
    """How `decode="auto"` divides host-held KV between the link and the CPU, in plain numbers.

    It learns the rates from the first few layers that it splits, so measuring moves no extra KV.
    """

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


class Routes(NamedTuple):
    resident: list[Piece]
    streamed: list[Piece]
    """Brought to the device."""
    hosted: list[Piece]
    """Attended to by the CPU."""
    split: Split | None = None
    """What divided them, if it wants this step to be timed."""


class Router:
    """Sorts the pieces of each layer by who reads them."""

    def __init__(self, decode: Decode) -> None:
        self.decode = decode
        self._splits: dict[tuple[torch.device, torch.dtype, int, int, int], Split] = defaultdict(Split)

    def routes(self, store: Store, pieces: list[Piece], num_queries: int, decodes: bool, may_use_cpu: bool) -> Routes:
        by_tier: dict[Tier, list[Piece]] = {Tier.DEVICE: [], Tier.HOST: [], Tier.DISK: []}
        tokens = size = 0
        for piece in pieces:
            by_tier[piece.tier].append(piece)
            if piece.tier is Tier.HOST:
                tokens, size = tokens + piece.records.shape[0], size + piece.records.nbytes
        resident, in_host, on_disk = by_tier.values()
        may_use_cpu &= not store.is_read_whole and (self.decode != "prefetch" or store.device.type == "cpu")
        if not ((in_host or on_disk) and may_use_cpu and suits_host_kernel(store, num_queries, decodes)):
            return Routes(resident, in_host + on_disk, [])
        # The disk is slower than the CPU, so what lies there gains nothing from the link.
        if self.decode != "auto" or not in_host:
            return Routes(resident, [], in_host + on_disk)
        split = self.split_for(store.device, in_host[0], num_queries)
        for_link, streamed, hosted = tokens - int(tokens * split.cpu_share(size)), [], []
        for piece in in_host:
            count = piece.records.shape[0]
            if 0 < for_link < count:
                streamed.append(piece.between(piece.start, piece.start + for_link))
                hosted.append(piece.between(piece.start + for_link, piece.start + count))
            else:
                (streamed if for_link > 0 else hosted).append(piece)
            for_link -= count
        # Reading from the disk would spoil a measurement of the CPU's rate.
        is_timed = streamed and hosted and not on_disk and split.wants_sample(size)
        return Routes(resident, streamed, hosted + on_disk, split if is_timed else None)

    def split_for(self, device: torch.device, piece: Piece, num_queries: int) -> Split:
        """For `num_queries` tokens in each batch row, attending to KV like `piece`, a layer's first in host memory.

        Each amount of arithmetic on a byte of KV has its own. The CPU reads at the speed of memory for a few queries
        on a KV head, and ten times slower for a hundred.
        """
        records = piece.records
        _, stored_rows, heads, width = records.shape
        readers = -(-len(piece.rows) // stored_rows) if piece.rows else 1
        # By powers of two, since drafts come in every length and each split takes a few layers to measure.
        return self._splits[device, records.dtype, heads, width, (num_queries * readers - 1).bit_length()]
