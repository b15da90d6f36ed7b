"""Whatever the planner accepts runs under the caps that it was given, with the peak that it predicted."""

import gc
import re

import pytest
import torch
from accelerate import dispatch_model
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, LlamaConfig

import device_maps
import kvoffload
from device_maps import Plan, footprint
from kvoffload import BudgetError
from tests.models import assert_same, offloading, prompt, run, tiny_config, tiny_model, to_gpu
from tests.simulator import Machine

LLAMA_8B = LlamaConfig(
    vocab_size=128_256,
    intermediate_size=14_336,
    num_key_value_heads=8,
    max_position_embeddings=1 << 20,
    dtype="bfloat16",
)


def peaks_under_caps(config, plan, caps):
    """Runs the plan on GPUs that hold no values, so that real sizes cost nothing here."""
    with Machine(num_gpus=len(caps), compute=False) as machine:
        model = dispatched(config, plan.device_map)
        gc.collect()
        for index, cap in enumerate(caps):
            machine.set_memory(index, cap)
            torch.cuda.reset_peak_memory_stats(index)
        ids = prompt(plan.tokens - 2, (0,) * plan.batch_size)["input_ids"].to(model.device)
        kvoffload.generate(model, ids, budget=plan.budget, max_new_tokens=2)
        return [torch.cuda.max_memory_allocated(index) for index in range(len(caps))]


def dispatched(config, device_map):
    model = AutoModelForCausalLM.from_config(config, dtype=config.dtype).eval()
    return dispatch_model(model, device_map, skip_keys=model._skip_keys_device_placement)


@st.composite
def configs(draw):
    family = draw(st.sampled_from(["llama", "qwen3", "mistral", "gemma3_text"]))
    heads, layers = draw(st.sampled_from([4, 8])), draw(st.sampled_from([4, 6]))
    windows = {
        "mistral": {"sliding_window": 100},
        "gemma3_text": {
            "sliding_window": 100,
            "layer_types": ["sliding_attention", "full_attention"] * (layers // 2),
        },
    }
    return tiny_config(
        family,
        num_hidden_layers=layers,
        hidden_size=draw(st.sampled_from([128, 256])),
        intermediate_size=draw(st.sampled_from([256, 768])),
        num_attention_heads=heads,
        num_key_value_heads=heads // draw(st.sampled_from([1, 2, 4])),
        head_dim=draw(st.sampled_from([32, 64])),
        vocab_size=draw(st.sampled_from([128, 4000])),
        tie_word_embeddings=draw(st.booleans()),
        dtype=draw(st.sampled_from([torch.float32, torch.bfloat16])),
        **windows.get(family, {}),
    )


@settings(max_examples=20, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(
    config=configs(),
    caps=st.lists(st.integers(4_000_000, 30_000_000), min_size=1, max_size=4),
    tokens=st.sampled_from([50, 400, 1500]),
    batch_size=st.integers(1, 2),
)
def test_an_accepted_plan_runs_with_the_predicted_peak(config, caps, tokens, batch_size):
    try:
        plan = device_maps.plan(config, tokens=tokens, batch_size=batch_size, max_memory=dict(enumerate(caps)))
    except BudgetError:
        assume(False)
    assert Plan.from_json(plan.to_json()) == plan
    peaks = peaks_under_caps(config, plan, caps)
    for device in plan.devices[:-1]:
        assert device.peak == pytest.approx(peaks[device.device], rel=0.15)


def test_the_plan_runs_where_an_automatic_map_runs_out_of_memory(tmp_path):
    reference = tiny_model(
        hidden_size=128, intermediate_size=512, num_hidden_layers=8, num_key_value_heads=4, head_dim=32
    )
    reference.save_pretrained(tmp_path)
    caps, inputs = {0: 5_500_000, 1: 12_000_000}, prompt(600)
    expected = run(reference.generate, inputs, 3)
    plan = device_maps.plan(tmp_path, tokens=603, max_memory=caps)

    def generate(device_map, **options):
        with Machine(num_gpus=2) as machine:
            model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map, max_memory=dict(caps))
            for index, cap in caps.items():
                machine.set_memory(index, cap)
            assert_same(run(offloading(model, **options) if options else model.generate, to_gpu(inputs), 3), expected)

    with pytest.raises(torch.OutOfMemoryError):
        generate("auto")
    generate(plan.device_map, budget=plan.budget)


def test_a_real_shape_on_unequal_gpus():
    plan = device_maps.plan(LLAMA_8B, tokens=128_000, max_memory={0: "8GiB", "cuda:1": "24GiB", "cpu": "64GiB"})
    small, large, host = plan.devices
    assert small.weights + large.weights == pytest.approx(16.06e9, rel=0.001)
    assert small.num_layers + large.num_layers == 32
    assert small.num_layers < large.num_layers / 2
    assert small.kv + large.kv + host.kv == pytest.approx(128_000 * 128 * 1024, rel=0.02)
    assert all(device.peak < device.capacity for device in plan.devices)
    assert plan.max_tokens["gpu"] < 128_000 < plan.max_tokens["cpu"]
    assert (plan.device_map["model.embed_tokens"], plan.device_map["lm_head"]) == (0, 1)
    assert "[WWW" in str(plan)


def test_a_refusal_says_what_is_missing_and_what_would_fit():
    memory = {0: "24GiB", "cpu": "8GiB"}
    with pytest.raises(BudgetError, match=r"GiB more of host memory. Up to [\d,]+ tokens") as refusal:
        device_maps.plan(LLAMA_8B, tokens=500_000, max_memory=memory)
    fitting = int(re.search(r"Up to ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    assert device_maps.plan(LLAMA_8B, tokens=fitting, max_memory=memory).max_tokens["cpu"] == fitting
    with pytest.raises(BudgetError, match=r"7\.\d GiB more of GPU memory.*No length fits beside 15.0 GiB"):
        device_maps.plan(LLAMA_8B, tokens=100, max_memory={0: "8GiB", "cpu": "8GiB"})


def test_without_gpus_everything_is_on_the_cpu():
    plan = device_maps.plan(tiny_model(), tokens=100, max_memory={"cpu": "1GiB"})
    assert (plan.device_map, list(plan.budget)) == ({"": "cpu"}, ["cpu"])


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "deepseek_v3", "qwen3_5_text", "falcon_h1", "gpt_oss"])
def test_kv_by_layer_kind_is_what_the_model_caches(family):
    model = tiny_model(family)
    cache = kvoffload.ResidentCache(model)
    model(prompt(5)["input_ids"], cache=cache)
    state = cache.sequence.state.bytes_by_layer() if cache.sequence.state else {}
    for index, (layer, predicted) in enumerate(zip(cache.layers, footprint.layer_caches(model.config, 4), strict=True)):
        assert predicted.token_bytes == (layer.store.token_bytes if hasattr(layer, "store") else 0)
        assert predicted.state_bytes == sum(state.get(index, {}).values())
        assert predicted.window == getattr(layer, "sliding_window", None)


@pytest.mark.parametrize(
    "arguments",
    [{"tokens": 0}, {"tokens": 1.5}, {"batch_size": -1}, {"dtype": "int3"}, {"max_memory": {"gpu": 1}}],
)
def test_malformed_arguments(arguments):
    with pytest.raises(ValueError, match=r"must be|is not a device"):
        device_maps.plan(LLAMA_8B, **{"tokens": 10, **arguments})
