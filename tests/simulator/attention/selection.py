"""torch's answers on which kernel takes a call, after `sdp_utils.cpp`."""

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from .. import active


def half_dtypes():
    return [torch.float16] + [torch.bfloat16] * (active.machine.profile.capability >= (8, 0))


def can_use_flash_attention(params, debug=False):
    profile, width = active.machine.profile, params.query.shape[-1]
    fits = params.value.shape[-1] == width <= (512 if profile.is_rocm else 256) and params.attn_mask is None
    return profile.has_flash and cuda.flash_sdp_enabled() and fits and params.query.dtype in half_dtypes()


def can_use_efficient_attention(params, debug=False):
    profile, query, value = active.machine.profile, params.query, params.value
    fits = query.shape[1] == value.shape[1] and not any(x.shape[-1] * x.itemsize % 16 for x in (query, value))
    if profile.is_rocm:
        fits = fits and query.shape[-1] == value.shape[-1] <= 512
    dtypes = [*half_dtypes(), torch.float32]
    return profile.has_efficient and cuda.mem_efficient_sdp_enabled() and fits and query.dtype in dtypes


def can_use_cudnn_attention(params, debug=False):
    is_enabled = cuda.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled()
    return is_enabled and cudnn_takes(params.query, params.value)


def cudnn_takes(query, value):
    profile = active.machine.profile
    widest = 256 if profile.capability == (9, 0) else 128
    fits = value.shape[2] > 1 and all(x.shape[-1] <= widest and not x.shape[-1] % 8 for x in (query, value))
    return not profile.is_rocm and profile.capability >= (8, 0) and fits and query.dtype in half_dtypes()


def choose(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """`aten._fused_sdp_choice`"""
    params = cuda.SDPAParams(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    order = [
        (SDPBackend.CUDNN_ATTENTION, active.machine.profile.prefers_cudnn and can_use_cudnn_attention(params)),
        (SDPBackend.FLASH_ATTENTION, can_use_flash_attention(params)),
        (SDPBackend.EFFICIENT_ATTENTION, can_use_efficient_attention(params)),
        (SDPBackend.MATH, True),
    ]
    return next(backend.value for backend, is_usable in order if is_usable)


QUESTIONS = {
    question.__name__: question
    for question in (can_use_flash_attention, can_use_efficient_attention, can_use_cudnn_attention)
}
