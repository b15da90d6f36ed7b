"""Loads a model for the command line: by the plan, by the user's choice, or as one stage of a pipeline."""

import os
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DistributedConfig, PreTrainedConfig

import device_maps
from device_maps.memory import free_bytes
from device_maps.placement import UNLIMITED
from device_maps.sizes import DeviceKey, Size


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def load_model(name: str, config: PreTrainedConfig, *, tokens: int, dtype: str, device_map: str, has_disk: bool) -> Any:
    placement: dict[str, Any] = {"device_map": device_map}
    if world_size() > 1:
        placement = {"distributed_config": DistributedConfig(pp_size=world_size())}
    elif device_map == "plan" and not torch.cuda.is_available():
        placement = {}
    elif device_map == "plan" and hasattr(config, "quantization_config"):
        placement = {"device_map": "balanced"}  # A config does not say how large quantized weights are.
    elif device_map == "plan":
        memory: dict[DeviceKey, Size] = {
            i: free_bytes(torch.device("cuda", i)) for i in range(torch.cuda.device_count())
        }
        plan = device_maps.plan(
            config, tokens=tokens, dtype=dtype, max_memory=memory | ({"cpu": UNLIMITED} if has_disk else {})
        )
        placement = {"device_map": plan.device_map}
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **placement)


def check_length(config: PreTrainedConfig, tokens: int) -> None:
    """Past its context length a model fails or, worse, writes nonsense."""
    config = config.get_text_config(decoder=True)
    limit, rope = (
        getattr(config, "max_position_embeddings", None),
        getattr(config, "rope_parameters", None) or {},
    )
    if limit is not None and rope.get("rope_type") in ("dynamic", "linear", "yarn"):
        limit = max(limit, int(rope.get("original_max_position_embeddings", limit) * (rope.get("factor") or 1)))
    if limit is not None and tokens > limit:
        raise ValueError(
            f"The prompt and the answer take up to {tokens:,} tokens, but this model reads at most {limit:,}. "
            "Shorten the prompt, lower --max-new-tokens, or use a model with a longer context."
        )
