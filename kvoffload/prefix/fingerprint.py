"""Digests of what a model's KV depends on besides its inputs.

No list of things to hash is complete, so reuse is also checked by behaviour; see `probe`. These digests cover what
that check cannot see: weights that its few tokens do not touch, and changes that are lost in rounding.
"""

import functools
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from device_maps import compat

# Settings that say how a model was stored or is called, and change no key or value.
_INCIDENTAL = frozenset(
    """
    architectures bos_token_id decoder_start_token_id distributed_config dtype eos_token_id id2label label2id
    output_attentions output_hidden_states pad_token_id return_dict transformers_version use_cache
    """.split()  # noqa: SIM905
)
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
_SUMS_PER_TENSOR = 1024
# Each call reads at most this much of an embedding table, and of the weights of a layer's experts.
_TABLE_BYTES = 64 << 20
_EXPERT_BYTES = 64 << 10


class Context(NamedTuple):
    """The model at the time when some KV was computed. KV is reused only under an equal context."""

    weights: str
    """Changes with the weights without reading them all, and means nothing to another process."""
    settings: str
    """The config, the adapters, RoPE and autocast. It is the same in every process."""
    regime: str | None
    """Which RoPE frequencies applied, where those vary. `None` is KV that no later call can reproduce."""


UNREPEATABLE = Context("", "", None)


@torch.no_grad()
def context_of(model: PreTrainedModel, regime: str | None) -> Context:
    """Reads no offloaded weight, and of the others only adapters, embeddings and a sample of each matrix."""
    settings: list[Any] = [_settings(model.config.to_dict())]
    settings += [torch.is_autocast_enabled(kind) and str(torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    adapters, head = tuple(vars(model).get("peft_config", ())), model.get_output_embeddings()
    setting_sums: dict[str, Tensor] = {}
    writes: list[object] = [model.dtype]
    samples: dict[str, Tensor] = {}
    diagonals: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for prefix, module in model.named_modules():
        if hasattr(type(module), "adapter_layer_names"):
            settings.append([prefix, *(getattr(module, field, None) for field in _ADAPTER_STATE)])
        for name, buffer in (buffers := compat.own_buffers(module)).items():
            if name.endswith("inv_freq") and buffer is not None and not has_varying_rope(module):
                # Rounded, because machines differ in the last bits of a power.
                setting_sums[f"{prefix}.{name}"] = _block_sums(buffer.bfloat16())
        if module is head or not (buffers or compat.own_parameters(module)):
            continue
        for name, weight in _own_weights(prefix, module):
            if weight.is_meta:
                continue
            if adapters and _is_adapter(adapters, name):
                setting_sums[name] = _block_sums(weight)
            elif isinstance(module, nn.Embedding):
                samples[name] = _row_sample(weight, _TABLE_BYTES)
            elif "expert" in name:
                samples[name] = _row_sample(weight, _EXPERT_BYTES)
            elif type(weight) is nn.Parameter and weight.is_floating_point() and weight.is_contiguous():
                # An element of every row and every column, since an edit through `.data` leaves no other trace.
                diagonals[weight.device, weight.dtype].append(weight.as_strided(*_diagonal(weight.shape)))
            writes.append((name, weight.is_inference() or compat.times_written(weight)))
    samples |= {str(kind): _ordered_sums(torch.cat(parts)) for kind, parts in diagonals.items()}
    weights = _digest(str(writes), {"": torch.cat([sums.cpu() for sums in samples.values()])} if samples else {})
    return Context(weights, _digest(json.dumps(settings, sort_keys=True, default=str), setting_sums), regime)


def weights_digest(model: PreTrainedModel, version: int) -> str:
    """Tells apart architectures, dtypes and fine-tunes, on any device, as files of a format `version` do.

    It reads every weight once, at memory speed.
    """
    _repack(model)
    adapters, head = tuple(vars(model).get("peft_config", ())), model.get_output_embeddings()
    sums_of = _block_sums if version == 1 else _ordered_sums
    sums = {}
    for prefix, module in model.named_modules():
        # No KV depends on the head, and whether it is tied depends on the device map.
        for name, weight in _own_weights(prefix, module) if module is not head else ():
            if not _is_adapter(adapters, name):
                is_offloaded = weight.is_meta
                weight = compat.accelerate_hook(module).weights_map[name.rpartition(".")[2]] if is_offloaded else weight
                sums[name] = sums_of(weight)
                if version > 1:
                    sums |= {f"{name}.{key}": sums_of(scales) for key, scales in _scales(weight)}
    return _digest(model.config.model_type, sums)


def tensor_digest(tensor: Tensor) -> str:
    return _digest("", {"": _ordered_sums(tensor)})


def has_varying_rope(module: nn.Module) -> bool:
    """Whether `module` makes rotary embeddings whose frequencies depend on the length of the sequence."""
    if not (kinds := module.__dict__.get("rope_type")):
        return False
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
    return "RotaryEmbedding" in type(module).__name__ and any("dynamic" in k or k == "longrope" for k in kinds)


def _repack(model: PreTrainedModel) -> None:
    """Some quantized layers rearrange their weights in their first call, so each is called before it is read."""
    for module in model.modules():
        weight, width = compat.own_parameters(module).get("weight"), getattr(module, "in_features", None)
        if width and weight is not None and not weight.is_meta and _scales(weight):
            with torch.no_grad(), suppress(RuntimeError):  # On a device where it cannot run, it has not either.
                module(torch.zeros((1, 1, width), dtype=model.dtype, device=weight.device))


def _scales(weight: Tensor) -> list[tuple[str, Tensor]]:
    """The tensors that bitsandbytes keeps on a quantized weight, where `parameters` does not find them."""
    state = getattr(weight, "quant_state", None)
    found = {"SCB": getattr(weight, "SCB", None), **(vars(state) if state is not None else {})}
    found |= {f"nested.{key}": value for key, value in getattr(found.get("state2"), "__dict__", {}).items()}
    return [(key, value) for key, value in found.items() if isinstance(value, Tensor)]


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    return {
        str(key): _settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _INCIDENTAL and not str(key).startswith("_")
    }


def _is_adapter(adapters: tuple[str, ...], name: str) -> bool:
    return any(f".{adapter}." in f"{name}." for adapter in adapters)


def _own_weights(prefix: str, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Quantized weights are often buffers. The names are those without an adapter around the module."""
    for members in (compat.own_parameters(module), compat.own_buffers(module)):
        for name, weight in members.items():
            if weight is not None and name not in compat.unsaved_buffers(module):
                yield f"{prefix}.{name}".replace(".base_layer.", "."), weight


def _on_words(summarize: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """`summarize` of the tensor's bytes as 64-bit integers, whose sums do not depend on the order of additions."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # A tensor-parallel shard.
        tensor = tensor.to_local()
    if hasattr(tensor, "dequantize") and hasattr(tensor, "__tensor_flatten__"):
        return torch.cat([_on_words(summarize, getattr(tensor, part)) for part in tensor.__tensor_flatten__()[0]])
    data = tensor.reshape(-1).view(torch.uint8)
    if data.numel() % 8 or data.storage_offset() % 8:
        data = torch.nn.functional.pad(data, (0, -data.numel() % 8)).clone()
    return summarize(data.view(torch.int64))


def _blocks(words: Tensor) -> Tensor:
    return words.view(math.gcd(words.numel(), _SUMS_PER_TENSOR), -1 if words.numel() else 0)


def _block_sums(tensor: Tensor) -> Tensor:
    return _on_words(lambda words: _blocks(words).sum(dim=1), tensor)


def _ordered_sums(tensor: Tensor) -> Tensor:
    """The sums of a grid's rows and of its columns: a word cannot move without changing one or the other."""

    def summarize(words: Tensor) -> Tensor:
        whole = words.numel() - words.numel() % _SUMS_PER_TENSOR
        grid = words[:whole].view(-1, _SUMS_PER_TENSOR)
        return torch.cat((grid.sum(dim=1), grid.sum(dim=0) if whole else words[:0], words[whole:]))

    return _on_words(summarize, tensor)


def _row_sample(tensor: Tensor, max_bytes: int) -> Tensor:
    """For each token or expert, the sum of its first words: of all of them, if the tensor is small."""

    def summarize(words: Tensor) -> Tensor:
        num_rows = math.gcd(words.numel(), len(tensor) if tensor.ndim else 1) or 1
        rows = words.view(num_rows, -1 if words.numel() else 0)
        return rows[:, : max(1, max_bytes // (8 * num_rows))].sum(dim=1)

    return _on_words(summarize, tensor)


@functools.cache
def _diagonal(shape: torch.Size) -> tuple[tuple[int], tuple[int]]:
    """The size and the stride of a view that wraps around a dense matrix until it has met every row and column."""
    size, step = shape.numel(), 1
    if len(shape) > 1 and size:
        step = next(step for step in range(min(shape[-1], size // shape[-1]), 0, -1) if math.gcd(step, shape[-1]) == 1)
    return (-(-size // step),), (step,)


def _digest(text: str, sums: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(sums):
        digest.update(name.encode())
        digest.update(sums[name].cpu().numpy().tobytes())
    return digest.hexdigest()
