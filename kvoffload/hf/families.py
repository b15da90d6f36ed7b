"""What is known of particular model families. Everything else is decided from what a model does."""

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

# Whether several tokens may follow a filled cache cannot be seen from outside a model, so these two lists come from
# the model sweep, which checks them. With plain KV they may, but for a few families.
NEVER_CONTINUES = frozenset(("cpmant", "git", "moshi", "prophetnet"))
# With other state they may not, as in Mamba and Jamba, unless the family is known to be right.
CONTINUES_ITS_STATE = frozenset(
    """
    bailing_hybrid bamba falcon_h1 granitemoehybrid inkling_text inkling2_loop_text inkling2_text kimi_linear
    lara_mini lfm2 lfm2_moe lfm3 olmo_hybrid qwen3_5_moe_text qwen3_5_text qwen3_next qwen4_exp_text
    qwen4_moe_text qwen4_text zamba2 zaya
    """.split()  # noqa: SIM905
)

# The method by which latent attention makes keys and values of what it has cached, and the layer that this calls.
EXPAND = "expand_kv"
LATENT_PROJECTION = "kv_b_proj"

# Decoder arguments with an entry for each token, by the dimension of those entries.
PER_TOKEN_ARGUMENTS = {
    "per_layer_inputs": 1,  # Gemma 3n and 4
    "visual_pos_masks": 1,  # Qwen3-VL
    "cross_attention_mask": 2,  # Mllama
    "full_text_row_masked_out_mask": 2,
}
# Lists of tensors with an entry for each token at which another argument is true, as in Qwen3-VL.
PACKED_ARGUMENTS = {"deepstack_visual_embeds": "visual_pos_masks"}
# Arguments that a pass stores in the cache's cross-attention layers, so that only the first may have them: Mllama.
STORED_ARGUMENTS = ("cross_attention_states",)


def why_not_continued(model: PreTrainedModel, *, has_state: bool) -> str | None:
    """Why several tokens after a filled cache would not give what one pass over all of them does, if so."""
    config = model.config.get_text_config(decoder=True)
    if config.model_type in NEVER_CONTINUES or (has_state and config.model_type not in CONTINUES_ITS_STATE):
        return f"{config.model_type} is not known to be right when several tokens follow a filled cache"
    if not getattr(config, "is_causal", True):
        return "the model's attention is not causal"
    adapters = vars(model).get("peft_config", {}).values()
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
        return "activated LoRA counts its tokens from the end of each pass"
    return None


def has_latents(config: PreTrainedConfig) -> bool:
    return config.is_heterogeneous or bool(getattr(config, "kv_lora_rank", None))


def keeps_state_history(config: PreTrainedConfig) -> bool:
    """Whether recurrent layers record their state after each token of a pass when asked to. Zaya's keep the last."""
    return config.get_text_config(decoder=True).model_type != "zaya"


def cross_attention_layers(config: PreTrainedConfig) -> list[int]:
    """Mllama keeps an image's states in some layers of the decoder's own cache."""
    return getattr(config.get_text_config(decoder=True), "cross_attention_layers", None) or []


def drops_cache_when_rope_changes(config: PreTrainedConfig) -> bool:
    """Phi-3's `generate` starts again with a stock cache once the sequence outgrows its short frequencies."""
    return hasattr(config, "original_max_position_embeddings")


def position_offset_holder(model: PreTrainedModel) -> nn.Module | None:
    """Qwen2-VL and its kin keep `rope_deltas`, how far images have shifted the positions, on the model."""
    return model.base_model if "rope_deltas" in vars(model.base_model) else None


def is_position_table(module_name: str) -> bool:
    return "pos" in module_name or module_name == "wpe"  # GPT-2
