"""The memory-efficient CUTLASS kernel. A row with no visible key has LSE 0; the LSE's padding is +inf."""

import math

import torch

from .. import active
from ..timeline import Grid
from .reference import VECTOR_BYTES, attend, require, require_aligned, require_lengths, sequences
from .selection import half_dtypes

NO_MASK, CAUSAL_TOP_LEFT, CAUSAL_BOTTOM_RIGHT = range(3)
LSE_ALIGNMENT = 32
QUERIES_PER_BLOCK = 64  # Some of the kernels take 32, and so have more blocks.
MAX_GRID_SIDE = 65535
INT32_MAX = 2**31 - 1


def heads_first(query, key, value, attn_bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    """`aten._scaled_dot_product_efficient_attention`"""
    operands = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    mask_type = CAUSAL_TOP_LEFT if is_causal else NO_MASK
    output, lse, seed, offset, *_ = tokens_first(
        *operands, attn_bias, None, None, None, None, dropout_p, mask_type, compute_log_sumexp, scale=scale
    )
    return output.transpose(1, 2), lse, seed, offset


def tokens_first(
    query,
    key,
    value,
    bias,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p,
    custom_mask_type,
    compute_log_sumexp=False,
    *,
    scale=None,
    seqlen_k=None,
    window_size=None,
):
    """`aten._efficient_attention_forward`"""
    if dropout_p:
        raise NotImplementedError("Dropout is not simulated")
    require(custom_mask_type in range(3), "invalid value for `custom_mask_type`")
    require(not window_size or custom_mask_type != NO_MASK, "custom_mask_type not supported with a window")
    require((cu_seqlens_q is None) == (cu_seqlens_k is None), "cu_seqlens must be both set or both not")
    _check_operands(query, key, value)
    is_rocm = active.machine.profile.is_rocm
    if is_rocm:
        seqlen_k = None  # It is dropped without a word.
        require(cu_seqlens_q is None or not compute_log_sumexp, "ROCm has room for the LSE of one sequence only")
    num_sequences, longest = query.shape[:2] if cu_seqlens_q is None else (cu_seqlens_q.numel() - 1, max_seqlen_q)
    blocks = num_sequences * query.shape[2] * math.ceil((longest or 0) / QUERIES_PER_BLOCK)
    active.machine.grid = Grid(blocks, math.prod(key.shape[:3]))
    if bias is not None:
        _check_bias(bias, query, key)

    def attend_to(query, key, value, bias):
        diagonal = key.shape[1] - query.shape[1] if custom_mask_type == CAUSAL_BOTTOM_RIGHT else 0
        lowest = diagonal - window_size + 1 if window_size else None
        highest = None if custom_mask_type == NO_MASK else diagonal
        return attend(query, key, value, scale, empty_lse=0.0, bias=bias, lowest=lowest, highest=highest)

    def blank_lse(batch, num_queries):
        padded = num_queries if is_rocm else -(-num_queries // LSE_ALIGNMENT) * LSE_ALIGNMENT
        return query.new_full((batch, query.shape[2], padded), math.inf, dtype=torch.float32)

    if cu_seqlens_q is None:
        # The real op drops `seqlen_k` here without a word, and so does this one.
        max_seqlen_q, num_keys = query.shape[1], key.shape[1]
        lse = blank_lse(len(query), max_seqlen_q)
        output, lse[..., :max_seqlen_q] = attend_to(query, key, value, bias)
    else:
        batch, num_keys = _check_packing(query, cu_seqlens_q, cu_seqlens_k, seqlen_k, max_seqlen_q), 0
        output = query.new_full((*query.shape[:3], value.shape[3]), math.nan)
        lse = blank_lse(batch, max_seqlen_q)
        spans = sequences(cu_seqlens_q, cu_seqlens_k, seqlen_k, query.shape[1], key.shape[1])
        for row, (rows, keys) in enumerate(() if query.is_meta else spans):
            count, length = rows.stop - rows.start, keys.stop - keys.start
            require(count <= max_seqlen_q, "a sequence has more queries than max_seqlen_q")
            corner = None if bias is None else _bias_of_sequence(bias, row, count, length)
            output[:, rows], lse[row, :, :count] = attend_to(query[:, rows], key[:, keys], value[:, keys], corner)
            if length == 0:
                output[:, rows] = math.nan  # The kernels for wide heads write only inside their key loop.
    if key.shape[1] == 0:
        output.zero_()
        lse.fill_(math.nan)  # No kernel runs, so it is left uninitialised.

    seed, offset = (query.new_zeros((), dtype=torch.int64) for _ in range(2))
    lse = lse if compute_log_sumexp else lse[..., :0].clone()
    return output, lse, seed, offset, max_seqlen_q, num_keys if max_seqlen_k is None else max_seqlen_k


def _bias_of_sequence(bias, row, num_queries, num_keys):
    """The kernel steps by the batch stride, not to where the sequence starts. A read out of bounds raises."""
    offset = bias.storage_offset() + row * bias.stride(0)
    require(offset * bias.itemsize % VECTOR_BYTES == 0, "attn_bias is not correctly aligned (strideB)")
    return bias.as_strided((1, bias.shape[1], num_queries, num_keys), bias.stride(), offset)


def _check_operands(query, key, value):
    profile = active.machine.profile
    require(profile.has_efficient, "[AOTriton] Accelerated SDPA only supports MI200/MI300X/Navi31 GPUs")
    require(not profile.is_rocm or key.shape[-1] == value.shape[-1], "ROCm needs keys and values of one width")
    require(query.dim() == key.dim() == value.dim() == 4, "query, key and value must have 4 dimensions")
    require(len(query) == len(key) == len(value), "query, key and value must have the same batch size")
    require(key.shape[1] == value.shape[1], "key and value must have the same length")
    require(query.shape[2] == key.shape[2] == value.shape[2], "query, key and value must have equal head counts")
    require(query.shape[3] == key.shape[3], "query and key must have the same head size")
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    require(query.dtype in (torch.float32, *half_dtypes()), f"cutlassF: no kernel found to launch! ({query.dtype})")
    require(max(len(query), query.shape[2]) <= MAX_GRID_SIDE, "CUDA error: invalid configuration argument")
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        require_aligned(name, tensor)
        # These strides are checked even along a dimension of size 1.
        require(
            all(step * tensor.itemsize % VECTOR_BYTES == 0 for step in (tensor.shape[3], *tensor.stride()[1:3])),
            f"cutlassF: no kernel found to launch! (the heads of {name} are not multiples of 16 bytes)",
        )
        _require_32_bit_offsets(name, tensor, dims=(1, 2))


def _check_bias(bias, query, key):
    require(bias.dtype == query.dtype, "invalid dtype for bias - should match query's dtype")
    shape = (len(query), query.shape[2], query.shape[1], key.shape[1])
    require(bias.shape == shape, f"attn_bias: wrong shape {tuple(bias.shape)}, expected {shape}")
    require_aligned("attn_bias", bias)
    _require_32_bit_offsets("attn_bias", bias, dims=(2,))  # torch 2.13 widens this one; 2.11 does not.


def _check_packing(query, cu_seqlens_q, cu_seqlens_k, seqlen_k, max_seqlen_q):
    batch = cu_seqlens_q.numel() - 1
    require(len(query) == 1, "cu_seqlen only supports batch_size=1")
    require(max_seqlen_q is not None, "max_seqlen_q is required with cu_seqlens")
    require_lengths("cu_seqlens_q", cu_seqlens_q, batch + 1)
    require_lengths("cu_seqlens_k", cu_seqlens_k, batch + 1)
    if seqlen_k is not None:
        require_lengths("seqlen_k", seqlen_k, batch)
    return batch


def _require_32_bit_offsets(name, tensor, dims):
    """The kernel multiplies these strides by an index in 32 bits, and checks only the stride itself."""
    for dim in dims:
        offset = max(tensor.shape[dim] - 1, 1) * tensor.stride(dim)
        require(offset < INT32_MAX, f"the offset along dimension {dim} of {name} overflows 32 bits")
