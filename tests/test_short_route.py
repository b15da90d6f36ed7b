"""Short calls take shortcuts. Each gives what the general route gives, and is taken only where it may be."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers.masking_utils import create_causal_mask

from kvoffload import BudgetError, OffloadedCache, ResidentCache, host_kernel
from kvoffload.generation import passes
from tests.models import assert_close, assert_same, offloading, prompt, run, tiny_model


@pytest.mark.parametrize("padding", [(0,), (0, 5, 11)])
def test_the_layers_of_a_step_share_one_call_of_the_host_kernel(padding, monkeypatch):
    model, inputs, made = tiny_model(num_hidden_layers=6), prompt(12, padding), []
    make = host_kernel.Call.__init__
    monkeypatch.setattr(host_kernel.Call, "__init__", lambda *args, **more: made.append(make(*args, **more)))
    assert_same(run(offloading(model), inputs, 5), run(model.generate, inputs, 5))
    assert len(made) == 5 + 1  # The first layer of the prompt takes the general route.


def test_layers_that_scale_their_scores_differently_share_no_call():
    model, inputs = tiny_model(), prompt(12)
    model.model.layers[2].self_attn.scaling *= 3
    assert_same(run(offloading(model), inputs), run(model.generate, inputs))


def test_a_wider_layer_after_equal_ones_stays_within_the_budget(tmp_path):
    model, inputs = tiny_model(), prompt(40)
    model.model.layers[2].self_attn = tiny_model(num_key_value_heads=4).model.layers[2].self_attn
    cache = OffloadedCache(model, budget=60_000, offload_folder=tmp_path)
    assert_same(run(offloading(model), inputs, 30, cache=cache), run(model.generate, inputs, 30))
    assert 0 < cache.stats().device_bytes["cpu"] <= 60_000


def test_a_short_prompt_is_still_refused_by_a_budget_that_cannot_hold_it():
    model = tiny_model()
    with pytest.raises(BudgetError, match="16 tokens need"):
        run(offloading(model), prompt(16), 1, budget=12_000)


@pytest.mark.parametrize("has_positions", [False, True])
def test_a_plain_token_is_noted_as_any_other_would_be(has_positions, monkeypatch):
    model, (ids, mask) = tiny_model(), prompt(24, (0, 3)).values()
    mask[1, 21] = 0

    def marks():
        cache = ResidentCache(model)
        for start, end in [(0, 20), *((at, at + 1) for at in range(20, 24))]:
            positions = {"position_ids": mask.cumsum(1)[:, start:end]} if has_positions else {}
            model(ids[:, start:end], attention_mask=mask[:, :end], cache=cache, **positions)
        return cache.transcript.marks

    short = marks()
    monkeypatch.setattr(passes, "_note_plain_token", lambda *args: False)
    assert short.shape[1] == 24
    assert torch.equal(short, marks())


def test_a_config_that_is_edited_between_two_caches_gives_each_its_own_layers():
    model, ids = tiny_model("mistral"), prompt(30)["input_ids"]
    for window in (8, 20):
        model.config.sliding_window = window
        cache = ResidentCache(model)
        model(ids[:, :-1], cache=cache)
        assert_close(model(ids[:, -1:], cache=cache).logits, model(ids).logits[:, -1:])


def test_threads_with_their_own_caches_may_share_a_mask():
    model, document = tiny_model(), prompt(1500)["input_ids"]
    caches, tokens = [ResidentCache(model) for _ in range(2)], [prompt(1, seed=seed)["input_ids"] for seed in (1, 2)]
    for cache in caches:
        model(document, cache=cache)
    mask = create_causal_mask(model.config, torch.zeros(1, 1, 64), None, caches[0])

    @torch.no_grad()
    def repeat(cache, token):
        expected = model(torch.cat((document, token), dim=1), logits_to_keep=1).logits
        for _ in range(100):
            assert_close(model(token, attention_mask=mask, cache=cache).logits, expected)
            cache.crop(-1)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(repeat, caches, tokens))
    assert copy.deepcopy(mask).end == 1501
