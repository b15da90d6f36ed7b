"""Drafting from resident KV changes how often offloaded KV is read, and nothing else."""

import functools
import sys

import pytest
import torch
from transformers import CompileConfig, LogitsProcessorList
from transformers.generation import BaseStreamer

import kvoffload
from kvoffload import BudgetError, KVOffloadError, OffloadedCache
from kvoffload.cache.step import Kind
from kvoffload.generation import draft_policy, drafting
from tests import models
from tests.models import (
    as_prompt,
    assert_close,
    assert_same,
    followed_by,
    on_gpus,
    prompt,
    rope,
    run,
    tiny_model,
    tiny_tokenizer,
    to_gpu,
)

TOKEN_BYTES = 2 * 2 * 32 * 4
BUDGET = 120 * TOKEN_BYTES
offloading = functools.partial(models.offloading, prefill_chunk_size=1000)
SAMPLING = {"do_sample": True, "top_p": 0.9, "temperature": 0.8, "repetition_penalty": 1.1}


def two_layers(family="llama", **changes):
    """Attention counts for little in it, so that some of its drafts are right and some wrong."""
    model = tiny_model(family, **{"num_hidden_layers": 2} | changes)
    for name, weight in model.named_parameters():
        if name.endswith("self_attn.o_proj.weight"):
            weight.data *= 0.008
    return model


def kinds_of_steps(model, cache):
    kinds = []
    model.model.layers[0].register_forward_pre_hook(lambda *_: kinds.append(getattr(cache.sequence.step, "kind", None)))
    return kinds


def passes_in(model, cache, inputs, new_tokens, expected=None, draft=True, **mode):
    """Generates, compares with stock, and returns the passes over offloaded KV after the prompt's."""
    expected, counts = expected or run(model.generate, inputs, new_tokens, **mode), []
    mode["stopping_criteria"] = [lambda ids, scores: counts.append(cache.stats().passes) or torch.tensor(False)]
    assert_same(run(offloading(model, cache=cache, draft=draft), inputs, new_tokens, **mode), expected)
    assert counts[-1] > counts[0]
    return counts[-1] - counts[0]


def assert_holds_only(cache, reference, ids):
    """The cache has the exact KV of a prefix of `ids`, and says so. Returns that prefix's length."""
    length = cache.get_seq_length()
    assert length < ids.shape[1]
    assert cache.transcript.marks[..., 0].tolist() == ids[:, :length].tolist()
    following = ids[:, length : length + 1].to(cache.view.model.device)
    assert_close(cache.view.model(following, cache=cache).logits, reference(ids[:, : length + 1]).logits[:, -1:])
    return length


@pytest.mark.parametrize("mode", [{}, SAMPLING], ids=["greedy", "sampled"])
def test_fewer_passes_over_a_disk_give_the_same_answer(tmp_path, mode):
    model, inputs, caches, passes = two_layers(), prompt(300), {}, {}
    expected = run(model.generate, inputs, 60, **mode)
    drawn = torch.get_rng_state()
    for draft in (False, True):
        caches[draft] = cache = OffloadedCache(model, budget=BUDGET, offload_folder=tmp_path)
        passes[draft] = passes_in(model, cache, inputs, 60, expected, draft, **mode)
        assert torch.equal(torch.get_rng_state(), drawn)
    assert passes[False] == 59 > 2 * passes[True]
    # What made room for the working sets is back.
    assert caches[True].stats().disk_bytes < caches[False].stats().disk_bytes + 25 * TOKEN_BYTES
    assert assert_holds_only(caches[True], model, expected.sequences) == 359


@pytest.mark.parametrize(
    ("options", "padding", "num_gpus", "mode"),
    [
        ({"decode": "prefetch"}, (0,), 1, SAMPLING),
        ({"decode": "host"}, (0, 170), 1, {}),
        ({"decode": "auto"}, (0, 170), 2, SAMPLING),
        ({"decode": "auto", "cpu": 100 * TOKEN_BYTES}, (0,), 1, {}),
        ({"decode": "prefetch", "cpu": 100 * TOKEN_BYTES}, (0,), 1, SAMPLING | {"num_return_sequences": 2}),
    ],
    ids=["prefetch", "host-padded", "auto-padded-split", "auto-disk", "prefetch-disk-samples"],
)
def test_on_gpus_within_the_budget(gpus, tmp_path, options, padding, num_gpus, mode):
    model, inputs = on_gpus(two_layers(), gpus(num_gpus)), to_gpu(prompt(200, padding))
    size = BUDGET * len(padding) * mode.get("num_return_sequences", 1) // num_gpus
    budget = dict.fromkeys(range(num_gpus), size) | {"cpu": options.get("cpu", "auto")}
    cache, held = OffloadedCache(model, budget=budget, decode=options["decode"], offload_folder=tmp_path), []
    expected = run(model.generate, inputs, 20, **mode)
    model.lm_head.register_forward_hook(lambda *_: held.append(cache.stats()))
    assert passes_in(model, cache, inputs, 20, expected, **mode) < 10
    assert max(size for stats in held for size in stats.device_bytes.values()) <= size
    assert max(stats.pinned_bytes for stats in held) <= options.get("cpu", 1 << 30)
    assert bool(cache.stats().disk_bytes) == ("cpu" in options)


def test_the_gpu_holds_no_more_than_the_cache_counts(machine):
    model, inputs, unexplained = on_gpus(two_layers(), [0]), to_gpu(prompt(900)), []
    cache = OffloadedCache(model, budget=4 * BUDGET, decode="prefetch")

    def measure(ids, scores):
        unexplained.append(torch.cuda.memory_allocated() - cache.stats().device_bytes["cuda:0"])
        return scores

    kvoffload.generate(model, **inputs, cache=cache, draft=True, max_new_tokens=6, logits_processor=[measure])
    assert len(unexplained) == 6
    assert max(unexplained) - unexplained[0] < BUDGET / 2


def test_a_pass_uploads_the_kv_once_without_waiting_and_a_draft_uploads_none(machine):
    model, inputs, steps = on_gpus(two_layers(), [0]), to_gpu(prompt(600)), []
    cache = OffloadedCache(model, budget=BUDGET, decode="prefetch")

    def begin(*_):
        machine.log.clear()
        steps.append(cache.stats())

    def end(*_):
        before, waits = steps.pop(), sum(launch.kind == "sync" for launch in machine.log)
        uploaded = cache.stats().uploaded_bytes - before.uploaded_bytes
        steps.append((cache.sequence.step.kind, uploaded / max(before.host_bytes, 1), waits))

    model.model.layers[0].register_forward_pre_hook(begin)
    model.model.norm.register_forward_hook(end)
    run(offloading(model, cache=cache, draft=True), inputs, 6)
    assert {step[1:] for step in steps if step[0] is Kind.DRAFT} == {(0, 0)}
    assert all(0.95 < share < 1.1 and waits <= 2 for kind, share, waits in steps if kind is Kind.VERIFY)


@pytest.mark.parametrize("decode", ["prefetch", "host"])
def test_the_working_set_holds_what_each_head_weighs(machine, decode):
    """A third of the tokens, chosen at random, would have a third of the weight."""
    reference = tiny_model(num_hidden_layers=1, attention="eager")
    model, inputs, sets = on_gpus(reference, [0]), prompt(400, (0, 30)), []
    cache = OffloadedCache(model, budget=3 * BUDGET, decode=decode)
    model.lm_head.register_forward_hook(lambda *_: sets.append(cache.sequence.step.working_sets))
    ids = run(offloading(model, cache=cache, draft=True), to_gpu(inputs), 3).sequences.cpu()[:, :-1]
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 2), value=1)
    output = reference(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0), output_attentions=True)
    chosen = sets[-1][0]
    positions, layer = chosen._positions.cpu().long(), output.cache.layers[0]
    assert positions[1].min() >= 30
    records = torch.cat((layer.keys, layer.values), dim=3).gather(2, positions[..., None].expand(-1, -1, -1, 32))
    assert_close(chosen._records[: positions.shape[2]].permute(1, 2, 0, 3), records)
    weights = output.attentions[0][:, :, -1, :-1].gather(2, positions.repeat_interleave(2, dim=1))
    assert positions.shape[2] < 400 / 3
    assert weights.sum(dim=2).mean() > 0.6


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": 150}),
        ("gemma2", {"attention": "eager"}),
        ("gpt_oss", {"layer_types": ["sliding_attention", "full_attention"]}),
        ("gemma4_text", {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"]}),
        ("falcon_h1", {}),
        ("deepseek_v3", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sliding_recurrent_and_latent_layers_and_the_next_turn(tmp_path, family, changes):
    model, inputs = two_layers(family, **changes), prompt(400)
    cache = OffloadedCache(model, budget=BUDGET + 30_000, offload_folder=tmp_path)
    kinds = kinds_of_steps(model, cache)
    for _ in range(2):
        expected = run(model.generate, inputs, 16)
        assert_same(run(offloading(model, cache=cache, draft=True), inputs, 16), expected)
        inputs = as_prompt(torch.cat((expected.sequences, prompt(5)["input_ids"]), dim=1))
    assert cache.stats().reused_tokens > 400
    assert Kind.DRAFT in kinds
    assert kinds.count(Kind.VERIFY) < 30
    assert not cache.is_recording


@pytest.mark.parametrize("decode", ["prefetch", "host"])
def test_int8(gpus, decode):
    model, inputs = on_gpus(two_layers(), gpus(1)), to_gpu(prompt(300))
    cache = OffloadedCache(model, budget=BUDGET // 2, decode=decode, kv_dtype="int8")
    kinds = kinds_of_steps(model, cache)
    output = run(offloading(model, cache=cache, draft=True), inputs, 16)
    assert_close(torch.stack(output.logits, dim=1), model(output.sequences[:, :-1]).logits[:, -16:], 0.01)
    assert cache.stats().host_bytes
    assert 0 < kinds.count(Kind.VERIFY) < 9


def test_a_fork_drafts_and_leaves_its_origin_alone(tmp_path):
    model, inputs = two_layers(), prompt(300)
    cache, expected = OffloadedCache(model, budget=BUDGET, offload_folder=tmp_path), run(model.generate, inputs, 20)
    kvoffload.generate(model, inputs["input_ids"][:, :290], cache=cache, max_new_tokens=0, draft=True)
    assert_same(run(offloading(model, cache=cache.fork(), draft=True), inputs, 20), expected)
    assert assert_holds_only(cache, model, inputs["input_ids"]) == 290


def test_questions_under_enable_still_share_their_document(machine):
    model, document, held = on_gpus(two_layers(), [0]), prompt(600), []
    questions = [to_gpu(followed_by(document, prompt(40, seed=seed))) for seed in (1, 2, 3)]
    answers = [run(model.generate, inputs, 4) for inputs in questions]
    with kvoffload.enable(model, budget=3 * BUDGET) as store:
        for inputs, expected in zip(questions, answers, strict=True):
            assert_same(run(model.generate, inputs, 4, draft=True, prefill_chunk_size=1000), expected)
            held.append((stats := store.stats()).host_bytes + stats.device_bytes["cuda:0"])
            assert stats.device_bytes["cuda:0"] <= 3 * BUDGET
        assert stats.reused_tokens > 590
    assert held[2] - held[1] < 120 * TOKEN_BYTES  # The part of the document that is resident has 180 tokens.


def test_an_adapter_embeddings_and_compiled_layers(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj"], init_lora_weights=False)
    plain, adapted, inputs = two_layers(), peft.get_peft_model(two_layers(), config), prompt(300)
    for model, given, options in [
        (adapted, inputs, {}),
        (plain, {"inputs_embeds": plain.model.embed_tokens(inputs["input_ids"])}, {}),
        (plain, inputs, {"compile_config": CompileConfig(backend="eager", mode=None)}),
    ]:
        cache = OffloadedCache(model, budget=BUDGET, offload_folder=tmp_path)
        assert passes_in(model, cache, given, 16, run(model.generate, given, 16), **options) < 8


class Witness(BaseStreamer):
    """A streamer, and a logits processor whose result depends on how often it has been called."""

    def __init__(self):
        self.calls, self.scores = [], []

    def __call__(self, ids, scores):
        self.calls.append(("process", ids.tolist()))
        self.scores.append(scores.clone())
        return scores + 0.3 * (torch.arange(scores.shape[1]) % 7 == len(self.scores) % 7)

    def put(self, tokens):
        self.calls.append(("put", tokens.tolist()))

    def end(self):
        self.calls.append(("end",))


def test_a_processor_stop_strings_and_a_streamer_see_the_same_calls(tmp_path):
    model, tokenizer, inputs = two_layers(), tiny_tokenizer(), prompt(300, (0, 9))

    def watched(generate, **options):
        witness = Witness()
        options |= {"logits_processor": LogitsProcessorList([witness]), "streamer": witness, "tokenizer": tokenizer}
        return run(generate, inputs, 40, eos_token_id=2, suppress_tokens=[0, 1, 2], **SAMPLING, **options), witness

    ids = watched(model.generate)[0].sequences
    stops = [tokenizer.decode(ids[0, 308:311]), tokenizer.decode(ids[1, 325:328])]
    expected, stock = watched(model.generate, stop_strings=stops)
    cache = OffloadedCache(model, budget=2 * BUDGET, offload_folder=tmp_path)
    kinds = kinds_of_steps(model, cache)
    actual, ours = watched(offloading(model, cache=cache, draft=True), stop_strings=stops)
    assert_same(actual, expected)
    assert ours.calls == stock.calls
    assert_close(*(torch.stack(witness.scores).nan_to_num(neginf=0) for witness in (ours, stock)))
    assert (actual.sequences.shape[1], cache.get_seq_length(), cache.transcript.length) == (328, 327, 327)
    assert Kind.DRAFT in kinds
    assert kinds.count(Kind.VERIFY) < 27


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_ctrl_c_anywhere_leaves_no_unverified_token(tmp_path, family):
    changes = {} if family == "llama" else {"layer_types": ["linear_attention", "full_attention"]}
    model, inputs = two_layers(family, **changes), prompt(300)
    expected = run(model.generate, inputs, 8)
    origin = OffloadedCache(model, budget=BUDGET, offload_folder=tmp_path)
    kvoffload.generate(model, inputs["input_ids"][:, :-1], cache=origin, max_new_tokens=0)
    files = ("drafting.py", "draft_room.py", "lending.py", "working_set.py")

    def interrupted(at):
        """Returns the cache, and the functions that were entered or left, in those files or from them."""
        cache, events = origin.fork(), []

        def profile(frame, event, argument):
            is_seen = event in ("call", "return") and frame.f_code.co_name not in ("__init__", "__del__")
            if is_seen and frame.f_back.f_code.co_filename.endswith(files):
                events.append((frame.f_back.f_code, frame.f_back.f_lineno, event))
                if len(events) == at:
                    raise KeyboardInterrupt

        sys.setprofile(profile)
        try:
            run(offloading(model, cache=cache, draft=True), inputs, 8)
        except KeyboardInterrupt:
            events = None
        finally:
            sys.setprofile(None)
        return cache, events

    last_of_each = {event: number for number, event in enumerate(interrupted(0)[1], 1)}
    lengths = set()
    for at in sorted(last_of_each.values())[:: 5 if family == "llama" else 11]:
        cache = interrupted(at)[0]
        assert not cache.is_recording
        assert not any(store.lent for store in cache.sequence.stores)
        try:
            lengths.add(assert_holds_only(cache, model, expected.sequences))
        except KVOffloadError as refusal:  # As after any interrupted step of a recurrent layer.
            lengths.add(None if family != "llama" and "reset()" in str(refusal) else refusal)
    assert len(lengths) > 2
    assert all(length is None or 299 <= length <= 307 for length in lengths)


@pytest.mark.parametrize(
    ("changes", "mode", "reason"),
    [
        ({}, {"num_beams": 2}, "not beam search"),
        ({}, {"prompt_lookup_num_tokens": 2}, "not assisted generation"),
        ({}, {"output_hidden_states": True}, "output_hidden_states"),
        (rope("dynamic", 310), {}, "RoPE"),
        ({"family": "diffllama"}, {}, "whole tensors"),
    ],
    ids=["beams", "lookup", "hidden_states", "rope", "whole"],
)
def test_where_it_cannot_work(tmp_path, monkeypatch, changes, mode, reason):
    monkeypatch.setattr(drafting, "_FEWEST_BYTES", 1)
    monkeypatch.setattr(draft_policy, "should_draft", lambda *_: True)
    model, inputs = two_layers(**changes), prompt(300)
    cache = OffloadedCache(model, budget=BUDGET, offload_folder=tmp_path)
    kinds = kinds_of_steps(model, cache)
    with pytest.raises(ValueError, match=f"draft=True cannot work here.*{reason}"):
        run(offloading(model, cache=cache, draft=True), inputs, 20, **mode)
    assert_same(run(offloading(model, cache=cache), inputs, 20, **mode), run(model.generate, inputs, 20, **mode))
    assert Kind.DRAFT not in kinds


def test_bad_values_and_budgets_are_refused_and_nothing_is_lost(machine):
    model, inputs = on_gpus(two_layers(), [0]), to_gpu(prompt(200))
    with pytest.raises(ValueError, match="draft must be 'auto', True or False, not 1"):
        kvoffload.generate(model, **inputs, draft=1)
    for budget in (5 * TOKEN_BYTES, {0: BUDGET, "cpu": 150 * TOKEN_BYTES}):
        cache = OffloadedCache(model, budget=budget)
        with pytest.raises(BudgetError, match="draft=True"):
            run(offloading(model, cache=cache, draft=True), inputs)
        assert_same(run(offloading(model, cache=cache), inputs), run(model.generate, inputs))
        assert cache.stats().reused_tokens > 190


def test_resident_kv_is_never_drafted_from(tmp_path):
    model = two_layers()
    cache = OffloadedCache(model, offload_folder=tmp_path)
    kinds = kinds_of_steps(model, cache)
    for draft in ("auto", True):
        kvoffload.generate(model, **prompt(100), cache=cache, draft=draft, max_new_tokens=20)
    assert set(kinds) == {Kind.PREFILL, Kind.DECODE}


@pytest.mark.parametrize(
    ("model", "pass_time", "most_time"),
    [(two_layers, 30, 0.6), (two_layers, 0.1, 1.03), (lambda: tiny_model(num_hidden_layers=2), 5, 1.05)],
    ids=["pays", "fast tier", "drafts fail"],
)
def test_auto_goes_by_the_clock(tmp_path, monkeypatch, model, pass_time, most_time):
    """On a clock of the test's own: a forward pass takes 1, and reading the offloaded KV takes `pass_time` more."""
    model, inputs = model(), prompt(600)
    cache, expected = OffloadedCache(model, budget=BUDGET, offload_folder=tmp_path), run(model.generate, inputs, 120)
    ticks = []
    model.lm_head.register_forward_hook(lambda *_: ticks.append(1))

    class Clock:
        @staticmethod
        def perf_counter():
            return len(ticks) + pass_time * cache.stats().passes

    monkeypatch.setattr(drafting, "_FEWEST_BYTES", 1)
    monkeypatch.setattr(drafting, "time", Clock)
    assert_same(run(offloading(model, cache=cache), inputs, 120), expected)
    assert Clock.perf_counter() < most_time * 120 * (1 + pass_time)
