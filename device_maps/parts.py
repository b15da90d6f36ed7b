"""A model as the parts that a device map places: those before the layers, the layers, and those after."""

import copy
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from device_maps.errors import UnsupportedModelError
from device_maps.resolver import decoder_layers, decoder_of


class Part(NamedTuple):
    names: list[str]
    weights: int


class Parts(NamedTuple):
    first: Part
    """Embeddings, a tied head, and anything else, such as a vision tower."""
    layers: list[Part]
    last: Part


def model_without_weights(source: Any, dtype: torch.dtype | None) -> PreTrainedModel:
    if isinstance(source, PreTrainedModel) and dtype in (None, source.dtype):
        return source
    config = (
        AutoConfig.from_pretrained(source)
        if isinstance(source, str | os.PathLike)
        else getattr(source, "config", source)
    )
    if not isinstance(config, PreTrainedConfig):
        raise ValueError(f"Expected a model, a model's name or a config, not a {type(source).__name__}.")
    config = copy.deepcopy(config)  # Building a model writes its dtype and attention into the config.
    named = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    with init_empty_weights():
        build = AutoModelForCausalLM.from_config if named is None else named._from_config
        model = build(config, dtype=dtype or config.dtype or torch.float32)
    model.tie_weights()
    return model


def parts_of(model: PreTrainedModel) -> Parts:
    decoder = decoder_of(model)
    layers = decoder_layers(decoder)
    if not layers:
        raise UnsupportedModelError(f"{type(model).__name__} has no list of decoder layers to divide.")
    prefix = next(name for name, module in model.named_modules() if module is layers)
    head, seen = model.get_output_embeddings(), set[int]()
    is_tied = head is not None and head.weight is model.get_input_embeddings().weight
    others = dict(_beside(model, prefix))
    # Only what is sure to run after the layers goes last; rotary embeddings are listed late and run first.
    is_last = {
        name: (part is head and not is_tied)
        or ("norm" in type(part).__name__.lower() and _follows(part, layers, decoder))
        for name, part in others.items()
    }

    def part(members: dict[str, nn.Module | Tensor]) -> Part:
        tensors = {id(t): t for member in members.values() for t in _tensors(member) if id(t) not in seen}
        seen.update(tensors)
        return Part(list(members), sum(tensor.nbytes for tensor in tensors.values()))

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
