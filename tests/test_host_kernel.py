"""The host kernel against attention computed in float64."""

import ctypes
import math
import mmap
import os
import platform
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from kvoffload import host_kernel
from kvoffload.host_kernel import attend, threads
from kvoffload.records import Piece

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.int8]


@pytest.fixture(autouse=True)
def _seed_and_restore_threads():
    torch.manual_seed(0)
    num_threads = torch.get_num_threads()
    yield
    torch.set_num_threads(num_threads)


def make_records(tokens, rows, heads, width, dtype):
    shape = (tokens, rows, heads)
    if dtype != torch.int8:
        return torch.randn(*shape, width).to(dtype)
    values = torch.randint(-128, 128, (*shape, width), dtype=dtype)
    scales = (torch.rand(*shape, 2) + 0.5) / 64
    return torch.cat([values, values.new_zeros(*shape, -width % 4), scales.view(dtype)], dim=-1)


def keys_and_values(piece, key_width, value_width):
    records = piece.records if piece.rows is None else piece.records[:, list(piece.rows)]
    keys, values = records[..., : key_width + value_width].double().split([key_width, value_width], dim=-1)
    if records.dtype != torch.int8:
        return keys, values
    scales = records[..., -8:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    return keys * scales[..., :1], values * scales[..., 1:]


def reference(query, pieces, value_width, *, scale, position, window=None, softcap=None, padding=None):
    _, query_heads, num_queries, key_width = query.shape
    keys, values = (
        torch.cat(parts).repeat_interleave(query_heads // parts[0].shape[2], dim=2)
        for parts in zip(*(keys_and_values(piece, key_width, value_width) for piece in pieces), strict=True)
    )
    positions = torch.cat([piece.start + torch.arange(len(piece.records)) for piece in pieces])
    scores = torch.einsum("bhqd,tbhd->bqht", query.double(), keys) * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    age = (position + torch.arange(num_queries))[:, None, None] - positions
    visible = (age >= 0) & (age < (window or math.inf))
    if padding is not None:
        visible = visible & padding[:, None, None, positions]
    scores = scores.masked_fill(~visible, -math.inf)
    return torch.einsum("bqht,tbhd->bqhd", scores.softmax(-1).nan_to_num(), values), scores.logsumexp(-1)


def assert_matches(actual, expected, tolerance=3e-6):
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == torch.float32
        torch.testing.assert_close(got.double(), wanted, rtol=tolerance, atol=tolerance)


def check(query, pieces, value_width, **options):
    options.setdefault("scale", query.shape[-1] ** -0.5)
    expected = reference(query, pieces, value_width, **options)
    assert_matches(attend(query, pieces, value_width, **options), expected)


def check_random_call(seed, dtypes):
    """Every feature at once: odd widths, gaps, shared and unread rows, strided inputs and all the masks."""
    pick = random.Random(seed)
    torch.manual_seed(seed)
    batch, heads, group = pick.randint(1, 4), pick.randint(1, 3), pick.choice([1, 2, 3, 4, 7, 8])
    key_width, value_width = pick.choices([1, 7, 16, 24, 64, 80, 99, 128], k=2)
    num_queries = pick.choice([1, 1, 2, 5, 37])
    pieces, end = [], 0
    for _ in range(pick.randint(1, 4)):
        stored_rows = pick.randint(1, 4)
        rows = pick.choice([None, tuple(pick.choices(range(stored_rows), k=batch))])
        shape = (pick.choice([1, 3, 32, 65, 200]), stored_rows if rows else batch, heads)
        records = make_records(*shape, key_width + value_width, pick.choice(dtypes))
        pieces.append(Piece(records, end + pick.choice([0, 0, 9]), rows))
        end = pieces[-1].start + len(records)
    pick.shuffle(pieces)
    query = torch.randn(batch, num_queries, heads * group, key_width).transpose(1, 2)
    holes = (torch.rand(batch, 2 * end + 3) < 0.7)[:, 1::2]
    left_padding = torch.arange(end) >= torch.randint(end + 1, (batch, 1))
    check(
        query.to(pick.choice(DTYPES[:3])),
        pieces,
        value_width,
        position=max(end - num_queries + pick.choice([0, 0, -20, 20]), 0),
        window=pick.choice([None, None, 1, 50]),
        softcap=pick.choice([None, None, 0.05, 50.0]),
        padding=pick.choice([None, holes, left_padding]),
    )


def check_every_float16():
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    records = torch.cat([values.new_zeros(1), values]).view(1, 1, 1, -1)
    output, _ = attend(torch.ones(1, 1, 1, 1), [Piece(records, 0)], len(values), scale=1.0, position=0)
    torch.testing.assert_close(output.flatten(), values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(120))
def test_random_calls(seed):
    torch.set_num_threads([1, 2, 13][seed % 3])
    check_random_call(seed, DTYPES)


def test_every_float16_is_widened_exactly():
    check_every_float16()
