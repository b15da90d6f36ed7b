"""Every way of calling `generate`, and the promise that other calls are left alone."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from transformers import CompileConfig, DynamicCache, StaticCache, TextIteratorStreamer, pipeline

import kvoffload
from kvoffload import OffloadedCache, ResidentCache
from tests.models import assert_close, assert_same, offloading, on_gpus, prompt, run, tiny_model, tiny_tokenizer, to_gpu

MODES = {
    "sampling": {"do_sample": True, "top_p": 0.9},
    "samples": {"do_sample": True, "num_return_sequences": 3},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "beam_sampling": {"num_beams": 2, "do_sample": True},
    "lookup": {"prompt_lookup_num_tokens": 3},
    "guidance": {"guidance_scale": 1.5},
    "hidden_states": {"output_hidden_states": True},
}


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_one_cache_is_reset_and_reused_in_every_mode(gpus, mode):
    model, inputs = on_gpus(tiny_model(), gpus(1)), to_gpu(prompt(70))
    expected = run(model.generate, inputs, 5, **mode)
    cache = OffloadedCache(model, budget=40_000)
    run(model.generate, to_gpu(prompt(40, (0, 3), seed=5)), 2, cache=cache)
    cache.reset()
    assert_same(run(model.generate, inputs, 5, past_key_values=cache, **mode), expected)
    assert cache.stats().host_bytes
    assert_same(run(offloading(model, budget=40_000), inputs, 5, **mode), expected)


def test_a_streamer_on_another_thread():
    model, tokenizer, inputs = tiny_model(), tiny_tokenizer(), prompt(40)
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(run, offloading(model), inputs, streamer=streamer)
        text = "".join(streamer)
    assert_same(result.result(), run(model.generate, inputs))
    assert text == tokenizer.decode(result.result().sequences[0, 40:])


def test_the_text_generation_pipeline():
    model = tiny_model()
    generator = partial(
        pipeline("text-generation", model, tokenizer=tiny_tokenizer()), max_new_tokens=8, do_sample=False
    )
    cache = OffloadedCache(model)
    assert generator("a long document", cache=cache) == generator("a long document")
    assert cache.get_seq_length() == len("a long document") + 7


def test_a_lora_adapter(gpus):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    reference, inputs = peft.get_peft_model(tiny_model(), config), prompt(70)
    expected = run(reference.generate, inputs)
    model = on_gpus(reference, gpus(1))
    cache = OffloadedCache(model, budget=30_000)
    assert_same(run(model.generate, to_gpu(inputs), cache=cache), expected)
    assert cache.stats().host_bytes
    assert_same(run(offloading(model, budget=30_000), to_gpu(inputs)), expected)


@pytest.mark.parametrize("make", [ResidentCache, partial(ResidentCache, max_cache_len=70), OffloadedCache])
def test_autocast_is_as_accurate_as_stock(make):
    model, ids = tiny_model(), prompt(60)["input_ids"]
    truth = model(ids).logits

    def error(cache):
        with torch.autocast("cpu", torch.bfloat16):
            steps = [model(part, cache=cache).logits for part in ids.split([30, 20, *[1] * 10], dim=1)]
        return (torch.cat(steps, dim=1) - truth).norm()

    assert error(make(model)) < 1.5 * error(DynamicCache())


class Int8Linear(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.scale = float(linear.weight.abs().max() / 127)
        self.weight = torch.nn.Parameter((linear.weight / self.scale).round().to(torch.int8), requires_grad=False)

    def forward(self, hidden):
        return hidden @ (self.weight.to(hidden.dtype) * self.scale).T


def test_integer_weights_and_a_quantizer_that_cannot_compile():
    model, inputs = tiny_model(), prompt(40)
    for layer in model.model.layers:
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(layer.self_attn, name, Int8Linear(getattr(layer.self_attn, name)))
    model.hf_quantizer = type("Quantizer", (), {"is_compileable": False})()
    config = CompileConfig(backend=lambda *args, **kwargs: pytest.fail("compiled"))
    config._compile_all_devices = True
    expected = run(model.generate, inputs)
    for generate in (model.generate, offloading(model)):
        cache = ResidentCache(model, max_cache_len=50)
        assert_same(run(generate, inputs, cache=cache, compile_config=config), expected)
        assert cache.layers[0].keys.dtype == torch.float32


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
def test_calls_without_our_cache_are_bit_identical(family, attention):
    model, inputs = tiny_model(family, attention=attention), prompt(30, (0, 4))

    def others():
        caches = [{}, {"cache": StaticCache(model.config, 40)}, {"use_cache": False}]
        return torch.stack([torch.stack(run(model.generate, inputs, 3, **cache).logits) for cache in caches])

    before, attributes = others(), set(vars(model))
    cache = OffloadedCache(model)
    run(offloading(model), inputs, cache=cache)
    assert torch.equal(others(), before)
    assert torch.equal(torch.stack(run(copy.deepcopy(model).generate, inputs, 3).logits), before[0])
    with model.model.layers[2].register_forward_hook(lambda *args: 1 / 0), pytest.raises(ZeroDivisionError):
        run(offloading(model), inputs, cache=cache)
    assert torch.equal(others(), before)
    cache.close()
    assert torch.equal(others(), before)
    assert model.config._attn_implementation == attention
    assert set(vars(model)) == attributes
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())


def test_two_caches_in_turn():
    model, ids = tiny_model(), [prompt(30, seed=seed)["input_ids"] for seed in (0, 1)]
    caches, expected = [ResidentCache(model), OffloadedCache(model)], [model(row).logits for row in ids]
    for start, end in [(0, 20), (20, 21), (21, 30)]:
        for row, cache, logits in zip(ids, caches, expected, strict=True):
            assert_close(model(row[:, start:end], cache=cache).logits, logits[:, start:end])


def test_threads_with_their_own_caches_and_with_none():
    model = tiny_model("gemma3_text")
    jobs = [(prompt(40 + seed, (0, seed), seed=seed), seed % 3) for seed in range(12)]

    def generate(job):
        inputs, way = job
        ways = [
            model.generate,
            partial(model.generate, cache=OffloadedCache(model)),
            offloading(model, prefill_chunk_size=9),
        ]
        return run(ways[way], inputs)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(generate, jobs))
    for result, (inputs, _) in zip(results, jobs, strict=True):
        assert_same(result, run(model.generate, inputs))


def test_importing_changes_nothing_and_compiles_nothing():
    program = """
import sys
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as masks
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as attention
state = lambda: [dict(masks), dict(attention), set(vars(attention))]
before = state()
import kvoffload, device_maps
assert state() == before and "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_without_a_cache_argument_none_is_returned():
    assert "cache" not in run(partial(kvoffload.generate, tiny_model()), prompt(10), 2)
