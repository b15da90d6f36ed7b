"""An estimate of the memory that a forward pass needs besides weights and KV."""

from transformers import PreTrainedConfig

# A GPU must compute for longer on a chunk than the link takes to bring it the earlier KV.
_GPU_CHUNK = 4096
_CPU_CHUNK = 1024
# Below this, matrix products lose efficiency.
_EFFICIENT_CHUNK = 256
_SMALLEST_CHUNK = 32
# A pipeline of n stages idles for n - 1 chunks.
_CHUNKS_PER_STAGE = 8


def activation_bytes(config: PreTrainedConfig, itemsize: int) -> int:
    """Peak bytes per token inside one decoder layer, whose weights have `itemsize` bytes an element."""
    return max(
        _layer_bytes(layer, itemsize) for layer in config.get_text_config(decoder=True).per_layer_config
    )


def _layer_bytes(config: PreTrainedConfig, itemsize: int) -> int:
    def size(name: str, default: int) -> int:
        value = getattr(config, name, None)
        return value if isinstance(value, int) else default

    hidden = size("hidden_size", 4096)
    heads = size("num_attention_heads", 1)
    head_width = size("head_dim", hidden // heads)
    queries, keys = heads * head_width, size("num_key_value_heads", heads) * head_width
    feed_forward = size("intermediate_size", 4 * hidden)
    experts = size("num_experts_per_tok", 0) * (size("moe_intermediate_size", feed_forward) + hidden)

    # Embeddings, the layer's input, the residual and the normed states stay alive throughout.
    stream = (4 * hidden + 2 * head_width) * itemsize
    # The gate, the up projection and their product.
    mlp = 3 * max(feed_forward, experts) * itemsize
    # Queries in two layouts and a partial result; KV plain and packed; two fp32 results being merged.
    attention = (3 * queries + 4 * keys) * itemsize + 2 * queries * 4
    return stream + max(mlp, attention)


def chunk_tokens(fitting: int, length: int, batch_size: int, *, num_stages: int, on_gpu: bool) -> int:
    """The tokens per row in a chunk of prefill, where the activations of `fitting` tokens fit."""
    wanted = _GPU_CHUNK if on_gpu else max(_CPU_CHUNK // batch_size, _EFFICIENT_CHUNK)
    if num_stages > 1:
        wanted = min(wanted, max(length // (_CHUNKS_PER_STAGE * num_stages), _EFFICIENT_CHUNK))
    return max(min(wanted, fitting), _SMALLEST_CHUNK)
