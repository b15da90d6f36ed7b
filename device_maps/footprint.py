"""The memory that a model needs besides its weights, from its config alone, and the chunks that bound it.

A plan's prediction holds for a prompt that is read as this module says: in chunks of `chunk_tokens`, and with masks
of at most `WINDOW_TILE` queries.
"""

from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedConfig
from transformers.cache_utils import get_layer_types_and_kwargs

from device_maps.memory import headroom

# A GPU must compute for longer on a chunk than the link takes to bring it the earlier KV.
_GPU_CHUNK = 4096
_CPU_CHUNK = 1024
# Below this, matrix products lose efficiency.
_EFFICIENT_CHUNK = 256
SMALLEST_CHUNK = 32
# A pipeline of n stages idles for n - 1 chunks.
_CHUNKS_PER_STAGE = 8
WINDOW_TILE = 512
"""Queries per mask, where a sliding window cuts through the keys."""
EXPANDED_TOKENS = 256
"""Latent attention expands as many earlier tokens at a time as the chunk has, but at least these."""
_RECURRENT = ("conv", "linear_attention", "hybrid", "hybrid_sliding")
_NO_KV = ("conv", "linear_attention", "dummy")


class LayerCache(NamedTuple):
    """What one layer caches for one row."""

    token_bytes: int
    window: int | None
    state_bytes: int
    """Recurrent state, which does not grow."""
    expanded_bytes: int
    """Activations for each token that latent attention expands at a time."""
    index_bytes: int = 0
    """Sparse attention's index keys for each token, which stay on the device."""


class _Sizes:
    def __init__(self, config: PreTrainedConfig) -> None:
        self._config = config
        self.hidden = self.get("hidden_size", default=4096)
        self.heads = self.get("num_attention_heads", default=1)
        self.kv_heads = self.get("num_key_value_heads", default=self.heads)
        self.key_width = self.get("head_dim", default=self.hidden // self.heads)
        self.expanded = 0
        """The elements of a latent token's projection, of the keys that are made from it, and of its record."""
        if self.get("kv_lora_rank"):
            rope, rest = self.get("qk_rope_head_dim"), self.get("qk_nope_head_dim")
            self.key_width, self.kv_heads = rest + rope, 0
            self.expanded = self.heads * (3 * rest + 2 * rope + 2 * self.get("v_head_dim"))

    def get(self, *names: str, default: int = 0) -> int:
        values = (getattr(self._config, name, None) for name in names)
        return next((value for value in values if isinstance(value, int) and value > 0), default)


def layer_caches(config: PreTrainedConfig, itemsize: int, kv_dtype: str | None = None) -> list[LayerCache]:
    config = config.get_text_config(decoder=True)
    layers: list[LayerCache] = []
    for kind, options, sizes in zip(
        *get_layer_types_and_kwargs(config), map(_Sizes, config.per_layer_config), strict=False
    ):
        heads, width, expanded = sizes.kv_heads, sizes.key_width + sizes.get("v_head_dim", default=sizes.key_width), 0
        if rank := sizes.get("kv_lora_rank"):
            heads, width, expanded = 1, rank + sizes.get("qk_rope_head_dim"), sizes.expanded
        if kind in _NO_KV:
            heads = expanded = 0
        window = options.get("sliding_window")
        # 8-bit values are padded to whole words, and a key and a value have an fp32 scale each.
        token_bytes = heads * (width + -width % 4 + 8 if kv_dtype == "int8" and not window else width * itemsize)
        has_index = kind == "indexed_attention" and not borrows_selection(config, len(layers))
        state = _state_bytes(sizes, itemsize) if kind in _RECURRENT else 0
        layers.append(
            LayerCache(token_bytes, window, state, expanded * itemsize, has_index * index_bytes(config, itemsize))
        )
    return layers


def index_group_size(config: PreTrainedConfig) -> int:
    """How many tokens have one index key between them in sparse attention."""
    return getattr(config, "index_group_size", None) or 1


def index_bytes(config: PreTrainedConfig, itemsize: int) -> int:
    width = next(filter(None, (getattr(config, name, None) for name in ("index_head_dim", "indexer_head_dim"))), 128)
    return -(-width // index_group_size(config)) * itemsize


def borrows_selection(config: PreTrainedConfig, layer: int) -> bool:
    """Whether a sparse layer has no indexer, and attends to the tokens that an earlier layer selected."""
    kinds = getattr(config, "indexer_types", None) or ()
    return layer < len(kinds) and kinds[layer] == "shared"


def selection_bytes(config: PreTrainedConfig, itemsize: int) -> tuple[int, int]:
    """The activations of sparse attention for each token of the context: for each query, and for the whole chunk.

    An indexer scores every key for every query and head in fp32, and holds two or three such tensors at once.
    """
    config = config.get_text_config(decoder=True)
    if "indexed_attention" not in (getattr(config, "layer_types", None) or ()):
        return 0, 0
    heads = next(filter(None, (getattr(config, name, None) for name in ("index_n_heads", "indexer_n_heads"))), 1)
    size = index_group_size(config)
    scores = 4 * ((3 if size == 1 else 2) * heads + 1) // size
    return max(scores, 3 + 2 * itemsize), index_bytes(config, itemsize) * (itemsize + 4) // itemsize + 24


def activation_bytes(config: PreTrainedConfig, itemsize: int, *, merges: bool = True) -> int:
    """Peak bytes for each token of a chunk inside one layer. Only a first chunk `merges` no partial results."""
    config = config.get_text_config(decoder=True)
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    return max(_activation_bytes(_Sizes(layer), itemsize, merges) for layer in layers)


def window_mask_bytes(window: int, chunk: int, itemsize: int) -> int:
    """A band of booleans, the bias that is made from it, and an aligned copy of that."""
    queries = min(chunk, WINDOW_TILE)
    return queries * max(window, min(chunk, queries + window)) * (1 + 2 * itemsize)


def chunk_tokens(
    rooms: Sequence[tuple[int, int | None]], token_bytes: int, length: int, batch_size: int, *, on_gpu: bool
) -> int:
    """The tokens per row in a chunk of prefill. `rooms` has each stage's free bytes and any budget."""
    wanted = _GPU_CHUNK if on_gpu else max(_CPU_CHUNK // batch_size, _EFFICIENT_CHUNK)
    if len(rooms) > 1:
        wanted = min(wanted, max(length // (_CHUNKS_PER_STAGE * len(rooms)), _EFFICIENT_CHUNK))
    # Half the headroom, since the estimate is rough. A small budget says that memory is to be spared.
    room = min(min(headroom(free) // 2, free if budget is None else budget) for free, budget in rooms)
    return max(min(wanted, room // (token_bytes * batch_size)), SMALLEST_CHUNK)


def _state_bytes(sizes: _Sizes, itemsize: int) -> int:
    kernel = sizes.get("linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel", "conv_L_cache", default=4)
    if heads := sizes.get("linear_num_value_heads"):
        key_width, value_width = sizes.get("linear_key_head_dim"), sizes.get("linear_value_head_dim")
        channels = 2 * sizes.get("linear_num_key_heads") * key_width + heads * value_width
        return channels * kernel * itemsize + heads * key_width * value_width * 4
    state = sizes.get("mamba_d_state", "state_size", "ssm_state_size")
    inner = sizes.get("mamba_d_ssm", default=sizes.get("mamba_expand", "expand", default=1) * sizes.hidden)
    channels = inner + 2 * sizes.get("mamba_n_groups", "n_groups") * state
    return channels * kernel * itemsize + inner * state * 4


def _activation_bytes(sizes: _Sizes, itemsize: int, merges: bool) -> int:
    queries, keys = sizes.heads * sizes.key_width, sizes.kv_heads * sizes.key_width
    feed_forward = sizes.get("intermediate_size", default=4 * sizes.hidden)
    expert = sizes.get("moe_intermediate_size", default=feed_forward) + sizes.hidden
    # Embeddings, the layer's input, the residual and the normed states stay alive throughout.
    stream = (4 * sizes.hidden + 2 * sizes.key_width) * itemsize
    # The gate, the up projection and their product.
    mlp = 3 * max(feed_forward, sizes.get("num_experts_per_tok") * expert) * itemsize
    # Rotating the queries takes three temporaries. Merging holds two layouts of them, packed KV and fp32 results.
    rotation = (4 * queries + 2 * keys) * itemsize
    merging = (3 * queries + 3 * keys) * itemsize + (1 if itemsize >= 4 else 2) * queries * 4
    return stream + max(mlp, rotation, merges * merging + sizes.expanded * itemsize)
