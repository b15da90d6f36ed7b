"""The commonest step on a GPU: one query a row, and all of the layer's KV in one buffer on its device.

A fast GPU decodes as quickly as the host launches kernels, so this route makes as few calls as it can.
"""

from torch import Tensor

from device_maps import compat
from kvoffload.attention.kernels import MIN_SPLIT_TOKENS, backends_for, bias_from


def attend_resident(
    query: Tensor, keys: Tensor, values: Tensor, scale: float, padding: Tensor | None = None
) -> Tensor | None:
    """`[batch, 1, query_heads, value_width]`, or `None` where one kernel would not do, or would not fill the GPU.

    All three tensors are `[batch, heads, tokens, width]`. The query sees every key, except where `padding`,
    `[batch or 1, tokens]`, is false.
    """
    batch_size, heads, tokens, value_width = values.shape
    backends = backends_for(query, value_width)
    if not keys.dtype == query.dtype == backends.dtype:
        return None
    is_long = tokens >= MIN_SPLIT_TOKENS
    if backends.flash and padding is None and (backends.is_nvidia or not is_long):
        return backends.flash(query.contiguous(), keys, values, scale=scale)[0].transpose(1, 2).contiguous()
    if is_long or not backends.has_efficient:
        return None
    grouped = query.contiguous().view(batch_size, heads, -1, keys.shape[3])
    bias = None
    if padding is not None:
        bias = bias_from(padding, query.dtype)[:, None, None].expand(batch_size, heads, grouped.shape[2], tokens)
    output = compat.efficient_attention(grouped, keys, values, bias, False, scale=scale)[0]
    return output.reshape(batch_size, 1, -1, value_width).contiguous()
