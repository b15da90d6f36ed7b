"""The commonest step: one query a row, and all of the layer's KV in one buffer on its device.

A fast GPU decodes as quickly as the host launches kernels, so this route makes as few calls as it can.
"""

from torch import Tensor

from device_maps import compat
from kvoffload.attention.backends import backends_for
from kvoffload.attention.kernels import MIN_SPLIT_TOKENS, bias_from
from kvoffload.records import Layout


def attend_resident(
    query: Tensor, records: Tensor, layout: Layout, scale: float, padding: Tensor | None = None
) -> Tensor | None:
    """`[batch, 1, query_heads, value_width]`, or `None` where one kernel would not do, or would not fill the GPU.

    `query` is `[batch, query_heads, 1, width]`. It sees all of `records`, which have one row for each of its rows,
    except where `padding`, `[batch or 1, tokens]`, is false.
    """
    tokens, batch_size, heads, _ = records.shape
    backends = backends_for(query, layout.value_width)
    if not records.dtype == query.dtype == backends.dtype:
        return None
    by_head = records.permute(1, 2, 0, 3)
    # One call is quicker than the two of `halves`.
    widths = layout.key_width, layout.value_width
    keys, values = layout.halves(by_head) if layout.value_in_key else by_head.split_with_sizes(widths, 3)
    is_long = tokens >= MIN_SPLIT_TOKENS
    if backends.flash and padding is None and (backends.is_nvidia or not is_long):
        return backends.flash(query.contiguous(), keys, values, scale=scale)[0].transpose(1, 2).contiguous()
    if is_long or not backends.has_efficient:
        return None
    grouped = query.contiguous().view(batch_size, heads, -1, layout.key_width)
    bias = None
    if padding is not None:
        bias = bias_from(padding, query.dtype)[:, None, None].expand(batch_size, heads, grouped.shape[2], tokens)
    output = compat.efficient_attention(grouped, keys, values, bias, False, scale=scale)[0]
    return output.reshape(batch_size, 1, -1, layout.value_width).contiguous()
