"""Left-padded rows share their document, and an image is encoded once."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from kvoffload import KVOffloadError, OffloadedCache, ResidentCache
from tests.models import AGAIN, assert_close, assert_same, count_tokens, offloading, on_gpus, prompt, run, tiny_model
from tests.multimodal import vision_model, with_image

DOCUMENT = prompt(200)


def padded_questions(*lengths):
    rows = [torch.cat((DOCUMENT["input_ids"][0], prompt(n, seed=n)["input_ids"][0])) for n in lengths]
    ids = pad_sequence(rows, batch_first=True, padding_side="left")
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}, {"do_sample": True, "no_repeat_ngram_size": 2}])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_rows_with_different_left_padding_compute_and_store_their_document_once(mode, attention):
    model, inputs = tiny_model(attention=attention), padded_questions(3, 9, 5)
    expected, cache = run(model.generate, inputs, **mode), ResidentCache(model)
    for options in ({}, {"cache": cache}):
        counts = count_tokens(model)
        assert_same(run(offloading(model), inputs, **options, **mode), expected)
        assert sum(counts[:-7]) <= 200 + 6 * 9
    assert cache.stats().device_bytes["cpu"] < 2 * 200 * 1024


def test_they_reuse_a_cached_document_on_gpus_and_leave_it_for_one_row(machine):
    model = on_gpus(tiny_model(), [0, 1])
    cache = OffloadedCache(model, budget=60_000)
    for lengths, reused in [((2,), 0), ((3, 9, 5), 200 - AGAIN), ((4, 7), 200 - AGAIN), ((6,), 200 - AGAIN)]:
        inputs = {name: tensor.to("cuda:0") for name, tensor in padded_questions(*lengths).items()}
        assert_same(run(offloading(model), inputs, 3, cache=cache), run(model.generate, inputs, 3))
        assert cache.stats().reused_tokens == reused
    assert cache.stats().host_bytes


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text", "gpt2"])
def test_models_that_count_places_keep_their_padding_where_it_is(family):
    model, inputs = tiny_model(family), padded_questions(3, 9)
    assert_same(run(offloading(model), inputs), run(model.generate, inputs))


def test_every_way_of_going_on_takes_the_mask_as_the_user_knows_it(tmp_path):
    model = tiny_model()
    cache = OffloadedCache(model)
    ids = torch.cat(
        (run(offloading(model), padded_questions(3, 9), cache=cache).sequences, prompt(5, (0, 0))["input_ids"]), 1
    )
    mask, length = (torch.arange(ids.shape[1]) >= torch.tensor([[6], [0]])).long(), cache.get_seq_length()
    expected = run(model.generate, {"input_ids": ids, "attention_mask": mask})
    cache.save(tmp_path / "kv")
    for generate in (model.generate, offloading(model)):
        for start in (0, length):
            other = OffloadedCache(model).load(tmp_path / "kv")
            actual = run(generate, {"input_ids": ids[:, start:], "attention_mask": mask}, cache=other)
            assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
            assert other.stats().reused_tokens == length - AGAIN
    step = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1)[:, length:]}
    for forward in (model, torch.compile(model, backend="eager")):
        assert_close(forward(ids[:, length:], cache=cache.fork(), **step).logits[:, -1], expected.logits[0])
    cache.crop(100 - length)
    with pytest.raises(KVOffloadError, match="whole prompt"):
        model(ids[:, 100:], attention_mask=mask, cache=cache)
    assert_same(run(model.generate, {"input_ids": ids, "attention_mask": mask}, cache=cache), expected)


def two_images(family, first, second):
    text = prompt(20)["input_ids"]
    turns = [with_image(family, text, text, seed) for seed in (first, second)]
    by_image = ("pixel_values", "image_grid_thw")
    return {name: torch.cat([turn[name] for turn in turns], dim=0 if name in by_image else 1) for name in turns[0]}


def tower_of(model):
    return getattr(model.model, "vision_tower", None) or model.model.visual


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen2_vl", "qwen3_vl"])
def test_only_new_images_are_encoded(family):
    model, stock, text, calls = vision_model(family), vision_model(family), prompt(20)["input_ids"], []
    tower_of(model).register_forward_hook(lambda *_: calls.append(None))
    cache = OffloadedCache(model)
    turns = [with_image(family, text, text[:, :length]) for length in (5, 20)]
    for inputs, encoded in zip([*turns, two_images(family, 0, 1), two_images(family, 0, 1)], (1, 1, 2, 2), strict=True):
        assert_same(run(offloading(model), inputs, 3, cache=cache), run(stock.generate, inputs, 3))
        assert len(calls) == encoded
    assert cache.stats().reused_tokens > 40


def test_a_changed_encoder_encodes_again():
    model, text, strength = vision_model("llava"), prompt(20)["input_ids"], [1.0]
    cache, inputs, projector = OffloadedCache(model), with_image("llava", text, text), model.model.multi_modal_projector
    changes = [
        lambda: None,
        lambda: projector.linear_1.weight.mul_(2),
        lambda: strength.append(2.0),
        lambda: projector.register_forward_hook(lambda module, args, output: output * strength[-1]),
        lambda: strength.append(3.0),
    ]
    for change in changes:
        change()
        assert_same(run(offloading(model), inputs, 3, cache=cache), run(model.generate, inputs, 3))
