"""Capacities, crops, sliding windows, and chunks that must not change the result."""

import pytest
import torch
from transformers import DynamicCache

from kvoffload import BudgetError, KVOffloadError, OffloadedCache, ResidentCache
from tests.models import (
    as_prompt,
    assert_close,
    assert_same,
    count_tokens,
    offloading,
    on_gpus,
    prompt,
    rope,
    run,
    tiny_model,
    to_gpu,
)

CACHES = {
    "resident": ResidentCache,
    "fixed": lambda model: ResidentCache(model, max_cache_len=200),
    "offloaded": OffloadedCache,
}
each_cache = pytest.mark.parametrize("make", CACHES.values(), ids=CACHES)


@each_cache
def test_crop_within_and_past_the_length(make):
    model, ids = tiny_model(), prompt(20)["input_ids"]
    cache = make(model)
    expected = model(ids, cache=cache).logits
    cache.crop(0)
    assert cache.get_seq_length() == 20
    cache.crop(-5)
    for count in (-25, 3):
        with pytest.raises(ValueError, match="on a cache of 15 tokens"):
            cache.crop(count)
    assert [layer.get_seq_length() for layer in cache.layers] == [15] * 4
    assert_close(model(ids[:, 15:], cache=cache).logits, expected[:, 15:])


def test_one_token_past_the_capacity_changes_nothing():
    model, ids = tiny_model(), prompt(21)["input_ids"]
    cache = ResidentCache(model, max_cache_len=20)
    expected = model(ids[:, :20], cache=cache).logits
    with pytest.raises(BudgetError, match="21 tokens, but max_cache_len=20"):
        model(ids[:, 20:], cache=cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [20] * 4
    cache.crop(-1)
    assert_close(model(ids[:, 19:20], cache=cache).logits, expected[:, 19:])


def test_a_capacity_below_the_window_does_not_shrink_it():
    model, inputs = tiny_model("mistral", sliding_window=64), prompt(20)
    assert_same(run(model.generate, inputs, cache=ResidentCache(model, max_cache_len=30)), run(model.generate, inputs))
    with pytest.raises(BudgetError, match="max_cache_len=30"):
        run(model.generate, inputs, 20, cache=ResidentCache(model, max_cache_len=30))


def test_a_crop_past_what_a_window_kept_is_refused():
    model = tiny_model("mistral")
    cache = ResidentCache(model)
    model(prompt(40)["input_ids"], cache=cache)
    with pytest.raises(KVOffloadError, match="slides a window of 8"):
        cache.crop(-20)
    assert cache.get_seq_length() == 40


@each_cache
def test_prompt_lookup_past_a_window_does_not_grow_the_layer(make):
    model = tiny_model("mistral", vocab_size=12)
    inputs = as_prompt(prompt(30)["input_ids"] % 9 + 3)  # Few tokens, so that drafts are found and rejected.
    expected, counts = run(model.generate, inputs, 100), count_tokens(model)
    cache = make(model)
    assert_same(run(model.generate, inputs, 100, cache=cache, prompt_lookup_num_tokens=10), expected)
    assert sum(counts) > 300
    assert cache.layers[0].store.device_bytes <= 48 * 2 * 32 * 4


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "qwen3_5_text"])
def test_assisted_decoding_matches_greedy(gpus, family):
    reference, inputs = tiny_model(family), prompt(60)
    expected = run(reference.generate, inputs, 16)
    draft = tiny_model(seed=1, num_hidden_layers=1)
    draft.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    cache = ResidentCache(reference, max_cache_len=100)
    assert_same(run(reference.generate, inputs, 16, cache=cache, assistant_model=draft), expected)
    model, draft = on_gpus(reference, gpus(1)), on_gpus(draft, gpus(1))
    cache = OffloadedCache(model, budget={"mistral": 10_000, "qwen3_5_text": 56_000}.get(family, 32_000))
    assert_same(
        run(offloading(model), to_gpu(inputs), 16, cache=cache, assistant_model=draft, prefill_chunk_size=9), expected
    )
    assert cache.stats().downloaded_bytes


@pytest.mark.parametrize("length", [28, 50], ids=["crossing", "past"])
@pytest.mark.parametrize(("family", "kind"), [("llama", "dynamic"), ("phi3", "longrope")])
def test_varying_rope_gets_the_whole_prompts_frequencies(gpus, family, kind, length):
    inputs = prompt(length, (0, 3))
    expected = run(tiny_model(family, **rope(kind, 32)).generate, inputs, 10)
    model = on_gpus(tiny_model(family, **rope(kind, 32)), gpus(1))
    cache, counts = OffloadedCache(model, budget=30_000), count_tokens(model)
    assert_same(run(offloading(model), to_gpu(inputs), 10, cache=cache, prefill_chunk_size=7), expected)
    assert max(counts) == 14
    assert cache.stats().tokens == length + 9
    assert cache.stats().host_bytes


@pytest.mark.parametrize("length", [28, 50], ids=["crossing", "past"])
def test_phi3_keeps_our_cache_in_stock_generate(gpus, length):
    reference, inputs = tiny_model("phi3", **rope("longrope", 32)), prompt(length)
    expected = run(reference.generate, inputs, 10)
    model = on_gpus(reference, gpus(1))
    cache = OffloadedCache(model, budget=15_000)
    actual = run(model.generate, to_gpu(inputs), 10, cache=cache)
    assert_same(actual, expected)
    assert actual.cache is cache
    assert cache.stats().tokens == length + 9
    assert cache.stats().device_bytes["cuda:0"] <= 15_000


@each_cache
def test_gemma4_with_logits_to_keep_beside_a_stock_cache(make):
    model, ids = tiny_model("gemma4_text"), prompt(30)["input_ids"]
    expected = model(ids, logits_to_keep=4).logits
    cache = make(model)
    assert_close(model(ids, logits_to_keep=4, cache=cache).logits, expected)
    assert torch.equal(model(ids, logits_to_keep=4, cache=DynamicCache(config=model.config)).logits, expected)


def test_inputs_embeds_in_chunks():
    model, inputs = tiny_model(), prompt(50, (0, 6))
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    expected, counts = run(model.generate, inputs), count_tokens(model)
    assert_same(run(offloading(model), inputs, prefill_chunk_size=9), expected)
    assert max(counts) == 18


@each_cache
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_filled_under_inference_mode_and_used_outside(make, family):
    model, ids = tiny_model(family), prompt(30)["input_ids"]
    cache = make(model)
    with torch.inference_mode():
        model(ids[:, :29], cache=cache)
    assert_close(model(ids[:, 29:], cache=cache).logits, model(ids).logits[:, 29:])


def test_a_capacity_that_just_holds_the_answer_is_enough():
    model, inputs = tiny_model("phi3", **rope("longrope", 48)), prompt(40)
    actual = run(offloading(model), inputs, 20, cache=ResidentCache(model, max_cache_len=59))
    assert_same(actual, run(model.generate, inputs, 20))
