"""What every rank does. Each compares its results with those of the unsplit model."""

import os
import runpy
import signal

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, DistributedConfig, LogitsProcessorList, TextIteratorStreamer

from kvoffload import KVOffloadError, OffloadedCache, ResidentCache
from tests.models import (
    AGAIN,
    as_prompt,
    assert_close,
    assert_same,
    count_tokens,
    followed_by,
    offloading,
    prompt,
    run,
    tiny_model,
    tiny_tokenizer,
)

BATCH = (0, 3, 0, 17, 5)


def models(folder, family="llama", kind="pp_size"):
    """The whole model, and this rank's part of it."""
    whole, path = tiny_model(family), folder / f"{family}-{kind}-{dist.get_rank()}"
    path.mkdir(exist_ok=True)
    whole.config.to_json_file(path / "config.json")  # `save_pretrained` writes on rank 0 only.
    save_file({name: weight.clone() for name, weight in whole.state_dict().items()}, path / "model.safetensors")
    split = DistributedConfig(**{kind: dist.get_world_size()})
    return whole, AutoModelForCausalLM.from_pretrained(path, distributed_config=split)


def matches(whole, model, inputs, new_tokens=8, cache=None, **options):
    actual = run(offloading(model), inputs, new_tokens, cache=cache, prefill_chunk_size=12, **options)
    assert_same(actual, run(whole.generate, inputs, new_tokens, **options))
    return actual


def family(folder, name):
    whole, model = models(folder, name)
    cache, inputs = ResidentCache(model), prompt(40, BATCH, seed=2)  # With seed 0, two of Bamba's logits tie.
    first = matches(whole, model, inputs, cache=cache)
    assert cache.get_seq_length() == cache.stats().tokens == 47
    second = followed_by(inputs, as_prompt(first.sequences[:, 40:]))
    matches(whole, model, followed_by(second, prompt(20, (0,) * 5, seed=1)), cache=cache)
    assert (cache.get_seq_length(), cache.stats().reused_tokens >= 47 - AGAIN) == (75, True)
    assert_same(run(model.generate, inputs, cache=OffloadedCache(model)), first)
    assert_close(model(inputs["input_ids"], cache=ResidentCache(model)).logits, whole(inputs["input_ids"]).logits)


def holds_its_own_layers_and_reuses_them(folder):
    whole, model = models(folder)
    cache, rank = OffloadedCache(model, budget=40_000, offload_folder=folder), dist.get_rank()
    first = matches(whole, model, prompt(200), cache=cache)
    assert cache.stats().disk_bytes
    held = [index for index, layer in enumerate(cache.layers) if layer.keys is not None]
    assert held == list(range(*model._pp_stage.layer_range_for_rank(rank, 4)))
    cache.save(folder / f"kv{rank}")
    counts, loaded = count_tokens(model), ResidentCache(model).load(folder / f"kv{rank}")
    matches(whole, model, followed_by(as_prompt(first.sequences), prompt(5, seed=1)), 1, cache=loaded)
    assert counts == [6 + AGAIN]
    if rank == 0:
        loaded.reset()  # The ranks must notice that one of them has lost the prefix.
    matches(whole, model, as_prompt(first.sequences), cache=loaded)


def groups_take_turns(folder):
    whole, model = models(folder)
    matches(whole, model, prompt(12))
    counts, size = count_tokens(model), dist.get_world_size()
    matches(whole, model, prompt(12, (0,) * 4), 3)
    assert len(counts) == 1 + 2 * size
    assert sum(counts[1:]) == 2 * 4


def sampling(folder):
    matches(*models(folder), prompt(30, BATCH), do_sample=True, top_p=0.9, repetition_penalty=1.3, output_scores=True)
    matches(*models(folder), prompt(30), do_sample=True, num_return_sequences=4)


def rows_stop_apart(folder):
    whole, model = models(folder, "mistral")
    inputs, cache = prompt(30, BATCH), ResidentCache(model)
    answers = run(whole.generate, inputs).sequences[:, 30:]
    for steps in ([0] * 5, [4, 1, 2, 5, 0], [0, 1, 2, 3, 7]):
        actual = matches(whole, model, inputs, cache=cache, eos_token_id=answers[range(5), steps].tolist())
        assert cache.get_seq_length() == actual.sequences.shape[1] - 1


def processors_streamers_and_stop_strings(folder):
    whole, model = models(folder)
    by_row = LogitsProcessorList([lambda ids, scores: scores + 9 * torch.eye(5, scores.shape[1]).roll(ids.shape[1])])
    matches(whole, model, prompt(30, BATCH), logits_processor=by_row)
    tokenizer = tiny_tokenizer()
    stop = tokenizer.decode(run(whole.generate, prompt(30)).sequences[0, 33:35])
    answer = matches(whole, model, prompt(30), stop_strings=[stop], tokenizer=tokenizer).sequences[0, 30:]
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    run(offloading(model), prompt(30), 5, streamer=streamer)
    assert "".join(streamer) == tokenizer.decode(answer)


def modes_without_overlap(folder):
    whole, model = models(folder)
    matches(whole, model, prompt(30, (0, 4)), num_beams=3)
    matches(whole, model, prompt(30), prompt_lookup_num_tokens=3)
    matches(whole, model, {"inputs_embeds": whole.model.embed_tokens(prompt(30, (0, 0))["input_ids"])})


def ranks_seeded_apart(folder):
    _, model = models(folder)
    torch.manual_seed(dist.get_rank())
    return [offloading(model)(**prompt(20), max_new_tokens=6, do_sample=True, num_beams=n).tolist() for n in (1, 2)]


def a_rank_raises(folder, rank):
    whole, model = models(folder)
    cache, fails, counts = ResidentCache(model), dist.get_rank() == int(rank), count_tokens(model)

    def fail(*args):
        if fails and len(counts) == 6:
            raise ZeroDivisionError("division")

    with (
        model.model.layers[0].register_forward_hook(fail),
        pytest.raises(ZeroDivisionError if fails else KVOffloadError, match="division" if fails else "lost rank"),
    ):
        run(offloading(model), prompt(30, BATCH), 20, cache=cache)
    dist.barrier()  # The rank that raised is still alive.
    with pytest.raises(KVOffloadError, match="reset"):
        run(offloading(model), prompt(30), cache=cache)
    cache.reset()
    matches(whole, model, prompt(30), cache=cache)


def ranks_given_other_prompts(folder):
    run(offloading(models(folder)[1]), prompt(30 + dist.get_rank()))


def a_rank_is_killed(folder):
    _, model = models(folder)
    run(offloading(model), prompt(30))
    if dist.get_rank() == 1:
        model.model.layers[0].register_forward_hook(lambda *args: os.kill(os.getpid(), signal.SIGKILL))
    run(offloading(model), prompt(30))


def tensor_parallel(folder):
    whole, model = models(folder, kind="tp_size")
    inputs = prompt(80, (0, 6))
    for cache in (ResidentCache(model), OffloadedCache(model, budget=40_000, offload_folder=folder)):
        assert_same(run(model.generate, inputs, cache=cache), run(whole.generate, inputs))
        assert cache.layers[0].keys.shape[1] == 1
        matches(whole, model, inputs, cache=cache)
        matches(whole, model, inputs, cache=cache, num_beams=2)
    assert cache.stats().disk_bytes


def script(folder):
    os.chdir(folder)
    runpy.run_path("script.py")
