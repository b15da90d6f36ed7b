"""One decoding step whose length is a tensor on the device, so that a CUDA graph can replay it.

The kernels read that length themselves, so the cost follows the filled length and not the capacity.
"""

import torch
from torch import Tensor

from device_maps.errors import over_capacity
from kvoffload import host_kernel
from kvoffload.attention import kernels
from kvoffload.records import Layout, Piece, pack

aten = torch.ops.aten
_MAX_ELEMENTS = 1 << 31  # The memory-efficient kernel indexes with 32 bits.


def is_supported(records: Tensor, query: Tensor, value_width: int) -> bool:
    if query.device.type == "cpu":
        return query.dtype != torch.float64
    return kernels.is_fused(query, value_width) and records.numel() < _MAX_ELEMENTS


def append_and_attend(
    records: Tensor,
    counter: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    padding: Tensor | None,
    scale: float,
    append: bool,
) -> Tensor:
    """`records` has one slot more than its capacity, which takes the writes of steps past the end."""
    capacity = records.shape[0] - 1
    if padding is not None:
        padding = padding.to(query.device)[:, :capacity].expand(query.shape[0], -1)
        if padding.shape[1] < capacity:
            padding = torch.nn.functional.pad(padding, (0, capacity - padding.shape[1]))
    if records.device.type == "cpu":
        length = int(counter) + append
        if length > capacity:
            raise over_capacity(length, capacity)
        if append:
            pack(keys, values, out=records[length - 1 : length])
            counter.fill_(length)
        pieces = [Piece(records[:length], 0)]
        output, _ = host_kernel.attend(
            query, pieces, values.shape[3], scale=scale, position=length - 1, padding=padding
        )
        return output.to(values.dtype)
    if append:
        records.index_copy_(0, counter.clamp_max(capacity).long(), pack(keys, values))
        counter.add_(1)
    return _attend(records[:capacity], counter.clamp_max(capacity), query, Layout.of(keys, values), padding, scale)


def _attend(
    records: Tensor, length: Tensor, query: Tensor, layout: Layout, padding: Tensor | None, scale: float
) -> Tensor:
    # Variable-length kernels have no batch stride, so the rows become more heads of one sequence.
    capacity, batch_size, heads, _ = records.shape
    keys, values = records.flatten(1, 2).split((layout.key_width, layout.value_width), dim=2)
    bounds = torch.arange(2, dtype=torch.int32, device=records.device)
    if padding is None and kernels.has_flash(query, layout.value_width):
        # Not folded into the query length: flash splits long KV over the GPU only if it sees the groups.
        flat = query.reshape(1, -1, layout.key_width).contiguous()
        output = aten._flash_attention_forward(
            flat,
            keys,
            values,
            bounds,
            bounds * capacity,
            1,
            capacity,
            0.0,
            False,
            False,
            scale=scale,
            seqused_k=length,
        )[0]
        return output.reshape(batch_size, 1, -1, layout.value_width).contiguous()
    group = query.shape[1] // heads
    folded = query.reshape(1, batch_size * heads, group, -1).transpose(1, 2).contiguous()
    bias = None
    if padding is not None:
        bias = kernels.aligned_bias(kernels.bias_from(padding, query.dtype).repeat_interleave(heads, dim=0))
        bias = bias[None, :, None].expand(-1, -1, group, -1)
    sequences = (bounds * group, bounds * capacity, group, capacity)
    output = aten._efficient_attention_forward(
        folded, keys[None], values[None], bias, *sequences, 0.0, 0, False, scale=scale, seqlen_k=length
    )[0]
    return output.transpose(1, 2).reshape(batch_size, 1, -1, layout.value_width).contiguous()
