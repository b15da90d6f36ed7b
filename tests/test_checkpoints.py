"""Sliding and recurrent layers go back to an earlier token, exactly and within the budget."""

import pytest
import torch

from kvoffload import KVOffloadError, OffloadedCache, ResidentCache
from kvoffload.prefix.checkpoints import MAX_CHECKPOINTS, least_useful, stops
from tests.models import as_prompt, assert_same, followed_by, offloading, on_gpus, prompt, run, tiny_model, to_gpu

DOCUMENT = prompt(300)
FAMILIES = ["mistral", "gemma3_text", "gemma4_text", "qwen3_5_text", "falcon_h1"]


def question(seed, length=12):
    return followed_by(DOCUMENT, prompt(length, seed=seed))


def reused(model, inputs, cache, new_tokens=3, generate=None, **options):
    """Checks a generation against stock, and returns how many tokens it reused."""
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    actual = run(generate or offloading(model), inputs, new_tokens, cache=cache, **options)
    assert_same(actual, run(model.generate, inputs, new_tokens, **options))
    return cache.stats().reused_tokens


def interrupt(model, after_passes):
    passes = []

    def count(layer, args):
        passes.append(None)
        if len(passes) > after_passes:
            hook.remove()
            raise KeyboardInterrupt

    hook = model.model.layers[-1].register_forward_pre_hook(count)


def test_stops_lie_before_the_end_and_where_prompts_part():
    assert stops(0, 0, 4000) == [2976, 3808, 3904]
    assert stops(3904, 3988, 4010) == [3988]
    assert stops(0, 0, 100) == stops(500, 505, 520) == []
    assert least_useful([3000, 3800, 3900, 4500, 4510]) == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_another_question_goes_back_to_near_the_document_and_the_next_to_its_end(family):
    model = tiny_model(family)
    cache = ResidentCache(model)
    assert [reused(model, question(seed), cache) for seed in (1, 2, 3)] == [0, 216, 300]
    assert reused(model, question(4), cache, generate=model.generate) == 300


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_a_chat_whose_template_rewrites_each_answer(family):
    model, inputs = tiny_model(family), question(1)
    cache = OffloadedCache(model)
    reused(model, inputs, cache, 10)
    for turn in range(8):
        length, inputs = inputs["input_ids"].shape[1], followed_by(inputs, prompt(30, seed=10 + turn))
        assert reused(model, inputs, cache, 10) >= length
        assert len(cache.checkpoints.held) <= MAX_CHECKPOINTS
    assert reused(model, question(2), cache) >= 120


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_beams_batches_drafts_forks_and_files(family, tmp_path):
    model = tiny_model(family)
    cache = OffloadedCache(model)
    reused(model, question(1), cache, num_beams=3)
    batch = as_prompt(torch.cat([question(seed, 40)["input_ids"] for seed in (2, 3)]))
    assert reused(model, batch, cache) == 216
    cache.save(tmp_path / "kv")
    for other in (cache.fork(), OffloadedCache(model).load(tmp_path / "kv")):
        assert reused(model, followed_by(question(3, 40), prompt(9, seed=5)), other) >= 340
        assert reused(model, question(4), other, 8, prompt_lookup_num_tokens=3) == 300
        assert reused(model, question(5), other) == 300


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("host", ["auto", 60_000])
def test_on_gpus_they_are_in_host_memory_or_on_disk(machine, family, host, tmp_path):
    model = on_gpus(tiny_model(family), [0, 1])
    cache = OffloadedCache(model, budget={0: 40_000, 1: 40_000, "cpu": host}, offload_folder=tmp_path)
    assert [reused(model, to_gpu(question(seed)), cache, prefill_chunk_size=64) for seed in (1, 2, 3)] == [0, 216, 300]
    stats, held = cache.stats(), [each.contents for each in cache.checkpoints.held]
    assert max(stats.device_bytes.values()) <= 40_000
    assert any(each.is_on_disk for each in held) == (host != "auto")
    assert stats.pinned_bytes >= stats.host_bytes + sum(each.nbytes for each in held if not each.is_on_disk)
    assert host == "auto" or stats.pinned_bytes <= host


def test_they_count_in_the_budget_and_give_way_to_the_kv():
    model, budget = tiny_model("gemma3_text", sliding_window=64), 420_000
    cache = OffloadedCache(model, budget=budget)
    reused(model, question(1), cache)
    assert cache.checkpoints.held
    assert 315 * 512 + sum(each.contents.nbytes for each in cache.checkpoints.held) < cache.stats().device_bytes["cpu"]
    held = cache.checkpoints.held
    with pytest.raises(KVOffloadError, match="budget"):
        run(offloading(model), prompt(2000), cache=cache)
    assert cache.checkpoints.held == held
    for _ in range(30):  # No call announces these tokens.
        model(prompt(10)["input_ids"], cache=cache)
        assert cache.stats().device_bytes["cpu"] <= budget
    assert not cache.checkpoints.held


def test_a_prompt_within_the_window_is_restored_at_any_token():
    model = tiny_model("mistral", sliding_window=330)
    cache = ResidentCache(model)
    reused(model, question(1), cache)
    assert not cache.checkpoints.held
    reused(model, followed_by(question(1), prompt(100, seed=2)), cache)
    assert reused(model, followed_by({name: ids[:, :77] for name, ids in DOCUMENT.items()}, prompt(5)), cache) == 77


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text"])
@pytest.mark.parametrize("is_stock", [False, True])
def test_an_interrupted_prefill_keeps_its_finished_chunks(family, is_stock):
    model, inputs = tiny_model(family), prompt(392)
    cache, generate = OffloadedCache(model), model.generate if is_stock else offloading(model)
    interrupt(model, after_passes=3)
    with pytest.raises(KeyboardInterrupt):
        run(generate, inputs, cache=cache, prefill_chunk_size=40, output_hidden_states=True)
    assert reused(model, inputs, cache, generate=generate) in (108, 120)  # The short chunk comes first.


def test_an_interrupted_answer_keeps_the_prompt_but_a_loop_is_not_rewound_unasked():
    model = tiny_model("qwen3_5_text")
    cache = OffloadedCache(model)
    interrupt(model, after_passes=5)
    with pytest.raises(KeyboardInterrupt):
        run(offloading(model), question(1), 20, cache=cache)
    assert cache.get_seq_length() == 312
    model(prompt(3)["input_ids"], cache=cache)
    interrupt(model, after_passes=0)
    with pytest.raises(KeyboardInterrupt):
        model(prompt(1)["input_ids"], cache=cache)
    with pytest.raises(KVOffloadError, match="interrupted"):
        model(prompt(1)["input_ids"], cache=cache)
    assert reused(model, followed_by(question(1), prompt(4)), cache) == 312


def test_an_interrupt_before_any_checkpoint_costs_only_the_prompt():
    model, inputs = tiny_model("qwen3_5_text"), prompt(10)
    cache = OffloadedCache(model)
    interrupt(model, after_passes=2)
    with pytest.raises(KeyboardInterrupt):
        run(offloading(model), inputs, cache=cache)
    assert reused(model, inputs, cache) == 0


@pytest.mark.parametrize("budget", range(440_000, 500_001, 12_000))
def test_checkpoints_do_not_push_kv_that_fits_to_the_disk(budget, tmp_path):
    model = tiny_model("gemma3_text")
    cache = OffloadedCache(model, budget=budget, offload_folder=tmp_path)
    reused(model, prompt(420), cache)
    assert cache.stats().device_bytes["cpu"] <= budget
    assert cache.stats().disk_bytes <= sum(each.contents.nbytes for each in cache.checkpoints.held)


@pytest.mark.parametrize("family", ["qwen3_5_text", "falcon_h1"])
def test_state_that_was_made_in_inference_mode_goes_on_outside_it(family):
    model, inputs = tiny_model(family), prompt(40)
    cache = OffloadedCache(model)
    for turn, is_inside in enumerate([True, False, True, False]):
        with torch.inference_mode(is_inside):
            assert reused(model, inputs, cache, new_tokens=1) == (30 + 10 * turn if turn else 0)
        inputs = followed_by(inputs, prompt(10, seed=turn))
