"""Loads a model for a command: by the plan, by the user's choice, or as one stage of a pipeline."""

import copy
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    BitsAndBytesConfig,
    DistributedConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import find_adapter_config_file, is_peft_available
from transformers.utils.quantization_config import QuantizationConfigMixin

import device_maps
from device_maps.context import extend_with_yarn
from device_maps.errors import UnsupportedModelError
from device_maps.memory import free_on_gpus
from device_maps.sizes import DeviceKey, Size
from device_maps.weights import NAMED, Quantization, stored_settings
from kvoffload.cli import text
from kvoffload.cli.options import CacheOptions, LoadOptions, ModelOptions

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def read_config(options: ModelOptions) -> PreTrainedConfig:
    """The model's config, with the context that the options ask for."""
    _check_findable(options.model)
    config = AutoConfig.from_pretrained(options.model)
    if options.quantization and (stored := stored_settings(config)):
        raise ValueError(
            f"{options.model} is already quantized with {stored['quant_method']}. Leave out --quantization."
        )
    if options.yarn is not None:
        extend_with_yarn(config, options.yarn, options.yarn_original)
    elif options.yarn_original is not None:
        raise ValueError("--yarn-original needs --yarn FACTOR.")
    return config


def plan_for(
    config: PreTrainedConfig,
    *,
    tokens: int,
    dtype: str,
    quantization: Quantization | None,
    kv_dtype: str | None,
    offload_folder: Path | None,
    batch_size: int = 1,
    max_memory: Mapping[DeviceKey, Size] | None = None,
    text_only: bool = True,
) -> device_maps.Plan:
    """The plan for the class that `load_model` loads, which for some checkpoints is their text model alone."""
    config = copy.deepcopy(config)
    whole: Any = None if text_only else MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]
    config.architectures = whole and [whole.__name__]
    if max_memory is None:
        max_memory = free_on_gpus()
    if offload_folder is not None:
        folder = offload_folder.expanduser().absolute()
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        max_memory = {"disk": shutil.disk_usage(nearest).free, **max_memory}
    return device_maps.plan(
        config,
        tokens=tokens,
        batch_size=batch_size,
        max_memory=max_memory,
        dtype=dtype,
        quantization_config=quantization,
        kv_dtype=kv_dtype,
    )


def load_model(
    config: PreTrainedConfig,
    options: ModelOptions,
    how: LoadOptions,
    cache: CacheOptions,
    *,
    tokens: int,
    text_only: bool = True,
) -> PreTrainedModel:
    """The model of `read_config(options)` with its adapter, placed so that the KV of `tokens` fits beside it."""
    text_only = text_only or type(config) not in MODEL_FOR_MULTIMODAL_LM_MAPPING
    if how.adapter is not None:
        _check_adapter(how.adapter)
    quantization = None
    if options.quantization is not None:
        # bitsandbytes would otherwise multiply in float32, which is several times slower on a GPU.
        dtype = config.dtype if options.dtype == "auto" else options.dtype
        quantization = BitsAndBytesConfig(**NAMED[options.quantization], bnb_4bit_compute_dtype=dtype)

    placement: dict[str, Any] = {"device_map": how.device_map}
    if world_size() > 1:
        placement = {"distributed_config": DistributedConfig(pp_size=world_size())}
    elif how.device_map == "plan" and not torch.cuda.is_available():
        placement = {}
    elif how.device_map == "plan":
        try:
            placement["device_map"] = plan_for(
                config,
                tokens=tokens,
                dtype=options.dtype,
                quantization=quantization or _as_loaded_here(config),
                kv_dtype=cache.kv_dtype,
                offload_folder=cache.offload_folder,
                text_only=text_only,
            ).device_map
        except UnsupportedModelError as error:
            text.warn(f"There is no plan, so the weights are spread evenly over the GPUs. {error}")
            placement["device_map"] = "balanced"
    quantizing: dict[str, Any] = {} if quantization is None else {"quantization_config": quantization}
    model = (AutoModelForCausalLM if text_only else AutoModelForMultimodalLM).from_pretrained(
        options.model, config=config, dtype=options.dtype, **quantizing, **placement
    )
    if how.adapter is not None:
        _add_adapter(model, how.adapter)
    return model


def _as_loaded_here(config: PreTrainedConfig) -> QuantizationConfigMixin | None:
    """The checkpoint's quantization. transformers sets its `dequantize` where this machine lacks the kernels."""
    if (settings := stored_settings(config)) is None:
        return None
    quantizer = AutoHfQuantizer.from_config(dict(settings))
    quantizer.validate_environment(device_map={"": 0})
    return quantizer.quantization_config


def _check_findable(name: str) -> None:
    """transformers takes a mistyped path for a name on the Hub, and complains of its characters."""
    if not Path(name).exists() and not _HUB_NAME.fullmatch(name):
        raise ValueError(f"{name}: there is no such folder, and it is not a name on the Hugging Face Hub.")


def _check_adapter(adapter: str) -> None:
    _check_findable(adapter)
    if not is_peft_available():
        raise ImportError("--adapter needs the peft package: pip install peft")
    if (Path(adapter).exists() and not Path(adapter).is_dir()) or find_adapter_config_file(adapter) is None:
        raise ValueError(
            f"{adapter} is not an adapter: there is no such folder or repository with adapter_config.json."
        )


def _add_adapter(model: PreTrainedModel, adapter: str) -> None:
    try:
        report = model.load_adapter(adapter)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise ValueError(f"The adapter {adapter} does not fit this model. {error}") from error
    # transformers only logs these, and would answer with part of the adapter. A rank has only its own layers.
    unmatched = {*report.missing_keys, *(report.unexpected_keys if world_size() == 1 else ())}
    if unmatched:
        raise ValueError(f"The adapter {adapter} does not fit this model: {min(unmatched)} is in only one of them.")
