"""torch's attention kernels behind one signature that also returns the log-sum-exp.

Queries are `[rows, kv_heads, group, queries, width]`; keys and values are `[rows, kv_heads, tokens, width]`;
a bias is `[rows or 1, queries or 1, tokens]`. Causal calls are square, so the kernels' different alignments
agree. No route copies KV heads to match the query heads.
"""

import functools
import math

import torch
from torch import Tensor

from device_maps import compat
from kvoffload.attention.backends import Backends, backends_for
from kvoffload.attention.partial import MASKED, Partial, Stack, merge

# Over fewer keys, launching the merge would take the host longer than splitting saves the GPU.
MIN_SPLIT_TOKENS = 4096
_QUERIES_PER_BLOCK = 64
# A multiple of the bias alignment, and no less than the keys that a thread block takes at a time.
_SPLIT_GRANULE = 64
# cuDNN builds a plan for each shape, which only this many queries and keys repay.
_CUDNN_TOKENS = 1024
# The fp32 scores that the plain route may hold at once, however few the queries are.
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
) -> list[Partial | Stack]:
    """Results to merge. `query` and `bias` have the dtype that `backends_for` names, to which the KV is converted."""
    backends = backends_for(query, values.shape[-1])
    rows, heads, group, length, _ = query.shape
    if bias is not None:
        bias = bias.unsqueeze(1)
    call = functools.partial(_attend_once, backends, scale, causal, softcap)
    splits_itself = backends.is_nvidia and backends.flash and bias is None and softcap is None
    step = split_tokens(backends, rows * heads, group * length, keys.shape[2])
    if splits_itself or step == keys.shape[2] or not _folds(bias, causal):
        return [call(query, keys, values, bias)]
    if rows == 1 or keys.stride(0) == heads * keys.stride(1):
        return _attend_in_splits(call, step, query, keys, values, bias)
    # These rows have gaps between them, as in beam search, so they cannot be viewed as more heads.
    biases = [None] * rows if bias is None else bias[:, 0].expand(rows, -1, -1).split(1)
    each = [
        merge(attend(*row, scale=scale, bias=row_bias, causal=False, softcap=softcap))
        for *row, row_bias in zip(query.split(1), keys.split(1), values.split(1), biases, strict=True)
    ]
    return [Partial(*map(torch.cat, zip(*each, strict=True)))]


def split_tokens(backends: Backends, num_heads: int, num_queries: int, num_tokens: int) -> int:
    """The keys in each split that give a GPU two thread blocks for each multiprocessor, or all if it has enough.

    A kernel gives a block to each tile of each head's queries, so decoding alone would leave most of a GPU idle.
    """
    blocks = num_heads * math.ceil(num_queries / _QUERIES_PER_BLOCK)
    if blocks >= backends.multiprocessors or num_tokens < MIN_SPLIT_TOKENS:
        return num_tokens
    splits = math.ceil(2 * backends.multiprocessors / blocks)
    # A power of two divides whole slabs, which then need no launch for a remainder.
    return max(_SPLIT_GRANULE, 1 << (num_tokens // splits).bit_length() >> 1)


def is_fused(backends: Backends, *, has_bias: bool, softcap: float | None) -> bool:
    takes_bias = backends.has_efficient or not backends.multiprocessors
    return softcap is None and (backends.has_efficient or (backends.flash is not None and (takes_bias or not has_bias)))


def cudnn_tokens(backends: Backends, num_queries: int, num_tokens: int) -> int:
    """How many of some earlier tokens cuDNN takes in one call. Only powers of two, so that its plans are reused."""
    suits = backends.prefers_cudnn and num_tokens >= _CUDNN_TOKENS and not num_queries % _CUDNN_TOKENS
    return 1 << num_tokens.bit_length() >> 1 if suits else 0


def masked_score(dtype: torch.dtype) -> float:
    return max(MASKED, torch.finfo(dtype).min)


def bias_from(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Its rows begin at the addresses that the memory-efficient kernel needs."""
    *leading, tokens = visible.shape
    padded = visible.new_full((*leading, tokens + -tokens % _BIAS_ALIGNMENT), masked_score(dtype), dtype=dtype)
    return padded[..., :tokens].masked_fill_(visible, 0)


def join_queries(tiles: list[Partial]) -> Partial:
    if len(tiles) == 1:
        return tiles[0]
    return Partial(*map(functools.partial(torch.cat, dim=3), zip(*tiles, strict=True)))


def _folds(bias: Tensor | None, causal: bool) -> bool:
    """Where all queries see the same keys, a group is just more queries, and its KV is read once."""
    return not causal and (bias is None or bias.shape[2] == 1)


def _attend_in_splits(
    call: functools.partial[Partial], step: int, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None
) -> list[Partial | Stack]:
    """Views runs of `step` keys as the batch, and the rows as more heads."""
    rows, heads, tokens, _ = keys.shape
    count = tokens // step

    def as_batch(tensor: Tensor) -> Tensor:
        """From `[rows, heads, tokens, ...]` to `[count, rows * heads, step, ...]`."""
        return tensor[:, :, : count * step].flatten(0, 1).unflatten(1, (count, step)).transpose(0, 1)

    by_head = None
    if bias is not None:
        by_head = as_batch((bias.expand(-1, heads, -1, -1) if bias.shape[0] > 1 else bias)[:, :, 0]).unsqueeze(2)
    splits = call(query.flatten(0, 1).expand(count, -1, -1, -1, -1), as_batch(keys), as_batch(values), by_head)
    parts: list[Partial | Stack] = [Stack(*(part.unflatten(1, (rows, heads)) for part in splits))]
    if (done := count * step) < tokens:
        parts.append(call(query, keys[:, :, done:], values[:, :, done:], None if bias is None else bias[..., done:]))
    return parts


def _attend_once(
    backends: Backends,
    scale: float,
    causal: bool,
    softcap: float | None,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
) -> Partial:
    """Here a bias is `[rows or 1, kv_heads or 1, queries or 1, tokens]`."""
    if not is_fused(backends, has_bias=bias is not None, softcap=softcap):
        return _plain(query, keys, values, scale, bias, causal, softcap)
    if keys.dtype != query.dtype:
        keys, values = keys.to(query.dtype), values.to(query.dtype)
    shape = _, heads, group, length = query.shape[:4]
    tokens, folds = keys.shape[2], _folds(bias, causal)
    is_long = backends.prefers_cudnn and tokens >= _CUDNN_TOKENS
    by_cudnn = is_long and bias is None and (causal or cudnn_tokens(backends, length, tokens) == tokens)
    if by_cudnn and not torch.are_deterministic_algorithms_enabled():
        output, lse, *_ = compat.cudnn_attention(
            query.flatten(1, 2), keys, values, None, True, 0.0, causal, scale=scale
        )
    elif backends.flash and (bias is None or query.is_cpu):
        flat = query.flatten(2, 3) if folds else query.flatten(1, 2)
        mask = {} if bias is None else {"attn_mask": bias}
        output, lse, *_ = backends.flash(flat, keys, values, 0.0, causal, scale=scale, **mask)
    elif folds or group == 1:
        output, lse = _efficient(query.flatten(2, 3), keys, values, scale, bias, causal)
    else:
        # This kernel wants equal head counts: KV heads join the batch, and repeat by a stride of 0.
        keys, values = (states.flatten(0, 1).unsqueeze(1).expand(-1, group, -1, -1) for states in (keys, values))
        if bias is not None and bias.shape[0] > 1:
            bias = bias.repeat_interleave(heads, dim=0)
        output, lse = _efficient(query.flatten(0, 1), keys, values, scale, bias, causal)
    return Partial(output.reshape(*shape, -1), lse.reshape(shape))


def _efficient(
    query: Tensor, keys: Tensor, values: Tensor, scale: float, bias: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor]:
    if bias is not None:
        bias = _aligned(bias).expand(*query.shape[:3], -1)
    output, lse, *_ = compat.efficient_attention(query, keys, values, bias, True, 0.0, causal, scale=scale)
    return output, lse[..., : query.shape[2]]  # The kernel pads it.


def _aligned(bias: Tensor) -> Tensor:
    if not any(offset % _BIAS_ALIGNMENT for offset in (bias.storage_offset(), *bias.stride()[:-1])):
        return bias
    *leading, tokens = bias.shape
    return bias.new_empty((*leading, tokens + -tokens % _BIAS_ALIGNMENT))[..., :tokens].copy_(bias)


def _plain(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    bias: Tensor | None,
    causal: bool,
    softcap: float | None,
) -> Partial:
    """Matrix products, for what no fused kernel takes. torch has none that soft-caps and needs no compiler."""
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
