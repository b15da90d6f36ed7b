"""A short route through `update` and attention for the commonest step: one token, and the KV in one resident buffer.

A fast GPU decodes as quickly as the host launches kernels, so here every call of Python counts.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from kvoffload.attention import host
from kvoffload.attention.resident import attend_resident
from kvoffload.hf.layer import BlockLayer
from kvoffload.hf.mask import DeferredMask
from kvoffload.hf.states import DeferredStates, Update
from kvoffload.records import Piece
from kvoffload.store.segment import Segment

# Keywords of an attention function that ask for nothing more than causal attention. The mask describes any window.
_PLAIN = frozenset(("attention_mask", "dropout", "position_ids", "scaling", "sliding_window", "use_cache"))

# On AMD EPYC Zen 5, torch attends to this much KV in the time that it takes to call the host kernel.
_FEW_BYTES = 64 << 10


class DirectUpdate(Update):
    """The token is stored in `segment`, which is the layer's only one."""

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
        if type(mask) is not DeferredMask or mask.decodes_at != (end := self.end) or not keywords.keys() <= _PLAIN:
            return None
        if (scale := keywords.get("scaling")) is None or keywords.get("dropout") or not getattr(module, "is_causal", 1):
            return None
        if query.is_cpu:
            is_long = end * (self.keys.nbytes + self.values.nbytes) > _FEW_BYTES
            if (is_long and host.suits(self.layer.store, 1, True)) or torch.is_autocast_enabled("cpu"):
                return None
        elif not query.is_cuda or query.device != self.layer.store.device or torch.is_autocast_enabled("cuda"):
            return None
        if query.requires_grad or query.shape[2] != 1:
            return None
        _, keys, values = self.segment.by_head  # type: ignore[misc]
        padding = None if mask.padding is None else mask.padding[:, :end].to(query.device)
        return attend_resident(query, keys.narrow(2, 0, end), values.narrow(2, 0, end), scale, padding)


def direct_stand_ins(layer: BlockLayer, keys: Tensor, values: Tensor) -> tuple[DeferredStates, DeferredStates] | None:
    """Stores the token of a plain decoding step, or returns `None` and leaves it to the general route."""
    if layer.loans or keys.requires_grad or values.requires_grad:
        return None
    if (segment := layer.store.append_directly(keys, values)) is None:
        return None
    update = DirectUpdate(layer, keys, values, segment)
    return DeferredStates(update, False), DeferredStates(update, True)
