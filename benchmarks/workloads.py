"""The models, prompts and caches that the benchmarks share."""

import functools
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, DynamicCache, LlamaConfig, StaticCache

from kvoffload import OffloadedCache

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "vocab_size": 128_256}

Row = dict[str, Any]
MakeCache = Callable[[Any, int], Any]
"""From a model and a capacity."""

PEERS: dict[str, MakeCache] = {
    "DynamicCache": lambda model, capacity: DynamicCache(config=model.config),
    "StaticCache": lambda model, capacity: StaticCache(model.config, capacity),
}
OFFLOADING_PEERS: dict[str, MakeCache] = {
    "offloaded": lambda model, capacity: DynamicCache(config=model.config, offloading=True),
    "offloaded_static": lambda model, capacity: StaticCache(model.config, capacity, offloading=True),
}
# While the KV fits, `ResidentCache` runs the same code.
OURS: dict[str, MakeCache] = {"OffloadedCache": lambda model, capacity: OffloadedCache(model)}
LOGITS = {"output_logits": True, "return_dict_in_generate": True}
SHAPES = [
    (dtype, group, width)
    for dtype in ("bfloat16", "float16", "float32")
    for group, width in [(1, 256), (4, 80), (7, 128), (8, 64)]
]


@functools.lru_cache(maxsize=1)
def smollm2(dtype: torch.dtype = torch.bfloat16) -> Any:
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype)
    model.generation_config.eos_token_id = None  # Every contender must take the same number of steps.
    return model


def llama(
    *,
    group: int = 4,
    width: int = 128,
    kv_heads: int = 8,
    dtype: torch.dtype = torch.bfloat16,
    device: str = "cpu",
    **sizes: int,
) -> Any:
    """Random weights. By default Llama-3.1-8B's attention in four thin layers, so that KV reads dominate."""
    thin = {
        "hidden_size": 256 - 256 % (group * kv_heads),
        "intermediate_size": 512,
        "num_hidden_layers": 4,
        "vocab_size": 1024,
    }
    shape = {"num_attention_heads": group * kv_heads, "num_key_value_heads": kv_heads, "head_dim": width}
    config = LlamaConfig(**(thin | sizes), **shape, max_position_embeddings=1 << 20, eos_token_id=None, pad_token_id=0)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def prompt(model: Any, tokens: int, batch_size: int = 1, seed: int = 0) -> dict[str, Tensor]:
    """Random tokens. Rows after the first have ragged left padding, of up to a quarter of the length."""
    ids = torch.randint(3, model.config.vocab_size, (batch_size, tokens), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(tokens) >= torch.arange(batch_size)[:, None] * tokens // (4 * batch_size)
    return {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}


def real_text(tokens: int) -> Tensor:
    """The start of the Python language reference, which comes with every Python, in SmolLM2's tokens."""
    text = " ".join("\n".join(topics.values())[: 12 * tokens].split())
    return AutoTokenizer.from_pretrained(SMOLLM2)(text, return_tensors="pt", verbose=False).input_ids[:, :tokens]


def fill(cache: Any, model: Any, tokens: int, batch_size: int = 1) -> Any:
    """Gives `cache` the KV of a short prompt over and over, which is much faster than a long prefill."""
    for index, layer in enumerate(_short_prefill(model).layers):
        repeats = (batch_size, 1, -(-tokens // layer.keys.shape[2]), 1)
        cache.update(*(states.repeat(repeats)[:, :, :tokens] for states in (layer.keys, layer.values)), index)
    return cache


def _short_prefill(model: Any) -> DynamicCache:
    return model(**prompt(model, 251), logits_to_keep=1).cache


def compile_config(**options: Any) -> CompileConfig:
    config = CompileConfig(fullgraph=True, **options)
    config._compile_all_devices = True  # transformers otherwise compiles only on accelerators.
    return config


def disagreement(actual: Tensor, expected: Tensor, limit: float = 0.1) -> float:
    """The relative error of logits. Half-precision kernels differ by about 0.01, and a wrong cache by about 1."""
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not error < limit:
        raise AssertionError(f"The contenders' logits differ by {error:.2g}")
    return error
