"""Which of a model's stock cache layers we replace, and how we account for those that we keep."""

import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import (
    DummyLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
)

from device_maps.errors import UnsupportedModelError
from device_maps.resolver import decoder_of
from kvoffload.adapter.layer import BlockLayer
from kvoffload.adapter.special_layers import HybridLayer
from kvoffload.adapter.traits import Traits
from kvoffload.store.store import Store

_ATTENTION = (DynamicLayer, DynamicSlidingWindowLayer)
_HYBRID = (LinearAttentionAndFullAttentionLayer, LinearAttentionAndSlidingWindowAttentionLayer)


def pretrained_in(model: Any) -> PreTrainedModel:
    """The transformers model itself, inside any PEFT, compile or distributed wrapper."""
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise ValueError(f"A cache needs the transformers model that will use it, not a {type(model).__name__}.")


def check_wrapper(model: Any) -> None:
    if getattr(getattr(model, "active_peft_config", None), "peft_type", None) in ("PREFIX_TUNING", "CARTRIDGE"):
        raise UnsupportedModelError("Prefix tuning brings a cache of its own. Use the model without a cache argument.")


def stock_layers(model: PreTrainedModel) -> list[Any]:
    supports_cache = getattr(model, "_supports_default_dynamic_cache", lambda: True)()
    if not {"cache", "past_key_values"} & set(inspect.signature(type(model).forward).parameters):
        raise UnsupportedModelError(f"{type(model).__name__} takes no cache. Use the model without one.")
    try:
        layers = DynamicCache(config=model.config).layers if supports_cache else []
    except (AttributeError, KeyError) as error:
        raise UnsupportedModelError(
            f"transformers cannot derive cache layers from {type(model.config).__name__} ({error!r}). Use the "
            "model without a cache argument."
        ) from error
    if not layers:
        raise UnsupportedModelError(
            f"{type(model).__name__} keeps its state in a structure of its own, not in transformers' cache "
            "layers. Use the model without a cache argument."
        )
    return layers


def is_pipelined(model: PreTrainedModel) -> bool:
    """Whether the model was loaded with `pp_size`, so that this process has only some of its layers."""
    return "_pp_stage" in vars(model)


def local_layers(model: PreTrainedModel, num_layers: int) -> range:
    if not is_pipelined(model):
        return range(num_layers)
    return range(*model._pp_stage.layer_range_for_rank(model._pp_stage.pp_rank, num_layers))


def learned_positions(model: PreTrainedModel) -> int | None:
    """How many positions the model has embeddings for, if it looks them up in a table."""
    config = model.config.get_text_config(decoder=True)
    if not (count := getattr(config, "max_position_embeddings", None)) or getattr(config, "rope_parameters", None):
        return None
    tables = (module for name, module in decoder_of(model).named_modules() if "pos" in name or name == "wpe")
    has_table = any(isinstance(table, torch.nn.Embedding) and table.num_embeddings >= count for table in tables)
    return count if has_table else None


def has_state(layer: Any) -> bool:
    """False for the placeholders of layers that have no attention, share another's KV, or are on another rank."""
    return not isinstance(layer, DummyLayer)


def is_replaced(layer: Any) -> bool:
    # Exact types: a subclass adds behaviour that we would lose.
    return type(layer) in _ATTENTION + _HYBRID


def replacement(layer: Any, store: Store, traits: Traits) -> BlockLayer:
    window = getattr(layer, "sliding_window", None)
    if type(layer) in _HYBRID:
        return HybridLayer(store, traits, window, layer.number_of_states)
    return BlockLayer(store, traits, window)


def other_state(layers: list[Any]) -> dict[int, dict[torch.device, int]]:
    """Per layer, the bytes on each device that are not in a store."""
    state: dict[int, dict[torch.device, int]] = {}
    for index, layer in enumerate(layers):
        if type(layer) is not BlockLayer and has_state(layer):
            sizes = state[index] = Counter()
            for tensor in state_tensors(vars(layer)):
                sizes[tensor.device] += tensor.nbytes
    return state


def state_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.ndim:  # Scalars are counters and handles.
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from state_tensors(item)
