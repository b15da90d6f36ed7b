"""What a cache needs to know of the model that it is for."""

import inspect
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING, CacheLayerMixin, get_layer_types_and_kwargs

from device_maps import compat
from device_maps.errors import KVOffloadError, UnsupportedModelError
from device_maps.footprint import activation_bytes, selection_bytes
from device_maps.resolver import DeviceResolver, decoder_layers, decoder_of
from kvoffload.hf import families

_LAYER_KINDS: dict[tuple[type, str], list[tuple[str, dict[str, Any]]]] = {}


class ModelView:
    """A model and what has been worked out about it. A cache's forks share it."""

    def __init__(self, wrapped: nn.Module) -> None:
        if getattr(getattr(wrapped, "active_peft_config", None), "peft_type", None) in ("PREFIX_TUNING", "CARTRIDGE"):
            raise UnsupportedModelError("Prefix tuning brings a cache of its own. Use the model without a cache.")
        self.model = model = pretrained_in(wrapped)
        self.config = model.config.get_text_config(decoder=True)
        self.decoder = decoder_of(model)
        self.layers = decoder_layers(self.decoder)
        self.resolver = DeviceResolver(self.decoder)
        self.activation_bytes = activation_bytes(model.config, model.dtype.itemsize)
        self.selection_bytes = selection_bytes(model.config, model.dtype.itemsize)[0]
        """What sparse attention adds to that for each token of the context."""
        self.describes_attention = compat.runs_on_generic_kernels(
            self.decoder if isinstance(self.decoder, PreTrainedModel) else model
        )
        """Whether the model also runs on a generic kernel, so that a call's keywords say all that it computes."""
        self.num_positions = self._learned_positions()
        self.position_holder = families.position_offset_holder(model)

    def check_owns(self, module: nn.Module) -> None:
        if module is not self.model and module is not self.decoder and id(module) not in self._module_ids:
            raise KVOffloadError("This cache was made for another model. Make one for the model that is called.")

    def stock_layers(self) -> list[CacheLayerMixin]:
        """New, empty layers of the kinds that transformers would give this model."""
        model = self.model
        if not {"cache", "past_key_values"} & set(parameter_names(type(model).forward)):
            raise UnsupportedModelError(f"{type(model).__name__} takes no cache. Use the model without one.")
        try:
            kinds = _layer_kinds(self.config) if compat.takes_cache_layers(model) else []
            layers = [DYNAMIC_LAYER_TYPE_MAPPING[kind](**options) for kind, options in kinds]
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

    @cached_property
    def placeholders(self) -> list[int]:
        """The token ids that stand for parts of an image, a video or a sound."""
        names = (f"{kind}_token_{suffix}" for kind in ("image", "video", "audio") for suffix in ("id", "index"))
        return sorted({id_ for name in names if isinstance(id_ := getattr(self.model.config, name, None), int)})

    @property
    def token_table(self) -> nn.Embedding | None:
        """The module that embeds every token id, if one plainly does."""
        tables = [child for child in self.decoder.children() if isinstance(child, nn.Embedding)]
        tables = [table for table in tables if table.num_embeddings == getattr(self.config, "vocab_size", None)]
        return tables[0] if len(tables) == 1 and not self.placeholders else None

    @property
    def compute_dtype(self) -> torch.dtype:
        """The coarsest type that a pass rounds to."""
        if (quantizer := getattr(self.model, "hf_quantizer", None)) and not _is_weight_only(quantizer):
            return torch.int8
        for kind in ("cuda", "cpu"):
            if torch.is_autocast_enabled(kind):
                return torch.get_autocast_dtype(kind)
        dtype = self.model.dtype
        if dtype == torch.float32 and (hasattr(self.model, "hf_quantizer") or _has_coarse_products()):
            return torch.bfloat16
        return dtype

    @property
    def is_compiled(self) -> bool:
        """Whether the user has compiled the whole forward pass, inside which our wrappers do nothing."""
        return any(map(compat.is_compiled, (self.model, self.model.base_model, self.decoder)))

    @cached_property
    def _module_ids(self) -> frozenset[int]:
        return frozenset(map(id, self.model.modules()))

    def _learned_positions(self) -> int | None:
        """How many positions the model has embeddings for, if it looks them up in a table."""
        count = getattr(self.config, "max_position_embeddings", None)
        if not count or getattr(self.config, "rope_parameters", None):
            return None
        tables = (module for name, module in self.decoder.named_modules() if families.is_position_table(name))
        return count if any(isinstance(t, nn.Embedding) and t.num_embeddings >= count for t in tables) else None


def pretrained_in(model: object) -> PreTrainedModel:
    """The transformers model itself, inside any PEFT, compile or distributed wrapper."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise ValueError(f"A cache needs the transformers model that will use it, not a {type(model).__name__}.")


@cache
def parameter_names(forward: Callable[..., Any]) -> list[str]:
    """Those of a method, after `self`."""
    return list(inspect.signature(forward).parameters)[1:]


def _layer_kinds(config: PreTrainedConfig) -> list[tuple[str, dict[str, Any]]]:
    """Kept by the config's contents, since transformers takes as long to find them as we do to make a cache."""
    key = type(config), repr(vars(config))
    if key not in _LAYER_KINDS:
        _LAYER_KINDS[key] = list(zip(*get_layer_types_and_kwargs(config), strict=False))
    return _LAYER_KINDS[key]


def _is_weight_only(quantizer: object) -> bool:
    """Other methods may also round each layer's input to 8 bits."""
    config = getattr(quantizer, "quantization_config", None)
    method = getattr(config, "quant_method", None)
    return method in ("awq", "gptq", "hqq", "mxfp4") or bool(getattr(config, "load_in_4bit", False))


def _has_coarse_products() -> bool:
    """Whether torch may multiply fp32 matrices in TF32 or bf16."""
    precisions = torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    return not set(precisions) <= {"none", "ieee"}
