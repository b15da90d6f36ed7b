"""FlashAttention-2 as torch builds it. Causal masks align bottom-right; a row with no keys has LSE +inf."""

import math

import torch

from .. import active
from ..timeline import Grid
from .reference import attend, require, require_aligned, require_lengths, sequences


def heads_first(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    """`aten._scaled_dot_product_flash_attention`"""
    require(query.dim() == key.dim() == value.dim() == 4, "query, key and value must have 4 dimensions")
    lengths = (query.shape[2], key.shape[2])
    operands = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    output, lse, *rest = tokens_first(
        *operands, None, None, *lengths, dropout_p, is_causal, return_debug_mask, scale=scale
    )
    return output.transpose(1, 2), lse, None, None, *lengths, *rest


def tokens_first(
    query,
    key,
    value,
    cum_seq_q,
    cum_seq_k,
    max_q,
    max_k,
    dropout_p,
    is_causal,
    return_debug_mask,
    *,
    scale=None,
    window_size_left=None,
    window_size_right=None,
    seqused_k=None,
    **unsupported,
):
    """`aten._flash_attention_forward`"""
    if dropout_p or return_debug_mask or any(option is not None for option in unsupported.values()):
        raise NotImplementedError("Dropout, ALiBi, block tables and num_splits are not simulated")
    require((cum_seq_q is None) == (cum_seq_k is None), "cum_seq_q and cum_seq_k must be both set or both not")
    _check_operands(query, key, value, num_dims=4 if cum_seq_q is None else 3)

    def attend_to(query, key, value):
        diagonal = key.shape[1] - query.shape[1]
        left, right = window_size_left, 0 if is_causal else window_size_right
        lowest = None if left is None or left < 0 else diagonal - left
        highest = None if right is None or right < 0 else diagonal + right
        return attend(query, key, value, scale, empty_lse=math.inf, lowest=lowest, highest=highest)

    active.machine.grid = _grid(query, key, cum_seq_q, max_q, max_k)
    output = torch.empty_like(query)
    if cum_seq_q is None:
        # The real op drops `seqused_k` here without a word, and so does this one.
        require(query.shape[0] == key.shape[0], "query and key must have the same batch size")
        require(query.shape[1] or not key.shape[1], "CUDA error: invalid configuration argument (no queries)")
        values, lse = attend_to(query, key, value)
        output.copy_(values)
    else:
        _check_packing(query, key, cum_seq_q, cum_seq_k, seqused_k, max_q)
        output.fill_(math.nan)
        lse = query.new_full((query.shape[1], len(query)), math.nan, dtype=torch.float32)
        spans = () if query.is_meta else sequences(cum_seq_q, cum_seq_k, seqused_k, len(query), len(key))
        for rows, keys in spans:
            # The grid and the split over keys are sized from these maxima, so work beyond them is lost.
            require(rows.stop - rows.start <= max_q, "a sequence has more queries than max_q")
            require(keys.stop - keys.start <= max_k, "a sequence has more keys than max_k")
            values, totals = attend_to(query[None, rows], key[None, keys], value[None, keys])
            output[rows], lse[:, rows] = values[0], totals[0]
    rng_state, unused = (query.new_zeros(shape, dtype=torch.uint64) for shape in (2, ()))
    return output, lse, rng_state, unused, query.new_empty(0)


def _grid(query, key, cum_seq_q, max_q, max_k):
    """After `flash_api.cpp`. ROCm's kernel never splits the keys."""
    profile, (heads, width), kv_heads = active.machine.profile, query.shape[-2:], key.shape[-2]
    batch, folds = len(query) if cum_seq_q is None else cum_seq_q.numel() - 1, max_q == 1 and heads > kv_heads
    num_keys = key.numel() // width
    if profile.is_rocm:
        return Grid(batch * heads * math.ceil(max_q / 128), num_keys)
    blocks = batch * (kv_heads * math.ceil(heads / kv_heads / 64) if folds else heads * math.ceil(max_q / 64))
    if cum_seq_q is not None and not folds:
        return Grid(blocks, num_keys)
    key_tiles = math.ceil(max_k / (256 if width <= 64 else 128 if width <= 128 else 64))
    return Grid(blocks * _num_splits(blocks, 2 * profile.multiprocessors, key_tiles), num_keys)


def _num_splits(blocks, slots, key_tiles):
    """The fewest splits whose last wave is nearly as full as that of any number."""
    if not blocks or blocks >= 0.8 * slots:
        return 1
    fullness = {}
    for splits in range(1, min(128, slots, max(1, key_tiles)) + 1):
        if splits == 1 or math.ceil(key_tiles / splits) != math.ceil(key_tiles / (splits - 1)):
            fullness[splits] = blocks * splits / slots / math.ceil(blocks * splits / slots)
    return next(splits for splits, full in fullness.items() if full >= 0.85 * max(fullness.values()))


def _check_operands(query, key, value, num_dims):
    profile = active.machine.profile
    require(profile.capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer.")
    require(profile.has_flash, "USE_FLASH_ATTENTION was not enabled for build.")
    require(query.dtype in (torch.float16, torch.bfloat16), "FlashAttention only support fp16 and bf16 data type")
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    require(query.dim() == key.dim() == num_dims, f"query and key must have {num_dims} dimensions")
    num_heads, width = query.shape[-2:]
    require(width % 8 == 0, "head_size must be a multiple of 8")
    require(width <= 256 << profile.is_rocm, "FlashAttention forward only supports head dimension at most 256")
    require(key.shape[-1] == width, "key must have the head size of query")
    require(value.shape == key.shape, "value must have the shape of key")
    require(num_heads % key.shape[-2] == 0, "Number of heads in key/value must divide number of heads in query")
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        require_aligned(name, tensor)


def _check_packing(query, key, cum_seq_q, cum_seq_k, seqused_k, max_q):
    batch = cum_seq_q.numel() - 1
    require(batch > 0, "batch size must be positive")
    require(max_q > 0, "CUDA error: invalid configuration argument (no queries)")
    require_lengths("cu_seqlens_q", cum_seq_q, batch + 1)
    require_lengths("cu_seqlens_k", cum_seq_k, batch + 1)
    if seqused_k is not None:
        require(not active.machine.profile.is_rocm, "[ROCm] mha_varlen_fwd: seqused_k must be nullopt")
        require_lengths("seqused_k", seqused_k, batch)
    if max_q == 1 and query.shape[1] > key.shape[1]:
        # Here the kernel folds each group of heads into the query length, and ignores `cum_seq_q`.
        require(len(query) == batch, "with max_q=1 and grouped heads, each sequence must have one query")
