"""A refused call loses nothing, no argument turns off chunking or reuse unannounced, and what is sound is accepted."""

import logging
import pickle
import threading
from functools import partial

import pytest
import torch
from transformers import GenerationConfig, TextIteratorStreamer

import kvoffload
from kvoffload import BudgetError, OffloadedCache, ResidentCache
from tests.models import (
    AGAIN,
    as_prompt,
    assert_close,
    assert_same,
    count_tokens,
    followed_by,
    offloading,
    on_gpus,
    prompt,
    run,
    tiny_model,
    tiny_tokenizer,
    to_gpu,
)
from tests.multimodal import seq2seq, vision_model, with_image
from tests.sweep.toys import toy_model
from tests.test_saving import small_disk  # noqa: F401

DOCUMENT = prompt(100)
LONGER = followed_by(DOCUMENT, prompt(10, seed=1))


def assert_still_holds_the_document(model, cache):
    inputs = {name: tensor.to(model.device) for name, tensor in LONGER.items()}
    assert (cache.get_seq_length(), cache.batch_size) == (100, 1)
    assert_same(run(offloading(model), inputs, 2, cache=cache), run(model.generate, inputs, 2))
    assert cache.stats().reused_tokens >= 100 - AGAIN


def saved(length, path):
    model = tiny_model()
    run(offloading(model), prompt(length, seed=3), 1, cache=(cache := ResidentCache(model)))
    cache.save(path)
    return path


@pytest.mark.parametrize("host", [500_000, 600_000, 640_000, 700_000, 920_000])
def test_a_file_loads_or_leaves_the_cache(machine, host, tmp_path):
    path, model = saved(600, tmp_path / "kv"), on_gpus(tiny_model(), [0])
    cache = OffloadedCache(model, budget={0: 30_000, "cpu": host})
    run(offloading(model), to_gpu(DOCUMENT), 1, cache=cache)
    try:
        assert cache.load(path).get_seq_length() == 600
        assert host >= 600_000
    except BudgetError:
        assert host < 920_000
        assert_still_holds_the_document(model, cache)


def test_a_file_that_the_disk_has_no_room_for_leaves_the_cache(tmp_path, small_disk):  # noqa: F811
    path, model = saved(600, tmp_path / "kv"), tiny_model()
    cache = OffloadedCache(model, budget=200_000, offload_folder=tmp_path)
    run(offloading(model), DOCUMENT, 1, cache=cache)
    with pytest.raises(BudgetError, match="space"), small_disk:
        cache.load(path)
    assert_still_holds_the_document(model, cache)


REFUSED = {
    "large_batch": (BudgetError, {**prompt(100, (0,) * 16, seed=2)}),
    "long_prompt": (BudgetError, {**prompt(3000, seed=2)}),
    "temperature": (ValueError, {**prompt(50, seed=2), "do_sample": True, "temperature": -1.0}),
    "stop_strings": (ValueError, {**prompt(50, seed=2), "stop_strings": ["x"]}),
    "assisted_batch": (ValueError, {**prompt(50, (0, 0), seed=2), "prompt_lookup_num_tokens": 3}),
    "one_pass": (ValueError, {**prompt(50, seed=2), "output_attentions": True, "prefill_chunk_size": 9}),
}


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("is_stock", [False, True])
@pytest.mark.parametrize(("error", "arguments"), REFUSED.values(), ids=REFUSED)
def test_a_refused_call_leaves_the_document(family, is_stock, error, arguments):
    model = tiny_model(family, attention="eager")
    cache = OffloadedCache(model, budget=400_000)
    run(offloading(model), DOCUMENT, 1, cache=cache)
    with pytest.raises(error):
        run(model.generate if is_stock else offloading(model), {}, cache=cache, **arguments)
    assert_still_holds_the_document(model, cache)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text"])
def test_a_forward_pass_past_the_budget_leaves_the_document(family):
    model = tiny_model(family, **({"sliding_window": 600} if family == "mistral" else {}))
    cache = OffloadedCache(model, budget=300_000)
    run(offloading(model), DOCUMENT, 1, cache=cache)
    with pytest.raises(BudgetError):
        model(prompt(1500)["input_ids"], cache=cache)
    assert_still_holds_the_document(model, cache)


def test_repeating_rows_past_the_budget_leaves_the_batch(machine):
    model = on_gpus(tiny_model(), [0])
    cache = OffloadedCache(model, budget=12_000)
    run(offloading(model), to_gpu(DOCUMENT), 1, cache=cache)
    with pytest.raises(BudgetError):
        cache.batch_repeat_interleave(16)
    assert_still_holds_the_document(model, cache)


@pytest.mark.parametrize(
    ("family", "config", "arguments"),
    [
        ("llama", {}, {"tokenizer": tiny_tokenizer()}),
        ("llama", {}, {"tokenizer": tiny_tokenizer(), "stop_strings": ["~~~"]}),
        ("llama", {}, {"output_hidden_states": True, "return_dict_in_generate": False}),
        ("mixtral", {"output_router_logits": True}, {}),
    ],
    ids=["tokenizer", "stop_strings", "unreturned_states", "router_logits"],
)
def test_arguments_that_need_no_single_pass_are_chunked_and_reused(family, config, arguments):
    model = tiny_model(family, **config)
    cache, counts = ResidentCache(model), count_tokens(model)
    run(offloading(model), DOCUMENT, 1, cache=cache, prefill_chunk_size=30, **arguments)
    assert counts == [10, 30, 30, 30]
    run(offloading(model), LONGER, 1, cache=cache, **arguments)
    assert counts[4:] == [10 + AGAIN]
    cache.crop(-10)
    assert_still_holds_the_document(model, cache)


def test_a_models_own_arguments_are_passed_on_or_cut_with_the_prompt():
    model = tiny_model()
    layer = model.model.layers[0]
    model._validate_model_kwargs = lambda arguments: None

    def add(layer, args, kwargs):
        boost = kwargs["boost"] if args[0].shape[1] > 1 else 0
        return (args[0] + boost + kwargs["bias"] * kwargs["note"]["gain"],), kwargs

    layer.register_forward_pre_hook(add, with_kwargs=True)
    own = {"boost": torch.randn(1, 100, 64), "bias": torch.randn(64), "note": {"gain": 0.5}}
    cache, counts = ResidentCache(model), count_tokens(model)
    for changed in ({}, {"boost": own["boost"].index_fill(1, torch.tensor([50]), 1)}, {"bias": -own["bias"]}):
        own |= changed
        actual = run(offloading(model), DOCUMENT | own, 1, cache=cache, prefill_chunk_size=30)
        assert (max(counts), cache.stats().reused_tokens) == (30, 50 - AGAIN if "boost" in changed else 0)
        assert_same(actual, run(model.generate, DOCUMENT | own, 1))
        counts.clear()


def test_hidden_states_are_joined_from_the_chunks():
    model = tiny_model()
    expected, counts = run(model.generate, DOCUMENT, 2, output_hidden_states=True), count_tokens(model)
    actual = run(offloading(model), DOCUMENT, 2, output_hidden_states=True, prefill_chunk_size=30)
    assert_close(torch.stack(actual.hidden_states[0]), torch.stack(expected.hidden_states[0]))
    assert max(counts) == 30


@pytest.mark.parametrize("family", ["qwen3_vl", "mllama"])
def test_images_that_reach_the_decoder_by_other_arguments_are_chunked_and_reused(family):
    model, text = vision_model(family), prompt(40)["input_ids"]
    cache, counts = ResidentCache(model), count_tokens(model)
    for after, seed in [(text[:, :20], 0), (text, 0), (text, 1)]:
        inputs = with_image(family, text, after, seed)
        actual = run(offloading(model), inputs, 2, cache=cache, prefill_chunk_size=11)
        assert max(counts) == 11
        assert (cache.stats().computed_tokens <= 20 + AGAIN) == (after is text and not seed)
        assert_same(actual, run(model.generate, inputs, 2))
        counts.clear()
    assert_same(
        run(offloading(model), inputs, 2, num_beams=2, cache=cache), run(model.generate, inputs, 2, num_beams=2)
    )


def test_an_images_states_do_not_count_against_the_capacity():
    model, text = vision_model("mllama"), prompt(10)["input_ids"]
    inputs = with_image("mllama", text, text)
    for generate in (model.generate, offloading(model)):
        cache = ResidentCache(model, max_cache_len=40)
        assert_same(run(generate, inputs, cache=cache), run(model.generate, inputs))
        assert cache.layers[1].keys.shape[2] > 40


@pytest.mark.parametrize(("model_type", "arguments"), [("mamba", {}), ("llama", {"output_attentions": True})])
def test_a_prompt_that_needs_one_pass_says_why(model_type, arguments, caplog):
    model = toy_model("mamba") if model_type == "mamba" else tiny_model(attention="eager")
    cause = next(iter(arguments), model_type)
    with caplog.at_level(logging.WARNING, "kvoffload"):
        assert_same(run(offloading(model), DOCUMENT, 2, **arguments), run(model.generate, DOCUMENT, 2, **arguments))
    assert [cause in record.message for record in caplog.records if record.name == "kvoffload"] == [True]
    with pytest.raises(ValueError, match=f"{cause}.*prefill_chunk_size"):
        run(offloading(model), DOCUMENT, prefill_chunk_size=30, **arguments)


def test_a_drained_streamer_means_that_the_cache_is_free():
    model = tiny_model(num_hidden_layers=1)
    cache, lengths = ResidentCache(model), []

    class Streamer(TextIteratorStreamer):
        def end(self):
            user = threading.Thread(target=lambda: lengths.append(cache.fork().get_seq_length()))
            user.start()
            user.join()
            super().end()

    run(offloading(model), DOCUMENT, 3, cache=cache, streamer=Streamer(tiny_tokenizer()))
    assert lengths == [102]


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_in_the_place_of_the_models_own_generate(family):
    model, inputs = (tiny_model(), DOCUMENT) if family == "llama" else seq2seq(family)
    expected = run(model.generate, inputs)
    for replacement in (partial(kvoffload.generate, model, budget="1GiB"), lambda **k: kvoffload.generate(model, **k)):
        model.generate = replacement
        assert_same(run(model.generate, inputs), expected)
    assert_same(run(model.generate, inputs, cache=ResidentCache(model)), expected)


def test_a_generation_config_by_position():
    model, config = tiny_model(), GenerationConfig(max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    assert_same(kvoffload.generate(model, DOCUMENT["input_ids"], config), model.generate(DOCUMENT["input_ids"], config))


@pytest.mark.parametrize("removed", [0, 1, 3])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_model_with_a_layer_removed(family, removed, tmp_path):
    model = tiny_model(family)
    del model.model.layers[removed]
    cache = ResidentCache(model)
    run(offloading(model), DOCUMENT, 1, cache=cache, prefill_chunk_size=30)
    cache.save(tmp_path / "kv")
    loaded = OffloadedCache(model).load(tmp_path / "kv")
    assert_same(run(offloading(model), LONGER, cache=loaded), run(model.generate, LONGER, use_cache=False))
    assert loaded.stats().reused_tokens >= 100 - AGAIN


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text"])
def test_no_new_tokens_only_reads_the_prompt(family):
    model = tiny_model(family)
    cache = ResidentCache(model)
    for inputs in (LONGER, DOCUMENT, DOCUMENT):
        assert torch.equal(kvoffload.generate(model, **inputs, cache=cache, max_new_tokens=0), inputs["input_ids"])
    assert cache.stats().computed_tokens <= AGAIN
    assert_still_holds_the_document(model, cache)


@pytest.mark.parametrize("draft", ["assistant_model", "assistant_early_exit"])
def test_a_drafts_cache_is_chunked_offloaded_and_within_the_budget(machine, draft):
    reference, inputs = tiny_model(), prompt(1000)
    model = on_gpus(reference, [0])
    option = {draft: 2 if draft == "assistant_early_exit" else on_gpus(tiny_model(seed=1, num_hidden_layers=2), [0])}

    def peak(**options):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        actual = run(offloading(model, budget=200_000), to_gpu(inputs), 4, prefill_chunk_size=100, **options)
        assert_same(actual, run(reference.generate, inputs, 4))
        return torch.cuda.max_memory_allocated() - before

    assert peak(**option) < 1.15 * peak()


def test_an_assistant_goes_on_from_a_document():
    model, assistant = tiny_model(), tiny_model(seed=1, num_hidden_layers=1)
    cache = OffloadedCache(model, budget=400_000)
    first = run(offloading(model), DOCUMENT, cache=cache, assistant_model=assistant)
    inputs = followed_by(as_prompt(first.sequences), prompt(5, seed=1))
    assert_same(run(model.generate, inputs, cache=cache, assistant_model=assistant), run(model.generate, inputs))
    assert cache.stats().reused_tokens > 100
    assert cache.stats().device_bytes["cpu"] < 200_000


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": torch.full((1, 50), 999)}, "the id 999"),
        ({"position_ids": torch.arange(20)[None]}, "20 entries for 50"),
        ({"attention_mask": torch.ones(2, 50).long().triu()}, "2 rows"),
        ({"input_ids": None, "inputs_embeds": torch.zeros(1, 50, 32)}, "32 wide"),
    ],
)
def test_a_malformed_prompt_leaves_the_document(change, message):
    model = tiny_model()
    model(**prompt(60), cache=(cache := OffloadedCache(model)))
    inputs = {name: tensor for name, tensor in (prompt(50, seed=3) | change).items() if tensor is not None}
    with pytest.raises(ValueError, match=message):
        run(offloading(model), inputs, cache=cache)
    assert cache.get_seq_length() == 60


@pytest.mark.parametrize("way", [offloading, lambda model: model.generate], ids=["ours", "stock"])
def test_a_refused_early_exit_leaves_the_model_and_the_budget(way):
    model, inputs = tiny_model(), prompt(300)
    expected, cache = run(model.generate, inputs), OffloadedCache(model, budget=420_000)
    run(way(model), inputs, cache=cache)
    with pytest.raises(BudgetError) as refusal:
        run(way(model), prompt(1200), cache=cache, assistant_early_exit=2)
    assert_same(run(way(model), inputs, cache=cache), expected)
    assert refusal.tb is not None  # It was alive meanwhile, as inside `except`.


def test_a_model_with_a_cache_can_be_pickled():
    model = tiny_model()
    with OffloadedCache(model):
        twin = pickle.loads(pickle.dumps(model))
    assert_same(run(offloading(twin), prompt(20)), run(model.generate, prompt(20)))


def test_an_option_in_the_wrong_place_is_told_where_it_goes(tmp_path):
    model, inputs = tiny_model(), prompt(20)
    with pytest.raises(ValueError, match=r"`offload_folder` is not an argument of generate.*OffloadedCache"):
        kvoffload.generate(model, **inputs, offload_folder=tmp_path)
    with pytest.raises(ValueError, match="Only a PrefixStore has a budget for 'disk'"):
        OffloadedCache(model, budget={"disk": "1GiB"}, offload_folder=tmp_path)
    with kvoffload.enable(model), pytest.raises(ValueError, match=r"Under enable\(\)"):
        model.generate(**inputs, budget="1GiB")


def test_stock_beams_on_a_cached_document_need_room_for_it_once():
    model, document = tiny_model(), prompt(600)
    inputs, cache = followed_by(document, prompt(5, seed=1)), OffloadedCache(model, budget=1_300_000)
    kvoffload.generate(model, **document, cache=cache, max_new_tokens=0)
    assert_same(run(model.generate, inputs, 3, num_beams=4, cache=cache), run(model.generate, inputs, 3, num_beams=4))
    assert cache.stats().device_bytes["cpu"] <= 1_300_000
