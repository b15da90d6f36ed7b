"""When the host kernel attends, and to how many queries at a time."""

import torch
from torch import Tensor

from device_maps.placement import FEW_TOKENS
from kvoffload import host_kernel
from kvoffload.attention.device import Scoring
from kvoffload.records import Piece
from kvoffload.store.store import Store

# On AMD EPYC Zen 5 the kernel does prefill about 1.5 times as fast as torch. Matrix units would turn that round.
_BEATS_TORCH_AT_PREFILL = torch.backends.cpu.get_cpu_capability() == "AVX512" and not torch.cpu._is_amx_tile_supported()
# Queries on each KV head in one call, whose sums then stay in the CPU's caches.
_SLOTS = 128


def suits(store: Store, num_queries: int) -> bool:
    is_faster = num_queries <= FEW_TOKENS or (_BEATS_TORCH_AT_PREFILL and store.device.type == "cpu")
    return is_faster and store.layout.dtype != torch.float64


def attend(store: Store, pieces: list[Piece], query: Tensor, position: int, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, both `[batch, queries, query_heads, ...]`."""
    step = max(FEW_TOKENS, _SLOTS * store.layout.heads // query.shape[1])
    if query.shape[2] > step:
        starts = range(0, query.shape[2], step)
        tiles = [attend(store, pieces, query[:, :, at : at + step], position + at, scoring) for at in starts]
        return torch.cat([output for output, _ in tiles], dim=1), torch.cat([lse for _, lse in tiles], dim=1)
    return host_kernel.attend(
        query,
        pieces,
        store.layout.value_width,
        scale=scoring.scale,
        position=position,
        window=scoring.window,
        softcap=scoring.softcap,
        padding=scoring.padding,
    )
