"""Tiny random models, and comparisons of their logits with those of a stock run."""

import copy
import functools

import tokenizers
import torch
from accelerate import dispatch_model
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import kvoffload
from device_maps.resolver import decoder_layers, decoder_of

VOCAB = 128
AGAIN = 4
"""The cached tokens that a call computes again, to see that the model has not changed."""
_TINY = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    # With the default range, zeroing a quarter of the keys changes no token.
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ALTERNATING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
_FAMILIES = {
    "mistral": {"sliding_window": 8},
    "mixtral": _EXPERTS,
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gemma3_text": {**_ALTERNATING, "query_pre_attn_scalar": 16},
    "gemma4_text": {
        "num_hidden_layers": 6,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": {**_ALTERNATING, **_EXPERTS},
    "qwen3_5_text": {
        "num_hidden_layers": 6,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    },
    "falcon_h1": {
        "mamba_d_ssm": 32,
        "mamba_n_heads": 2,
        "mamba_d_head": 16,
        "mamba_d_state": 4,
        "mamba_chunk_size": 16,
    },
    "bamba": {"attn_layer_indices": [1, 3], "mamba_n_heads": 8, "mamba_d_state": 4, "mamba_chunk_size": 16},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "head_dim": 8,
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
        "first_k_dense_replace": 4,
    },
}


def tiny_config(family="llama", **changes):
    settings = {**_TINY, **_FAMILIES.get(family, {}), **changes}
    return AutoConfig.for_model(family, **settings)


def tiny_model(family="llama", *, dtype=torch.float32, attention=None, seed=0, **changes):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **changes), attn_implementation=attention)
    return model.to(dtype).eval()


def prompt(length, padding=(0,), *, device="cpu", seed=0):
    """Inputs with one row for each entry of `padding`, left-padded by that many tokens."""
    ids = torch.randint(3, VOCAB, (len(padding), length), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(length) >= torch.tensor(padding)[:, None]).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def run(generate, inputs, new_tokens=8, **kwargs):
    """Calls `generate` so that its result has the logits of every step. Sampling is seeded."""
    torch.manual_seed(1)
    kwargs = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, **kwargs}
    return generate(**inputs, max_new_tokens=new_tokens, **kwargs)


def assert_close(actual, expected, tolerance=2e-4):
    """Within `tolerance` of the largest logit: attention kernels differ by about 1e-4 in fp32."""
    actual, expected = actual.detach().float().cpu(), expected.detach().float().cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def assert_same(actual, expected, tolerance=2e-4):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits), tolerance)


def kv_bytes(stock_cache):
    layers = (layer for layer in stock_cache.layers if getattr(layer, "keys", None) is not None)
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)


def on_gpus(model, gpus):
    """A copy of `model` whose layers are divided evenly over `gpus`, with the hooks of a device map."""
    model = copy.deepcopy(model)
    if len(gpus) == 1:
        return model.to(f"cuda:{gpus[0]}")
    count = len(model.model.layers)
    device_map = {f"model.layers.{i}": gpus[i * len(gpus) // count] for i in range(count)}
    # Where an automatic map puts them.
    device_map |= {f"model.{name}": gpus[-1] for name, _ in model.model.named_children() if name != "layers"}
    device_map |= {
        "model.embed_tokens": gpus[0],
        "lm_head": gpus[0 if model.config.tie_word_embeddings else -1],
    }
    return dispatch_model(model, device_map, skip_keys=model._skip_keys_device_placement)


def to_gpu(inputs):
    return {name: tensor.to("cuda:0") for name, tensor in inputs.items()}


def offloading(model, **options):
    """`kvoffload.generate` for `model`, to pass to `run`."""
    return functools.partial(kvoffload.generate, model, **options)


def rope(kind, original):
    """Settings for rotary frequencies that change once a sequence is longer than `original`."""
    if kind == "dynamic":
        return {"max_position_embeddings": original, "rope_parameters": {"rope_type": kind, "factor": 4.0}}
    factors = {"short_factor": [1.0] * 8, "long_factor": [1.0 + index for index in range(8)]}
    return {"original_max_position_embeddings": original, "rope_parameters": {"rope_type": kind, **factors}}


def count_tokens(model):
    """A list that gets the number of tokens, over all rows, that each call of the first layer computes."""
    counts = []
    first = decoder_layers(decoder_of(model))[0]
    first.register_forward_pre_hook(lambda layer, args: counts.append(args[0].shape[0] * args[0].shape[1]))
    return counts


def followed_by(inputs, more):
    return {name: torch.cat((inputs[name], more[name]), dim=1) for name in inputs}


def as_prompt(ids):
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def tiny_tokenizer():
    """One token for each ASCII character, with a chat template."""
    vocabulary = {"<pad>": 0, "<turn>": 1, "<end>": 2} | {chr(code): code for code in range(3, VOCAB)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<turn>", eos_token="<end>"
    )
    tokenizer.chat_template = "{% for m in messages %}<turn>{{ m.content }}<end>{% endfor %}<turn>"
    return tokenizer
