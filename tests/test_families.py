"""Each family matches stock on the path that it is meant to take, so that a quiet fallback fails."""

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
    EncoderDecoderCache,
)

import kvoffload
from kvoffload import OffloadedCache, ResidentCache, UnsupportedModelError
from kvoffload.hf import families
from tests.models import assert_close, assert_same, count_tokens, offloading, on_gpus, prompt, run, tiny_model, to_gpu
from tests.multimodal import seq2seq, vision_model, with_image
from tests.sweep.compare import BLOCK, NOT_OFFLOADED, REFUSED, WHOLE, path_of, third_of_kv, verdict
from tests.sweep.toys import toy_model

PATHS = {
    BLOCK: """llama mistral qwen2 qwen3 qwen3_5_text phi phi3 gemma2 gemma3_text gemma4_text gpt_oss mixtral gpt2
        jamba bamba falcon_h1 qwen3_next lfm2 modernbert-decoder opt falcon deepseek_v3 minicpm3 llama4_text
        deepseek_v32 glm_moe_dsa qwen4_text""",
    WHOLE: "diffllama doge jetmoe bloom mpt gpt_neo xglm cpmant prophetnet",
    NOT_OFFLOADED: "mamba deepseek_v4",
    REFUSED: "rwkv minimax openai-gpt",
}


@pytest.mark.parametrize(("model_type", "path"), [(name, path) for path in PATHS for name in PATHS[path].split()])
def test_the_sweep_finds_the_stated_path(model_type, path):
    result = verdict(model_type)
    assert result.path == path, result.reason


@pytest.mark.parametrize("model_type", ["git", "moshi"])
def test_families_that_chunking_would_change(model_type):
    assert verdict(model_type).path in (BLOCK, WHOLE)


@pytest.mark.parametrize("model_type", sorted(families.CONTINUES_ITS_STATE))
def test_recurrent_families_that_are_chunked_stay_right(model_type):
    model, inputs = toy_model(model_type), prompt(40, (0, 7))
    expected, counts = run(model.generate, inputs, 3), count_tokens(model)
    assert_same(run(offloading(model), inputs, 3, prefill_chunk_size=6), expected)
    assert max(counts) == 12


@pytest.mark.parametrize("decode", ["prefetch", "host"])
@pytest.mark.parametrize(
    ("family", "attention"),
    [
        *((family, None) for family in ("mistral", "gemma3_text", "gemma4_text", "qwen3_5_text", "falcon_h1")),
        *((family, "eager") for family in ("gemma2", "gpt_oss", "llama")),
    ],
)
def test_softcaps_sinks_windows_and_shared_kv_with_beams(gpus, family, attention, decode):
    reference, inputs = tiny_model(family, attention=attention), prompt(50, (0, 11))
    expected = run(reference.generate, inputs, 6, num_beams=2)
    resident = ResidentCache(reference)
    assert_same(run(reference.generate, inputs, 6, num_beams=2, cache=resident), expected)
    model = on_gpus(reference, gpus(1))
    cache = OffloadedCache(model, budget=third_of_kv(resident), decode=decode)
    assert_same(run(offloading(model), to_gpu(inputs), 6, num_beams=2, cache=cache, prefill_chunk_size=20), expected)
    assert path_of(cache) == BLOCK
    assert cache.stats().host_bytes


def test_a_sliding_layer_holds_only_its_window():
    model = tiny_model("mistral")
    cache, sizes = ResidentCache(model), []
    for ids in prompt(400)["input_ids"].split([200, *[1] * 200], dim=1):
        model(ids, cache=cache)
        sizes.append(cache.stats().device_bytes["cpu"])
    assert max(sizes) <= 4 * 24 * 2 * 32 * 4


def test_recurrent_state_follows_its_layer_and_counts(gpus):
    reference, inputs = tiny_model("qwen3_5_text"), prompt(200)
    expected = run(reference.generate, inputs, 4)
    model = on_gpus(reference, gpus(2))
    cache = OffloadedCache(model, budget=20_000, decode="prefetch")
    assert_same(run(model.generate, to_gpu(inputs), 4, cache=cache), expected)
    linear = [cache.layers[index] for index in (0, 1, 3, 4)]
    assert [layer.recurrent_states[0].device.index for layer in linear] == [0, 0, 1, 1]
    state = 2 * (linear[0].recurrent_states[0].nbytes + linear[0].conv_states[0].nbytes)
    assert cache.layers[2].store.device_bytes + state < cache.stats().device_bytes["cuda:0"] <= 20_000


def test_output_attentions_takes_the_whole_layer_path(gpus):
    reference, inputs = tiny_model(attention="eager"), prompt(60, (0, 4))
    expected = run(reference.generate, inputs, 3, output_attentions=True)
    model = on_gpus(reference, gpus(1))
    cache = OffloadedCache(model, budget=40_000)
    actual = run(offloading(model), to_gpu(inputs), 3, output_attentions=True, cache=cache)
    assert_same(actual, expected)
    for ours, theirs in zip(actual.attentions, expected.attentions, strict=True):
        assert_close(torch.stack(ours), torch.stack(theirs))
    assert (path_of(cache), bool(cache.stats().host_bytes)) == (WHOLE, True)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("family", ["t5", "bart", "whisper"])
def test_encoder_decoder_models(gpus, family, beams, tmp_path):
    model, inputs = seq2seq(family)
    expected = run(model.generate, inputs, num_beams=beams)
    assert_same(run(model.generate, inputs, num_beams=beams, cache=ResidentCache(model, max_cache_len=12)), expected)
    model, inputs = on_gpus(model, gpus(1)), to_gpu(inputs)
    cache = OffloadedCache(model, budget=40_000 * beams)
    assert isinstance(cache, EncoderDecoderCache)
    assert_same(run(model.generate, inputs, num_beams=beams, cache=cache), expected)
    assert cache.stats().host_bytes
    assert_same(run(offloading(model), inputs, num_beams=beams, cache=cache.fork()), expected)
    assert_same(run(offloading(model), inputs, num_beams=beams), expected)
    with pytest.raises(UnsupportedModelError, match="cannot be saved"):
        cache.save(tmp_path / "kv")


@pytest.mark.parametrize("family", ["llava", "qwen2_vl", "gemma3"])
def test_vision_models_in_chunks_that_would_cut_the_image(gpus, family):
    model = vision_model(family)
    inputs = with_image(family, prompt(25)["input_ids"], prompt(30, seed=1)["input_ids"])
    expected = run(model.generate, inputs)
    assert_same(run(model.generate, inputs, cache=ResidentCache(model)), expected)
    model = on_gpus(model, gpus(1))
    cache, counts = OffloadedCache(model, budget=20_000), count_tokens(model)
    assert_same(run(offloading(model), to_gpu(inputs), cache=cache, prefill_chunk_size=10), expected)
    assert max(counts) < 26
    assert cache.stats().host_bytes


@pytest.mark.weights
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", AutoModelForCausalLM),
        ("distilbert/distilgpt2", AutoModelForCausalLM),
        ("google-t5/t5-small", AutoModelForSeq2SeqLM),
        ("openai/whisper-tiny", AutoModelForSpeechSeq2Seq),
    ],
)
def test_real_weights_give_stocks_tokens(name, kind):
    model = kind.from_pretrained(name, dtype=torch.float32)
    if kind is AutoModelForSpeechSeq2Seq:
        inputs = {"input_features": torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0)) / 3}
    else:
        text = "translate English to German: The lighthouse keeper counted the boats in the harbour, and then"
        inputs = dict(AutoTokenizer.from_pretrained(name)(text, return_tensors="pt"))
    expected = run(model.generate, inputs, 12)
    for make in (ResidentCache, OffloadedCache):
        assert_same(run(model.generate, inputs, 12, cache=make(model)), expected)
    assert (
        kvoffload.generate(model, **inputs, max_new_tokens=12).tolist()
        == model.generate(**inputs, max_new_tokens=12).tolist()
    )


@pytest.mark.parametrize("rows", [1, 2])
def test_whisper_starts_each_segment_of_a_long_recording_afresh(rows):
    model, _ = seq2seq("whisper")
    model.generation_config.update(min_new_tokens=None)
    model.generation_config.no_timestamps_token_id = 126
    inputs = {"input_features": torch.randn(rows, 8, 400), "attention_mask": torch.ones(rows, 400, dtype=torch.long)}
    options = {
        "return_timestamps": True,
        "return_segments": True,
        "return_dict_in_generate": True,
        "output_logits": True,
    }

    def logits(generate, **cache):
        segments = generate(**inputs, max_new_tokens=6, **options, **cache)["segments"][0]
        return torch.cat([torch.stack(segment["result"]["logits"]) for segment in segments])

    expected = logits(model.generate)
    assert len(expected) > 6
    assert_close(logits(offloading(model)), expected)
    assert_close(logits(model.generate, cache=ResidentCache(model)), expected)
