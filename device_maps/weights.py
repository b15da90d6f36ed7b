"""The size of each of a model's tensors once it is loaded, quantized or not."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils.quantization_config import QuantizationConfigMixin

from device_maps.errors import UnsupportedModelError
from device_maps.formats import METHODS, Format, Settings, holds_experts

Quantization: TypeAlias = QuantizationConfigMixin | Settings | str

NAMED: dict[str, Settings] = {
    "bnb-8bit": {"load_in_8bit": True},
    "bnb-4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
}
"""What `transformers serve` means by these names."""
_LOADING_SETTINGS = ("dequantize", "use_optimized_inference")


class Weights(NamedTuple):
    """Bytes, of one tensor or of many."""

    held: int
    read: int
    """By one decoding step, which skips most experts and most rows of an embedding."""
    scratch: int = 0
    """A dense copy of the largest quantized matrix, which kernels may make to multiply many tokens."""
    growth: int = 0
    """What the first forward pass adds for good, where it replaces quantized matrices with dense ones."""

    @classmethod
    def total(cls, members: Iterable["Weights"]) -> "Weights":
        held, read, scratch, growth = zip(cls(0, 0), *members, strict=True)
        return cls(sum(held), sum(read), max(scratch), sum(growth))


def stored_settings(config: PreTrainedConfig) -> Settings | None:
    """How the checkpoint is quantized, if it is."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config(decoder=True)))
    return next(map(_as_settings, filter(None, found)), None)


def settings_for(config: PreTrainedConfig, given: Quantization | None) -> Settings | None:
    """The quantization that `from_pretrained` would end up with: a checkpoint's own wins over the one given."""
    stored, settings = stored_settings(config), None if given is None else _as_settings(given)
    if stored and settings:
        if stored["quant_method"] != settings["quant_method"]:
            raise ValueError(
                f"This checkpoint is already quantized with {stored['quant_method']}, so it cannot be quantized "
                f"with {settings['quant_method']}."
            )
        stored = {**stored, **{name: settings[name] for name in _LOADING_SETTINGS if name in settings}}
    settings = stored or settings
    return None if settings is None or settings.get("dequantize") else settings


def weights_by_tensor(model: PreTrainedModel, settings: Settings | None, folder: Path | None) -> dict[int, Weights]:
    """By the `id` of each tensor of a dense model. `folder` has the checkpoint's files, if they are here."""
    if settings is not None and settings["quant_method"] not in METHODS:
        raise UnsupportedModelError(
            f"The planner cannot size weights quantized with {settings['quant_method']!r}. It knows "
            f"{', '.join(METHODS)}. Use device_map='balanced'."
        )
    is_stored = stored_settings(model.config) is not None
    choose = None if settings is None else METHODS[settings["quant_method"]](settings, model, is_stored)
    on_disk = _bytes_by_module(folder) if settings and is_stored and folder else {}
    config, head = model.config.get_text_config(decoder=True), model.get_output_embeddings()
    sizes: dict[int, Weights] = {}
    for name, module in model.named_modules():
        is_stacked = holds_experts(name, module)
        is_matrix = is_stacked or isinstance(module, nn.Linear | nn.Embedding | Conv1D)
        chosen = choose(name, module) if choose and is_matrix else None
        for own, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            size = Weights(tensor.nbytes, tensor.nbytes)
            if chosen is not None and (tensor.ndim == 3 if is_stacked else own == "weight"):
                size = _quantized(tensor, chosen, isinstance(module, Conv1D), on_disk.get(name))
            if is_stacked:
                used = getattr(config, "num_experts_per_tok", None) or 1
                size = size._replace(read=size.read * min(used, len(tensor)) // len(tensor))
            elif isinstance(module, nn.Embedding) and tensor is not getattr(head, "weight", None):
                size = size._replace(read=0)
            sizes.setdefault(id(tensor), size)
    return sizes


def _quantized(tensor: nn.Parameter, chosen: Format, is_transposed: bool, on_disk: int | None) -> Weights:
    """`on_disk` is right where the settings do not tell all, as for modules that a checkpoint left dense."""
    outputs, inputs = tensor.shape[::-1] if is_transposed else tensor.shape[-2:]
    held = math.prod(tensor.shape[:-2]) * chosen.nbytes(outputs, inputs)
    if on_disk is not None:
        held = on_disk or tensor.nbytes
    if chosen.expands:
        return Weights(held, tensor.nbytes, growth=max(0, tensor.nbytes - held))
    return Weights(held, held, scratch=outputs * inputs * tensor.itemsize)


def _bytes_by_module(folder: Path) -> Mapping[str, int]:
    """From the files' headers: the bytes of each quantized matrix with its scales, and 0 for a dense one."""
    config = folder / "config.json"
    if not config.is_file() or b'"quantization_config"' not in config.read_bytes():
        return {}  # The model was quantized while it was loaded.
    sizes, dense = Counter[str](), set[str]()
    for path in folder.glob("model*.safetensors"):
        try:
            with safe_open(path, "pt") as file:
                headers = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged: {error}") from error
        for key, header in headers.items():
            dtype = header.get_dtype()
            module, own = key.split(".weight.", 1) if ".weight." in key else key.rpartition(".")[::2]
            if own == "weight" and dtype in ("F16", "BF16", "F32") and header.get_shape()[-1:] != [1]:
                dense.add(module)
            elif own != "bias" and not module.endswith("experts"):
                bits = int(match[0]) if (match := re.search(r"\d+", dtype)) else 8
                sizes[module] += math.prod(header.get_shape()) * bits // 8
    return {**sizes, **dict.fromkeys(dense, 0)}


def _as_settings(quantization: Quantization) -> Settings:
    if isinstance(quantization, QuantizationConfigMixin):
        # Some classes leave out of `to_dict` how they are to be loaded.
        loading = {name: getattr(quantization, name) for name in _LOADING_SETTINGS if hasattr(quantization, name)}
        quantization = quantization.to_dict() | loading
    settings = NAMED.get(quantization) if isinstance(quantization, str) else quantization
    if not isinstance(settings, Mapping):
        raise ValueError(
            f"quantization_config must be one of transformers' quantization configs, a dict of its settings, "
            f"{' or '.join(map(repr, NAMED))}, not {quantization!r}."
        )
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = "bitsandbytes" if is_bitsandbytes else settings.get("quant_method")
    return {**settings, "quant_method": getattr(method, "value", method)}
