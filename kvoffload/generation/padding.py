"""Moves left padding behind the text that a batch's rows have in common, so that they can share its KV.

`[pad pad document question]` is stored as `[document pad pad question]`. Each token keeps its position and sees the
same tokens, so under full attention with rotary positions no output changes. Later masks are moved in the same way.
"""

from typing import Any

import torch
from torch import Tensor

from device_maps.errors import KVOffloadError
from kvoffload.generation.prompt import Prompt
from kvoffload.hf.cache import BlockCache
from kvoffload.pipeline.ranks import Feature, ranks_of
from kvoffload.prefix.transcript import MovedPadding

MIN_SHARED = 16
"""Fewer shared tokens than this do not repay a forward pass of their own."""
_MOVED = ("input_ids", "attention_mask", "position_ids")


def can_move(cache: BlockCache, prompt: Prompt) -> bool:
    """Not where anything depends on a token's place in the cache, or where a graph would keep the masks from us."""
    view = cache.view
    if len(prompt.tokens) == 1 or prompt.start or cache.options.capacity or view.is_compiled:
        return False
    if not ranks_of(view.model).allows(Feature.MOVED_PADDING):
        return False
    tensors = {name for name, value in prompt.arguments.items() if isinstance(value, Tensor)}
    is_text = tensors == set(_MOVED) and all(prompt.arguments[name].shape == prompt.tokens.shape for name in _MOVED)
    is_rotary = bool(getattr(view.config, "rope_parameters", None))
    return is_text and is_rotary and not (cache.has_state or any(cache.is_sliding))


def moved(prompt: Prompt, end: int) -> tuple[Prompt, MovedPadding | None]:
    """The prompt with its padding moved, if that lets the rows share enough. No token from `end` on moves."""
    mask = prompt.arguments["attention_mask"].cpu()
    most = int(_num_leading(mask).max())
    if not most or end - most < MIN_SHARED:
        return prompt, None
    starts = _num_leading(mask) + torch.arange(end - most, device="cpu")
    text = torch.stack([prompt.arguments[name].cpu().long().gather(1, starts) for name in _MOVED])
    common = int((text == text[:, :1]).all(dim=0).all(dim=0).cumprod(dim=0).sum())
    if common < MIN_SHARED:
        return prompt, None
    move = MovedPadding(common, common + most)
    order = _order(prompt.arguments["attention_mask"], move)
    arguments = {name: prompt.arguments[name].gather(1, order.to(prompt.arguments[name].device)) for name in _MOVED}
    return Prompt(prompt.arguments | arguments, 0), move


def with_moved_mask(arguments: dict[str, Any], move: MovedPadding) -> dict[str, Any]:
    """For a pass that goes on from a cache whose padding was moved."""
    mask = arguments.get("attention_mask")
    if move.is_cut or not (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)):
        raise KVOffloadError(
            "The rows of this cache share the text that follows their left padding, so a pass cannot go on from "
            f"{'inside that text' if move.is_cut else 'it with a ready-made mask'}. Give generate the whole prompt."
        )
    return arguments if mask is None else arguments | {"attention_mask": mask.gather(1, _order(mask, move))}


def _num_leading(mask: Tensor) -> Tensor:
    return (mask.cumsum(dim=1) == 0).sum(dim=1, keepdim=True)


def _order(mask: Tensor, move: MovedPadding) -> Tensor:
    """For each place in the cache, the column that goes there."""
    places, count = torch.arange(mask.shape[1], device=mask.device), _num_leading(mask[:, : move.end])
    behind = torch.where(places < move.start + count, places - move.start, places)
    return torch.where(places < move.start, places + count, behind).clamp_max(mask.shape[1] - 1)
