"""Device memory against the length of the context, on the tests' simulated GPU."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.workloads import OFFLOADING_PEERS, PEERS, Row, fill, llama
from kvoffload import OffloadedCache

BUDGET = "256MiB"


def by_context() -> Iterator[Row]:
    """Peak GPU memory beside the weights while decoding Llama-3.1-8B's KV shape, MiB, counted on the simulator"""
    makers = {"DynamicCache": PEERS["DynamicCache"], "offloaded": OFFLOADING_PEERS["offloaded"]}
    makers["OffloadedCache"] = lambda model, capacity: OffloadedCache(model, budget=BUDGET, decode="prefetch")
    for tokens in (4096, 16_384, 32_768, 65_536, 114_688):
        yield {"tokens": tokens} | {name: _peak(partial(make, capacity=0), tokens) for name, make in makers.items()}


def _peak(make: partial, tokens: int) -> float:
    from tests.simulator import Machine

    with Machine(num_gpus=1, compute=False):
        model = llama(device="cuda", num_hidden_layers=32)
        weights = torch.cuda.memory_allocated()
        cache = fill(make(model), model, tokens)
        torch.cuda.reset_peak_memory_stats()
        model(torch.tensor([[5]], device="cuda"), cache=cache)
        return (torch.cuda.max_memory_allocated() - weights) / 2**20


SUITES = {"memory": by_context}
