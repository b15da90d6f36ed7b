"""Compiled decoding matches eager decoding, with few graphs and nothing of our plumbing in them."""

import gc
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from accelerate import dispatch_model
from transformers import CompileConfig, DynamicCache

from kvoffload import BudgetError, OffloadedCache, ResidentCache
from tests.models import assert_close, assert_same, offloading, prompt, rope, run, tiny_model, tiny_tokenizer
from tests.sweep.toys import toy_model

small_model = partial(tiny_model, num_hidden_layers=2)


class Graphs(list):
    """A backend that keeps each graph, and runs it functionalized as Inductor would."""

    def __call__(self, graph, inputs, **options):
        self.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    __hash__, __eq__, __deepcopy__ = object.__hash__, object.__eq__, lambda self, memo: self

    def __repr__(self):
        return f"Graphs at {id(self)}"


@pytest.fixture
def graphs():
    torch.compiler.reset()
    return Graphs()


@pytest.fixture(params=["growing", "fixed", "spilling"])
def make(request, tmp_path):
    return {
        "growing": ResidentCache,
        "fixed": partial(ResidentCache, max_cache_len=1100),
        "spilling": partial(OffloadedCache, budget=40_000, offload_folder=tmp_path),
    }[request.param]


def config(backend, **options):
    result = CompileConfig(fullgraph=True, backend=backend, mode=None, **options)
    result._compile_all_devices = True  # transformers otherwise compiles only on accelerators.
    return result


def decode(step, model, cache, ids, prompt_length):
    """The logits of an eager prefill, and then of `step` on each later token."""
    cache.reset()
    first = model(ids[:, :prompt_length], cache=cache).logits
    return torch.cat([first, *(step(ids[:, [at]]).clone() for at in range(prompt_length, ids.shape[1]))], dim=1)


@pytest.mark.parametrize("backend", ["recording", "inductor"])
def test_four_prompts_share_one_graph(graphs, make, backend):
    model = small_model()
    cache = make(model)
    options = {"backend": graphs} if backend == "recording" else {"mode": "reduce-overhead"}
    step = torch.compile(lambda token: model(token, cache=cache).logits, fullgraph=True, **options)
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for seed, (length, new_tokens) in enumerate([(5, 10), (61, 100), (33, 1000), (200, 37)]):
        ids = prompt(length + new_tokens, seed=seed)["input_ids"]

        assert_close(decode(step, model, cache, ids, length), model(ids).logits)
        assert cache.get_seq_length() == length + new_tokens
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - before == 1
    assert bool(cache.stats().disk_bytes) == isinstance(cache, OffloadedCache)


def test_the_graph_has_no_stream_event_or_synchronisation(graphs, make):
    model = small_model()
    run(offloading(model), prompt(90, (0, 3)), cache=make(model), compile_config=config(graphs))
    step, cache = torch.compile(model, backend=graphs, fullgraph=True), make(model)
    model(prompt(90)["input_ids"], cache=cache)
    step(prompt(1)["input_ids"], cache=cache)
    for graph, layers in zip(graphs, (1, 2), strict=True):
        calls = [
            getattr(node.target, "__name__", node.target).lower()
            for node in graph.graph.nodes
            if node.op.startswith("call")
        ]
        assert sum(call.startswith("attend") for call in calls) == layers
        assert not [
            c for c in calls if any(word in c for word in ("stream", "event", "sync", "wait", "record", "pin_"))
        ]
        assert not {"item", "tolist", "cpu"} & set(calls)


@pytest.mark.parametrize("capacity", [77, 1000])
def test_generates_own_compilation(graphs, capacity):
    model = small_model()
    cache = ResidentCache(model, max_cache_len=capacity)
    for length, new_tokens in [(20, 10), (9, 60), (40, 5)]:
        cache.reset()
        inputs = prompt(length, (0, 3), seed=length)
        actual = run(model.generate, inputs, new_tokens, cache=cache, compile_config=config(graphs))
        assert_same(actual, run(model.generate, inputs, new_tokens))
    assert len(graphs) == 1
    second = ResidentCache(model, max_cache_len=capacity)
    assert_same(run(model.generate, inputs, 5, cache=second, compile_config=config(graphs)), actual)
    assert len(graphs) == 1
    cache.reset()
    with pytest.raises(BudgetError, match=f"max_cache_len={capacity}"):
        run(model.generate, prompt(capacity - 5, (0, 3)), 10, cache=cache, compile_config=config(graphs))


def test_only_a_fixed_capacity_invites_compilation():
    model = small_model()
    caches = ResidentCache(model, max_cache_len=9), ResidentCache(model), OffloadedCache(model)
    assert [cache.is_compileable for cache in caches] == [True, False, False]


def test_a_compiled_step_past_the_capacity_raises(graphs):
    model, ids = small_model(), prompt(12)["input_ids"]
    cache = ResidentCache(model, max_cache_len=11)
    step = torch.compile(lambda token: model(token, cache=cache).logits, fullgraph=True, backend=graphs)
    with pytest.raises(BudgetError, match="max_cache_len=11"):
        decode(step, model, cache, ids, 9)
    assert [layer.get_seq_length() for layer in cache.layers] == [11, 11]


@pytest.mark.parametrize("padding", [(0,), (0, 5)])
def test_one_compiled_layer_serves_all_layers_prompts_and_caches(graphs, make, padding):
    model = tiny_model(num_hidden_layers=10)
    for length in (30, 70):
        inputs = prompt(length, padding, seed=length)
        actual = run(offloading(model), inputs, cache=make(model), compile_config=config(graphs))
        assert_same(actual, run(model.generate, inputs))
    assert len(graphs) == 1
    del actual
    gc.collect()  # Tracing leaves the first cache in a cycle.
    assert "forward" not in vars(model.model.layers[0])


@pytest.mark.parametrize(
    ("family", "count"),
    [("gemma3_text", 2), ("gemma4_text", 4), ("gpt_oss", 2), ("qwen3_5_text", 1), ("gpt2", 1), ("deepseek_v3", 1)],
)
def test_compiling_by_layer_on_other_families(graphs, family, count):
    model, inputs = tiny_model(family), prompt(30, (0, 4))
    assert_same(run(offloading(model), inputs, compile_config=config(graphs)), run(model.generate, inputs))
    assert len(graphs) == count


def test_compiling_by_layer_leaves_accelerates_hooks_outside(graphs):
    model, inputs = tiny_model(), prompt(30)
    expected = run(model.generate, inputs)
    parts = [
        "lm_head",
        "model.embed_tokens",
        "model.norm",
        "model.rotary_emb",
        *(f"model.layers.{i}" for i in range(4)),
    ]
    model = dispatch_model(model, dict.fromkeys(parts, "cpu"), force_hooks=True, skip_keys="cache")
    assert hasattr(model.model.layers[0].mlp.up_proj, "_hf_hook")
    assert_same(run(offloading(model), inputs, compile_config=config(graphs)), expected)
    assert len(graphs) == 1


def test_a_compiled_forward_makes_no_new_graph_for_an_equal_chunked_call(graphs, make):
    model, inputs = small_model(), prompt(100, (0, 7))
    expected = run(model.generate, inputs)
    model.forward = torch.compile(model.forward, fullgraph=True, backend=graphs)
    counts = []
    for _ in range(2):
        actual = run(offloading(model), inputs, cache=make(model), prefill_chunk_size=30, disable_compile=True)
        assert_same(actual, expected)
        counts.append(len(graphs))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["phi", "phi3", "llama"])
def test_left_padded_batches(graphs, family, attention, dtype):
    exact, inputs = tiny_model(family, num_hidden_layers=1), prompt(40, (0, 9))
    model = tiny_model(family, num_hidden_layers=1, attention=attention, dtype=dtype)
    ids, mask = inputs.values()

    def teacher_forced(model, step, cache):
        model(ids[:, :20], attention_mask=mask[:, :20], cache=cache)
        steps = [step(ids[:, [end - 1]], attention_mask=mask[:, :end].clone(), cache=cache) for end in range(21, 41)]
        return torch.cat([output.logits for output in steps], dim=1).float()

    truth = teacher_forced(exact, exact, DynamicCache())
    allowed = max(1.5 * (teacher_forced(model, model, DynamicCache()) - truth).norm(), 1e-4 * truth.norm())
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=graphs)
    for step in (model, compiled):
        assert (teacher_forced(model, step, ResidentCache(model, max_cache_len=77)) - truth).norm() < allowed


@pytest.mark.parametrize("length", [28, 50], ids=["crossing", "past"])
def test_long_context_rope(graphs, make, length):
    model, inputs = small_model("phi3", **rope("longrope", 32)), prompt(length)
    cache = make(model)
    actual = run(offloading(model), inputs, 10, cache=cache, compile_config=config(graphs))
    assert_same(actual, run(model.generate, inputs, 10))
    assert (cache.get_seq_length(), len(graphs)) == (length + 9, 1)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_callers_own_4d_mask(graphs, make, is_compiled):
    model, ids = small_model(), prompt(60)["input_ids"]
    mask = torch.ones(1, 1, 60, 60, dtype=torch.bool).tril()
    mask[:, :, 30:, 5:20] = False
    expected, cache = model(ids, attention_mask=mask).logits, make(model)
    step = torch.compile(model, fullgraph=True, backend=graphs) if is_compiled else model
    for start, end in [(0, 40), (40, 59), (59, 60)]:
        logits = step(ids[:, start:end], attention_mask=mask[:, :, start:end, :end], cache=cache).logits
        assert_close(logits, expected[:, start:end])


def test_the_ops_pass_opcheck():
    model = small_model()
    growing, fixed = ResidentCache(model), ResidentCache(model, max_cache_len=50)
    for cache in (growing, fixed):
        model(prompt(10)["input_ids"], cache=cache)
    states = torch.randn(1, 4, 1, 16), torch.randn(1, 2, 1, 16), torch.randn(1, 2, 1, 16)
    ops, handle, store = torch.ops.kvoffload, growing.layers[0].handle, fixed.layers[0].store
    torch.library.opcheck(ops.length, (handle,))
    torch.library.opcheck(ops.counted_length, (store.counter,))
    # opcheck repeats a call on copies of its tensors, and a growing layer's KV is not among those.
    torch.library.opcheck(ops.attend, (handle, *states, None, None, None, 0.25, None, False, False, False))
    torch.library.opcheck(
        ops.attend, (handle, *states, None, None, None, 0.25, None, False, True, False), test_utils="test_schema"
    )
    torch.library.opcheck(ops.attend_counted, (store.buffer, store.counter, *states, None, 0.25, True, False))
    assert [torch.Tag.cudagraph_unsafe in op.default.tags for op in (ops.attend, ops.attend_counted)] == [True, False]


def test_the_example(tmp_path, monkeypatch, capsys):
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    path = Path(__file__).parents[1] / "examples" / "compiled_step.py"
    monkeypatch.setattr(sys, "argv", [str(path), str(tmp_path)])
    cache = runpy.run_path(str(path))["cache"]
    assert cache.get_seq_length() == len("The lighthouse keeper") + 40
    assert capsys.readouterr().out.startswith("The lighthouse keeper")
    assert len(path.read_text().splitlines()) < 40


def test_a_compiled_forward_is_not_chunked_where_that_changes_the_result(graphs):
    model, inputs = small_model(**rope("longrope", 32)), prompt(50)
    expected = run(model.generate, inputs, 2)
    model.forward = torch.compile(model.forward, backend=graphs)
    with torch.compiler.set_stance("force_eager"):
        assert_same(run(offloading(model), inputs, 2, prefill_chunk_size=20), expected)


def test_a_short_prompt_still_shows_which_layers_must_stay_eager(graphs):
    model, inputs = toy_model("diffllama"), prompt(30)
    assert_same(run(offloading(model), inputs, compile_config=config(graphs)), run(model.generate, inputs))
