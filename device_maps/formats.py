"""What each quantization method stores for a matrix, and which matrices it quantizes.

Everything is read from the method's settings as config.json has them, so its package need not be installed.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION, HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from device_maps import compat
from device_maps.errors import UnsupportedModelError

Settings = Mapping[str, Any]
"""A `quantization_config` as JSON."""
_ALL = 1 << 40
"""The side of a block that spans the whole matrix."""


class Format(NamedTuple):
    """Values of `bits` each, and `block_bytes` of scales and zero points for each block of (outputs, inputs)."""

    bits: int
    block: tuple[int, int]
    block_bytes: float
    input_bytes: int = 0
    """For each input, such as the index of its group."""
    table_bytes: int = 0
    expands: bool = False
    """Whether the first forward pass replaces the matrix with a dense one."""

    def nbytes(self, outputs: int, inputs: int) -> int:
        blocks = math.ceil(outputs / self.block[0]) * math.ceil(inputs / self.block[1])
        extra = blocks * self.block_bytes + inputs * self.input_bytes + self.table_bytes
        return math.ceil(outputs * inputs * self.bits / 8 + extra)


Choice = Callable[[str, nn.Module], Format | None]
"""From a module and its name to the format of its matrices, or `None` if they stay dense."""


def holds_experts(name: str, module: nn.Module) -> bool:
    """Whether `module` stacks the matrices of a mixture of experts in tensors of three axes."""
    return name.endswith("experts") and any(weight.ndim == 3 for weight in module.parameters(recurse=False))


def _is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or isinstance(module, Conv1D)


def _converts(model: PreTrainedModel, skipped: list[str] | None, *, skips_head: bool = False) -> Callable[[str], bool]:
    """transformers' own rule for the modules that stay dense. A list of the user's replaces the default one."""
    kept = HfQuantizer.get_modules_to_not_convert(model, skipped, compat.kept_in_fp32(model), skips_head)
    # Some checkpoints list thousands of full names, and matching each as a pattern would take minutes.
    names = set(kept) & {name for name, module in model.named_modules() if not any(module.children())}
    patterns = list(set(kept) - names)
    return lambda name: name not in names and should_convert_module(name, patterns)


def _group(size: int | None) -> tuple[int, int]:
    return 1, size if size and size > 0 else _ALL


def _bitsandbytes(settings: Settings, model: PreTrainedModel, is_stored: bool) -> Choice:
    if settings.get("load_in_8bit"):
        chosen = None if settings.get("llm_int8_has_fp16_weight") else Format(8, (1, _ALL), 4)
    elif settings.get("bnb_4bit_use_double_quant"):
        chosen = Format(4, (1, 64), 1 + 4 / 256, table_bytes=4 * (16 + 256))
    else:
        chosen = Format(4, (1, 64), 4, table_bytes=4 * 16)
    converts = _converts(model, settings.get("llm_int8_skip_modules"))

    def choose(name: str, module: nn.Module) -> Format | None:
        # Stacked experts stay dense, but for those that transformers splits up to load a quantized checkpoint.
        patch: dict[str, Any] = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__, {})
        is_split = is_stored and "bitsandbytes" in patch.get("quantization_methods", ())
        return chosen if (_is_linear(module) or is_split) and converts(name) else None

    return choose


def _awq(settings: Settings, model: PreTrainedModel, is_stored: bool) -> Choice:
    bits = settings.get("bits", 4)
    chosen = Format(bits, _group(settings.get("group_size", 128)), 2 + bits / 8)
    converts = _converts(model, settings.get("modules_to_not_convert"), skips_head=True)
    return lambda name, module: chosen if not isinstance(module, nn.Embedding) and converts(name) else None


def _gptq(settings: Settings, model: PreTrainedModel, is_stored: bool) -> Choice:
    converts = _converts(model, None)
    listed = tuple(name for names in settings.get("modules_in_block_to_quantize") or () for name in names)

    def choose(name: str, module: nn.Module) -> Format | None:
        is_chosen = re.search(r"\.\d+\.", name) and converts(name) and name.endswith(listed or "")
        if isinstance(module, nn.Embedding) or not (is_chosen or (name == "lm_head" and settings.get("lm_head"))):
            return None
        own = settings
        for pattern, changes in (settings.get("dynamic") or {}).items():
            if re.match(pattern.removeprefix("-:").removeprefix("+:"), name):
                if pattern.startswith("-:"):
                    return None
                own = {**settings, **changes}
                break
        return Format(own["bits"], _group(own.get("group_size", 128)), 2 + own["bits"] / 8, input_bytes=4)

    return choose


def _fp8(settings: Settings, model: PreTrainedModel, is_stored: bool) -> Choice:
    scale_bytes = 1 if settings.get("scale_fmt") == "ue8m0" else 4
    outputs, inputs = settings.get("weight_block_size", (128, 128)) or (_ALL, _ALL)
    linear = Format(8, (1, _ALL) if settings["quant_method"] == "fbgemm_fp8" else (outputs, inputs), scale_bytes)
    experts = Format(4, (1, 32), scale_bytes) if settings.get("expert_dtype") == "fp4" else linear
    converts = _converts(model, settings.get("modules_to_not_convert", settings.get("ignored_layers")))
    tables = tuple(settings.get("modules_to_convert") or ())

    def choose(name: str, module: nn.Module) -> Format | None:
        if not converts(name) or (isinstance(module, nn.Embedding) and not name.endswith(tables)):
            return None
        return experts if holds_experts(name, module) else linear

    return choose


def _mxfp4(settings: Settings, model: PreTrainedModel, is_stored: bool) -> Choice:
    converts = _converts(model, settings.get("modules_to_not_convert"))
    return lambda name, module: Format(4, (1, 32), 1) if holds_experts(name, module) and converts(name) else None


def _compressed_tensors(settings: Settings, model: PreTrainedModel, is_stored: bool) -> Choice:
    settings = {**settings, **settings.get("quantization_config", {})}
    groups = [group for group in (settings.get("config_groups") or {}).values() if _weights_of(group)]
    is_packed = settings.get("format") != "dense"

    def choose(name: str, module: nn.Module) -> Format | None:
        # A checkpoint has stacked experts as one Linear each.
        is_stacked = holds_experts(name, module)
        name, kind = (f"{name}.0.down_proj", "Linear") if is_stacked else (name, type(module).__name__)

        def is_named(targets: list[str]) -> bool:
            return any(re.match(t[3:], name) if t.startswith("re:") else t in (name, kind) for t in targets)

        group = next((group for group in groups if is_named(group["targets"])), None)
        if group is None or not is_packed or is_named(settings.get("ignore") or []):
            return None
        weights = group["weights"]
        bits, is_float = weights.get("num_bits", 8), weights.get("type") == "float"
        block = weights.get("block_structure") or _group(weights.get("group_size"))
        if weights.get("strategy") == "tensor":
            block = _ALL, _ALL
        scale_bytes = 1 if is_float and bits == 4 else model.dtype.itemsize
        zero_bytes = 0 if weights.get("symmetric", True) else bits / 8
        has_kernel = bool(settings.get("use_optimized_inference")) and is_float and bits == 8 and not is_stacked
        return Format(bits, (block[0], block[1]), scale_bytes + zero_bytes, expands=not has_kernel)

    return choose


def _weights_of(group: Settings | list[str]) -> Settings | None:
    if isinstance(group, list):
        raise UnsupportedModelError("The planner cannot size compressed-tensors groups that only name a preset.")
    return group.get("weights")


def _torchao(settings: Settings, model: PreTrainedModel, is_stored: bool) -> Choice:
    recipe = settings["quant_type"]["default"]
    recipes = (
        recipe["_data"].get("fqn_to_config") or recipe["_data"].get("module_fqn_to_config") or {"_default": recipe}
    )
    formats = {key: recipe and _torchao_format(recipe, model.dtype.itemsize) for key, recipe in recipes.items()}
    converts = _converts(model, settings.get("modules_to_not_convert"))
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    has_tables = settings.get("include_input_output_embeddings")

    def choose(name: str, module: nn.Module) -> Format | None:
        if not (converts(name) or (has_tables and module in tables)):
            return None
        names = (name, *(f"{name}.{own}" for own, _ in module.named_parameters(recurse=False)))
        for key, chosen in formats.items():
            if key in names or (key.startswith("re:") and any(re.fullmatch(key[3:], name) for name in names)):
                return chosen
        is_default = isinstance(module, nn.Linear) or (has_tables and isinstance(module, nn.Embedding))
        return formats.get("_default") if is_default else None

    return choose


def _torchao_format(recipe: Settings, itemsize: int) -> Format:
    kind, data = recipe["_type"], recipe["_data"]
    grain = data.get("weight_granularity") or data.get("granularity") or {"_type": "PerRow", "_data": {}}
    grain = grain[-1] if isinstance(grain, list) else grain  # The activations' comes first.
    block = grain["_data"].get("block_size") or _group(data.get("group_size") or grain["_data"].get("group_size"))
    block = (_ALL, _ALL) if grain["_type"] == "PerTensor" else (block[0], block[1])
    if kind == "Int4WeightOnlyConfig":
        return Format(4, block, 2 * itemsize)
    if kind in ("Float8WeightOnlyConfig", "Float8DynamicActivationFloat8WeightConfig"):
        return Format(8, block, 4)
    if kind in ("Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"):
        return Format(8, block, itemsize + 1)
    if data.get("intx_packing_format", {}).get("_data") == "UNPACKED_TO_INT8":  # A byte each, however few the bits.
        return Format(8, block, itemsize + 1)
    raise UnsupportedModelError(f"The planner cannot size torchao's {kind}. Use device_map='balanced'.")


METHODS: dict[str, Callable[[Settings, PreTrainedModel, bool], Choice]] = {
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
    "mxfp8": _fp8,
    "torchao": _torchao,
}
"""By `quant_method`. Each takes the settings, the dense model, and whether the checkpoint is stored quantized."""
