"""Decoding with latent and sparse attention beside `DynamicCache`, in the attention shapes of real families."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.decoding import Decoder, compare
from benchmarks.timing import speedup
from benchmarks.workloads import OURS, PEERS, MakeCache, Row, fill, prompt
from kvoffload import OffloadedCache

_STEPS = 8
_THIN = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "vocab_size": 1024,
    "max_position_embeddings": 1 << 20,
    "eos_token_id": None,
    "pad_token_id": 0,
}


def thin(family: str, **changes: Any) -> Any:
    """Random bf16 weights, with the family's own attention in two thin layers."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **_THIN, **changes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


_latent_model = partial(thin, "glm4_moe_lite", mlp_layer_types=["dense"] * 2)
_sparse_model = partial(thin, "qwen4_text", layer_types=["indexed_attention"] * 2, hc_lowrank=32)


def _in_generate(model: Any, tokens: int, make: MakeCache) -> Decoder:
    return Decoder(model, partial(make, model, 0), tokens, 1, _STEPS)


class _Filled(Decoder):
    """Goes on from call to call, since the state of grouped index keys cannot be cropped unless it is recorded."""

    def __init__(self, model: Any, tokens: int, make: MakeCache) -> None:
        super().__init__(model, partial(make, model, 0), tokens, 1, _STEPS)
        self._model, self._token = model, prompt(model, 1)["input_ids"]
        self._fill = lambda: _with_index_keys(fill(make(model, 0), model, tokens), model, tokens)

    def __call__(self) -> None:
        logits = [self._model(self._token, cache=self.cache).logits for _ in range(self._steps)]
        self.logits = logits[0] if self.logits is None else self.logits


def _with_index_keys(cache: Any, model: Any, tokens: int) -> Any:
    config, counts = model.config, torch.arange(tokens + 1, device=model.device)[None]
    size, generator = config.index_group_size, torch.Generator().manual_seed(0)
    for layer in range(config.num_hidden_layers):
        keys = torch.randn(1, tokens // size, config.indexer_head_dim, generator=generator).bfloat16()
        cache.update_compressed_states(keys.to(model.device), layer, counts, tokens, size)
    return cache


def _measure(decoder: Callable[[MakeCache], Decoder], tokens: int, repeats: int) -> Row:
    makers = {"DynamicCache": PEERS["DynamicCache"]} | OURS
    row = compare({name: decoder(make) for name, make in makers.items()}, _STEPS, repeats)
    return {"tokens": tokens, **row, "speedup": speedup(row, "OffloadedCache", "DynamicCache")}


def latent() -> Iterator[Row]:
    """Decoding glm4_moe_lite's attention shape in two thin layers, bf16, ms a token"""
    model = _latent_model()
    for tokens, repeats in [(64, 21), (1024, 5), (16_384, 2)]:
        yield _measure(partial(_in_generate, model, tokens), tokens, repeats)


def sparse() -> Iterator[Row]:
    """Decoding qwen4's attention shape in two thin layers, bf16, ms a token"""
    model = _sparse_model()
    for tokens, repeats in [(64, 21), (4096, 5), (65_536, 3)]:
        yield _measure(partial(_Filled, model, tokens), tokens, repeats)


def on_a_simulated_gpu() -> Iterator[Row]:
    """Memory and traffic on the tests' simulated GPU, at the same shapes. Nothing here is a measurement of a GPU"""
    from tests.simulator import Machine

    for tokens in (3072, 30_720):
        with Machine(num_gpus=1, compute=False):
            model = _latent_model().cuda()
            ids, weights = prompt(model, 1026)["input_ids"], torch.cuda.memory_allocated()
            cache = fill(OffloadedCache(model, budget="4MiB"), model, tokens - 1026)
            torch.cuda.reset_peak_memory_stats()
            for step in ids.split([1024, 1, 1], dim=1):  # The prompt's last chunk, and decoding.
                model(step, cache=cache, logits_to_keep=1)
            peak = (torch.cuda.max_memory_allocated() - weights) / 2**20
        yield {"family": "glm4_moe_lite", "tokens": tokens, "budget MiB": 4, "peak MiB beside weights": peak}
    for tokens in (16_384, 163_840):
        with Machine(num_gpus=1):
            # Room for the index keys, and little else. What is spare would hold KV, which would then not be moved.
            model, budget = _sparse_model().cuda(), tokens * 2 * 128 * 2 + (4 << 20)
            decoder = _Filled(model, tokens, lambda model, _, size=budget: OffloadedCache(model, budget=size))
            decoder()
            before = decoder.cache.stats()
            decoder()
            after = decoder.cache.stats()
        yield {
            "family": "qwen4",
            "tokens": tokens,
            "budget MiB": budget / 2**20,
            "held MiB": after.device_bytes["cuda:0"] / 2**20,
            "uploaded MiB a token": (after.uploaded_bytes - before.uploaded_bytes) / _STEPS / 2**20,
        }


SUITES = {"latent": latent, "sparse": sparse, "latent_simulated": on_a_simulated_gpu}
