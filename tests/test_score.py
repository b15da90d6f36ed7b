"""`score` gives a cache-free pass's log-probabilities, in bounded memory and with reuse."""

import pytest
import torch

import kvoffload
from kvoffload import OffloadedCache
from kvoffload.generation import scoring
from tests.models import AGAIN, VOCAB, count_tokens, on_gpus, prompt, rope, tiny_model
from tests.multimodal import seq2seq, vision_model


def expected(model, ids):
    return model(ids, use_cache=False).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])[..., 0]


def assert_scores(actual, wanted):
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.cpu(), wanted, rtol=0, atol=2e-3)


def options(count, length=300):
    document = prompt(length)["input_ids"].expand(count, -1)
    return torch.cat((document, prompt(4, (0,) * count, seed=1)["input_ids"]), dim=1)


@pytest.mark.parametrize("family", ["llama", "granite", "gemma2", "qwen3_5_text", "deepseek_v3", "gpt2", "mamba2"])
def test_it_matches_a_pass_without_a_cache(family, monkeypatch, tmp_path):
    monkeypatch.setattr(scoring, "_LOGIT_BYTES", 4 * VOCAB * 50)
    model, ids = tiny_model(family, **({"num_heads": 8, "chunk_size": 16} if family == "mamba2" else {})), options(2)
    wanted = expected(model, ids)
    assert_scores(kvoffload.score(model, ids), wanted)
    cache = OffloadedCache(model, budget="1MB", offload_folder=tmp_path)
    for last in (None, 1, 7, 150, 303):
        assert_scores(kvoffload.score(model, ids, cache=cache, last=last), wanted[:, -(last or 303) :])


def test_varying_rope_and_a_vision_model():
    ids = prompt(600)["input_ids"]
    for make in (lambda: tiny_model(**rope("dynamic", 64)), lambda: vision_model("gemma3")):
        assert_scores(kvoffload.score(make(), ids, budget="8MB"), expected(make(), ids))


@pytest.mark.parametrize("last", [None, 8])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_padding_on_either_side_scores_zero_and_changes_nothing_else(family, last):
    model, rows = tiny_model(family), options(3, 60)
    ids, mask, wanted = (torch.zeros(3, 70, dtype=dtype) for dtype in (torch.long, torch.long, torch.float32))
    for row, start in enumerate((0, 4, 6)):
        ids[row, start : start + 64], mask[row, start : start + 64] = rows[row], 1
        wanted[row, start + 1 : start + 64] = expected(model, rows[row, None])
    assert_scores(kvoffload.score(model, ids, attention_mask=mask, last=last), wanted[:, -(last or 69) :])


def test_options_share_their_prefix_in_a_batch_and_across_calls():
    model, ids = tiny_model(), options(4)
    wanted, counts, cache = expected(model, ids), count_tokens(model), OffloadedCache(model)
    assert_scores(kvoffload.score(model, ids), wanted)
    assert sum(counts) == 300 + 4 * 4
    counts.clear()
    for row in range(4):
        assert_scores(kvoffload.score(model, ids[row, None], cache=cache, last=4), wanted[row, None, -4:])
    assert sum(counts) == 304 + 3 * (5 + AGAIN)


def test_peak_device_memory_does_not_grow_with_the_text(machine):
    on_cpu, peaks = tiny_model(num_hidden_layers=2, vocab_size=2048), []
    model = on_gpus(on_cpu, [0])
    for length in (150, 1500):
        ids = prompt(length)["input_ids"]
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        scores = kvoffload.score(model, ids.to("cuda:0"), budget=60_000)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert_scores(scores, expected(on_cpu, ids))
    # Only the ids, the mask, the positions and the result grow. A token's KV has 512 bytes, and its logits 8,192.
    assert peaks[1] - peaks[0] < 48 * 1350


def test_bad_arguments_are_named():
    model, ids = tiny_model(), options(1, 20)
    assert kvoffload.score(model, ids[:, :1]).shape == (1, 0)
    for arguments, message in [({"last": 0}, "last"), ({"last": 24}, "to 23"), ({"attention_mask": ids.T}, "shape")]:
        with pytest.raises(ValueError, match=message):
            kvoffload.score(model, ids, **arguments)
    with pytest.raises(ValueError, match="all padding"):
        kvoffload.score(model, ids, attention_mask=(torch.arange(24) < 22).long()[None], last=2)
    with kvoffload.PrefixStore(model) as store, pytest.raises(ValueError, match="cannot take a PrefixStore"):
        model.generate(ids, cache=store)
    with pytest.raises(ValueError, match="integer tensor"):
        kvoffload.score(model, ids[0])
    with pytest.raises(kvoffload.UnsupportedModelError, match="decoder-only"):
        kvoffload.score(seq2seq("t5")[0], ids)
