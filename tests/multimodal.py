"""Tiny random encoder-decoder and vision-language models, and their inputs."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq

from tests.models import VOCAB, as_prompt, prompt, tiny_config

IMAGE, IMAGE_START, IMAGE_END = VOCAB, VOCAB + 1, VOCAB + 2
_TOKENS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_BART = {"d_model": 64, "init_std": 0.2} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 64}.items()
}
_SEQ2SEQ = {
    "t5": {"d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4},
    "bart": _BART,
    "whisper": {**_BART, "num_mel_bins": 8, "max_source_positions": 70, "max_target_positions": 32},
}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def seq2seq(family):
    """A model, and a source that is longer than anything its decoder will hold."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **_TOKENS, **_SEQ2SEQ[family], begin_suppress_tokens=None)
    model = (AutoModelForSpeechSeq2Seq if family == "whisper" else AutoModelForSeq2SeqLM).from_config(config).eval()
    model.generation_config.update(forced_eos_token_id=None, min_new_tokens=8)
    return model, {"input_features": torch.randn(2, 8, 140)} if family == "whisper" else prompt(70, (0, 0))


def vision_model(family):
    torch.manual_seed(0)
    vision = {**_VISION, "image_size": 16, "patch_size": 4}
    text = {"vocab_size": VOCAB + 8}
    if family == "llava":
        settings = {"text_config": tiny_config(**text), "vision_config": {"model_type": "clip_vision_model", **vision}}
        settings |= {"image_token_index": IMAGE, "vision_feature_layer": -1}
    elif family == "gemma3":
        settings = {"text_config": tiny_config("gemma3_text", **text), "vision_config": vision}
        settings |= {"image_token_index": IMAGE, "mm_tokens_per_image": 16}
    elif family == "mllama":
        text = tiny_config("mllama_text_model", **text, cross_attention_layers=[1, 3]).to_dict()
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_global_layers": 1}
        vision |= {"attention_heads": 2, "image_size": 16, "patch_size": 4, "intermediate_layers_indices": [0]}
        settings = {
            "text_config": text,
            "vision_config": vision | {"vision_output_dim": 32},
            "image_token_index": IMAGE,
        }
    elif family == "qwen3_vl":
        text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
        vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64, "num_heads": 2}
        vision |= {"patch_size": 2, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
        settings = {"text_config": tiny_config("qwen3_vl_text", **text).to_dict(), "vision_config": vision}
        settings |= {"image_token_id": IMAGE, "vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END}
    else:
        text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
        vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
        settings = {"text_config": tiny_config("qwen2_vl_text", **text).to_dict(), "vision_config": vision}
        settings |= {"image_token_id": IMAGE, "vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END}
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings)).eval()
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    for name, weight in model.named_parameters():
        if "multi_modal_projector" in name or "merger" in name:  # Some start as zeros, which would hide the image.
            torch.nn.init.normal_(weight, std=0.3)
        if name.endswith(("attn_gate", "mlp_gate")):
            torch.nn.init.ones_(weight)
    return model


def with_image(family, before, after, seed=0):
    """Text, an image of 16 tokens, and more text."""
    ids = torch.cat((before, torch.tensor([[IMAGE_START, *[IMAGE] * 16, IMAGE_END]]), after), dim=1)
    generator = torch.Generator().manual_seed(seed)
    if family == "mllama":  # One placeholder, and every token from it on attends to the image's tiles.
        ids = torch.cat((before, torch.tensor([[IMAGE]]), after), dim=1)
        sees = ((ids == IMAGE).cumsum(dim=1) > 0).long()[:, :, None, None].expand(-1, -1, 1, 4)
        image = {"pixel_values": torch.randn(1, 1, 4, 3, 16, 16, generator=generator), "cross_attention_mask": sees}
        return as_prompt(ids) | image | {"aspect_ratio_ids": torch.tensor([[6]]), "aspect_ratio_mask": sees[:, -1]}
    if family in ("qwen2_vl", "qwen3_vl"):
        image = {"pixel_values": torch.randn(64, 24, generator=generator), "image_grid_thw": torch.tensor([[1, 8, 8]])}
        return as_prompt(ids) | image | {"mm_token_type_ids": (ids == IMAGE).int()}
    types = {"token_type_ids": (ids == IMAGE).long()} if family == "gemma3" else {}
    return as_prompt(ids) | types | {"pixel_values": torch.randn(1, 3, 16, 16, generator=generator)}
