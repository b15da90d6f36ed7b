"""Host memory behind a GPU has the exact size, goes back to the system, and works where little can be pinned."""

import contextlib
import gc

import psutil
import pytest
import torch

import kvoffload
from kvoffload import BudgetError, OffloadedCache
from kvoffload.transfer import host_memory, link
from tests.models import assert_same, kv_bytes, offloading, on_gpus, prompt, run, tiny_model, to_gpu
from tests.simulator import Machine

GPU = torch.device("cuda", 0)


def test_memory_has_the_exact_size_and_goes_back_to_the_system(gpus):
    process, size = psutil.Process(), 65 << 20
    before = process.memory_info().rss
    tensor = host_memory.allocate_host((size,), torch.uint8, GPU).fill_(1)
    assert tensor.is_pinned()
    assert 0.9 * size < process.memory_info().rss - before < 1.2 * size
    del tensor
    assert process.memory_info().rss - before < 0.2 * size


def test_memory_that_is_dropped_waits_for_its_copy(machine):
    source, stream = torch.ones(1000, device=GPU), torch.cuda.current_stream()
    link.copy_async(host_memory.allocate_host((1000,), torch.float32, GPU), source, stream)
    assert [launch.kind for launch in machine.log[-2:]] == ["download", "sync"]
    assert machine.host_bytes == 0


def test_memory_that_is_dropped_during_a_capture_is_freed_later(machine):
    tensor = host_memory.allocate_host((1000,), torch.uint8, GPU)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        del tensor
    assert machine.host_bytes == 1000
    host_memory.allocate_host((10,), torch.uint8, GPU)
    assert machine.host_bytes == 0


def test_an_interrupt_while_pinning_leaves_nothing_registered(machine, monkeypatch):
    register = machine.host.cudaHostRegister

    def interrupted(*args):
        register(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(machine.host, "cudaHostRegister", interrupted)
    with contextlib.suppress(KeyboardInterrupt):
        host_memory.allocate_host((1000,), torch.uint8, GPU)
    assert machine.host_bytes == 0


def test_a_refusal_leaves_room_for_others_to_pin(machine):
    machine.pin_limit = 10_000
    tensors = [host_memory.allocate_host((1000,), torch.uint8, GPU).fill_(index) for index in range(30)]
    assert sum(tensor.is_pinned() for tensor in tensors) == 5
    assert [int(tensor.max()) for tensor in tensors] == list(range(30))
    assert torch.ones(1000, pin_memory=True).cuda().sum() == 1000


def test_more_than_the_system_has_is_a_budget_error(machine):
    with pytest.raises(BudgetError, match="offload_folder"):
        host_memory.allocate_host((1 << 60,), torch.uint8, GPU)


@pytest.mark.parametrize("pin_limit", [0, 60_000])
@pytest.mark.parametrize("decode", ["prefetch", "host", "auto"])
def test_kv_beyond_the_pinning_limit_is_kept_in_pageable_memory(machine, decode, pin_limit, caplog):
    reference, inputs = tiny_model(), prompt(150, (0, 9))
    expected = run(reference.generate, inputs, 4)
    model = on_gpus(reference, [0])
    machine.pin_limit = pin_limit
    cache = OffloadedCache(model, budget=kv_bytes(expected.cache) // 4, decode=decode)
    assert_same(run(offloading(model), to_gpu(inputs), 4, cache=cache, prefill_chunk_size=30), expected)
    assert cache.stats().host_bytes > 3 * pin_limit
    assert sum("pageable" in record.message for record in caplog.records) == 1
    cache.close()
    gc.collect()
    assert machine.pinned_bytes == 0


@pytest.mark.parametrize("free_bytes", [1 << 30, 6 << 30], ids=["1GiB", "6GiB"])
def test_calls_that_each_take_most_of_free_memory_all_succeed(free_bytes):
    layers, token_bytes = 3, 3 * 32 * 512 * 2
    with Machine(num_gpus=1, compute=False) as machine:  # Pages that are never written take no real memory.
        shape = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 256}
        model = tiny_model(num_hidden_layers=layers, dtype=torch.bfloat16, **shape).cuda()
        ids = prompt(int(0.8 * free_bytes) // token_bytes)["input_ids"].cuda()
        machine.set_memory(0, 80 << 30)
        machine.set_host_memory(free_bytes)
        for _ in range(10):
            with OffloadedCache(model, budget=free_bytes // 40, decode="prefetch") as cache:
                kvoffload.generate(model, ids, cache=cache, max_new_tokens=1, prefill_chunk_size=ids.shape[1])
                assert 0.77 * free_bytes < cache.stats().host_bytes <= machine.host_bytes
                assert machine.host_bytes <= 1.05 * cache.stats().host_bytes
            assert machine.host_bytes < 1 << 16
