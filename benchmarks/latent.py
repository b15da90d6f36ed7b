"""Decoding with latent and sparse attention beside `DynamicCache`, in the attention shapes of real families."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.decoding import Decoder, compare
from benchmarks.timing import speedup
from benchmarks.workloads import OURS, PEERS, Row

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


def _measure(model: Any, tokens: int, steps: int, repeats: int) -> Row:
    makers = {"DynamicCache": PEERS["DynamicCache"]} | OURS
    decoders = {name: Decoder(model, partial(make, model, 0), tokens, 1, steps) for name, make in makers.items()}
    row = compare(decoders, steps, repeats)
    return {"tokens": tokens, **row, "speedup": speedup(row, "OffloadedCache", "DynamicCache")}


def latent() -> Iterator[Row]:
    """Decoding glm4_moe_lite's attention shape in two thin layers, bf16, ms a token"""
    model = thin("glm4_moe_lite", mlp_layer_types=["dense"] * 2)
    for tokens, repeats in [(64, 21), (1024, 5), (16_384, 3)]:
        yield _measure(model, tokens, 8, repeats)


SUITES = {"latent": latent}
