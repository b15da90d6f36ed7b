"""Compiled decoding on a fixed capacity never makes the host wait for the GPU."""

import sys

import pytest
import torch
from transformers import CompileConfig
from transformers.generation.utils import DeferredStopCheck

from kvoffload import BudgetError, ResidentCache
from tests.models import assert_same, on_gpus, prompt, run, tiny_model
from tests.test_cuda_graphs import captured

READS = ("item", "tolist", "equal", "__int__", "__bool__", "__index__")


def test_cropping_nothing_between_replays_does_not_wait(machine):
    model, ids = on_gpus(tiny_model(), [0]), prompt(10)["input_ids"].cuda()
    cache = ResidentCache(model, max_cache_len=20)
    model(ids, cache=cache)
    step = captured(model, cache, 1)
    machine.log.clear()
    for _ in range(3):
        step(ids[:, :1])
        cache.crop(0)  # As generate's deferred stop check does.
    assert [launch.name for launch in machine.log if launch.kind == "sync"] == []
    assert cache.get_seq_length() == 13


class NoEvent:
    def __init__(self, **options):
        self.record = self.synchronize = lambda: None


@pytest.fixture
def compiled(monkeypatch):
    """`generate` as it runs on CUDA, but on the CPU, since the simulator cannot compile."""
    torch.compiler.reset()
    config = CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    monkeypatch.setattr(DeferredStopCheck, "is_supported", lambda *args, is_compiled=False, **kwargs: is_compiled)
    monkeypatch.setattr(torch, "Event", NoEvent)
    return {"compile_config": config}


def our_reads(call):
    """The call's result, and where our code read a tensor's values, which on a GPU is a wait."""
    reads = []

    def noting(method):
        def read(*args, **kwargs):
            module = sys._getframe(1).f_globals["__name__"]
            # The counted step reads the length only on a CPU.
            if module.startswith("kvoffload") and module != "kvoffload.attention.counted":
                reads.append(f"{module}:{sys._getframe(1).f_lineno}")
            return method(*args, **kwargs)

        return read

    with pytest.MonkeyPatch.context() as patch:
        for name in READS:
            patch.setattr(torch.Tensor, name, noting(getattr(torch.Tensor, name)))
        return call(), reads


@pytest.mark.parametrize(("padding", "num_cached"), [((0,), 0), ((0, 3), 0), ((0,), 6)])
def test_compiled_generate_reads_nothing_for_a_token(compiled, padding, num_cached):
    model, inputs = tiny_model(num_hidden_layers=2), prompt(10, padding)

    def answer(new_tokens):
        cache, ids = ResidentCache(model, max_cache_len=30), inputs["input_ids"]
        if num_cached:
            model(ids[:, :num_cached], cache=cache)
        only_new = inputs | {"input_ids": ids[:, num_cached:]}
        return our_reads(lambda: run(model.generate, only_new, new_tokens, cache=cache, **compiled))

    (_, few), (actual, many) = answer(4), answer(12)
    assert few == many
    assert actual.cache.sequence.stores[-1].is_behind
    assert actual.cache.get_seq_length() == 21
    expected = run(model.generate, inputs, 12)
    expected.sequences = expected.sequences[:, num_cached:]
    assert_same(actual, expected)


def test_compiled_generate_still_stops_at_the_capacity(compiled):
    model = tiny_model(num_hidden_layers=2)
    cache = ResidentCache(model, max_cache_len=15)
    with pytest.raises(BudgetError, match="max_cache_len"):
        run(model.generate, prompt(10), 12, cache=cache, **compiled)
    assert cache.get_seq_length() == 15
