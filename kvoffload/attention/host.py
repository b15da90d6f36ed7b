"""When the host kernel attends, and to how many queries at a time."""

import math

import torch
from torch import Tensor

from device_maps.compat import has_matrix_units
from kvoffload import host_kernel
from kvoffload.attention.device import Scoring
from kvoffload.attention.partial import Merger, Partial
from kvoffload.host_kernel import Importance
from kvoffload.records import Layout, Piece
from kvoffload.store.store import Store

# On AMD EPYC Zen 5 the kernel does prefill about 1.5 times as fast as torch. Matrix units would turn that round.
_BEATS_TORCH_AT_PREFILL = torch.backends.cpu.get_cpu_capability() == "AVX512" and not has_matrix_units()
# The CPU attends to a prompt of this many tokens in about the time that uploading the KV would take.
_SHORT_PROMPT = 16
# Queries on each KV head in one call, whose sums then stay in the CPU's caches. Reading the KV again for more
# of them costs little beside their arithmetic.
_SLOTS = 256


def is_worth_moving_to(num_queries: int, decodes: bool) -> bool:
    """Whether the CPU may be given a step of a layer that is on a GPU."""
    return decodes or num_queries <= _SHORT_PROMPT


def suits(store: Store, num_queries: int, decodes: bool = False) -> bool:
    """Whether the CPU's part of a step should go to the host kernel. `decodes` is false for prefill."""
    is_faster = is_worth_moving_to(num_queries, decodes) or (_BEATS_TORCH_AT_PREFILL and store.device.type == "cpu")
    return is_faster and store.layout.dtype != torch.float64


def attend(
    store: Store,
    pieces: list[Piece],
    query: Tensor,
    position: int,
    scoring: Scoring,
    dtype: torch.dtype = torch.float32,
    importance: Importance | None = None,
) -> tuple[Tensor, Tensor]:
    """The output in `dtype` and the log-sum-exp in fp32, both `[batch, queries, query_heads, ...]`."""
    lens, stored = scoring.lens, store.layout
    if lens is None or not any(map(lens.converts, pieces)):
        return _attend(stored if lens is None else lens.layout, pieces, query, position, scoring, dtype, importance)
    merger = Merger(eager=True)
    for piece in pieces:
        for run in lens.runs(piece, stored, position):
            result = _attend(lens.layout, [run], query, position, scoring, torch.float32, importance)
            merger.add(Partial.from_host(*result, stored.heads))
    output, lse = (part.flatten(1, 2).transpose(1, 2).contiguous() for part in merger.result())
    return output.to(dtype), lse


def _attend(
    layout: Layout,
    pieces: list[Piece],
    query: Tensor,
    position: int,
    scoring: Scoring,
    dtype: torch.dtype,
    importance: Importance | None,
) -> tuple[Tensor, Tensor]:
    _, query_heads, num_queries, _ = query.shape
    most = max(_SLOTS * layout.heads // query_heads, 1)
    if num_queries > most:
        step = math.ceil(num_queries / math.ceil(num_queries / most))
        tiles = []
        for at in range(0, num_queries, step):
            part = importance and importance._replace(baseline=importance.baseline[:, at : at + step])
            tiles.append(_attend(layout, pieces, query[:, :, at : at + step], position + at, scoring, dtype, part))
        return torch.cat([output for output, _ in tiles], dim=1), torch.cat([lse for _, lse in tiles], dim=1)
    return host_kernel.attend(
        query,
        pieces,
        layout,
        scale=scoring.scale,
        position=position,
        window=scoring.window,
        softcap=scoring.softcap,
        padding=scoring.padding,
        importance=importance,
        dtype=dtype,
    )
