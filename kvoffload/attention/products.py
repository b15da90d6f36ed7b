"""Attention as matrix products, for what no fused kernel takes. torch has none that soft-caps without a compiler."""

import torch
from torch import Tensor

from kvoffload.attention.partial import MASKED, Partial, join_queries

# The fp32 scores that may be held at once, however few the queries are.
_MAX_SCORES = 1 << 22


def attend_by_products(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    bias: Tensor | None,
    causal: bool,
    softcap: float | None,
) -> Partial:
    """The shapes are those of `kernels`."""
    dtype = torch.promote_types(query.dtype, torch.float32)
    keys, values = (states.to(dtype, memory_format=torch.contiguous_format).contiguous() for states in (keys, values))
    rows, heads, group, length, _ = query.shape
    # A GPU needs large tiles to hide their launches. These take about as much as the layer's MLP does afterwards.
    max_scores = _MAX_SCORES if query.is_cpu else max(_MAX_SCORES, 4 * query.numel())
    step = max(1, max_scores // (rows * heads * group * keys.shape[2]))
    tiles = []
    for start in range(0, length, step):
        tile = query[:, :, :, start : start + step].to(dtype) * (scale / (softcap or 1))
        count = tile.shape[3]
        tokens = start + count if causal else keys.shape[2]
        scores = (tile.flatten(2, 3) @ keys[:, :, :tokens].mT).unflatten(2, (group, -1))
        if softcap is not None:
            scores.tanh_().mul_(softcap)
        if bias is not None:
            scores += (bias if bias.shape[2] == 1 else bias[:, :, start : start + step])[:, :, None, :, :tokens]
        if causal:
            scores[..., start:].masked_fill_(scores.new_ones((count, count), dtype=torch.bool).triu_(1), MASKED)
        highest = scores.amax(-1, keepdim=True)
        total = scores.sub_(highest).exp_().sum(-1, keepdim=True)
        output = (scores.flatten(2, 3) @ values[:, :, :tokens]).unflatten(2, (group, -1)).div_(total)
        tiles.append(Partial(output, total.log_().add_(highest).squeeze(-1)))
        del scores  # Or two tiles would be held at once.
    return join_queries(tiles)
