"""How `decode="auto"` learns to divide KV between the link and the CPU."""

import pytest
import torch

from kvoffload.attention.route import Router, Sample
from kvoffload.records import Piece, Tier

GPU, BYTES = torch.device("cuda", 0), 64 << 20


def piece(stored_rows=1, rows=None, dtype=torch.bfloat16, heads=2):
    return Piece(torch.empty(4, stored_rows, heads, 16, dtype=dtype), 0, rows, Tier.HOST)


def teach(split, cpu_rate):
    while split.wants_sample(BYTES):
        split.add(Sample(link_rate=20e9, cpu_rate=cpu_rate, round_trip=0.0), BYTES)


def test_each_number_of_queries_has_its_own_rate():
    router = Router("auto")
    teach(router.split_for(GPU, piece(), 1), 60e9)
    teach(router.split_for(GPU, piece(), 17), 5e9)
    assert router.split_for(GPU, piece(), 1).cpu_share(BYTES) == pytest.approx(0.75)
    assert router.split_for(GPU, piece(), 17).cpu_share(BYTES) == pytest.approx(0.2)
    # Rows that share KV add queries to it, and rows with KV of their own do not.
    assert router.split_for(GPU, piece(1, (0,) * 17), 1).cpu_share(BYTES) == pytest.approx(0.2)
    assert router.split_for(GPU, piece(17), 1).cpu_share(BYTES) == pytest.approx(0.75)


@pytest.mark.parametrize(
    ("device", "other"), [(torch.device("cuda", 1), piece()), (GPU, piece(dtype=torch.int8)), (GPU, piece(heads=1))]
)
def test_other_links_and_records_are_measured_apart(device, other):
    router = Router("auto")
    teach(router.split_for(GPU, piece(), 1), 60e9)
    assert router.split_for(device, other, 1).wants_sample(BYTES)
