"""What Python costs on the GPU's route. A fast GPU decodes as quickly as the host launches kernels."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

from benchmarks.timing import interleave, scaled
from benchmarks.workloads import OURS, PEERS, Row, disagreement, llama, prompt
from kvoffload.hf.direct import DirectUpdate

_LAYERS, _TOKENS, _STEPS = 32, 16, 4


def on_tiny_tensors() -> Iterator[Row]:
    """The GPU's route with all KV resident, run on CPU tensors too small to take any time, microseconds a layer"""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 64, "num_hidden_layers": _LAYERS}
    model = llama(kv_heads=1, width=8, dtype=torch.float32, **sizes)
    ids, logits = prompt(model, _TOKENS + _STEPS)["input_ids"], {}

    def decode(name: str, cache: Any) -> None:
        for position in range(_TOKENS, _TOKENS + _STEPS):
            logits[name] = model(ids[:, position : position + 1], cache=cache).logits

    makers = {"DynamicCache": PEERS["DynamicCache"], **OURS}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # A GPU's launches wake no other thread.
    try:
        contenders = {}
        for name, make in makers.items():
            contenders[name] = partial(decode, name, cache := make(model, 0))
            model(ids[:, :_TOKENS], cache=cache)
        with mock.patch.object(DirectUpdate, "_by_host_kernel", DirectUpdate._by_torch):
            row = scaled(interleave(contenders, 60), 1e6 / (_STEPS * _LAYERS))
    finally:
        torch.set_num_threads(threads)
    ratio = row["OffloadedCache"].median / row["DynamicCache"].median
    yield row | {"ours / stock": ratio, "error": disagreement(*logits.values())}


SUITES = {"host_time": on_tiny_tensors}
