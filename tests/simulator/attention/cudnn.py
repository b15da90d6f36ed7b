"""cuDNN's kernel. Causal masks align top-left; the LSE has a last dimension of 1; each new shape costs a plan."""

import math

import torch

from .. import active
from .reference import attend, require, require_aligned
from .selection import cudnn_takes


def heads_first(
    query, key, value, attn_bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, debug=False, *, scale=None
):
    """`aten._scaled_dot_product_cudnn_attention`"""
    if dropout_p or debug or attn_bias is not None:
        raise NotImplementedError("Dropout and a bias are not simulated")
    require(cudnn_takes(query, value), "cuDNN Frontend error: No execution plans support the graph.")
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        require_aligned(name, tensor)
    active.machine.cudnn_plans.add((is_causal, *((x.shape, x.stride()) for x in (query, key, value))))
    operands = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    output, lse = attend(*operands, scale, empty_lse=-math.inf, highest=0 if is_causal else None)
    seed, offset = (query.new_zeros((), dtype=torch.int64) for _ in range(2))
    lse = lse.unsqueeze(-1) if compute_log_sumexp else None
    return output.transpose(1, 2), lse, None, None, query.shape[2], key.shape[2], seed, offset, None
