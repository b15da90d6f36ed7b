"""Unmodified models and caches of transformers run on the simulator."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

from tests.simulator import Machine

aten = torch.ops.aten


PROMPT = torch.arange(1, 25).view(2, 12)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, eos_token_id=None)
    return AutoModelForCausalLM.from_config(config).eval()


def generate_logits(model, device, **options):
    torch.manual_seed(0)
    output = model.generate(
        PROMPT.to(device), max_new_tokens=4, output_logits=True, return_dict_in_generate=True, **options
    )
    return torch.stack(output.logits).cpu()


@pytest.mark.parametrize(
    ("places", "options", "mode"),
    [
        ((0, 0, 1, 1), {}, torch.no_grad),
        ((0, 0, 1, 1), {"num_beams": 2}, torch.inference_mode),
        ((0, "cpu", "disk", 1), {"do_sample": True}, torch.no_grad),
    ],
)
def test_a_split_model_gives_the_logits_of_the_cpu(model, tmp_path, places, options, mode):
    expected = generate_logits(model, "cpu", **options)
    model.save_pretrained(tmp_path)
    device_map = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
    device_map |= {f"model.layers.{index}": place for index, place in enumerate(places)}
    with Machine() as machine, ThreadPoolExecutor(1) as thread:
        split = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map)
        logits = thread.submit(mode()(generate_logits), split, 0, **options).result()
    torch.testing.assert_close(logits, expected)
    assert {launch.device for launch in machine.log if launch.kind == "peer"} == {0, 1}


@torch.no_grad()
def test_the_offloaded_cache_of_transformers_moves_all_kv_both_ways_for_each_token(model, machine):
    model, prompt = copy.deepcopy(model).cuda(), PROMPT.cuda()
    cache = DynamicCache(config=model.config, offloading=True)
    model(prompt, cache=cache)
    machine.log.clear()
    model(prompt[:, :1], cache=cache)

    kv_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    for kind in ("upload", "download"):
        moved = sum(launch.nbytes for launch in machine.log if launch.kind == kind)
        assert moved == pytest.approx(kv_bytes, rel=0.1)


@torch.no_grad()
def test_without_compute_a_large_model_has_memory_and_launches():
    config = LlamaConfig(num_hidden_layers=2, num_key_value_heads=8)
    with Machine(compute=False) as machine:
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        weight_bytes = torch.cuda.memory_allocated()
        cache = DynamicCache(config=config)
        model(torch.ones(1, 65536, dtype=torch.long, device=0), cache=cache, logits_to_keep=1)
        assert torch.cuda.memory_allocated() - weight_bytes == 2 * 65536 * 4096
    assert [launch.name for launch in machine.log].count("scaled_dot_product_attention") == 2
