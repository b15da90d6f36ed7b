"""The planner sizes quantized weights, heeds the context and the disk, and names what would help."""

import copy
import json
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, GptOssConfig, LlamaConfig

import device_maps
import kvoffload
from device_maps import Plan
from device_maps.context import context_length, extend_with_yarn
from kvoffload import BudgetError, UnsupportedModelError
from tests import plan_scan
from tests.models import prompt, tiny_config, tiny_model

GIB = 1 << 30
LLAMA_3 = {"vocab_size": 128_256, "num_key_value_heads": 8, "max_position_embeddings": 131_072, "dtype": "bfloat16"}
LLAMA_8B = LlamaConfig(intermediate_size=14_336, **LLAMA_3)
LINEAR_8B, DENSE_8B = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14_336), 2 * 2 * 128_256 * 4096
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 128}}
    },
}
SMALL = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 2, "dtype": torch.bfloat16}


def quantized(config, settings):
    config = copy.deepcopy(config)
    config.quantization_config = settings
    return config


def planned_weights(source, **options):
    return device_maps.plan(source, tokens=10, max_memory={0: "2TB"}, **options).devices[0].weights


def loaded_weights(model):
    """The bytes of all that a checkpoint would hold, scales included."""

    def parts(tensor):
        names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
        return [part for name in names for part in parts(getattr(tensor, name))] or [tensor]

    return sum({part.data_ptr(): part.nbytes for t in model.state_dict().values() for part in parts(t)}.values())


def test_8b_in_nf4_reads_128k_tokens_on_8_gib():
    plan = device_maps.plan(
        LLAMA_8B, tokens=131_072, max_memory={0: "8GiB", "cpu": "32GiB"}, quantization_config="bnb-4bit"
    )
    gpu, host = plan.devices
    assert gpu.weights == pytest.approx(DENSE_8B + LINEAR_8B * 4.127 / 8, rel=0.001)
    assert gpu.workspace == 4096 * 14_336 * 2
    assert gpu.peak < 8 * GIB
    assert gpu.kv + host.kv == pytest.approx(16 * GIB, rel=0.02)
    assert plan.max_tokens["cpu"] == plan.context_length == 131_072
    embedding = DENSE_8B / 2
    assert plan.tokens_per_second == pytest.approx(1 / ((gpu.weights - embedding + gpu.kv) / 400e9 + host.kv / 60e9))
    assert re.search(r"Estimated speed: at most 3\.\d\d tokens/s.* in host memory at 60 GB/s", str(plan))
    assert Plan.from_json(plan.to_json()) == plan


def test_70b_in_awq_fits_two_24_gib_cards():
    sizes = {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80, "num_attention_heads": 64}
    config = quantized(LlamaConfig(**sizes, **LLAMA_3), AWQ)
    plan = device_maps.plan(config, tokens=131_072, max_memory={0: "24GiB", 1: "24GiB", "cpu": "64GiB"})
    linear = 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28_672)
    assert sum(d.weights for d in plan.devices) == pytest.approx(2 * DENSE_8B + linear * (4 + 20 / 128) / 8, rel=0.001)
    assert [device.num_layers for device in plan.devices] == [40, 40, 0]


def test_gpt_oss_20b_in_mxfp4_fits_16_gib():
    dense = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = GptOssConfig(num_hidden_layers=24, num_local_experts=32, dtype="bfloat16")
    config = quantized(config, {"quant_method": "mxfp4", "modules_to_not_convert": dense})
    plan = device_maps.plan(config, tokens=131_072, max_memory={0: "16GiB", "cpu": "16GiB"})
    experts, attention = 24 * 32 * 3 * 2880**2, 24 * 2880 * 2 * (4096 + 512)
    assert plan.devices[0].weights == pytest.approx(
        experts * 4.25 / 8 + 2 * (attention + 2 * 201_088 * 2880), rel=0.003
    )
    assert plan.read_bytes["gpu"] - plan.devices[0].kv < 4e9  # Four experts of 32.
    assert "kernels" in plan.notes[0]
    assert planned_weights(config, quantization_config={"quant_method": "mxfp4", "dequantize": True}) > 41e9


def torchao(kind, **data):
    return {"quant_method": "torchao", "quant_type": {"default": {"_type": kind, "_version": 2, "_data": data}}}


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, 4 + 20 / 32),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {r"-:.*\.1?[0-7]\..*": {}}}, (16 + 4 + 20 / 128) / 2),
        (AWQ | {"modules_to_not_convert": [f"model.layers.{index}" for index in range(8)]}, 4 + 0.75 * (4 + 20 / 128)),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8),
        ({"quant_method": "fbgemm_fp8"}, 8),
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32], "scale_fmt": "ue8m0"}, 8.25),
        (W4A16, 4 + 16 / 128),
        (torchao("Int4WeightOnlyConfig", group_size=32), 5),
    ],
)
def test_weights_follow_the_formats_arithmetic(settings, bits):
    expected = DENSE_8B + LINEAR_8B * bits / 8
    assert planned_weights(quantized(LLAMA_8B, settings)) == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}),
        ("llama", {"load_in_4bit": True, "llm_int8_skip_modules": ["down_proj"]}),
        ("llama", {"load_in_8bit": True}),
        ("mixtral", {"load_in_4bit": True}),
        ("gpt2", {"load_in_4bit": True}),
    ],
)
def test_bitsandbytes_weights_are_the_loaded_ones(tmp_path, family, settings):
    tiny_model(family, max_position_embeddings=64, **SMALL).save_pretrained(tmp_path)
    config = BitsAndBytesConfig(**settings)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    loaded = pytest.approx(loaded_weights(model), rel=0.01)
    assert planned_weights(tmp_path, quantization_config=config) == loaded
    assert planned_weights(model) == loaded
    model.save_pretrained(tmp_path / "quantized")
    assert planned_weights(tmp_path / "quantized") == loaded


@pytest.mark.parametrize("name", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig", "IntxWeightOnlyConfig"])
def test_torchao_weights_are_the_loaded_ones(tmp_path, name):
    recipe = getattr(pytest.importorskip("torchao.quantization"), name)()
    from transformers import TorchAoConfig

    tiny_model(**SMALL).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=TorchAoConfig(recipe))
    planned = planned_weights(tmp_path, quantization_config=TorchAoConfig(recipe))
    assert planned == pytest.approx(loaded_weights(model), rel=0.01)


def test_compressed_tensors_weights_are_the_loaded_ones_before_and_after_a_pass(tmp_path):
    package = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor

    model = tiny_model(**SMALL)
    package.apply_quantization_config(model, package.QuantizationConfig(**W4A16 | {"quantization_status": "frozen"}))
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    device = device_maps.plan(tmp_path, tokens=10, max_memory={0: "1GB"}).devices[0]
    assert device.weights == pytest.approx(loaded_weights(model), rel=0.01)
    model(**prompt(3))
    assert device.weights + device.workspace == pytest.approx(loaded_weights(model), rel=0.02)


def test_weights_that_the_first_pass_expands_must_fit_expanded():
    with pytest.raises(BudgetError, match=r"first forward pass dequantizes the weights for good, which adds 9\.6 GiB"):
        device_maps.plan(quantized(LLAMA_8B, W4A16), tokens=100, max_memory={0: "8GiB"})


def test_the_checkpoints_headers_show_what_its_settings_do_not(tmp_path):
    quantized(tiny_config(**SMALL), AWQ).save_pretrained(tmp_path)
    from_settings = planned_weights(tmp_path)
    left_dense = {"model.layers.0.mlp.up_proj.weight": torch.zeros(512, 256, dtype=torch.float16)}
    save_file(left_dense, tmp_path / "model.safetensors")
    assert planned_weights(tmp_path) - from_settings == 512 * 256 * (16 - 4 - 20 / 128) / 8


@pytest.mark.parametrize("settings", [{"quant_method": "aqlm"}, {"bits": 4}, torchao("NewConfig")])
def test_an_unknown_method_is_an_error(settings):
    with pytest.raises(UnsupportedModelError, match="cannot size"):
        planned_weights(quantized(tiny_config(), settings))


def test_a_quantized_checkpoint_is_not_quantized_again():
    with pytest.raises(ValueError, match="already quantized with awq"):
        planned_weights(quantized(tiny_config(), AWQ), quantization_config="bnb-4bit")


def test_a_plan_stays_within_the_context_which_yarn_extends():
    config, memory = tiny_config("qwen3"), {0: "1GB", "cpu": "1GB"}
    assert device_maps.plan(config, tokens=100, max_memory=memory).max_tokens == {"gpu": 8192, "cpu": 8192}
    with pytest.raises(BudgetError, match=r"reads at most 8,192 tokens, not 20,000.*--yarn 3"):
        device_maps.plan(config, tokens=20_000, max_memory=memory)
    extend_with_yarn(config, 3)
    assert device_maps.plan(config, tokens=20_000, max_memory=memory).max_tokens["gpu"] == 3 * 8192


def test_yarn_leaves_sliding_layers_alone_and_refuses_other_positions():
    config = tiny_config("gemma3_text")
    extend_with_yarn(config, 4, 4096)
    assert {kind: rope["rope_type"] for kind, rope in config.rope_parameters.items()} == {
        "full_attention": "yarn",
        "sliding_attention": "default",
    }
    assert context_length(config) == 16_384
    with pytest.raises(UnsupportedModelError, match="no rotary positions"):
        extend_with_yarn(tiny_config("gpt2"), 2)


def test_8_bit_kv_is_planned_as_it_is_stored(tmp_path):
    model = tiny_model()
    with kvoffload.OffloadedCache(model, kv_dtype="int8") as cache:
        kvoffload.generate(model, **prompt(1500), cache=cache, max_new_tokens=1)
        cache.save(tmp_path / "kv")
    planned = device_maps.plan(model, tokens=1500, max_memory={"cpu": "1GB"}, kv_dtype="int8").devices[0].kv
    assert planned == pytest.approx((tmp_path / "kv").stat().st_size, rel=0.15)


def test_the_disk_takes_what_host_memory_cannot():
    options = {"tokens": 131_072, "quantization_config": "bnb-4bit"}
    plan = device_maps.plan(LLAMA_8B, max_memory={0: "8GiB", "cpu": "8GiB", "disk": "20GiB"}, **options)
    gpu, host, disk = plan.devices
    assert gpu.kv + host.kv + disk.kv == pytest.approx(16 * GIB, rel=0.02)
    assert host.kv <= host.budget
    assert plan.max_tokens["gpu"] < plan.max_tokens["cpu"] < plan.max_tokens["disk"] == 131_072
    assert plan.tokens_per_second < 3e9 / disk.kv
    with pytest.raises(BudgetError, match="more of disk space"):
        device_maps.plan(LLAMA_8B, max_memory={0: "8GiB", "cpu": "8GiB", "disk": "2GiB"}, **options)


@pytest.mark.parametrize(
    ("host", "advice"),
    [
        ("32GiB", "--quantization bnb-4bit."),
        ("12GiB", "--offload-folder FOLDER --quantization bnb-4bit, or with --kv-dtype int8 --quantization bnb-4bit."),
    ],
)
def test_a_refusal_names_the_flags_that_would_work(host, advice):
    with pytest.raises(BudgetError, match=re.escape(f"It would fit with {advice}") + "$"):
        device_maps.plan(LLAMA_8B, tokens=131_072, max_memory={0: "8GiB", "cpu": host})


def test_json_from_the_first_release_still_opens():
    device = dict.fromkeys(("device", "capacity", "first_layer", "num_layers", "weights", "kv", "staging"), 0)
    fields = {"tokens": 1, "batch_size": 1, "dtype": "float32", "device_map": {"": 0}, "prefill_chunk_size": 1}
    fields |= {"devices": [device | {"activations": 0, "budget": 5}], "max_tokens": {"gpu": 9}, "budget": {"0": 5}}
    plan = Plan.from_json(json.dumps(fields))
    assert plan.budget == {0: 5}
    assert "9 tokens on the GPUs" in str(plan)


@pytest.mark.parametrize("name", ["mamba", "gemma3", "bart", "qwen3_next", "xlnet", "blt", "musicgen_melody_decoder"])
def test_a_default_config_gets_a_plan_or_a_clear_refusal(name):
    assert re.match("plan|BudgetError|UnsupportedModelError", plan_scan.outcome(AutoConfig.for_model(name)))


def test_planning_allocates_no_weights():
    result = subprocess.run([sys.executable, "-m", "tests.plan_scan", "deepseek_v3"], capture_output=True, text=True)
    gigabytes = re.search(r"([\d.]+) GB, BudgetError.*No length fits beside 2\.4 TiB", result.stdout)[1]
    assert float(gigabytes) < 1
