"""torch's attention kernels: which of them run on a device, and one signature that also returns the log-sum-exp.

Queries are `[rows, kv_heads, group, queries, width]`; keys and values are `[rows, kv_heads, tokens, width]`;
a bias is `[rows or 1, queries or 1, tokens]`. Causal calls are square, so the kernels' different alignments
agree. No route copies KV heads to match the query heads.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from device_maps import compat
from kvoffload.attention.partial import MASKED, Partial, Stack, merge
from kvoffload.attention.products import attend_by_products

# Over fewer keys, launching the merge would take the host longer than splitting saves the GPU.
MIN_SPLIT_TOKENS = 4096
_QUERIES_PER_BLOCK = 64
# A multiple of the bias alignment, and no less than the keys that a thread block takes at a time.
_SPLIT_GRANULE = 64
# cuDNN builds a plan for each shape, which only this many queries and keys repay.
_CUDNN_TOKENS = 1024
_BIAS_ALIGNMENT = 16


class Backends(NamedTuple):
    """The kernels for one device, dtype and pair of head widths."""

    dtype: torch.dtype
    """What they compute in. It is fp32 for bf16 on a card that has no bf16 kernel."""
    flash: Callable[..., tuple[Tensor, ...]] | None = None
    """Takes grouped heads, and on a GPU no bias."""
    has_efficient: bool = False
    """Takes a bias, but only equal head counts."""
    prefers_cudnn: bool = False
    multiprocessors: int = 0
    is_nvidia: bool = False
    """Only NVIDIA's flash splits long keys over the GPU, and only NVIDIA's kernels read lengths from the device."""


def backends_for(query: Tensor, value_width: int) -> Backends:
    """That depends on the build too, so torch is asked."""
    return _ask(
        query.device,
        query.dtype,
        query.shape[-1],
        value_width,
        # torch's answers follow these switches, so each setting has its own.
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
    )


@functools.cache
def _ask(device: torch.device, dtype: torch.dtype, key_width: int, value_width: int, *switches: bool) -> Backends:
    if device.type == "cpu" and key_width == value_width:
        return Backends(dtype, compat.cpu_flash_attention)
    if device.type != "cuda":
        return Backends(dtype)
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    if key_width % 8 or value_width % 8:  # torch would pad copies of the KV, which the kernels themselves do not.
        return Backends(dtype, multiprocessors=multiprocessors)
    keys, values = (
        torch.empty(width, dtype=dtype, device=device).expand(1, 1, 1024, width) for width in (key_width, value_width)
    )
    params = cuda.SDPAParams(keys, keys, values, None, 0.0, False, False)
    with torch.cuda.device(device):  # torch answers for the current one.
        has_flash, has_efficient = cuda.can_use_flash_attention(params), cuda.can_use_efficient_attention(params)
        prefers_cudnn = cuda.can_use_cudnn_attention(params) and (
            compat.choose_attention(keys, keys, values) == SDPBackend.CUDNN_ATTENTION.value
        )
    if dtype == torch.bfloat16 and not (has_flash or has_efficient):
        return _ask(device, torch.float32, key_width, value_width, *switches)  # fp16 could overflow.
    flash = compat.flash_attention if has_flash else None
    return Backends(dtype, flash, has_efficient, prefers_cudnn, multiprocessors, torch.version.hip is None)


def attend(
    backends: Backends,
    scale: float,
    softcap: float | None,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    causal: bool,
) -> list[Partial | Stack]:
    """Results to merge. `query` and `bias` have the dtype of `backends`, to which the KV is converted."""
    (rows, heads, group, length, _), tokens = query.shape, keys.shape[2]
    if bias is not None:
        bias = bias.unsqueeze(1)
    call = functools.partial(_attend_once, backends, scale, causal, softcap)
    splits_itself = backends.is_nvidia and backends.flash and bias is None and softcap is None
    is_whole = splits_itself or tokens < MIN_SPLIT_TOKENS or causal or (bias is not None and bias.shape[2] > 1)
    if is_whole or (step := split_tokens(backends, rows * heads, group * length, tokens)) == tokens:
        return [call(query, keys, values, bias)]
    if rows == 1 or keys.stride(0) == heads * keys.stride(1):
        return _attend_in_splits(call, step, query, keys, values, bias)
    # These rows have gaps between them, as in beam search, so they cannot be viewed as more heads.
    biases = [None] * rows if bias is None else bias[:, 0].expand(rows, -1, -1).split(1)
    by_row = zip(query.split(1), keys.split(1), values.split(1), biases, strict=True)
    each = [merge(attend(backends, scale, softcap, *row, False)) for row in by_row]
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
    flash = backends.flash if bias is None or query.is_cpu else None
    if softcap is not None or not (flash or backends.has_efficient):
        return attend_by_products(query, keys, values, scale, bias, causal, softcap)
    if keys.dtype != query.dtype:
        keys, values = keys.to(query.dtype), values.to(query.dtype)
    shape = _, heads, group, length = query.shape[:4]
    tokens, folds = keys.shape[2], not causal and (bias is None or bias.shape[2] == 1)
    is_long = backends.prefers_cudnn and tokens >= _CUDNN_TOKENS
    by_cudnn = is_long and bias is None and (causal or cudnn_tokens(backends, length, tokens) == tokens)
    if by_cudnn and not torch.are_deterministic_algorithms_enabled():
        output, lse, *_ = compat.cudnn_attention(
            query.flatten(1, 2), keys, values, None, True, 0.0, causal, scale=scale
        )
    elif flash:
        # Where all queries see the same keys, a group is just more queries, and its KV is read once.
        flat = query.flatten(2, 3) if folds else query.flatten(1, 2)
        mask = {} if bias is None else {"attn_mask": bias}
        output, lse, *_ = flash(flat, keys, values, 0.0, causal, scale=scale, **mask)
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
