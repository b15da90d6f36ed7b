"""Where drafting cannot work. Each function returns the reason, or `None`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.cache_utils import DummyLayer, LinearAttentionLayer
from transformers.generation import GenerationMode

from kvoffload.generation.draft_room import offloaded_bytes
from kvoffload.generation.rope import VaryingRope
from kvoffload.hf import families
from kvoffload.hf.cache import BlockCache
from kvoffload.hf.layer import BlockLayer
from kvoffload.hf.special_layers import HybridLayer
from kvoffload.pipeline.ranks import Feature, ranks_of

# The arguments of a step, beside the ids and the mask, that can be continued for a draft.
POSITIONS = ("position_ids", "cache_position")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
_ONE_AT_A_TIME = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)


def in_call(cache: BlockCache, config: GenerationConfig, arguments: Mapping[str, Any]) -> str | None:
    """What is known before the prompt is read."""
    model = cache.view.model
    if (mode := config.get_generation_mode(arguments.get("assistant_model"))) not in _ONE_AT_A_TIME:
        return f"it needs greedy decoding or sampling, not {mode.value.replace('_', ' ')}"
    if arguments.get("custom_generate") is not None:
        return "custom_generate brings a decoding loop of its own"
    if model.config.is_encoder_decoder or cache.cross_layers:
        return "the model has cross-attention"
    if not ranks_of(model).allows(Feature.DRAFTING) or arguments.get("synced_gpus"):
        return "the model runs in several processes"
    if cache.view.is_compiled:
        return "the model's whole forward pass is compiled"
    for output in ("output_attentions", "output_hidden_states"):
        if getattr(config, output, False) and config.return_dict_in_generate:
            return f"{output} is set"
    if others := set(map(type, cache.layers)) - {BlockLayer, HybridLayer, LinearAttentionLayer, DummyLayer}:
        return f"the model has layers of the kind {others.pop().__name__}"
    if cache.has_state and not families.keeps_state_history(model.config):
        return "the model's recurrent layers cannot take tokens back"
    return families.why_not_continued(model, has_state=cache.has_state)


def in_step(cache: BlockCache, arguments: Mapping[str, Any], num_left: int) -> str | None:
    """What a step's `arguments` show, and the steps before it. `num_left` more may follow."""
    if any(store.is_read_whole and offloaded_bytes(store) for store in cache.sequence.stores):
        return "the model reads its KV as whole tensors"
    shape = arguments["input_ids"].shape
    if shape[1:] != (1,) or not isinstance(arguments.get("logits_to_keep", 1), int):
        return "the model's steps are not of one token"
    for name, value in arguments.items():
        if name == "attention_mask":
            is_known = value is None or (isinstance(value, Tensor) and value.ndim == 2)
        elif name in (*POSITIONS, *TOKEN_TYPES):
            is_known = value is None or value.shape[-1] == 1
        else:
            is_per_token = isinstance(value, Tensor) and (value.shape[:2] == shape or "mask" in name)
            is_known = name == "input_ids" or not is_per_token
        if not is_known:
            return f"`{name}` cannot be continued for drafted tokens"
    rope, positions = VaryingRope(cache.view), arguments.get("position_ids")
    now = torch.tensor(cache.sequence.length, device="cpu") if positions is None else positions
    if (regime := rope.regime(now.max)) is None or regime != rope.regime(lambda: now.max() + num_left):
        return "RoPE's frequencies change with the length during this answer"
    return None
