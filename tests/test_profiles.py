"""The cards, builds and systems that users own: each gives stock's logits, and none is left idle."""

import functools

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from kvoffload import OffloadedCache, ResidentCache
from tests.models import assert_close, assert_same, offloading, on_gpus, prompt, run, tiny_config, tiny_model, to_gpu
from tests.simulator import Machine
from tests.simulator.profiles import H100, ROCM, T4
from tests.test_cuda_graphs import captured, replayed

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
ENDS = [30, 60, 63, 64, 65]
KV_HEADS = 8


def teacher_forced(model, padding, cache):
    inputs = prompt(ENDS[-1], padding, device=model.device)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    steps = [
        model(ids[:, start:end], attention_mask=mask[:, :end] if any(padding) else None, cache=cache).logits
        for start, end in zip([0, *ENDS], ENDS, strict=False)
    ]
    return torch.cat(steps, dim=1)[:, 10:].float().cpu()


@functools.cache
def stock(dtype, padding):
    """The model, the logits in fp32, and how far stock's logits in `dtype` are from those."""
    exact, model = (tiny_model(num_hidden_layers=2, dtype=each) for each in (torch.float32, dtype))
    truth = teacher_forced(exact, padding, DynamicCache())
    return model, truth, (teacher_forced(model, padding, DynamicCache()) - truth).norm()


@pytest.mark.parametrize("padding", [(0,), (0, 9)], ids=["plain", "padded"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_decode_mode_is_as_accurate_as_stock(profile, dtype, padding):
    reference, truth, stock_error = stock(dtype, padding)
    kv_bytes = ENDS[-1] * len(padding) * 128 * dtype.itemsize
    with Machine(num_gpus=1, profile=profile) as machine:
        if profile.pin_limit:
            machine.pin_limit = kv_bytes // 2  # At the scale of this model.
        model = on_gpus(reference, [0])
        for decode in ("prefetch", "host", "auto"):
            cache = OffloadedCache(model, budget=kv_bytes // 2, decode=decode)
            error = (teacher_forced(model, padding, cache) - truth).norm()
            assert error < max(1.5 * stock_error, 2e-5 * truth.norm()), decode
            assert cache.stats().host_bytes > kv_bytes / 2
            cache.close()


@pytest.mark.parametrize(("dtype", "padding"), [(torch.bfloat16, (0,)), (torch.float32, (0, 4))], ids=str)
def test_a_captured_step_attends_only_to_what_was_written(profile, dtype, padding):
    with Machine(num_gpus=1, profile=profile):
        model = on_gpus(tiny_model(num_hidden_layers=2, dtype=dtype), [0])
        cache, mask = ResidentCache(model, max_cache_len=40), prompt(40, padding)["attention_mask"].cuda()
        ids = prompt(14, padding)["input_ids"].cuda()
        model(ids[:, :8], cache=cache)
        step = captured(model, cache, len(padding), attention_mask=mask if any(padding) else None)
        expected = model(ids, attention_mask=mask[:, :14]).logits[:, 12:]
        assert_close(replayed(model, cache, step, ids, 12, mask), expected, 2e-4 if dtype.itemsize == 4 else 5e-2)


def test_latent_attention_on_rocm_whose_kernels_need_equal_widths():
    reference, inputs = tiny_model("deepseek_v3", num_hidden_layers=2), prompt(40)
    expected = run(reference.generate, inputs, 3)
    with Machine(num_gpus=1, profile=ROCM):
        model = on_gpus(reference, [0])
        assert_same(run(offloading(model, budget=6000), to_gpu(inputs), 3), expected)


@pytest.mark.parametrize("decode", ["prefetch", "host", "auto"])
def test_a_default_device_of_cuda(gpus, decode, tmp_path):
    reference, inputs = tiny_model(num_hidden_layers=2), prompt(90, (0, 5))
    expected = run(reference.generate, inputs, 4, num_beams=2)
    model, inputs = on_gpus(reference, gpus(1)), to_gpu(inputs)
    with torch.device("cuda:0"):
        cache = OffloadedCache(model, budget={0: 40_000, "cpu": 40_000}, decode=decode, offload_folder=tmp_path)
        actual = run(offloading(model), inputs, 4, num_beams=2, cache=cache, prefill_chunk_size=40)
        assert cache.stats().host_bytes
        assert cache.stats().disk_bytes
        cache.save(tmp_path / "kv")
        cache.load(tmp_path / "kv")
    assert_same(actual, expected)


# Llama-3.1-8B's attention at 32K tokens. On a machine that does not compute, it takes no real memory.


def llama_8b(dtype, family="llama", **changes):
    shape = {"num_attention_heads": 32, "num_key_value_heads": KV_HEADS, "head_dim": 128}
    config = tiny_config(family, num_hidden_layers=1, max_position_embeddings=1 << 18, **shape, **changes)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).cuda().eval()


def filled(cache, dtype, tokens):
    states = torch.empty(1, KV_HEADS, tokens, 128, dtype=dtype, device="cuda")
    cache.update(states, states, 0)
    return cache


def prefill_launches(machine, model, cache, chunks=8):
    ids = torch.ones(1, 4096, dtype=torch.long, device="cuda")
    machine.log.clear()
    for _ in range(chunks):
        model(ids, cache=cache, logits_to_keep=1)
    return list(machine.log)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_decoding_gives_every_multiprocessor_a_thread_block(profile, dtype):
    if not profile.has_efficient:
        pytest.skip("no attention kernel is launched")
    tokens = 32_777
    with Machine(num_gpus=1, profile=profile, compute=False) as machine:
        model, token = llama_8b(dtype), torch.tensor([[5]], device="cuda")
        mask = (torch.arange(tokens + 2) > 6).long()[None].cuda()
        for cache in (
            ResidentCache(model),
            OffloadedCache(model, budget="400MiB" if dtype.itemsize == 4 else "200MiB", decode="prefetch"),
        ):
            filled(cache, dtype, tokens)
            for attention_mask in (None, mask):
                machine.log.clear()
                model(token, attention_mask=attention_mask, cache=cache)
                grids = [launch.grid for launch in machine.log if "attention" in launch.name]
                long = [grid for grid in grids if grid.keys >= 4096 * KV_HEADS]
                assert sum(grid.keys for grid in long) > tokens * KV_HEADS / 2
                assert min(grid.thread_blocks for grid in long) >= profile.multiprocessors
        assert cache.stats().host_bytes


@pytest.mark.parametrize("padded", [False, True], ids=["plain", "padded"])
def test_a_captured_step_gives_every_multiprocessor_a_thread_block(profile, padded):
    if not profile.has_efficient:
        pytest.skip("no attention kernel is launched")
    with Machine(num_gpus=1, profile=profile, compute=False) as machine:
        model = llama_8b(torch.float16)
        cache = filled(ResidentCache(model, max_cache_len=32_777), torch.float16, 32_000)
        mask = (torch.arange(32_777) > 6).long()[None].cuda() if padded else None
        step = captured(model, cache, 1, attention_mask=mask)
        machine.log.clear()
        step(torch.tensor([[5]]))
        grids = [launch.grid for launch in machine.log if "attention" in launch.name]
        assert min(grid.thread_blocks for grid in grids if grid.keys >= 4096 * KV_HEADS) >= profile.multiprocessors


@pytest.mark.parametrize("budget", ["auto", "64MiB"])
def test_prefill_in_bf16_on_a_t4_takes_few_more_launches_than_in_fp16(budget):
    counts = {}
    for dtype in (torch.float16, torch.bfloat16):
        with Machine(num_gpus=1, profile=T4, compute=False) as machine:
            model = llama_8b(dtype)
            counts[dtype] = len(prefill_launches(machine, model, OffloadedCache(model, budget=budget)))
    assert counts[torch.bfloat16] <= 3 * counts[torch.float16]


def test_soft_capping_takes_large_tiles():
    with Machine(num_gpus=1, compute=False) as machine:
        model = llama_8b(torch.bfloat16, "gemma2", layer_types=["full_attention"], attn_implementation="eager")
        launches = prefill_launches(machine, model, OffloadedCache(model), chunks=2)
    scores = 32 * 8192**2 // 2
    assert scores / sum(launch.name == "tanh_" for launch in launches) >= 32 << 20


def test_prefill_on_an_h100_is_by_cudnn_and_needs_few_plans():
    with Machine(num_gpus=1, profile=H100, compute=False) as machine:
        model = llama_8b(torch.bfloat16)
        launches = prefill_launches(machine, model, OffloadedCache(model))
    assert {launch.name for launch in launches if "attention" in launch.name} == {"_scaled_dot_product_cudnn_attention"}
    assert len(machine.cudnn_plans) <= 4
