"""CUDA's fused attention kernels, with the constraints and quirks of the real ones.

Where a real kernel would fault or read out of bounds without a check, these raise.
"""

import torch

from . import cudnn, efficient, flash, selection
from .public import scaled_dot_product_attention

aten = torch.ops.aten

ATTENTION_OPS = {
    aten._scaled_dot_product_flash_attention: flash.heads_first,
    aten._flash_attention_forward: flash.tokens_first,
    aten._scaled_dot_product_efficient_attention: efficient.heads_first,
    aten._efficient_attention_forward: efficient.tokens_first,
    aten._scaled_dot_product_cudnn_attention: cudnn.heads_first,
    aten._fused_sdp_choice: selection.choose,
}

__all__ = ["ATTENTION_OPS", "scaled_dot_product_attention"]
