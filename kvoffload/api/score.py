"""Log-probabilities of a text, in bounded memory."""

import torch
from torch import Tensor, nn

from device_maps.errors import UnsupportedModelError
from kvoffload.api.generate import generate, only_reading
from kvoffload.api.prefix_store import PrefixStore
from kvoffload.generation.scoring import Scores
from kvoffload.hf.cache import BlockCache
from kvoffload.hf.model import pretrained_in
from kvoffload.pipeline.ranks import Feature, ranks_of
from kvoffload.store.limits import Budget


def score(
    model: nn.Module,
    input_ids: Tensor,
    *,
    attention_mask: Tensor | None = None,
    cache: BlockCache | PrefixStore | None = None,
    budget: Budget = "auto",
    last: int | None = None,
) -> Tensor:
    """The log-probability of each token after the first, given those before it.

    Args:
        model: A causal language model.
        input_ids: `[batch, tokens]`. What the rows have in common at their start is computed once.
        attention_mask: 0 at padding, which may be on either side.
        cache: As in `generate`. It holds the text afterwards.
        budget: As in `generate`.
        last: Score only so many of the last tokens. The cache can then supply those before them.

    Returns:
        fp32 `[batch, tokens - 1]`, or `[batch, last]`. It is 0 at padding, and for a row's first token behind it.
    """
    pretrained = pretrained_in(model)
    if pretrained.config.is_encoder_decoder or not ranks_of(pretrained).allows(Feature.SCORING):
        raise UnsupportedModelError("score needs a decoder-only model whose layers are all in this process.")
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or input_ids.is_floating_point():
        raise ValueError("input_ids must be an integer tensor of shape [batch, tokens].")
    mask, most = torch.ones_like(input_ids) if attention_mask is None else attention_mask, input_ids.shape[1] - 1
    if mask.shape != input_ids.shape:
        raise ValueError(f"attention_mask has the shape {list(mask.shape)}, and input_ids {list(input_ids.shape)}.")
    if last is not None and (type(last) is not int or not 1 <= last <= most):
        raise ValueError(f"last must be from 1 to {most}, the number of tokens after the first, not {last!r}.")
    scored = slice(most + 1 - (last or most), None)
    if last and not mask[:, scored].any(dim=1).all():  # Its sum of 0 would beat every other row's.
        raise ValueError(f"The last {last} tokens of a row are all padding. Pad on the left, or raise `last`.")
    scores = Scores(input_ids[:, scored].long())
    generate(model, input_ids, attention_mask=mask, cache=cache, budget=budget, **only_reading(scores))
    is_scored = (mask != 0) & ((mask != 0).cumsum(dim=1) > 1)
    return scores.values.masked_fill(~is_scored[:, scored].to(input_ids.device), 0)
