"""Models split over GPUs in one process: where each layer's KV lies, and what each stage waits for."""

import pytest
import torch
from accelerate import dispatch_model
from transformers import AutoModelForCausalLM, CompileConfig

import kvoffload
from device_maps.resolver import META, DeviceResolver
from kvoffload import OffloadedCache, ResidentCache
from kvoffload.records import Tier
from tests.models import assert_close, assert_same, offloading, on_gpus, prompt, run, tiny_model, to_gpu


def split(model, layer_devices, *, first=0, norm=None, head=None):
    last = layer_devices[-1] if norm is None else norm
    device_map = {f"model.layers.{index}": device for index, device in enumerate(layer_devices)}
    device_map |= {"model.embed_tokens": first, "model.rotary_emb": last, "model.norm": last}
    device_map["lm_head"] = last if head is None else head
    return dispatch_model(model, device_map, skip_keys=model._skip_keys_device_placement)


@pytest.mark.parametrize("decode", ["prefetch", "auto"])
@pytest.mark.parametrize("devices", [(0, 1, 1, 1, 1, 1), (2, 2, 0, 1, 1, 0), (0, 1, 1, 2, 3, 3)], ids=str)
def test_uneven_and_out_of_order_maps(gpus, devices, decode):
    gpus(max(devices) + 1)
    inputs = prompt(150, (0, 9))
    expected = run(tiny_model(num_hidden_layers=6).generate, inputs, 5, num_beams=2)
    model = split(tiny_model(num_hidden_layers=6), devices)
    budget = {gpu: 30_000 * devices.count(gpu) for gpu in devices}
    cache = OffloadedCache(model, budget=budget, decode=decode)
    assert_same(run(offloading(model), to_gpu(inputs), 5, num_beams=2, cache=cache), expected)
    assert tuple(layer.keys.device.index for layer in cache.layers) == devices
    assert all(cache.stats().device_bytes[f"cuda:{gpu}"] <= size for gpu, size in budget.items())
    assert all(any(s.tier is Tier.HOST for s in layer.store.segments) for layer in cache.layers)


@pytest.mark.parametrize("fixed", [False, True])
def test_gemma2_with_the_head_on_the_first_gpu_and_the_norm_on_the_second(gpus, fixed):
    gpus(2)
    shape = {"num_hidden_layers": 26, "attention": "eager", "initializer_range": 0.05}
    reference, inputs = tiny_model("gemma2", **shape), prompt(40)
    model = split(tiny_model("gemma2", **shape), [0] * 13 + [1] * 13, head=0)
    cache = ResidentCache(model, max_cache_len=50) if fixed else OffloadedCache(model, budget=60_000)
    assert_close(model(**to_gpu(inputs), cache=cache).logits, reference(**inputs).logits)
    cache.reset()
    actual = run(model.generate, to_gpu(inputs), 3, cache=cache, disable_compile=True)
    assert_same(actual, run(reference.generate, inputs, 3))
    for index, layer in enumerate(cache.layers):
        assert layer.keys.device.index == index // 13
        assert layer.counter() is None or layer.counter().device.index == index // 13
    assert fixed or [cache.layers[index].store.link.device.index for index in (0, 13)] == [0, 1]


@pytest.mark.parametrize("fixed", [False, True])
def test_weights_on_the_cpu_and_on_disk_with_compile_asked_for(gpus, fixed, tmp_path):
    gpus(1)
    reference, inputs = tiny_model(), prompt(80)
    reference.save_pretrained(tmp_path)
    device_map = {f"model.layers.{index}": device for index, device in enumerate([0, "cpu", "disk", "cpu"])}
    device_map |= {"model.embed_tokens": "cpu", "model.rotary_emb": 0, "model.norm": "disk", "lm_head": 0}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "weights")
    for generate in (model.generate, offloading(model)):
        cache = ResidentCache(model, max_cache_len=90) if fixed else OffloadedCache(model, budget=30_000)
        actual = run(generate, to_gpu(inputs), 4, cache=cache, compile_config=CompileConfig(backend="eager", mode=None))
        assert_same(actual, run(reference.generate, inputs, 4))
        assert {str(layer.keys.device) for layer in cache.layers} == {"cuda:0"}
        assert fixed or cache.stats().host_bytes


def test_a_long_prompt_fits_on_a_small_first_gpu(machine):
    reference, inputs = tiny_model("gemma3_text"), prompt(1200, (0, 100))
    expected = run(reference.generate, inputs, 2)
    model = on_gpus(reference, [0, 1])
    machine.set_memory(0, torch.cuda.memory_allocated(0) + 1_500_000)
    with pytest.raises(torch.OutOfMemoryError):
        run(model.generate, to_gpu(inputs), 2)
    assert_same(run(offloading(model), to_gpu(inputs), 2), expected)


def test_the_first_keys_decide_a_layers_device_not_the_hint():
    model = tiny_model().model
    assert DeviceResolver(model).expected_device(9) == torch.device("cpu")
    model.layers[3].to("meta")
    resolver = DeviceResolver(model)
    assert resolver.expected_device(1) == torch.device("cpu")
    assert resolver.expected_device(9) == META
    resolver.place(1, torch.device("cuda", 3))
    assert resolver.expected_device(1) == torch.device("cuda", 3)
    with pytest.raises(ValueError, match="weights are not loaded"):
        resolver.place(2, META)


def chunk_log(machine, family, num_layers, stages, padding, budget):
    """The launches of a prefill of five chunks, each labelled with its chunk and layer."""
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * (num_layers // 2)} if family != "llama" else {}
    model = on_gpus(tiny_model(family, num_hidden_layers=num_layers, **kinds), list(range(stages)))
    chunks = iter(range(99))

    def label(layer):
        def hook(*args):
            machine.label = (next(chunks) if layer == "start" else machine.label[0], layer)

        return hook

    model.model.embed_tokens.register_forward_pre_hook(label("start"))
    for index, layer in enumerate(model.model.layers):
        layer.input_layernorm.register_forward_pre_hook(label(index))
    inputs = to_gpu(prompt(200, padding))
    machine.log.clear()
    machine.label = None
    kvoffload.generate(model, **inputs, budget=budget, max_new_tokens=1, prefill_chunk_size=40)
    return [launch for launch in machine.log if launch.label]


@pytest.mark.parametrize("budget", ["auto", 30_000])
@pytest.mark.parametrize(("family", "padding"), [("llama", (0,)), ("llama", (0, 7)), ("gemma3_text", (0, 7))])
@pytest.mark.parametrize("stages", [2, 3])
def test_the_first_stage_does_not_wait_for_the_seconds_work_on_the_chunk_before(
    machine, stages, family, padding, budget
):
    log = chunk_log(machine, family, 2 * stages, stages, padding, budget)

    def layer_kernels(chunk, gpu):
        labels = [(chunk, layer) for layer in (2 * gpu, 2 * gpu + 1)]
        return [x for x in log if x.kind == "kernel" and x.device == gpu and x.label in labels]

    for chunk in range(4):
        for gpu in range(stages - 1):
            ahead, behind = layer_kernels(chunk + 1, gpu), layer_kernels(chunk, gpu + 1)
            assert ahead
            assert behind
            assert not any(kernel.after(behind[0]) for kernel in ahead), (chunk, gpu)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_copies_between_gpus_do_not_grow_with_the_layers(machine, family):
    counts = [
        sum(x.kind == "peer" and x.label[0] == 2 for x in chunk_log(machine, family, layers, 2, (0, 7), "auto"))
        for layers in (4, 12)
    ]
    assert 0 < counts[0] == counts[1]
