"""`F.scaled_dot_product_attention` as one kernel, whichever backend CUDA would choose."""

import math

import torch
from torch.nn import functional

from ..kernels import run_kernel, tensors_in
from ..tensor import DeviceTensor
from .reference import require


def scaled_dot_product_attention(
    machine,
    query,
    key,
    value,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    *,
    scale=None,
    enable_gqa=False,
):
    operands = (query, key, value, attn_mask)
    options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    if not any(isinstance(operand, DeviceTensor) for operand in operands):
        return functional.scaled_dot_product_attention(*operands, **options)

    require(attn_mask is None or not is_causal, "Explicit attn_mask should not be set when is_causal=True")
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        operands = [x.to(dtype) if x is not None and x.is_floating_point() else x for x in operands]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(operands)):
        return _with_autograd(*operands, **options)
    with machine.lock, torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return run_kernel(machine, "scaled_dot_product_attention", _fused, tuple(operands), options)


def _fused(query, key, value, mask, **options):
    require(
        mask is None or mask.dtype in (torch.bool, query.dtype),
        "invalid dtype for bias - should match query's dtype",
    )
    if query.is_meta:
        return query.new_empty(*query.shape[:-1], value.shape[-1])
    return functional.scaled_dot_product_attention(query, key, value, mask, **options)


def _with_autograd(query, key, value, mask, **options):
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -math.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(query, key, value, mask, **options)[0]
