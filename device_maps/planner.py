"""Plans where a model's weights and KV go, and says what would help when they do not fit."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from device_maps.context import takes_yarn
from device_maps.division import Device, Division
from device_maps.errors import BudgetError
from device_maps.formats import Settings
from device_maps.memory import free_bytes, free_on_gpus
from device_maps.parts import Parts, Source, config_of, folder_of, model_without_weights, parts_of
from device_maps.plans import Plan
from device_maps.sizes import DeviceKey, Size, format_size, parse_size, parse_sizes
from device_maps.weights import NAMED, Quantization, settings_for, stored_settings, weights_by_tensor

_NOTES = {
    "fp8": "FP8 weights stay FP8 only on GPUs of compute capability 8.9 or more. Elsewhere transformers doubles them.",
    "mxfp4": "MXFP4 weights stay packed only with the kernels and triton packages. Without them transformers "
    "expands them to bfloat16.",
}
_ANY_DISK = 1 << 60


def plan(
    model_or_name_or_config: Source,
    *,
    tokens: int,
    batch_size: int = 1,
    max_memory: Mapping[DeviceKey, Size] | None = None,
    dtype: torch.dtype | str | None = None,
    quantization_config: Quantization | None = None,
    kv_dtype: str | None = None,
) -> Plan:
    """Plans where a model's weights and KV go. No weights are loaded.

    Args:
        model_or_name_or_config: A transformers model, its name or folder, or its config.
        tokens: The longest sequence, prompt and answer together.
        batch_size: Rows, counting each beam or sample.
        max_memory: The memory to use, like `{0: "8GiB", 1: "24GiB", "cpu": "64GiB"}`. The GPUs need not be this
            machine's. By default, what is free here; without `"cpu"`, the host memory that is free here.
            `"disk"` is the room in an offload folder.
        dtype: Of the weights that are not quantized. By default the checkpoint's.
        quantization_config: As in `from_pretrained`, or its settings as a dict, or `"bnb-4bit"` or `"bnb-8bit"`.
            By default the checkpoint's.
        kv_dtype: `"int8"` for 8-bit KV.

    Raises:
        BudgetError: If the tokens do not fit the memory or the model's context. It says what would fit.
        UnsupportedModelError: If the model or its quantization cannot be sized.
    """
    for name, value in (("tokens", tokens), ("batch_size", batch_size)):
        if type(value) is not int or value < 1:
            raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    if kv_dtype not in (None, "int8"):
        raise ValueError(f"kv_dtype must be None or 'int8', not {kv_dtype!r}.")
    capacities, config = _capacities(max_memory), config_of(model_or_name_or_config)
    settings = settings_for(config, quantization_config)
    source = model_or_name_or_config if isinstance(model_or_name_or_config, PreTrainedModel) else config

    @functools.cache
    def dense(dtype: torch.dtype | None) -> PreTrainedModel:
        return model_without_weights(source, dtype)

    @functools.cache
    def parts(dtype: torch.dtype | None, quantization: str | None) -> Parts:
        chosen = settings if quantization is None else settings_for(config, quantization)
        return parts_of(dense(dtype), weights_by_tensor(dense(dtype), chosen, folder_of(config)))

    def division_for(options: _Options) -> Division:
        room = capacities | ({"disk": _ANY_DISK} if options.adds_disk else {})
        divided = parts(options.dtype, options.quantization)
        return Division(dense(options.dtype), divided, room, batch_size, options.kv_dtype)

    given = _Options(_parse_dtype(dtype), kv_dtype)
    division = division_for(given)
    if (limit := division.context_length) is not None and tokens > limit:
        yarn = f" --yarn {math.ceil(tokens / limit)} extends the context, if the model was made for YaRN."
        advice = _what_fits(division) + (yarn if takes_yarn(config) else "")
        raise BudgetError(f"This model reads at most {limit:,} tokens, not {tokens:,}. {advice}")
    spans = division.divide(tokens)
    if missing := division.missing(spans, tokens):
        lacks = " and ".join(f"{format_size(size)} more of {tier}" for tier, size in missing.items())
        changes = _changes(given, dense(given.dtype), settings, has_disk="disk" in capacities)
        remedies = ", or with ".join(_remedies(given, changes, lambda options: division_for(options).fits(tokens)))
        advice = f"It would fit with {remedies}." if remedies else "It needs more memory than any option saves."
        raise BudgetError(f"{batch_size} x {tokens:,} tokens need about {lacks}. {_what_fits(division)} {advice}")
    method = None if settings is None else settings["quant_method"]
    notes = [*filter(None, (_NOTES.get(method or ""), _growth(division).strip()))]
    return replace(division.plan(spans, tokens), quantization=method, notes=notes)


@dataclass(frozen=True)
class _Options:
    """What a user can change without another machine or another checkpoint."""

    dtype: torch.dtype | None
    kv_dtype: str | None
    quantization: str | None = None
    adds_disk: bool = False


_Change = Callable[[_Options], _Options]


def _changes(
    given: _Options, model: PreTrainedModel, settings: Settings | None, *, has_disk: bool
) -> dict[str, _Change]:
    """By flag, with those that change no answer first."""
    changes: dict[str, _Change] = {}
    if not has_disk:
        changes["--offload-folder FOLDER"] = functools.partial(replace, adds_disk=True)
    if model.dtype == torch.float32:
        changes["--dtype bfloat16"] = functools.partial(replace, dtype=torch.bfloat16)
    if given.kv_dtype is None:
        changes["--kv-dtype int8"] = functools.partial(replace, kv_dtype="int8")
    if stored_settings(model.config) is None:
        names = NAMED if settings is None else ["bnb-4bit"] * bool(settings.get("load_in_8bit"))
        changes |= {f"--quantization {name}": functools.partial(replace, quantization=name) for name in names}
    return changes


def _remedies(given: _Options, changes: dict[str, _Change], fits: Callable[[_Options], bool]) -> Iterator[str]:
    """The sets of flags that fit, and that hold no flag that is not needed."""
    found: list[set[str]] = []
    for count in range(1, len(changes) + 1):
        for flags in itertools.combinations(changes, count):
            is_new = len({flag.split()[0] for flag in flags}) == count and not any(less < set(flags) for less in found)
            if is_new and fits(functools.reduce(lambda options, flag: changes[flag](options), flags, given)):
                found.append(set(flags))
                yield " ".join(flags)


def _what_fits(division: Division) -> str:
    if fitting := division.longest(division.divide(1)):
        return f"Up to {fitting:,} tokens would fit."
    return f"No length fits beside {format_size(division.weights.held)} of weights.{_growth(division)}"


def _growth(division: Division) -> str:
    size = format_size(division.weights.growth)
    return f" The first forward pass dequantizes the weights for good, which adds {size}." * bool(
        division.weights.growth
    )


def _capacities(max_memory: Mapping[DeviceKey, Size] | None) -> dict[Device, int]:
    if max_memory is None:
        max_memory = free_on_gpus()
    capacities: dict[Device, int] = {"cpu": free_bytes(torch.device("cpu"))}
    for device, size in parse_sizes({key: size for key, size in max_memory.items() if key != "disk"}).items():
        capacities["cpu" if device.type == "cpu" else device.index] = size
    return capacities | ({"disk": parse_size(max_memory["disk"])} if "disk" in max_memory else {})


def _parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    parsed = None if dtype == "auto" else getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if parsed is not None and not (isinstance(parsed, torch.dtype) and parsed.is_floating_point):
        raise ValueError(f"dtype must be a floating-point type such as 'bfloat16', not {dtype!r}.")
    return parsed
