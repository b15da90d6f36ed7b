"""How many tokens of a prompt go through the model at once."""

import torch
from transformers import PreTrainedModel

from device_maps.footprint import activation_bytes, chunk_tokens
from device_maps.memory import free_bytes
from device_maps.resolver import execution_devices
from kvoffload.adapter.cache import BlockCache

# Families with state besides plain KV that is right when several tokens follow a filled cache. Others, such as
# Mamba and Jamba, are not. The model sweep checks every entry.
_CHUNKS_ITS_STATE = frozenset([])


def can_continue(model: PreTrainedModel, cache: BlockCache) -> bool:
    """Whether several tokens after a filled cache give what one pass over all of them does."""
    config = model.config.get_text_config(decoder=True)
    if not getattr(config, "is_causal", True):
        return False
    return cache._has_only_blocks() or config.model_type in _CHUNKS_ITS_STATE


def chunk_size(model: PreTrainedModel, cache: BlockCache, batch_size: int, length: int) -> int:
    """As many tokens as keep the activations within the memory that the cache leaves, and within its budget."""
    devices = dict.fromkeys(execution_devices(model.get_decoder())) or [torch.device("cpu")]
    limits = cache._tiers.ledger.limits
    rooms = [(free_bytes(device), limits.given(device) if limits else None) for device in devices]
    on_gpu = any(device.type != "cpu" for device in devices)
    token_bytes = activation_bytes(model.config, model.dtype.itemsize)
    return chunk_tokens(rooms, token_bytes, length, batch_size, on_gpu=on_gpu)
