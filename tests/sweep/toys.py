"""Shrinks any model type's default config to a toy that keeps each of its kinds of layer."""

import dataclasses

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig

from tests.models import VOCAB

LAYERS = 4
_MAX_PARAMETERS = 20_000_000
_BY_VALUE = {
    VOCAB: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    64: """hidden_size n_embd d_model embed_dim emb_dim word_embed_proj_dim embedding_size lru_width
        attention_hidden_size input_embedding_size output_embedding_size embedding_dim""",
    32: """intermediate_size n_inner ffn_dim dff d_ff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp
        moe_shared_expert_intermediate_size expert_ffn_hidden_size dense_intermediate_size dim_ff kv_lora_rank
        q_lora_rank global_head_dim o_lora_rank prefix_dense_intermediate_size expert_intermediate_size""",
    16: """head_dim d_kv dim_head kv_channels v_head_dim qk_nope_head_dim swa_head_dim attention_head_dim
        query_pre_attn_scalar mamba_chunk_size chunk_size index_head_dim indexer_head_dim hc_lowrank""",
    # With few index heads many scores are 0, and which of those `topk` takes depends on the length of the pass.
    24: "index_n_heads indexer_n_heads",
    12: "sliding_window sliding_window_size attention_chunk_size attention_window_size window_size",
    8: """qk_rope_head_dim rotary_dim linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state
        state_size ssm_state_size hidden_size_per_layer_input laurel_rank adapter_rank time_step_rank index_topk
        indexer_budget""",
    LAYERS: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers
        num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads num_experts
        num_local_experts n_routed_experts moe_num_experts""",
    2: """num_key_value_heads num_kv_heads swa_num_key_value_heads num_experts_per_tok moe_topk moe_k moe_top_k
        linear_num_key_heads linear_num_value_heads linear_num_heads zero_expert_num o_groups
        num_global_key_value_heads""",
    1: "n_group topk_group first_k_dense_replace mamba_n_groups n_groups depth",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
}
_SIZES = {name: value for value, names in _BY_VALUE.items() for name in names.split()}
_SETTINGS = {
    **dict.fromkeys(["initializer_range", "init_std"], 0.2),
    **{"is_decoder": True, "causal": True, "use_cache": True, "use_mamba_kernels": False},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_HYBRID = {"attn_layer_period": 2, "attn_layer_offset": 1}
_TEXT_OF_GEMMA_3N = {"intermediate_size": [32] * LAYERS, "num_kv_shared_layers": 2}
_EXCEPTIONS = {
    "bamba": {**_MAMBA, "attn_layer_indices": [1, 3]},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 128},
    "gemma3n_text": _TEXT_OF_GEMMA_3N,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": _HYBRID,
    "mamba2": {"num_heads": 8},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 24,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
    },
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
    "xmod": {"default_language": "en_XX"},
}


def toy_model(model_type):
    config = _shrunk(CONFIG_MAPPING[model_type]())
    with torch.device("meta"):
        if (count := AutoModelForCausalLM.from_config(config).num_parameters()) > _MAX_PARAMETERS:
            raise MemoryError(f"{count:,} parameters are left")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.generation_config.update(eos_token_id=None, forced_eos_token_id=None, pad_token_id=0)
    return model


def _shrunk(default):
    fields = {field.name: field.default for field in dataclasses.fields(default)}
    values = vars(default)
    num_layers = getattr(default, "num_hidden_layers", None)
    changes = {name: value for name, value in _SETTINGS.items() if name in values}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            changes[name] = _shrunk(value)
        elif name in _SIZES and name in fields and type(value) is int:
            changes[name] = _SIZES[name]
        elif name in fields and isinstance(value, list | tuple) and len(value) == num_layers:
            kinds = list(dict.fromkeys(map(repr, value)))[:LAYERS]
            changes[name] = [value[list(map(repr, value)).index(kinds[i % len(kinds)])] for i in range(LAYERS)]
    if values.get("kv_lora_rank"):
        changes.pop("head_dim", None)
        changes |= {"num_key_value_heads": LAYERS}
    return type(default)(**changes | _EXCEPTIONS.get(default.model_type, {}))
