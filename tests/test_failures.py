"""When memory runs out, a step is interrupted or the cache is misused: a clear error, or the right result."""

import gc
import itertools
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import psutil
import pytest
import torch
from transformers import DynamicCache

import kvoffload
from device_maps import memory
from kvoffload import BudgetError, KVOffloadError, OffloadedCache, ResidentCache, UnsupportedModelError
from tests.models import (
    AGAIN,
    assert_close,
    assert_same,
    count_tokens,
    offloading,
    on_gpus,
    prompt,
    run,
    tiny_model,
    to_gpu,
)

TOKEN_BYTES = 4 * 2 * 32 * 4


@pytest.fixture
def model(machine):
    return on_gpus(tiny_model(), [0])


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Call it to put the process in a cgroup with that many bytes left."""

    def limit(room):
        (tmp_path / "own").write_text("0::/job\n")
        (tmp_path / "job").mkdir(exist_ok=True)
        files = {"max": room + 5000, "current": 6000, "stat": "inactive_file 700\nactive_file 300"}
        for name, content in files.items():
            (tmp_path / "job" / f"memory.{name}").write_text(f"{content}\n")
        monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
        monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")

    return limit


def test_a_container_limit_bounds_the_default_budget_before_prefill(container, tmp_path):
    container(400_000)
    assert memory.free_bytes(torch.device("cpu")) == 400_000
    model = tiny_model()
    counts = count_tokens(model)
    with pytest.raises(BudgetError, match=r"1,099 tokens need 1.1 MiB.*offload_folder"):
        kvoffload.generate(model, **prompt(100), max_new_tokens=1000)
    assert len(counts) == 1
    cache = OffloadedCache(model, offload_folder=tmp_path)
    assert_same(run(offloading(model), prompt(600), cache=cache), run(model.generate, prompt(600)))
    assert cache.stats().device_bytes["cpu"] < 400_000 < cache.stats().disk_bytes


def test_a_full_host_tier_is_an_error_that_changes_nothing(model):
    cache, ids = OffloadedCache(model, budget={0: 30_000, "cpu": 140_000}), prompt(300)["input_ids"].cuda()
    model(ids[:, :60], cache=cache)
    with pytest.raises(BudgetError, match=r"outgrown the 136\.7 KiB of host memory"):
        model(ids[:, 60:], cache=cache)
    assert_close(model(ids[:, 60:62], cache=cache).logits, model(ids[:, :62]).logits[:, 60:])


def test_a_resident_cache_that_runs_out_of_device_memory_is_as_it_was(machine, model):
    cache, ids = ResidentCache(model), prompt(900)["input_ids"].cuda()
    machine.set_memory(0, torch.cuda.memory_allocated() + 500_000)
    with pytest.raises(torch.OutOfMemoryError):
        [model(part, cache=cache) and None for part in ids.split(30, dim=1)]
    length = cache.get_seq_length()
    machine.set_memory(0, 1 << 30)
    assert_close(model(ids[:, length:], cache=cache).logits, model(ids).logits[:, length:])


@pytest.mark.parametrize("budget", [0, 1000])
def test_a_budget_too_small_for_one_block_names_one_that_works(model, budget):
    inputs = to_gpu(prompt(20))
    with pytest.raises(BudgetError, match=r"at least 2.2 KiB \(2,304 bytes\)"):
        kvoffload.generate(model, **inputs, budget=budget, max_new_tokens=2)
    assert_same(run(offloading(model, budget=2304), inputs, 2), run(model.generate, inputs, 2))


def test_free_device_memory_that_shrinks_after_the_cache_was_made(machine, model):
    ids = prompt(1500)["input_ids"]
    expected = tiny_model()(ids).logits[:, -30:]
    machine.set_memory(0, torch.cuda.memory_allocated() + 8_000_000)
    cache = OffloadedCache(model)
    model(ids[:, :30].cuda(), cache=cache)
    neighbour = torch.empty(7_200_000, dtype=torch.uint8, device="cuda")
    for part in ids[:, 30:].split(30, dim=1):
        logits = model(part.cuda(), cache=cache).logits
    assert_close(logits, expected)
    assert cache.stats().host_bytes > 1500 * TOKEN_BYTES - (8_000_000 - neighbour.nbytes)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("count", [1, 30], ids=["decoding", "prefill"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_fault_at_any_layer_with_copies_in_flight(machine, family, count, error):
    reference, ids = tiny_model(family), prompt(70 + count)["input_ids"]
    expected, model, ids = reference(ids).logits[:, 70:], on_gpus(reference, [0]), ids.cuda()
    cache, outcomes = OffloadedCache(model, budget=24_000, decode="prefetch"), set()

    def fail(*args):
        raise error

    for module in (*model.model.layers, model.lm_head):
        cache.reset()
        model(ids[:, :70], cache=cache)
        assert cache.stats().host_bytes
        with module.register_forward_hook(fail), pytest.raises(error):
            model(ids[:, 70:], cache=cache)
        try:
            assert_close(model(ids[:, 70:], cache=cache).logits, expected)
            outcomes.add("as it was")
        except KVOffloadError as refusal:
            outcomes.add("refused" if "reset()" in str(refusal) else str(refusal))
    is_undone = family == "llama" or (family, count) == ("gemma3_text", 1)
    assert outcomes == {"as it was" if is_undone else "refused"}


def test_a_cache_that_ctrl_c_left_half_written_is_not_saved_or_forked(tmp_path):
    model = tiny_model("qwen3_5_text")
    cache = ResidentCache(model)
    model(prompt(9)["input_ids"], cache=cache)

    def interrupt(*args):
        raise KeyboardInterrupt

    with model.model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(prompt(9)["input_ids"], cache=cache)
    for use in (cache.fork, lambda: cache.save(tmp_path / "kv"), lambda: cache.crop(-1)):
        with pytest.raises(KVOffloadError, match="reset"):
            use()


def test_ctrl_c_in_kvoffload_generate_keeps_what_was_read():
    model, inputs = tiny_model(), prompt(100)
    cache, counts = ResidentCache(model), count_tokens(model)

    def interrupt(*args):
        if len(counts) == 3:
            raise KeyboardInterrupt

    with model.model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        run(offloading(model), inputs, cache=cache, prefill_chunk_size=25)
    assert_same(run(offloading(model), inputs, cache=cache), run(tiny_model().generate, inputs))
    assert counts[3] == 50 + AGAIN


@pytest.mark.parametrize("has_own_cache", [False, True])
def test_another_models_cache(has_own_cache):
    model, other = tiny_model(), tiny_model(seed=1)
    cache, _own = ResidentCache(model), has_own_cache and ResidentCache(other)
    for generate in (other.generate, offloading(other)):
        with pytest.raises(KVOffloadError, match="another model"):
            run(generate, prompt(9), cache=cache)
    assert_same(run(model.generate, prompt(9), cache=cache), run(model.generate, prompt(9)))


def test_a_batch_that_changes_in_mid_sequence():
    model = tiny_model()
    cache = ResidentCache(model)
    model(prompt(9, (0, 0))["input_ids"], cache=cache)
    with pytest.raises(KVOffloadError, match="a batch of 2 and was given a batch of 3"):
        model(prompt(1, (0, 0, 0))["input_ids"], cache=cache)
    assert (cache.get_seq_length(), cache.batch_size) == (9, 2)


def test_use_after_close(tmp_path):
    model = tiny_model()
    with OffloadedCache(model) as cache:
        cache.save(tmp_path / "kv")
    cache.close()
    cache.reset()
    uses = [model.generate, offloading(model)]
    for use in (
        cache.fork,
        lambda: cache.load(tmp_path / "kv"),
        *(lambda g=g: run(g, prompt(9), cache=cache) for g in uses),
    ):
        with pytest.raises(KVOffloadError, match="closed"):
            use()


@pytest.mark.parametrize("use", ["generate", "kvoffload.generate", "reset", "crop"])
def test_one_cache_from_two_threads(use):
    model = tiny_model()
    cache, expected = ResidentCache(model), run(model.generate, prompt(20))
    uses = {
        "generate": lambda: run(model.generate, prompt(30), cache=cache),
        "kvoffload.generate": lambda: run(offloading(model), prompt(30), cache=cache),
        "reset": cache.reset,
        "crop": lambda: cache.crop(-1),
    }

    def intrude(*args):
        with ThreadPoolExecutor(1) as pool, pytest.raises(KVOffloadError, match="another thread"):
            pool.submit(uses[use]).result()

    with model.model.layers[1].register_forward_hook(intrude):
        assert_same(run(offloading(model), prompt(20), cache=cache), expected)


def test_gradients_enabled():
    model, ids = tiny_model(), prompt(20)["input_ids"]
    cache, expected = OffloadedCache(model), model(ids).logits
    with torch.enable_grad():
        logits = torch.cat([model(part, cache=cache).logits for part in ids.split(19, dim=1)], dim=1)
        assert_close(logits, expected)
        with pytest.raises(KVOffloadError, match="Gradients cannot flow"):
            logits.sum().backward()


def test_an_empty_prompt():
    model, empty = tiny_model(), torch.zeros(1, 0, dtype=torch.long)
    for call in (kvoffload.generate, lambda model, ids: model(ids, cache=ResidentCache(model))):
        with pytest.raises(ValueError, match="prompt is empty"):
            call(model, empty)


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_a_prompt_past_learned_positions_is_refused_and_past_rope_matches(family):
    model = tiny_model(family, max_position_embeddings=32)
    for generate in (model.generate, offloading(model)):
        with pytest.raises(ValueError, match="reaches 40 tokens, but this model has embeddings for 32"):
            run(generate, prompt(40), cache=ResidentCache(model))
    assert_same(run(offloading(model), prompt(30), 3), run(model.generate, prompt(30), 3))
    model = tiny_model(max_position_embeddings=32)
    assert_same(run(offloading(model), prompt(40)), run(model.generate, prompt(40)))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: OffloadedCache(model, decode="fast"), "decode must be"),
        (lambda model: OffloadedCache(model, kv_dtype="int4"), "kv_dtype must be"),
        (lambda model: OffloadedCache(model, budget={9: "1GiB"}), "cuda:9"),
        (lambda model: OffloadedCache(model, budget=0.5), "not a size"),
        (lambda model: OffloadedCache(model.config), "needs the transformers model"),
        (lambda model: ResidentCache(model, max_cache_len=0), "positive integer"),
        (lambda model: run(offloading(model, budget="1GiB"), prompt(5), cache=ResidentCache(model)), "not both"),
        (lambda model: run(offloading(model), prompt(5), cache=DynamicCache()), "not a DynamicCache"),
        (lambda model: run(offloading(model), prompt(5), use_cache=False), "its own cache"),
        (lambda model: run(offloading(model), prompt(5), prefill_chunk_size=-1), "prefill_chunk_size"),
        (lambda model: kvoffload.generate(model, prompt(5)), r"\*\*inputs"),
    ],
)
def test_malformed_arguments(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(tiny_model())


def test_pickling_points_to_save():
    with pytest.raises(KVOffloadError, match=r"save\(path\)"):
        pickle.dumps(ResidentCache(tiny_model()))


def test_a_soak_returns_everything_to_its_level(machine, tmp_path, record_property, monkeypatch):
    streams = itertools.cycle([torch.cuda.Stream() for _ in range(8)])
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: next(streams))  # torch's come from a pool too.
    model = on_gpus(tiny_model(num_hidden_layers=1), [0])
    inputs, process, earlier = to_gpu(prompt(60)), psutil.Process(), set(threading.enumerate())

    def level(rounds):
        for _ in range(rounds):
            cache = OffloadedCache(model, budget={0: 4000, "cpu": 8192}, offload_folder=tmp_path)
            kvoffload.generate(model, **inputs, cache=cache, max_new_tokens=2)
            fork = cache.fork()
            assert fork.stats().disk_bytes
            machine.log.clear()
        del cache, fork
        gc.collect()
        for thread in set(threading.enumerate()) - earlier:
            if thread.name.startswith("kvoffload"):
                thread.join(10)
        num_threads = len(set(threading.enumerate()) - earlier)
        counts = torch.cuda.memory_allocated(), machine.pinned_bytes, num_threads, process.num_fds()
        return counts, process.memory_info().rss

    (counts, rss), (later_counts, later_rss) = level(20), level(500)
    record_property("soak", {"before": counts, "after": later_counts, "rss_growth": later_rss - rss})
    assert later_counts == counts
    assert later_rss - rss < 20 << 20


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma4_text", "falcon_h1"])
def test_a_dropped_cache_is_freed_without_the_cycle_collector(family, tmp_path):
    model = tiny_model(family)
    gc.disable()
    try:
        cache = OffloadedCache(model, budget=60_000, offload_folder=tmp_path)
        run(offloading(model), prompt(90, (0, 3)), cache=cache, prefill_chunk_size=40)
        parts = [weakref.ref(part) for part in (cache, cache.layers[1].store, cache.layers[1].store.ledger)]
        del cache
        assert [part() for part in parts] == [None] * 3
    finally:
        gc.enable()


def test_prefix_tuning_is_refused():
    model = peft.get_peft_model(tiny_model(), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(UnsupportedModelError, match="Prefix tuning"):
        run(offloading(model), prompt(9))


def test_a_fault_while_rows_are_reordered(monkeypatch):
    model = tiny_model()
    cache = ResidentCache(model)
    model(prompt(9, (0, 0))["input_ids"], cache=cache)
    monkeypatch.setattr(cache.layers[2].store, "select_rows", lambda rows: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cache.reorder_cache(torch.tensor([1, 0]))
    with pytest.raises(KVOffloadError, match="reset"):
        model(prompt(1, (0, 0))["input_ids"], cache=cache)
