"""Many prompts under one budget: what is reused, what is held, and what gives way."""

import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvoffload
from kvoffload import BudgetError, KVOffloadError, PrefixStore
from tests.models import (
    AGAIN,
    assert_same,
    count_tokens,
    followed_by,
    offloading,
    on_gpus,
    prompt,
    run,
    tiny_model,
    to_gpu,
)

KINDS = {"full": "llama", "sliding": "gemma3_text", "recurrent": "qwen3_5_text", "latent": "deepseek_v3"}
QUESTION = 20


def question(document, number, length=400):
    return followed_by(prompt(length, seed=document), prompt(QUESTION, seed=1000 + number))


def ask(model, store, inputs, reference=None, **options):
    """Checks the logits against stock's, and returns how many tokens of the prompt were computed."""
    on_device = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    actual = run(offloading(model), on_device, 3, cache=store, **options)
    assert_same(actual, run((reference or model).generate, inputs, 3, **options))
    return store.stats().computed_tokens


def own_threads():
    """A progress bar that has been shown leaves a thread of tqdm's."""
    return [thread for thread in threading.enumerate() if thread.name.startswith("kvoffload")]


def size_of_one(model, length=400):
    with PrefixStore(model) as store:
        kvoffload.generate(model, **question(0, 0, length), cache=store, max_new_tokens=3)
        return store.stats().device_bytes["cpu"]


@pytest.mark.parametrize("family", [*KINDS.values(), "falcon_h1", "gemma4_text", "mistral"])
def test_documents_in_turn_are_each_read_once(family):
    model = tiny_model(family)
    with PrefixStore(model) as store:
        computed = [ask(model, store, question(number % 2, number)) for number in range(6)]
    assert computed[:2] == [420, 420]
    assert max(computed[2:4]) <= 96
    assert max(computed[4:]) <= QUESTION + AGAIN


def test_a_hit_copies_nothing_and_a_shared_prefix_counts_once():
    model = tiny_model()
    store, one = PrefixStore(model), size_of_one(model)
    for number in range(5):
        ask(model, store, question(0, number))
    assert store.stats().tokens == pytest.approx(400 + 5 * (QUESTION + 2), abs=2)
    assert one < store.stats().device_bytes["cpu"] < 1.7 * one
    entries = store._shelf.residents.oldest_first()
    assert len({entry.cache.sequence.stores[0].segments[0].buffer.data_ptr() for entry in entries}) == 1


def test_the_least_recently_used_goes():
    model = tiny_model()
    budget = int(2.6 * size_of_one(model))
    store = PrefixStore(model, budget=budget)
    computed = []
    for number, document in enumerate([0, 1, 0, 2, 0, 1]):
        computed.append(ask(model, store, question(document, number)))
        assert store.stats().device_bytes["cpu"] <= budget
    assert [count == 420 for count in computed] == [True, True, False, True, False, True]


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("llama", {"kv_dtype": "int8"}), ("gemma3_text", {}), ("qwen3_5_text", {})]
)
def test_prompts_move_to_the_host_and_come_back(gpus, family, options):
    reference = tiny_model(family)
    model, one = on_gpus(reference, gpus(1)), size_of_one(reference, 200) // (3 if options else 1)
    budget = {0: int(2.5 * one), "cpu": 8 * one}
    store = PrefixStore(model, budget=budget, **options)
    for number, document in enumerate([0, 1, 2, 3, 0, 1]):
        inputs = question(document, number, 200)
        actual = run(offloading(model), to_gpu(inputs), 1, cache=store)
        assert_same(actual, run(reference.generate, inputs, 1), 0.1 if options else 2e-4)
        stats = store.stats()
        assert stats.device_bytes["cuda:0"] <= budget[0]
        assert stats.pinned_bytes <= budget["cpu"]
        assert (stats.computed_tokens <= 96) == (number >= 4)
    assert stats.downloaded_bytes > 0
    assert stats.uploaded_bytes > 0
    assert stats.passes == 0  # The document was back on the GPU before it was read.


def test_the_gpu_never_holds_more_for_many_prompts_than_for_one(machine):
    model, budget = on_gpus(tiny_model(), [0]), {0: 300_000, "cpu": 1_000_000}
    peaks = []
    for documents in ([0], [0, 1, 2, 0, 3, 4, 5, 1]):
        with PrefixStore(model, budget=budget) as store:
            torch.cuda.reset_peak_memory_stats()
            for number, document in enumerate(documents):
                inputs = to_gpu(question(document, number, 300))
                kvoffload.generate(model, **inputs, cache=store, max_new_tokens=2, prefill_chunk_size=64)
                assert store.stats().pinned_bytes <= budget["cpu"]
            peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] <= peaks[0] + budget[0] // 4


def test_a_conversation_is_one_entry():
    model = tiny_model()
    store, ids = PrefixStore(model), prompt(100)["input_ids"]
    for turn in range(5):
        ids = kvoffload.generate(model, ids, cache=store, max_new_tokens=5)
        assert store.stats().tokens == ids.shape[1] - 1
        ids = torch.cat((ids, prompt(10, seed=turn)["input_ids"]), dim=1)
    assert len(store._shelf.index) == 1


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_batches_beams_and_samples(family):
    model = tiny_model(family)
    store = PrefixStore(model)
    rows = [question(0, 0), question(0, 1), question(1, 2)]
    batch = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
    ask(model, store, batch)
    assert ask(model, store, question(1, 3)) <= 96
    assert ask(model, store, {name: tensor[:2] for name, tensor in batch.items()}) <= 96
    assert ask(model, store, question(0, 4), num_beams=3) <= 96
    assert ask(model, store, question(0, 5), do_sample=True, num_return_sequences=3) <= 96
    ask(model, store, prompt(60, (0, 7)))
    assert ask(model, store, question(0, 6), prompt_lookup_num_tokens=None if family != "llama" else 3) <= 100


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_changed_model_reads_each_document_once_more(family, tmp_path):
    model = tiny_model(family)
    with PrefixStore(model, folder=tmp_path) as store:
        for number in range(3):
            ask(model, store, question(0, number))
        model.model.layers[1].register_forward_hook(lambda layer, args, output: output + 0.5)
        assert ask(model, store, question(0, 0)) == 420
        assert ask(model, store, question(0, 1)) <= 96


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_an_interrupted_prefill_keeps_its_finished_chunks(family):
    model = tiny_model(family)
    store, counts = PrefixStore(model), count_tokens(model)

    def interrupt(layer, args):
        if sum(counts) > 250:
            raise KeyboardInterrupt

    with model.model.layers[2].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        kvoffload.generate(model, **question(0, 0), cache=store, max_new_tokens=3, prefill_chunk_size=50)
    assert ask(model, store, question(0, 0)) <= 420 - 200 + AGAIN


def test_a_prompt_that_is_too_long_is_refused_and_evicts_nothing():
    model = tiny_model()
    store = PrefixStore(model, budget=2 * size_of_one(model))
    ask(model, store, question(0, 0))
    for document in (0, 1):
        with pytest.raises(BudgetError, match="tokens need"):
            kvoffload.generate(model, **question(document, 1, 2000), cache=store, max_new_tokens=3)
    assert ask(model, store, question(0, 2)) <= QUESTION + AGAIN


def test_calls_inside_and_outside_inference_mode():
    model = tiny_model("qwen3_5_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    store = PrefixStore(model)
    for number, (document, is_inside) in enumerate([(0, True), (1, False), (0, False), (1, True)]):
        with torch.inference_mode(is_inside):
            assert (ask(model, store, question(document, number, 120)) <= 96) == (number >= 2)


def test_eight_threads():
    model = tiny_model(num_hidden_layers=2)
    requests = [question(number % 4, number, 100) for number in range(12)]
    expected = [run(model.generate, inputs, 2) for inputs in requests]
    budget = 3 * size_of_one(model, 100)
    store, threads = PrefixStore(model, budget=budget), own_threads()

    def one(number):
        assert_same(run(offloading(model), requests[number], 2, cache=store), expected[number])
        assert store.stats().device_bytes["cpu"] <= budget

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(one, random.Random(0).choices(range(12), k=64)))
    assert set(own_threads()) <= set(threads)


def test_misuse_is_refused():
    model = tiny_model()
    store = PrefixStore(model)
    with pytest.raises(KVOffloadError, match="another model"):
        kvoffload.generate(tiny_model(), **prompt(30), cache=store, max_new_tokens=1)
    with pytest.raises(ValueError, match="not both"):
        kvoffload.generate(model, **prompt(30), cache=store, budget="1GB", max_new_tokens=1)
    with pytest.raises(ValueError, match="is not a size"):
        PrefixStore(model, budget={"disk": "lots"})
    with store.lend(), pytest.raises(KVOffloadError, match="has not returned"):
        kvoffload.generate(model, **prompt(30), cache=store, max_new_tokens=1)
    assert run(offloading(model), prompt(30), 1, cache=store).cache is None
    store.close()
    store.close()
    assert store.stats().device_bytes["cpu"] == 0
    with pytest.raises(KVOffloadError, match="closed"):
        kvoffload.generate(model, **prompt(30), cache=store, max_new_tokens=1)


def test_a_dropped_store_is_freed_at_once():
    model = tiny_model()
    store = PrefixStore(model)
    kvoffload.generate(model, **prompt(100), cache=store, max_new_tokens=1)
    buffer = weakref.ref(store._shelf.residents.oldest_first()[0].cache.sequence.stores[0].segments[0].buffer)
    gc.disable()
    try:
        del store
        assert buffer() is None
    finally:
        gc.enable()


def test_a_prompt_that_moves_to_the_host_frees_the_gpu(machine):
    model = on_gpus(tiny_model(num_hidden_layers=2), [0])
    store = PrefixStore(model, budget={0: 120_000, "cpu": 1_000_000})
    uncounted = []
    for document in range(4):
        kvoffload.generate(model, **to_gpu(prompt(100, seed=document)), cache=store, max_new_tokens=3)
        uncounted.append(torch.cuda.memory_allocated() - store.stats().device_bytes["cuda:0"])
    assert store.stats().host_bytes
    assert uncounted[-1] < uncounted[0] + 10_000
