"""Memory follows use: across calls, forks, beams and crops, in every tier."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from kvoffload import BudgetError, OffloadedCache, ResidentCache
from tests.models import (
    as_prompt,
    assert_close,
    assert_same,
    offloading,
    on_gpus,
    prompt,
    run,
    tiny_model,
    to_gpu,
)
from tests.sweep.toys import toy_model
from tests.test_tiers import files_in

TOKEN_BYTES = 4 * 2 * 32 * 4
on_linux = pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")


def held(*caches):
    """The bytes of all the buffers of `caches`, shared ones once."""
    buffers = {id(s.buffer): s.buffer for cache in caches for layer in cache.layers for s in layer.store.segments}
    return sum(buffer.nbytes for buffer in buffers.values())


def most_segments(cache):
    return max(len(layer.store.segments) for layer in cache.layers)


def feed(cache, tokens, device="cpu"):
    """Stores made-up KV, which is much faster than a model. Returns the keys of the last layer."""
    for layer in cache.layers:
        states = torch.randn(1, 2, tokens, 16)
        layer.store.append(states.to(device), states.to(device))
    return states


def test_beams_twice_under_a_budget_that_holds_them_once():
    model, inputs = tiny_model(), prompt(400)
    cache, expected = OffloadedCache(model, budget=1_000_000), run(model.generate, inputs, 4, num_beams=4)
    for _ in range(2):
        assert_same(run(offloading(model), inputs, 4, cache=cache, num_beams=4), expected)


@pytest.mark.parametrize("reuses", [False, True])
def test_one_row_after_a_batch_of_eight(reuses):
    model, batch = tiny_model(), prompt(100, (0,) * 8)
    cache, ids = OffloadedCache(model, budget=1_000_000), prompt(800, seed=1)["input_ids"]
    run(offloading(model), batch, 2, cache=cache)
    inputs = as_prompt(torch.cat((batch["input_ids"][3:4], ids), dim=1) if reuses else ids)
    assert_same(run(offloading(model), inputs, 2, cache=cache), run(model.generate, inputs, 2))


@pytest.mark.parametrize("way", ["generate", "forward"])
def test_a_retry_sees_memory_that_was_freed(monkeypatch, way):
    model, inputs, memory = tiny_model(), prompt(300), psutil.virtual_memory()
    cache = OffloadedCache(model)
    calls = {
        "generate": lambda: run(offloading(model), inputs, 1, cache=cache).logits[0],
        "forward": lambda: model(**inputs, cache=cache).logits[:, -1],
    }
    with monkeypatch.context() as short:
        short.setattr(psutil, "virtual_memory", lambda: memory._replace(available=200_000))
        with pytest.raises(BudgetError):
            calls[way]()
    assert_close(calls[way](), model(**inputs).logits[:, -1])


@pytest.mark.parametrize("closes", [True, False])
def test_two_documents_in_turn_with_a_fork_between(closes):
    model, forks = tiny_model(), []
    cache, documents = OffloadedCache(model, budget=1_200_000), [prompt(800, seed=seed) for seed in (0, 1)]
    documents[1]["input_ids"][:, :200] = documents[0]["input_ids"][:, :200]
    expected = [run(model.generate, document, 2) for document in documents]
    for turn in (0, 1, 0):
        assert_same(run(offloading(model), documents[turn], 2, cache=cache), expected[turn])
        assert cache.stats().device_bytes["cpu"] <= 1_200_000
        forks.append(cache.fork().close() if closes else cache.fork())


@pytest.mark.parametrize("keeps_turns", [True, False])
def test_a_fork_for_each_turn_holds_at_most_twice_the_kv(keeps_turns):
    model = tiny_model()
    turns, ids = [OffloadedCache(model)], prompt(20)["input_ids"]
    for turn in range(40):
        turns = [*turns[: len(turns) * keeps_turns], turns[-1].fork()]
        inputs = as_prompt(torch.cat((ids, prompt(17, seed=turn)["input_ids"]), dim=1))
        short = [lambda so_far, _, end=inputs["input_ids"].shape[1] + 2: torch.tensor([so_far.shape[1] >= end])]
        actual = run(offloading(model), inputs, 512, cache=turns[-1], stopping_criteria=short)
        ids, kv = actual.sequences, turns[-1].get_seq_length() * TOKEN_BYTES
        assert turns[-1].stats().device_bytes["cpu"] <= held(*turns) <= 2 * kv
    assert_same(actual, run(model.generate, inputs, 2))


@pytest.mark.parametrize("alive", [1, 2, 1000])
@pytest.mark.parametrize("tier", ["resident", "disk"])
def test_a_thousand_chained_forks_make_few_segments(tier, alive, tmp_path):
    model = tiny_model(num_hidden_layers=1)
    chain = [OffloadedCache(model, **{"budget": 20_000, "offload_folder": tmp_path} if tier == "disk" else {})]
    keys = [feed(chain[0], 100)]
    for _ in range(1000 if tier == "resident" else 300):
        chain = [*chain, chain[-1].fork()][-alive:]
        keys.append(feed(chain[-1], 1))
    assert most_segments(chain[-1]) <= (1 if (tier, alive) == ("resident", 1) else 8 if tier == "resident" else 12)
    for cache in (chain[0], chain[len(chain) // 2], chain[-1]):
        assert torch.equal(cache.layers[0].keys, torch.cat(keys, dim=2)[:, :, : cache.get_seq_length()])


@pytest.mark.parametrize("tier", ["resident", "host"])
def test_chat_turns_with_beams_make_few_segments(machine, tier):
    reference = tiny_model(num_hidden_layers=1)
    model = on_gpus(reference, [0]) if tier == "host" else reference
    cache, ids = OffloadedCache(model, budget=40_000 if tier == "host" else "auto"), prompt(40)["input_ids"]
    for turn in range(20):
        inputs = as_prompt(torch.cat((ids, prompt(40, seed=turn)["input_ids"]), dim=1))
        actual = run(offloading(model), to_gpu(inputs) if tier == "host" else inputs, 3, cache=cache, num_beams=3)
        ids = actual.sequences.cpu()
    assert most_segments(cache) <= (12 if tier == "host" else 3)
    assert held(cache) < 1.3 * ids.shape[1] * TOKEN_BYTES / 4
    assert_same(actual, run(reference.generate, inputs, 3, num_beams=3))


@on_linux
def test_many_live_forks_have_one_file_and_one_set_of_threads(tmp_path):
    model, ids = tiny_model(num_hidden_layers=1), prompt(230)["input_ids"]
    cache, threads = OffloadedCache(model, budget=12_000, offload_folder=tmp_path), threading.active_count()
    model(ids[:, :200], cache=cache)
    forks = [cache.fork() for _ in range(1100)]
    for fork in forks:
        feed(fork, 12)
    for fork in forks[::50]:
        fork.crop(-12)
        assert_close(model(ids[:, 200:], cache=fork).logits, model(ids).logits[:, 200:])
    assert len(files_in(tmp_path)) == 1
    assert threading.active_count() <= threads + 4


@pytest.mark.parametrize("tier", ["resident", "disk"])
def test_forks_on_several_threads_never_write_over_each_other(tier, tmp_path):
    model = tiny_model(num_hidden_layers=2)
    cache = OffloadedCache(model, **{"budget": 30_000, "offload_folder": tmp_path} if tier == "disk" else {})
    document = feed(cache, 203)

    def go_on(fork):
        keys = torch.cat([document, *(feed(fork, 1 + step % 3) for step in range(40))], dim=2)
        return torch.equal(fork.layers[1].keys, keys)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(go_on, [cache.fork() for _ in range(7)] + [cache]))


@on_linux
@pytest.mark.parametrize("tier", ["resident", "host", "disk"])
def test_a_crop_gives_the_space_back(machine, tier, tmp_path):
    device = "cuda:0" if tier == "host" else "cpu"
    model = tiny_model().to(device)
    options = {"budget": 6_000, "offload_folder": tmp_path if tier == "disk" else None}
    cache = ResidentCache(model) if tier == "resident" else OffloadedCache(model, **options)
    first, *_ = [feed(cache, 8_000, device) for _ in range(3)]

    def taken():
        on_disk = sum(file.st_blocks * 512 for file in files_in(tmp_path))
        return {"resident": held(cache), "host": machine.host_bytes, "disk": on_disk}[tier]

    assert taken() > 23_000 * TOKEN_BYTES
    cache.crop(10 - 24_000)
    assert taken() < 50_000
    assert torch.equal(cache.layers[3].keys.cpu(), first[:, :, :10])


@on_linux
def test_a_closed_fork_gives_its_part_of_the_file_back(tmp_path):
    model = tiny_model()
    cache = OffloadedCache(model, budget=50_000, offload_folder=tmp_path)
    keys, fork = feed(cache, 100), cache.fork()
    feed(fork, 5000)
    keys = torch.cat((keys, feed(cache, 100)), dim=2)  # Behind the fork's part, so that it leaves a hole.
    fork.close()
    assert files_in(tmp_path)[0].st_blocks * 512 < 300 * TOKEN_BYTES
    assert torch.equal(cache.layers[3].keys, keys)


@pytest.mark.parametrize("budget", [36_000, 60_000, 150_000, 700_000])
@pytest.mark.parametrize("way", ["kvoffload.generate", "repeat"])
def test_int8_with_eight_beams_stays_within_the_budget(machine, budget, way):
    reference, inputs = tiny_model(num_hidden_layers=2, initializer_range=0.05), prompt(300)
    model, peaks = on_gpus(reference, [0]), []
    cache = OffloadedCache(model, budget=budget, kv_dtype="int8")
    model.model.norm.register_forward_hook(lambda *_: peaks.append(cache.stats().device_bytes["cuda:0"]))
    if way == "repeat":
        model(inputs["input_ids"][:, :-1].cuda(), cache=cache)
        cache.batch_repeat_interleave(8)
        peaks.append(cache.stats().device_bytes["cuda:0"])
        logits = model(inputs["input_ids"][:, -1:].repeat(8, 1).cuda(), cache=cache).logits[:, -1]
    else:
        logits = run(offloading(model), to_gpu(inputs), 4, cache=cache, num_beams=8).logits[0]
    assert max(peaks) <= budget
    assert_close(logits, reference(**inputs).logits[:, -1].expand(8, -1), 2e-2)


@pytest.mark.parametrize("chunk", [None, 70])
@pytest.mark.parametrize("way", ["kvoffload.generate", "generate"])
def test_host_memory_is_within_a_twentieth_of_the_kv_and_goes_back(machine, way, chunk):
    model = on_gpus(tiny_model(num_hidden_layers=2, head_dim=64), [0])
    cache = OffloadedCache(model, budget=500_000, decode="prefetch")
    generate = model.generate if way == "generate" else offloading(model)
    short = [lambda ids, _: torch.tensor([ids.shape[1] >= 720], device=ids.device)]
    run(generate, to_gpu(prompt(700)), 300, cache=cache, prefill_chunk_size=chunk, stopping_criteria=short)
    stats = cache.stats()
    assert 400 * 2048 < stats.host_bytes <= stats.pinned_bytes <= machine.host_bytes < 1.05 * stats.host_bytes
    cache.close()
    assert machine.host_bytes < 4096


def test_ten_calls_that_each_take_most_of_the_host_memory(machine):
    reference, inputs = tiny_model(num_hidden_layers=2, head_dim=64), prompt(500)
    model, expected = on_gpus(reference, [0]), run(reference.generate, inputs, 2)
    with OffloadedCache(model, budget=400_000) as cache:
        run(offloading(model), to_gpu(inputs), 2, cache=cache)
        offloaded = cache.stats().host_bytes
    machine.set_host_memory(machine.host_bytes + int(offloaded / 0.8))
    gc.disable()
    try:
        for _ in range(10):
            assert_same(run(offloading(model, budget=400_000), to_gpu(inputs), 2, prefill_chunk_size=250), expected)
    finally:
        gc.enable()


def test_kv_goes_to_pageable_memory_and_then_to_disk(machine, tmp_path):
    reference, inputs = tiny_model(), prompt(400)
    model = on_gpus(reference, [0])
    machine.pin_limit = 80_000
    cache = OffloadedCache(model, budget={0: 100_000, "cpu": 300_000}, offload_folder=tmp_path, decode="prefetch")
    assert_same(run(offloading(model), to_gpu(inputs), 3, cache=cache), run(reference.generate, inputs, 3))
    assert cache.stats().host_bytes > 2 * machine.pin_limit
    assert cache.stats().disk_bytes
    cache.close()
    assert machine.host_bytes < 4096


@pytest.mark.parametrize("way", ["generate", "kvoffload.generate"])
def test_layers_that_are_not_offloaded_are_held_to_the_budget(way):
    model = toy_model("deepseek_v4")
    cache = OffloadedCache(model, budget=6_122)
    with pytest.raises(BudgetError, match="cannot be offloaded"):
        run(model.generate if way == "generate" else offloading(model), prompt(200), 2, cache=cache)
    assert sum(cache.stats().device_bytes.values()) <= 6_122
