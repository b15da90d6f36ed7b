"""torch's attention kernels behind one signature that also returns the log-sum-exp.

Queries are `[rows, kv_heads, group, queries, width]`; keys and values are `[rows, kv_heads, tokens, width]`;
a bias is `[rows or 1, queries or 1, tokens]`. Causal calls are square, so the kernels' different alignments
agree. No route copies KV heads to match the query heads.
"""

import functools

import torch
from torch import Tensor

from kvoffload.attention.partial import MASKED, Partial

aten = torch.ops.aten
_HALF = (torch.float16, torch.bfloat16)
# Bounds the fp32 scores that the plain route holds at once.
_MAX_SCORES = 1 << 22
_BIAS_ALIGNMENT = 16


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    scale: float,
    bias: Tensor | None,
    causal: bool,
    softcap: float | None,
) -> Partial:
    if softcap is not None or not is_fused(query, values.shape[-1]):
        return _plain(query, keys, values, scale, bias, causal, softcap)
    rows, heads, group, length, _ = query.shape
    # Where all queries see the same keys, a group is just more queries, and its KV is read once.
    folds = not causal and (bias is None or bias.shape[1] == 1)
    flat = query.flatten(2, 3) if folds else query.flatten(1, 2)
    bias = None if bias is None else bias.unsqueeze(1)
    if query.device.type == "cpu":
        output, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            flat, keys, values, 0.0, causal, attn_mask=bias, scale=scale
        )
    elif bias is None and has_flash(query, values.shape[-1]):
        output, lse = aten._scaled_dot_product_flash_attention(flat, keys, values, 0.0, causal, scale=scale)[:2]
    elif folds:
        output, lse = _efficient(flat, keys, values, scale, bias, causal)
    else:
        # This kernel wants equal head counts: KV heads join the batch, and repeat by a stride of 0.
        keys, values = (states.flatten(0, 1).unsqueeze(1).expand(-1, group, -1, -1) for states in (keys, values))
        if bias is not None and bias.shape[0] > 1:
            bias = bias.repeat_interleave(heads, dim=0)
        output, lse = _efficient(query.flatten(0, 1), keys, values, scale, bias, causal)
    shape = (rows, heads, group, length)
    return Partial(output.reshape(*shape, -1), lse.reshape(shape))


def is_fused(query: Tensor, value_width: int) -> bool:
    """Whether a fused kernel takes this device, dtype and pair of widths."""
    key_width, device = query.shape[-1], query.device
    if device.type == "cpu":
        return key_width == value_width
    if device.type != "cuda" or key_width % 8 or value_width % 8:
        return False
    return query.dtype in (torch.float16, torch.float32) or (query.dtype in _HALF and _is_ampere(device))


def has_flash(query: Tensor, value_width: int) -> bool:
    return query.dtype in _HALF and query.shape[-1] == value_width <= 256 and _is_ampere(query.device)


def masked_score(dtype: torch.dtype) -> float:
    return max(MASKED, torch.finfo(dtype).min)


def bias_from(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full_like(visible, masked_score(dtype), dtype=dtype).masked_fill_(visible, 0)


def aligned_bias(bias: Tensor) -> Tensor:
    """A copy of `bias` whose rows begin at the addresses that the memory-efficient kernel needs."""
    tokens = bias.shape[-1]
    padded = bias.new_empty((*bias.shape[:-1], tokens + -tokens % _BIAS_ALIGNMENT))
    return padded[..., :tokens].copy_(bias)


def _is_ampere(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= 8


def _efficient(
    query: Tensor, keys: Tensor, values: Tensor, scale: float, bias: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor]:
    if bias is not None:
        bias = aligned_bias(bias).expand(*query.shape[:3], -1)
    output, lse = aten._scaled_dot_product_efficient_attention(
        query, keys, values, bias, True, 0.0, causal, scale=scale
    )[:2]
    return output, lse[..., : query.shape[2]]  # The kernel pads it.


def _plain(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    bias: Tensor | None,
    causal: bool,
    softcap: float | None,
) -> Partial:
    dtype = torch.promote_types(query.dtype, torch.float32)
    keys, values = keys.to(dtype).transpose(2, 3), values.to(dtype)
    rows, heads, group, length, _ = query.shape
    step = max(1, _MAX_SCORES // (rows * heads * group * keys.shape[3]))
    tiles = []
    for start in range(0, length, step):
        tile = query[:, :, :, start : start + step].to(dtype)
        tokens = start + tile.shape[3] if causal else keys.shape[3]
        scores = (tile.flatten(2, 3) @ keys[..., :tokens]).unflatten(2, (group, -1))
        scores = scores.mul_(scale) if softcap is None else scores.mul_(scale / softcap).tanh_().mul_(softcap)
        if bias is not None:
            scores += (bias if bias.shape[1] == 1 else bias[:, start : start + step])[:, None, None, :, :tokens]
        if causal:
            future = scores.new_ones((tile.shape[3], tokens), dtype=torch.bool).triu_(start + 1)
            scores.masked_fill_(future, MASKED)
        output = scores.softmax(-1).flatten(2, 3) @ values[:, :, :tokens]
        tiles.append(Partial(output.unflatten(2, (group, -1)), scores.logsumexp(-1)))
    return join_queries(tiles)


def join_queries(tiles: list[Partial]) -> Partial:
    if len(tiles) == 1:
        return tiles[0]
    return Partial(*map(functools.partial(torch.cat, dim=3), zip(*tiles, strict=True)))
