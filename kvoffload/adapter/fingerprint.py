"""Digests of what a model's KV depends on besides its inputs. They are the same on every device."""

import hashlib
import json
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

# Settings that say how a model was stored or is called, and change no key or value.
_INCIDENTAL = [
    "architectures",
    "bos_token_id",
    "decoder_start_token_id",
    "distributed_config",
    "dtype",
    "eos_token_id",
    "id2label",
    "label2id",
    "output_attentions",
    "output_hidden_states",
    "pad_token_id",
    "return_dict",
    "transformers_version",
    "use_cache",
]
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
_SUMS_PER_TENSOR = 1024


def model_fingerprint(model: PreTrainedModel) -> str:
    """Tells apart architectures, dtypes and fine-tunes. It reads every weight once, at memory speed."""
    digest = hashlib.sha256(model.config.model_type.encode())
    sums = {name: _checksums(weight) for name, weight in _weights(model) if not _is_adapter(model, name)}
    _add_sums(digest, sums)
    return digest.hexdigest()


def state_fingerprint(model: PreTrainedModel) -> str:
    """Covers what can change between calls to one model: its settings, adapters, RoPE and autocast."""
    settings: list[Any] = [_settings(model.config.to_dict())]
    settings += [torch.is_autocast_enabled(kind) and str(torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    sums = {name: _checksums(weight) for name, weight in _weights(model) if _is_adapter(model, name)}
    for name, module in model.named_modules():
        if hasattr(type(module), "adapter_layer_names"):
            settings.append([name, *(getattr(module, field, None) for field in _ADAPTER_STATE)])
        elif not has_varying_rope(module):
            # Rounded, because machines differ in the last bits of a power.
            frequencies = {key: value for key, value in module._buffers.items() if key.endswith("inv_freq")}
            sums |= {f"{name}.{key}": _checksums(value.bfloat16()) for key, value in frequencies.items()}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    _add_sums(digest, sums)
    return digest.hexdigest()


def has_varying_rope(module: nn.Module) -> bool:
    """Whether `module` makes rotary embeddings whose frequencies depend on the length of the sequence."""
    if not (kinds := module.__dict__.get("rope_type")):
        return False
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
    return "RotaryEmbedding" in type(module).__name__ and any("dynamic" in k or k == "longrope" for k in kinds)


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    return {
        str(key): _settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _INCIDENTAL and not str(key).startswith("_")
    }


def _is_adapter(model: PreTrainedModel, name: str) -> bool:
    return "peft_config" in vars(model) and any(f".{adapter}." in f"{name}." for adapter in model.peft_config)


def _weights(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    head = model.get_output_embeddings()  # No KV depends on it, and whether it is tied depends on the device map.
    for prefix, module in model.named_modules():
        # Quantized weights are often buffers.
        buffers = [
            pair for pair in module.named_buffers(recurse=False) if pair[0] not in module._non_persistent_buffers_set
        ]
        for name, weight in (*module.named_parameters(recurse=False), *buffers) if module is not head else ():
            if weight.is_meta:
                weight = module._hf_hook.weights_map[name]
            yield f"{prefix}.{name}".replace(".base_layer.", "."), weight


def _checksums(tensor: Tensor) -> Tensor:
    """Integer sums, which unlike float sums do not depend on the order of additions."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # A tensor-parallel shard.
        tensor = tensor.to_local()
    if hasattr(tensor, "dequantize") and hasattr(tensor, "__tensor_flatten__"):
        return torch.cat([_checksums(getattr(tensor, part)) for part in tensor.__tensor_flatten__()[0]])
    data = tensor.reshape(-1).view(torch.uint8)
    if data.numel() % 8 or data.storage_offset() % 8:
        data = torch.nn.functional.pad(data, (0, -data.numel() % 8)).clone()
    words = data.view(torch.int64)
    return words.view(math.gcd(words.numel(), _SUMS_PER_TENSOR), -1 if words.numel() else 0).sum(dim=1)


def _add_sums(digest: Any, sums: dict[str, Tensor]) -> None:
    for name in sorted(sums):
        digest.update(name.encode())
        digest.update(sums[name].cpu().numpy().tobytes())
