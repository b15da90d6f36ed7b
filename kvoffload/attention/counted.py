"""One decoding step whose length is a tensor on the device, so that a CUDA graph can replay it.

NVIDIA's kernels read that length themselves, and skip the slots that are not filled. Any other kernel is given
the whole capacity under a mask, so the buffer must hold finite numbers throughout.
"""

import torch
from torch import Tensor

from device_maps import compat
from device_maps.errors import over_capacity
from kvoffload import host_kernel
from kvoffload.attention import kernels
from kvoffload.attention.device import Queries, Scoring
from kvoffload.attention.partial import MASKED, Merger, Stack, merge
from kvoffload.records import Layout, Piece

_MAX_ELEMENTS = 1 << 31  # The memory-efficient kernel indexes with 32 bits.


def is_supported(query: Tensor) -> bool:
    return query.is_cuda or (query.is_cpu and query.dtype != torch.float64)


def append_and_attend(
    records: Tensor,
    counter: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    padding: Tensor | None,
    scale: float,
    append: bool,
    folded: bool,
) -> Tensor:
    """`records` has one slot more than its capacity, which takes the writes of steps past the end."""
    capacity, stored = records.shape[0] - 1, Layout.of(keys, values)
    layout = stored.folded if folded else stored
    if padding is not None:
        padding = padding.to(query.device)[:, :capacity].expand(query.shape[0], -1)
        if padding.shape[1] < capacity:
            padding = torch.nn.functional.pad(padding, (0, capacity - padding.shape[1]))
    if records.device.type == "cpu":
        length = int(counter) + append
        if length > capacity:
            raise over_capacity(length, capacity)
        if append:
            stored.pack(keys, values, out=records[length - 1 : length])
            counter.fill_(length)
        pieces = [Piece(records[:length], 0)]
        return host_kernel.attend(
            query, pieces, layout, scale=scale, position=length - 1, padding=padding, dtype=values.dtype
        )[0]
    if append:
        records.index_copy_(0, counter.clamp_max(capacity).long(), stored.pack(keys, values))
        counter.add_(1)
    output = _attend(records[:capacity], counter.clamp_max(capacity), query, layout, padding, scale)
    return output.to(values.dtype).reshape(query.shape[0], 1, -1, layout.value_width).contiguous()


def _attend(
    records: Tensor, length: Tensor, query: Tensor, layout: Layout, padding: Tensor | None, scale: float
) -> Tensor:
    """The output, in the order `[batch, query_heads, value_width]`."""
    capacity, batch_size, heads, _ = records.shape
    backends, group = kernels.backends_for(query, layout.value_width), query.shape[1] // heads
    # Variable-length kernels have no batch stride, so the rows become more heads of one sequence.
    keys, values = layout.halves(records.flatten(1, 2))
    if backends.is_nvidia and backends.dtype == records.dtype:
        if backends.flash and padding is None and group > 1:
            return _by_flash(query, keys, values, length, scale)
        if backends.has_efficient and records.numel() < _MAX_ELEMENTS:
            step = kernels.split_tokens(backends, batch_size * heads, group, capacity)
            by_head = None if padding is None else padding.repeat_interleave(heads, dim=0)
            grouped = query.reshape(batch_size * heads, group, -1)
            return _by_efficient(grouped, keys, values, length, by_head, scale, step)
    visible = torch.arange(capacity, device=records.device).unsqueeze(0) < length
    scoring = Scoring(scale, padding=visible if padding is None else visible & padding)
    merger = Merger(eager=False)
    Queries(query, capacity - 1, layout, scoring).attend(Piece(records, 0), merger)
    return merger.result().output


def _by_flash(query: Tensor, keys: Tensor, values: Tensor, length: Tensor, scale: float) -> Tensor:
    # Not folded into the query length: this kernel splits long KV over the GPU only if it sees the groups.
    flat, capacity = query.reshape(1, -1, query.shape[3]).contiguous(), keys.shape[0]
    bounds = torch.arange(2, dtype=torch.int32, device=keys.device)
    sequences = (bounds, bounds * capacity, 1, capacity)
    return compat.flash_attention_forward(
        flat, keys, values, *sequences, 0.0, False, False, scale=scale, seqused_k=length
    )[0]


def _by_efficient(
    query: Tensor, keys: Tensor, values: Tensor, length: Tensor, padding: Tensor | None, scale: float, step: int
) -> Tensor:
    """Each `step` keys are a sequence with its own copy of `query`, which is `[heads, group, width]`."""
    (heads, group, _), capacity = query.shape, keys.shape[0]
    count = -(-capacity // step)
    indices = torch.arange(count + 1, dtype=torch.int32, device=keys.device)
    starts = torch.minimum(indices * step, length)
    bias = None
    if padding is not None:
        # The kernel moves on by the first stride for each sequence, though that dimension has one entry.
        bias = kernels.bias_from(padding, query.dtype)
        bias = bias.as_strided((1, heads, count * group, capacity), (step if count > 1 else 0, bias.stride(0), 0, 1))
    copies, sequences = query.transpose(0, 1).repeat(1, count, 1, 1), (indices * group, starts, group, step)
    output, lse, *_ = compat.efficient_attention_forward(
        copies, keys[None], values[None], bias, *sequences, 0.0, 0, count > 1, scale=scale
    )
    outputs = output.view(count, group, heads, -1).transpose(1, 2)
    if count == 1:
        return outputs
    is_empty = (starts[:-1] == length).view(count, 1, 1)  # The kernel leaves the results of these unwritten.
    lses = lse[..., :group].masked_fill(is_empty, MASKED)
    return merge([Stack(outputs.masked_fill(is_empty.unsqueeze(-1), 0), lses)]).output
