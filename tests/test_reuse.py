"""A cache that is passed again computes only what is new, and never gives another prompt's result."""

import copy

import peft
import pytest
import torch

from kvoffload import OffloadedCache, ResidentCache
from kvoffload.prefix.probe import WITNESS_TOKENS
from tests.models import (
    AGAIN,
    as_prompt,
    assert_same,
    count_tokens,
    followed_by,
    offloading,
    on_gpus,
    prompt,
    rope,
    run,
    tiny_model,
    to_gpu,
)
from tests.multimodal import vision_model, with_image

DOCUMENT = prompt(100)


def question(seed, length=10):
    return followed_by(DOCUMENT, prompt(length, seed=seed))


def first(inputs, length):
    return {name: tensor[:, :length] for name, tensor in inputs.items()}


def computed(model, inputs, cache, new_tokens=4, **options):
    """Checks a generation against stock, and returns how many tokens its prefill computed."""
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    expected, counts = run(model.generate, inputs, new_tokens, **options), count_tokens(model)
    assert_same(run(offloading(model), inputs, new_tokens, cache=cache, **options), expected)
    return sum(counts[: len(counts) - (new_tokens - 1)])


@pytest.fixture(params=["resident", "fixed", "offloaded"])
def model_and_cache(request):
    if request.param != "offloaded":
        model = tiny_model()
        return model, ResidentCache(model, max_cache_len=200 if request.param == "fixed" else None)
    request.getfixturevalue("machine")
    model = on_gpus(tiny_model(), [0])
    return model, OffloadedCache(model, budget=40_000)


def test_the_same_a_shorter_a_longer_and_another_prompt(model_and_cache):
    model, cache = model_and_cache
    assert computed(model, question(1), cache) == 110
    assert computed(model, question(1), cache) == 1 + AGAIN
    assert computed(model, question(2), cache) == 10 + AGAIN
    assert computed(model, first(DOCUMENT, 60), cache) == 1 + AGAIN
    assert computed(model, question(3), cache) == 50 + AGAIN
    assert computed(model, prompt(70, seed=9), cache) == 70
    assert isinstance(cache, ResidentCache) or cache.stats().host_bytes


@pytest.mark.parametrize(("family", "rolled_back"), [("llama", 10 + AGAIN), ("mistral", 110), ("qwen3_5_text", 110)])
def test_a_layer_that_cannot_roll_back_goes_on_or_starts_again(family, rolled_back):
    model = tiny_model(family)
    cache = OffloadedCache(model)
    answer = as_prompt(run(offloading(model), question(1), cache=cache).sequences)
    assert computed(model, followed_by(answer, prompt(5, seed=4)), cache) == 6 + (
        AGAIN if family == "llama" else WITNESS_TOKENS
    )
    assert computed(model, question(2), cache) == rolled_back


def test_a_batch_that_shares_a_prefix(model_and_cache):
    model, cache = model_and_cache

    def batch(seeds):
        return as_prompt(torch.cat([question(seed)["input_ids"] for seed in seeds]))

    assert computed(model, batch([1, 2, 3]), cache) == 100 + 3 * 10
    assert computed(model, batch([4, 5]), cache) == 2 * (10 + AGAIN)
    assert computed(model, question(5), cache) == 1 + AGAIN


@pytest.mark.parametrize("mode", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 3}])
def test_a_prefix_is_computed_and_stored_once_for_beams_and_samples(mode):
    model, long = tiny_model(), prompt(2000)
    cache = ResidentCache(model)
    computed(model, long, cache)
    one_row = cache.stats().device_bytes["cpu"]
    assert computed(model, followed_by(long, prompt(20, seed=1)), cache, **mode) == AGAIN + 19 + 3
    assert cache.stats().device_bytes["cpu"] < 1.1 * one_row
    assert computed(model, long, ResidentCache(model), **mode) == 1999 + 3


@pytest.mark.parametrize("mode", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 4}, "assistant"])
def test_a_filled_cache_in_modes_that_stock_gets_wrong(model_and_cache, mode):
    model, cache = model_and_cache
    if mode == "assistant":
        mode = {"assistant_model": tiny_model(seed=1, num_hidden_layers=1).to(model.device)}
    inputs = {name: tensor.to(model.device) for name, tensor in question(1).items()}
    expected = run(model.generate, inputs, **mode)
    for generate in (offloading(model), model.generate):
        run(offloading(model), first(inputs, 100), 1, cache=cache)
        counts = count_tokens(model)
        assert_same(run(generate, inputs, cache=cache, disable_compile=True, **mode), expected)
        assert counts[0] <= 3 * (10 + AGAIN)


def test_stock_generate_answers_the_same_prompt_twice():
    model = tiny_model()
    cache, expected = ResidentCache(model), run(model.generate, DOCUMENT)
    for _ in range(2):
        assert_same(run(model.generate, DOCUMENT, cache=cache), expected)
    assert (cache.stats().reused_tokens, cache.stats().computed_tokens) == (99 - AGAIN, 1 + AGAIN)


def test_two_copies_go_on_differently_and_leave_the_original(model_and_cache):
    model, cache = model_and_cache
    computed(model, question(1), cache)
    keys, before = cache.layers[1].keys.clone(), cache.stats()
    forks = [cache.fork(), copy.deepcopy(cache)]
    assert forks[0].stats().downloaded_bytes == 0
    assert computed(model, question(2), forks[0], 30) == 10 + AGAIN
    assert computed(model, followed_by(first(DOCUMENT, 50), prompt(70, seed=3)), forks[1], 30) == 70 + AGAIN
    assert cache.stats() == before
    assert torch.equal(cache.layers[1].keys, keys)
    cache.close()
    assert computed(model, question(4), forks[0]) == 10 + AGAIN


def test_a_fork_shares_memory(machine):
    model = on_gpus(tiny_model(), [0])
    cache = OffloadedCache(model, budget=40_000)
    run(offloading(model), to_gpu(prompt(300)), cache=cache)
    before = torch.cuda.memory_allocated(), machine.pinned_bytes
    fork = cache.fork()
    assert (torch.cuda.memory_allocated(), machine.pinned_bytes) == before
    assert fork.stats().host_bytes == cache.stats().host_bytes > 0


def test_tokens_added_by_a_forward_pass_are_compared_too():
    model = tiny_model()
    cache = ResidentCache(model)
    computed(model, question(1), cache)
    cache.crop(-50)
    model(prompt(40, seed=7)["input_ids"], cache=cache)
    assert computed(model, question(1), cache) == 110 - 63 + AGAIN


@pytest.mark.parametrize("change", ["mask", "positions", "embeddings"])
def test_equal_ids_with_other_inputs_are_no_match(change):
    model = tiny_model()
    cache, inputs = ResidentCache(model), question(1)
    if change == "embeddings":
        inputs["inputs_embeds"] = model.model.embed_tokens(inputs["input_ids"])
    computed(model, inputs, cache)
    if change == "mask":
        inputs["attention_mask"][:, 30] = 0
    elif change == "positions":
        inputs["position_ids"] = torch.arange(110)[None] + 5 * (torch.arange(110) >= 30)
    else:
        inputs["inputs_embeds"][:, 30, 3] += 1
    assert computed(model, inputs, cache) == 80 + AGAIN


def test_other_weights_or_another_adapter_are_no_match():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(), config, "first")
    model.add_adapter("second", config)
    cache = ResidentCache(model.eval())
    assert [computed(model, question(1), cache) for _ in range(2)] == [110, 1 + AGAIN]
    model.set_adapter("second")
    assert computed(model, question(1), cache) == 110
    with model.disable_adapter():
        assert computed(model, question(1), cache) == 110
    assert computed(model, question(1), cache) == 110
    model.get_input_embeddings().weight.data[DOCUMENT["input_ids"][0, 5], 0] += 1
    assert computed(model, question(1), cache) == 110


@pytest.mark.parametrize(("family", "kind"), [("llama", "dynamic"), ("phi3", "longrope")])
def test_other_rope_frequencies_are_no_match(family, kind):
    model = tiny_model(family, **rope(kind, 64))
    cache = ResidentCache(model)
    assert [computed(model, first(DOCUMENT, length), cache) for length in (40, 50)] == [40, 10 + AGAIN]
    counts = count_tokens(model)
    expected = run(tiny_model(family, **rope(kind, 64)).generate, DOCUMENT, 1)
    assert_same(run(offloading(model), DOCUMENT, 1, cache=cache), expected)
    assert sum(counts) == 100


@pytest.mark.parametrize("family", ["llava", "qwen2_vl", "gemma3"])
def test_an_image_after_a_cached_text_and_then_another_image(family):
    model, text, after = vision_model(family), prompt(30)["input_ids"], prompt(9, seed=1)["input_ids"]
    cache = ResidentCache(model)
    computed(model, as_prompt(text), cache, 1)
    assert computed(model, with_image(family, text, after), cache) == 27 + (
        WITNESS_TOKENS if family == "gemma3" else AGAIN
    )
    assert computed(model, with_image(family, text, after, seed=1), cache) >= 26


def test_a_second_turn_on_qwen2_vl_after_another_chat():
    model, text = vision_model("qwen2_vl"), prompt(12)["input_ids"]
    cache, turn = ResidentCache(model), with_image("qwen2_vl", text, text)
    answer = run(offloading(model), turn, cache=cache).sequences[:, 30:]
    fork = cache.fork()
    run(offloading(model), as_prompt(text))
    second = with_image("qwen2_vl", text, torch.cat((answer, text), dim=1))
    expected, counts = run(vision_model("qwen2_vl").generate, second), count_tokens(model)
    assert_same(run(offloading(model), second, cache=fork), expected)
    assert counts[0] == 13 + AGAIN


def test_adapters_chosen_by_row_are_reused_only_by_rows_with_the_same():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(), config, "a")
    model.add_adapter("b", config)
    cache, twice = ResidentCache(model.eval()), as_prompt(DOCUMENT["input_ids"].expand(2, -1))
    for names in (["a", "a"], ["b", "a"]):
        assert computed(model, twice, cache, adapter_names=names, prefill_chunk_size=30) == 200
    assert computed(model, twice, cache, adapter_names=["a", "b"]) == 2 * (1 + AGAIN)
    assert computed(model, twice, cache) == 101


def test_activated_lora_is_read_in_one_pass():
    start = DOCUMENT["input_ids"][0, 90:93].tolist()
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["k_proj"], init_lora_weights=False, alora_invocation_tokens=start
    )
    model = peft.get_peft_model(tiny_model(), config).eval()
    assert_same(run(offloading(model, budget="1MB"), DOCUMENT), run(model.generate, DOCUMENT))


def test_rope_frequencies_go_by_the_positions_and_not_by_the_padded_width():
    model, longer = tiny_model(**rope("longrope", 48)), prompt(80, (16,))
    cache = ResidentCache(model)
    computed(model, first(longer, 56), cache)
    assert computed(model, longer, cache) == 80


def test_a_mistyped_argument_leaves_the_cache():
    model = tiny_model()
    cache = ResidentCache(model)
    model(**DOCUMENT, cache=cache)
    with pytest.raises(ValueError, match="max_new_tokenz"):
        run(offloading(model), DOCUMENT, cache=cache, max_new_tokenz=3)
    assert cache.get_seq_length() == 100
