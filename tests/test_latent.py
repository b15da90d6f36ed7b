"""Latent attention reads its latents where they lie, whatever stands between them and the keys."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, DynamicCache

from kvoffload import KVOffloadError, OffloadedCache, ResidentCache
from tests.models import assert_close, assert_same, offloading, on_gpus, prompt, run, tiny_model, to_gpu
from tests.simulator import Machine
from tests.sweep.compare import BLOCK, WHOLE, path_of
from tests.test_compile import config, graphs  # noqa: F401
from tests.test_cuda_graphs import captured, replayed


def latent_model(**changes):
    return tiny_model("deepseek_v3", **{"num_hidden_layers": 2} | changes)


def projections(model):
    return [layer.self_attn.kv_b_proj for layer in model.model.layers]


def with_adapters(model, *names):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=4, target_modules=["kv_b_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, settings, adapter_name=names[0])
    for name in names[1:]:
        model.add_adapter(name, settings)
    return model.eval()


@pytest.fixture
def expanded(monkeypatch):
    """The number of tokens in each expansion. It is on the class, since a hook would change the path."""
    attention, counts = type(latent_model().model.layers[0].self_attn), []
    expand = attention.expand_kv
    monkeypatch.setattr(attention, "expand_kv", lambda *args: counts.append(args[1].shape[2]) or expand(*args))
    return counts


@pytest.mark.parametrize(("decode", "chunk"), [("prefetch", 150), ("host", 40), ("auto", 150)])  # Only 40 is folded.
def test_beams_on_a_padded_batch(gpus, decode, chunk):
    reference, inputs = latent_model(), prompt(320, (0, 11))
    expected, model = run(reference.generate, inputs, 4, num_beams=2), on_gpus(reference, gpus(2))
    cache = OffloadedCache(model, budget=60_000, decode=decode)
    actual = run(offloading(model), to_gpu(inputs), 4, num_beams=2, cache=cache, prefill_chunk_size=chunk)
    assert_same(actual, expected)
    assert (path_of(cache), bool(cache.stats().host_bytes)) == (BLOCK, True)


def test_prefill_expands_runs_and_decoding_and_verifying_expand_nothing(expanded, tmp_path):
    model, ids = latent_model(), prompt(1240)["input_ids"]
    expected = model(ids).logits
    cache, logits = OffloadedCache(model, budget=100_000, offload_folder=tmp_path), []
    expanded.clear()
    logits += [model(chunk, cache=cache).logits for chunk in ids[:, :1200].split(200, dim=1)]
    assert 100 < max(expanded) <= 256
    expanded.clear()
    cache.activate_past_recording()
    logits += [model(chunk, cache=cache).logits for chunk in ids[:, 1200:].split([1, 7, 32], dim=1)]
    assert_close(torch.cat(logits, dim=1), expected)
    assert (expanded, bool(cache.stats().disk_bytes)) == ([], True)


@pytest.mark.parametrize("decode", ["prefetch", "host"])
def test_int8_records_give_what_their_dequantized_tensors_do(gpus, decode):
    model, ids = on_gpus(latent_model(), gpus(1)), prompt(500)["input_ids"].cuda()
    cache = OffloadedCache(model, budget=30_000, decode=decode, kv_dtype="int8")
    model(ids[:, :300], cache=cache)
    for step in ids[:, 300:].split([199, 1], dim=1):
        stock = DynamicCache(config=model.config)
        for index, layer in enumerate(cache.layers):
            stock.update(layer.keys, layer.values, index)
        assert_close(model(step, cache=cache).logits, model(step, cache=stock).logits)
    assert (path_of(cache), bool(cache.stats().host_bytes)) == (BLOCK, True)


@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_as_close_to_fp32_as_stock(autocast):
    exact, ids = latent_model(), prompt(330)["input_ids"]
    expected, model = exact(ids).logits, exact if autocast else copy.deepcopy(exact).bfloat16()

    def error(cache):
        with torch.autocast("cpu", enabled=autocast):
            logits = [model(part, cache=cache).logits for part in ids.split([150, 150, *[1] * 30], dim=1)]
        errors = (torch.cat(logits, dim=1) - expected).square().mean(dim=(0, 2))
        return torch.stack((errors[:300].mean(), errors[300:].mean())).sqrt()

    cache = ResidentCache(model)
    assert (error(cache) <= 1.5 * error(DynamicCache(config=model.config))).all()
    assert path_of(cache) == BLOCK


def test_adapters_that_change_between_steps_and_rows():
    model, ids = with_adapters(latent_model(), "x", "y"), prompt(203, (0, 0))["input_ids"]
    cache, stock = ResidentCache(model), DynamicCache(config=model.config)
    for part, names in zip(ids.split([200, 1, 1, 1], dim=1), ["xx", "xx", "yy", "xy"], strict=True):
        logits = (model(input_ids=part, cache=each, adapter_names=list(names)).logits for each in (cache, stock))
        assert_close(*logits)
        assert path_of(cache) == BLOCK


def test_a_projection_in_4_bits(tmp_path):
    latent_model(
        kv_lora_rank=64, q_lora_rank=64, qk_rope_head_dim=32, head_dim=32, intermediate_size=128
    ).save_pretrained(tmp_path)
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=quantization, device_map="cpu")
    assert projections(model)[0].weight.dtype == torch.uint8
    cache, stock = ResidentCache(model), DynamicCache(config=model.config)
    for part in prompt(102)["input_ids"].split([100, 1, 1], dim=1):
        assert_close(model(part, cache=cache).logits, model(part, cache=stock).logits, 3e-2)
    assert path_of(cache) == BLOCK


@pytest.mark.parametrize("change", [torch.tanh, lambda states: states + 0.5, lambda states: states.flip(-2)])
def test_an_expansion_that_stops_being_linear_takes_the_whole_layer_path(change):
    model, ids = latent_model(), prompt(62)["input_ids"]
    cache, stock = ResidentCache(model), DynamicCache(config=model.config)
    for part, path in zip(ids.split([60, 1, 1], dim=1), [BLOCK, WHOLE, WHOLE], strict=True):
        assert_close(model(part, cache=cache).logits, model(part, cache=stock).logits)
        assert path_of(cache) == path
        projections(model)[1].register_forward_hook(lambda module, args, output: change(output) * 1.5 + 0.1)


def test_an_expansion_of_another_form_takes_the_whole_layer_path(monkeypatch):
    model, inputs = latent_model(), prompt(60)
    attention = type(model.model.layers[0].self_attn)
    expand = attention.expand_kv
    monkeypatch.setattr(attention, "expand_kv", lambda self, latents, rotary: expand(self, latents, 2 * rotary))
    cache = ResidentCache(model)
    assert_same(run(model.generate, inputs, 3, cache=cache), run(model.generate, inputs, 3))
    assert path_of(cache) == WHOLE


@pytest.mark.parametrize("kind", ["adapter", "fixed"])
def test_one_whole_graph_decodes(graphs, kind):  # noqa: F811
    model, ids = latent_model(), prompt(66)["input_ids"]
    model = with_adapters(model, "x").base_model.model if kind == "adapter" else model
    cache = ResidentCache(model, max_cache_len=70 if kind == "fixed" else None)
    step = torch.compile(lambda token: model(token, cache=cache).logits, fullgraph=True, backend=graphs)
    logits = [model(ids[:, :60], cache=cache).logits, *map(step, ids[:, 60:].split(1, dim=1))]
    assert_close(torch.cat(logits, dim=1), model(ids).logits)
    assert (len(graphs), path_of(cache)) == (1, BLOCK)


def test_a_graph_that_reads_the_prompt_checks_the_expansion_itself(graphs):  # noqa: F811
    model, ids = latent_model(num_hidden_layers=1), prompt(40)["input_ids"]
    read = torch.compile(lambda cache: model(ids, cache=cache).logits, fullgraph=True, backend=graphs)
    assert_close(read(ResidentCache(model)), model(ids).logits)
    projections(model)[0].register_forward_hook(lambda module, args, output: output.tanh())
    torch.compiler.reset()
    with pytest.raises(KVOffloadError, match="linear map"):
        read(ResidentCache(model))


def test_a_cuda_graph_replays_a_step(gpus):
    model, ids = on_gpus(latent_model(), gpus(1)), prompt(30)["input_ids"].cuda()
    cache = ResidentCache(model, max_cache_len=40)
    model(ids[:, :10], cache=cache)
    assert_close(replayed(model, cache, captured(model, cache, 1), ids, 25), model(ids).logits[:, 25:])


def test_peak_device_memory_does_not_grow_with_ten_times_the_tokens():
    peaks = []
    for tokens in (400, 4000):
        with Machine(num_gpus=1):
            model = latent_model(num_hidden_layers=1).cuda()
            ids = prompt(tokens)["input_ids"].cuda()
            torch.cuda.reset_peak_memory_stats()
            offloading(model)(ids, max_new_tokens=3, budget=60_000, prefill_chunk_size=200)
            peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] - peaks[0] < 3600 * 64  # Ids, positions and masks. A token's expanded KV has 640 bytes.
