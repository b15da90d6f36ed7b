"""Offloading gives stock's logits. These bodies run on the simulator, and on real GPUs where there are some."""

import contextlib

import pytest
import torch
from transformers import DynamicCache

from kvoffload import OffloadedCache, ResidentCache
from kvoffload.attention import route
from tests.models import (
    assert_close,
    assert_same,
    kv_bytes,
    offloading,
    on_gpus,
    prompt,
    run,
    tiny_model,
    to_gpu,
)

DECODES = ["prefetch", "host", "auto"]


@contextlib.contextmanager
def callers_streams(gpus):
    with contextlib.ExitStack() as stack:
        for gpu in reversed(gpus):
            stream = torch.cuda.Stream(gpu)
            stream.wait_stream(torch.cuda.current_stream(gpu))
            stack.enter_context(torch.cuda.stream(stream))
        yield
    for gpu in gpus:
        torch.cuda.synchronize(gpu)


@pytest.mark.parametrize("in_stream", [False, True], ids=["default_stream", "own_stream"])
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("decode", DECODES)
@pytest.mark.parametrize("num_gpus", [1, 2])
def test_logits_match_dynamic_cache(gpus, num_gpus, decode, beams, in_stream):
    reference, inputs = tiny_model(), prompt(90)
    expected = run(reference.generate, inputs, 14, num_beams=beams)
    model, inputs = on_gpus(reference, gpus(num_gpus)), to_gpu(inputs)
    cache = OffloadedCache(model, budget=kv_bytes(expected.cache) // (3 * num_gpus), decode=decode)
    with callers_streams(gpus(num_gpus)) if in_stream else contextlib.nullcontext():
        actual = run(model.generate, inputs, 14, num_beams=beams, cache=cache, prefill_chunk_size=40)
    assert_same(actual, expected)
    stats = cache.stats()
    assert stats.downloaded_bytes > kv_bytes(expected.cache) / 2
    assert stats.host_bytes > kv_bytes(expected.cache) / (2 * beams)  # Beams that agree keep one copy.
    assert list(stats.device_bytes) == [f"cuda:{gpu}" for gpu in range(num_gpus)]


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("decode", DECODES)
def test_padded_batches_match(gpus, decode, beams):
    reference, inputs = tiny_model(), prompt(80, padding=(0, 7, 61))
    expected = run(reference.generate, inputs, num_beams=beams)
    model = on_gpus(reference, gpus(1))
    cache = OffloadedCache(model, budget=kv_bytes(expected.cache) // 3, decode=decode)
    assert_same(run(offloading(model), to_gpu(inputs), num_beams=beams, cache=cache), expected)
    assert cache.stats().host_bytes


@pytest.mark.parametrize("padding", [(0,), (0, 9)])
@pytest.mark.parametrize("decode", DECODES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_accurate_as_stock(gpus, dtype, decode, padding):
    exact, inputs = tiny_model(), prompt(140, padding)
    model = on_gpus(tiny_model(dtype=dtype), gpus(1))

    def teacher_forced(model, inputs, cache):
        ends = [50, 100, 120, 124, *range(125, 141)]
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        steps = [
            model(ids[:, start:end], attention_mask=mask[:, :end] if any(padding) else None, cache=cache).logits
            for start, end in zip([0, *ends], ends, strict=False)
        ]
        return torch.cat(steps, dim=1)[:, 10:].float().cpu()

    truth = teacher_forced(exact, inputs, DynamicCache())
    cache = OffloadedCache(model, budget=24_000 * len(padding), decode=decode)
    ours, stock = ((teacher_forced(model, to_gpu(inputs), c) - truth).norm() for c in (cache, DynamicCache()))
    assert ours < 1.5 * stock
    assert cache.stats().host_bytes


@pytest.mark.parametrize("head_dim", [12, 40, 264])
def test_head_widths_that_fused_kernels_refuse(gpus, head_dim):
    reference, inputs = tiny_model(head_dim=head_dim, num_hidden_layers=2), prompt(70, (0, 5))
    expected = run(reference.generate, inputs, 4)
    model = on_gpus(reference, gpus(1))
    cache = OffloadedCache(model, budget=kv_bytes(expected.cache) // 2)
    assert_same(run(offloading(model), to_gpu(inputs), 4, cache=cache), expected, 5e-4)
    assert cache.stats().host_bytes


@pytest.mark.parametrize("options", [{}, {"max_cache_len": 77}])
@pytest.mark.parametrize("beams", [1, 3])
def test_resident_cache_keeps_each_layer_on_its_device(gpus, beams, options):
    reference, inputs = tiny_model(), prompt(40, (0, 3))
    expected = run(reference.generate, inputs, 20, num_beams=beams)
    model = on_gpus(reference, gpus(2))
    cache = ResidentCache(model, **options)
    assert [layer.device.type for layer in cache.layers] == ["meta"] * 4
    assert_same(run(model.generate, to_gpu(inputs), 20, num_beams=beams, cache=cache, disable_compile=True), expected)
    assert [layer.keys.device.index for layer in cache.layers] == [0, 0, 1, 1]
    assert cache.stats().downloaded_bytes == 0


@pytest.mark.parametrize("decode", DECODES)
def test_crop_into_the_host_tier_then_reset(gpus, decode):
    reference = tiny_model()
    model = on_gpus(reference, gpus(1))
    first, second = prompt(120)["input_ids"], prompt(60, seed=1)["input_ids"]
    cache = OffloadedCache(model, budget=40_000, decode=decode)
    model(first.cuda(), cache=cache)
    cache.crop(-50)
    assert cache.stats().host_bytes
    expected = reference(torch.cat((first[:, :70], second), dim=1)).logits
    assert_close(model(second[:, :57].cuda(), cache=cache).logits, expected[:, 70:127])
    assert_close(model(second[:, 57:].cuda(), cache=cache).logits, expected[:, 127:])
    cache.reset()
    assert (cache.get_seq_length(), cache.stats().host_bytes) == (0, 0)
    batch = prompt(90, (0, 0), seed=2)["input_ids"]
    assert_close(model(batch.cuda(), cache=cache).logits, reference(batch).logits)


def test_direct_updates_return_whole_real_tensors(gpus):
    model = on_gpus(tiny_model(), gpus(1))
    cache, stock = OffloadedCache(model, budget=30_000), DynamicCache()
    for length in (50, 1, 70, 3):
        for layer in range(4):
            keys, values = torch.randn(2, 1, 2, length, 16).cuda()
            for ours, theirs in zip(cache.update(keys, values, layer), stock.update(keys, values, layer), strict=True):
                assert isinstance(ours, torch.Tensor)
                assert torch.equal(ours, theirs)
    assert cache.stats().host_bytes
    assert torch.equal(cache.layers[2].keys, stock.layers[2].keys)


@pytest.mark.parametrize("by_host_kernel", [False, True])
@pytest.mark.parametrize(("family", "attention"), [("llama", None), ("gemma2", "eager"), ("gpt_oss", "eager")])
def test_both_routes_of_prefill_without_a_gpu(family, attention, by_host_kernel, monkeypatch, tmp_path):
    monkeypatch.setattr(route, "_BEATS_TORCH_AT_PREFILL", by_host_kernel)
    model, inputs = tiny_model(family, attention=attention), prompt(300, (0, 170))
    expected = run(model.generate, inputs, 3)
    assert_same(run(model.generate, inputs, 3, cache=OffloadedCache(model)), expected)
    cache = OffloadedCache(model, budget=100_000, offload_folder=tmp_path)
    assert_same(run(offloading(model), inputs, 3, cache=cache, prefill_chunk_size=140), expected)
    assert cache.stats().disk_bytes
