"""How many tokens of a prompt go through the model at once."""

from typing import Any

import torch

from device_maps.footprint import SMALLEST_CHUNK, chunk_tokens
from device_maps.memory import free_bytes
from kvoffload.adapter import stock
from kvoffload.adapter.contents import Contents
from kvoffload.adapter.fingerprint import has_varying_rope
from kvoffload.adapter.stage import least

# Whether several tokens may follow a filled cache cannot be seen from outside a model, so these two lists come from
# the model sweep, which checks them. With plain KV they may, but for a few families.
_NEVER_CONTINUES = ("git", "moshi", "prophetnet")
# With other state they may not, as in Mamba and Jamba, unless the family is known to be right.
_CONTINUES_ITS_STATE = frozenset(
    """
    bailing_hybrid bamba falcon_h1 granitemoehybrid inkling_text inkling2_loop_text inkling2_text kimi_linear
    lara_mini lfm2 lfm2_moe lfm3 olmo_hybrid qwen3_5_moe_text qwen3_5_text qwen3_next zamba2 zaya
    """.split()  # noqa: SIM905
)


def can_continue(contents: Contents) -> bool:
    """Whether several tokens after a filled cache give what one pass over all of them does."""
    config = contents.model.config.get_text_config(decoder=True)
    is_right = contents.has_only_blocks or config.model_type in _CONTINUES_ITS_STATE
    is_right = is_right and getattr(config, "is_causal", True) and config.model_type not in _NEVER_CONTINUES
    # Activated LoRA counts its tokens from the end of each call.
    adapters = getattr(contents.model, "peft_config", {}).values()
    is_right = is_right and not any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters)
    return bool(least(contents.model, is_right))


def suits_stock_chunks(contents: Contents, generate_kwargs: dict[str, Any]) -> bool:
    """transformers' own chunks cut through images, and each gets RoPE frequencies for its own length."""
    inputs = {name for name, value in generate_kwargs.items() if isinstance(value, torch.Tensor)}
    is_text = inputs <= {"inputs", "input_ids", "attention_mask", "position_ids"}
    return is_text and not any(map(has_varying_rope, contents.model.modules())) and can_continue(contents)


def chunk_size(contents: Contents, batch_size: int, length: int) -> int:
    """As many tokens as keep the activations within the memory that the cache leaves, and within its budget."""
    if length <= SMALLEST_CHUNK:
        return length
    model, resolver = contents.model, contents.ledger.resolver
    devices = set(map(resolver.best_guess, range(len(contents.layers))))
    rooms = [(free_bytes(device), contents.ledger.given(device)) for device in devices]
    rooms *= model._pp_stage.pp_size if stock.is_pipelined(model) else 1
    on_gpu = any(device.type != "cpu" for device in devices)
    return least(model, chunk_tokens(rooms, contents.ledger.activation_bytes, length, batch_size, on_gpu=on_gpu))
