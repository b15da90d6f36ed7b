"""A short route through attention for the commonest step: a token or a few, and the KV in one resident buffer.

A fast GPU decodes as quickly as the host launches kernels, and a small model as quickly as Python runs. So here every
call counts.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from kvoffload import host_kernel
from kvoffload.attention.resident import attend_resident
from kvoffload.attention.route import suits_host_kernel
from kvoffload.hf.layer import BlockLayer
from kvoffload.hf.mask import DeferredMask
from kvoffload.hf.states import Update
from kvoffload.records import Piece
from kvoffload.store.segment import Segment

# Keywords of an attention function that ask for nothing more than causal attention. The mask describes any window.
_PLAIN = frozenset(("attention_mask", "dropout", "position_ids", "scaling", "sliding_window", "use_cache"))


class DirectUpdate(Update):
    """The new tokens are stored in `segment`, which is the layer's only one."""

    is_appended, tensors = True, None
    end: int

    def __init__(self, layer: BlockLayer, keys: Tensor, values: Tensor, segment: Segment) -> None:
        self.layer, self.keys, self.values, self.segment, self.end = layer, keys, values, segment, segment.end

    @cached_property
    def pieces(self) -> list[Piece]:  # type: ignore[override]
        return [Piece(self.segment.buffer[: self.end], 0)]

    def attend_directly(
        self, module: nn.Module, query: Tensor, mask: object, keywords: dict[str, Any]
    ) -> Tensor | None:
        """The output of a plain call of a fused attention function. `None` leaves it to the general route."""
        end, count = self.end, query.shape[2]
        if type(mask) is not DeferredMask or mask.causal_step != (end, count) or not keywords.keys() <= _PLAIN:
            return None
        if (scale := keywords.get("scaling")) is None or keywords.get("dropout") or not getattr(module, "is_causal", 1):
            return None
        if query.requires_grad or query.device != self.layer.store.device:
            return None
        if query.is_cpu:
            return self._by_host_kernel(query, mask, scale)
        return self._by_torch(query, mask, scale) if query.is_cuda and count == 1 else None

    def _by_host_kernel(self, query: Tensor, mask: DeferredMask, scale: float) -> Tensor | None:
        buffer, layout = self.segment.buffer, self.layer.store.layout
        # The layers of a step are mostly alike, and then share one call.
        prepared, kind = (
            self.layer.sequence.prepared,
            (query.shape, query.stride(), query.dtype, buffer.shape, layout, scale),
        )
        call, for_mask = prepared.get(kind, (None, None))
        if for_mask is not mask:
            is_plain = query.dtype == layout.dtype and query.dtype in host_kernel.FLOATS and query.stride(3) == 1
            is_few = query.shape[1] * query.shape[2] <= host_kernel.MAX_SLOTS * layout.heads
            is_faster = suits_host_kernel(self.layer.store, query.shape[2], decodes=False)
            if not (is_plain and is_few and is_faster) or torch.is_autocast_enabled("cpu"):
                return None
            padding = None if mask.padding is None else mask.padding.cpu().expand(len(query), -1)
            position, pieces = self.end - query.shape[2], [Piece(buffer, 0)]  # It reads no slot behind the last query.
            call = host_kernel.Call(query, pieces, layout, scale, position, layout.value_dtype, padding=padding)
            prepared[kind] = call, mask
        return call.run(query, (buffer.data_ptr(),))

    def _by_torch(self, query: Tensor, mask: DeferredMask, scale: float) -> Tensor | None:
        if torch.is_autocast_enabled("cuda"):
            return None
        buffer, end, (heads, key_width, value_width, *_) = self.segment.buffer, self.end, self.layer.store.layout
        rows, width = buffer.shape[1], key_width + value_width
        strides = heads * width, width, rows * heads * width, 1
        keys = buffer.as_strided((rows, heads, end, key_width), strides)
        values = buffer.as_strided((rows, heads, end, value_width), strides, key_width)
        padding = None if mask.padding is None else mask.padding[:, :end].to(query.device)
        return attend_resident(query, keys, values, scale, padding)
