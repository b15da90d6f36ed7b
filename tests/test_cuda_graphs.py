"""CUDA graphs. The simulator captures and replays plain ones; those of `torch.compile` need a real GPU."""

from functools import partial

import pytest
import torch
from transformers import CompileConfig, DynamicCache
from transformers.generation.utils import DeferredStopCheck

from kvoffload import BudgetError, KVOffloadError, OffloadedCache, ResidentCache
from tests.models import assert_close, assert_same, offloading, on_gpus, prompt, run, tiny_model, to_gpu


def captured(model, cache, batch_size, **inputs):
    """A function that replays one decoding step, captured as torch's manual says."""
    token = torch.ones(batch_size, 1, dtype=torch.long, device="cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        model(token, cache=cache, **inputs)
        cache.crop(-1)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(token, cache=cache, **inputs).logits

    def step(ids):
        token.copy_(ids)
        graph.replay()
        return logits.clone()

    return step


def replayed(model, cache, step, ids, prompt_length, mask=None):
    cache.reset()
    model(ids[:, :prompt_length], attention_mask=mask if mask is None else mask[:, :prompt_length], cache=cache)
    return torch.cat([step(token) for token in ids[:, prompt_length:].split(1, dim=1)], dim=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("padding", [(0,), (0, 0), (0, 4)])
def test_a_plain_capture_serves_later_prompts(gpus, padding, dtype):
    model = on_gpus(tiny_model(dtype=dtype), gpus(1))
    cache, mask = ResidentCache(model, max_cache_len=77), prompt(77, padding)["attention_mask"].cuda()
    mask = mask if any(padding) else None
    model(prompt(10, padding)["input_ids"].cuda(), cache=cache)
    step = captured(model, cache, len(padding), attention_mask=mask)
    for length in (30, 12):
        ids = prompt(length + 6, padding, seed=length)["input_ids"].cuda()
        expected = model(ids, attention_mask=mask if mask is None else mask[:, : length + 6]).logits[:, length:]
        assert_close(replayed(model, cache, step, ids, length, mask), expected, 2e-4 if dtype.itemsize == 4 else 2e-2)
        assert cache.get_seq_length() == length + 6


def test_a_replay_past_the_capacity_writes_nothing_and_raises_at_the_next_host_call(gpus):
    model, ids = on_gpus(tiny_model(), gpus(1)), prompt(14)["input_ids"].cuda()
    cache = ResidentCache(model, max_cache_len=12)
    model(ids[:, :5], cache=cache)
    replayed(model, cache, captured(model, cache, 1), ids, 9)
    with pytest.raises(BudgetError, match=r"2 token\(s\) past max_cache_len=12"):
        cache.get_seq_length()
    assert_close(cache.layers[3].keys, model(ids[:, :12]).cache.layers[3].keys)


def test_a_growing_cache_refuses_a_plain_capture(machine):
    model = on_gpus(tiny_model(), [0])
    cache = OffloadedCache(model)
    model(prompt(10)["input_ids"].cuda(), cache=cache)
    with pytest.raises(KVOffloadError, match="max_cache_len"):
        captured(model, cache, 1)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_generates_deferred_stop_check_may_undo_a_step(gpus, family, monkeypatch):
    model, inputs = on_gpus(tiny_model(family), gpus(1)), to_gpu(prompt(30))
    stop = {"eos_token_id": int(run(model.generate, inputs).sequences[0, -3])}
    expected = run(model.generate, inputs, **stop)
    monkeypatch.setattr(DeferredStopCheck, "is_supported", lambda *args, **kwargs: True)
    cache = ResidentCache(model, max_cache_len=50)
    assert_same(run(model.generate, inputs, cache=cache, disable_compile=True, **stop), expected)
    assert cache.get_seq_length() == expected.cache.get_seq_length()
    assert_close(cache.layers[1].keys, expected.cache.layers[1].keys)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("way", ["automatic", "by_layer", "forward"])
@pytest.mark.parametrize("offloads", [False, True])
def test_reduce_overhead_really_replays(way, offloads, monkeypatch):
    if way == "automatic" and offloads:
        pytest.skip("only a fixed capacity is compiled automatically")
    torch.compiler.reset()
    model, inputs = tiny_model(num_hidden_layers=2).cuda(), to_gpu(prompt(200))
    expected, replays, replay = run(model.generate, inputs, 30), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(None), replay(graph))[1])
    cache = OffloadedCache(model, budget=40_000) if offloads else ResidentCache(model, max_cache_len=1000)
    generate = partial(model.generate, disable_compile=way == "forward")
    if way == "by_layer":
        generate = offloading(model, compile_config=CompileConfig(fullgraph=True))
    if way == "forward":
        model.forward = torch.compile(model.forward, mode="reduce-overhead", fullgraph=True)
    assert_same(run(generate, inputs, 30, cache=cache), expected)
    assert len(replays) >= 25


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_flash_attention_2_as_the_models_attention():
    pytest.importorskip("flash_attn")
    model, inputs = tiny_model(dtype=torch.float16).cuda(), to_gpu(prompt(90, (0, 7)))
    model.set_attn_implementation("flash_attention_2")
    ours, stock = (
        run(model.generate, inputs, 2, cache=c) for c in (OffloadedCache(model, budget=30_000), DynamicCache())
    )
    assert_close(ours.logits[0], stock.logits[0], 2e-2)
    assert ours.cache.stats().host_bytes


def test_a_capture_survives_loading_a_file(gpus, tmp_path):
    model, ids = on_gpus(tiny_model(), gpus(1)), prompt(21)["input_ids"].cuda()
    cache = ResidentCache(model, max_cache_len=30)
    model(ids[:, :20], cache=cache)
    cache.save(tmp_path / "kv")
    step = captured(model, cache, 1)
    step(ids[:, :1])
    cache.load(tmp_path / "kv")
    assert_close(step(ids[:, 20:]), model(ids).logits[:, 20:])
