"""A model as the parts that a device map places: those before the layers, the layers, and those after."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from device_maps.compat import model_from_config
from device_maps.errors import UnsupportedModelError
from device_maps.resolver import decoder_layers, decoder_of
from device_maps.weights import Weights, stored_settings

Source: TypeAlias = PreTrainedModel | PreTrainedConfig | str | os.PathLike[str]


class Part(NamedTuple):
    names: list[str]
    weights: Weights


class Parts(NamedTuple):
    first: Part
    """Embeddings, a tied head, and anything else, such as a vision tower."""
    layers: list[Part]
    last: Part


def config_of(source: Source) -> PreTrainedConfig:
    config = getattr(source, "config", source)
    if isinstance(source, str | os.PathLike):
        config = AutoConfig.from_pretrained(source)
    if not isinstance(config, PreTrainedConfig):
        raise ValueError(f"Expected a model, a model's name or a config, not a {type(source).__name__}.")
    return config


def folder_of(config: PreTrainedConfig) -> Path | None:
    """Where the checkpoint's files are on this machine, if they are. Nothing is downloaded."""
    if not (name := config.name_or_path):
        return None
    if Path(name).is_dir():
        return Path(name)
    with suppress(ValueError):  # A folder that is gone, whose path is no name on the Hub.
        if isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
            return Path(cached).parent
    return None


def model_without_weights(source: Source, dtype: torch.dtype | None) -> PreTrainedModel:
    """A dense model to measure: `source` if it is one already, and otherwise one on the meta device."""
    config = config_of(source)
    if isinstance(source, PreTrainedModel) and dtype in (None, source.dtype) and stored_settings(config) is None:
        return source
    config = copy.deepcopy(config)  # Building a model writes its dtype and attention into the config.
    named = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    named = type(source) if isinstance(source, PreTrainedModel) else named
    build = AutoModelForCausalLM.from_config if named is None else model_from_config(named)
    try:
        with torch.device("meta"):
            model = build(config, dtype=dtype or config.dtype or torch.float32)
        model.tie_weights()
    except Exception as error:  # A model's constructor may raise anything on a config that lacks a value.
        cause = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
        raise UnsupportedModelError(
            f"transformers cannot build a causal language model from this {config.model_type} config ({cause})."
        ) from error
    return model


def parts_of(model: PreTrainedModel, sizes: Mapping[int, Weights]) -> Parts:
    """`sizes` has each tensor's bytes, by its `id`."""
    decoder = decoder_of(model)
    layers = decoder_layers(decoder)
    if not layers:
        raise UnsupportedModelError(f"{type(model).__name__} has no list of decoder layers to divide.")
    prefix = next(name for name, module in model.named_modules() if module is layers)
    head, seen = model.get_output_embeddings(), set[int]()
    embedded = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    is_tied = head is not None and any(id(t) in embedded for t in head.parameters())
    others = dict(_beside(model, prefix))
    # Only what is sure to run after the layers goes last; rotary embeddings are listed late and run first.
    is_last = {
        name: (part is head and not is_tied)
        or ("norm" in type(part).__name__.lower() and _follows(part, layers, decoder))
        for name, part in others.items()
    }

    def part(members: dict[str, nn.Module | Tensor]) -> Part:
        tensors = {id(t) for member in members.values() for t in _tensors(member) if id(t) not in seen}
        seen.update(tensors)
        return Part(list(members), Weights.total(sizes[key] for key in tensors))

    return Parts(
        part({name: member for name, member in others.items() if not is_last[name]}),
        [part({f"{prefix}.{index}": layer}) for index, layer in enumerate(layers)],
        part({name: member for name, member in others.items() if is_last[name]}),
    )


def _beside(module: nn.Module, path: str, prefix: str = "") -> Iterator[tuple[str, nn.Module | Tensor]]:
    """Everything in `module` that is not on the way to the submodule at `path`."""
    step, _, rest = path.partition(".")
    members: tuple[tuple[str, nn.Module | Tensor], ...] = (
        *module.named_children(),
        *module.named_parameters(recurse=False),
        *module.named_buffers(recurse=False),
    )
    yield from ((prefix + name, member) for name, member in members if name != step)
    if rest:
        yield from _beside(module.get_submodule(step), rest, f"{prefix}{step}.")


def _follows(part: object, layers: nn.Module, decoder: nn.Module) -> bool:
    order = list(decoder.modules())
    return any(part is module for module in order[order.index(layers) :])


def _tensors(member: nn.Module | Tensor) -> list[Tensor]:
    return [member] if isinstance(member, Tensor) else [*member.parameters(), *member.buffers()]
