"""Sparse attention reads only what it selects, and its caches do all that others do. So does chunked attention."""

import logging

import pytest
import torch
from transformers import DynamicCache

import device_maps
import kvoffload
from kvoffload import OffloadedCache, PrefixStore, ResidentCache
from kvoffload.records import Tier
from tests.models import (
    assert_close,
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
from tests.simulator import Machine
from tests.sweep.compare import BLOCK, path_of
from tests.test_compile import config, graphs  # noqa: F401

SELECTED = 8
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 16}
_LATENT |= {"qk_rope_head_dim": 8, "head_dim": 8, "index_head_dim": 8, "index_n_heads": 24, "index_topk": SELECTED}
_GROUPED = {"indexer_n_heads": 24, "indexer_head_dim": 16, "indexer_budget": SELECTED, "hc_lowrank": 8}
_LINEAR = {f"linear_{name}": 4 for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
_SETTINGS = {
    "deepseek_v32": _LATENT | {"mlp_layer_types": ["dense"] * 2},
    "glm_moe_dsa": _LATENT | {"mlp_layer_types": ["dense"] * 2, "indexer_types": ["full", "shared"]},
    "qwen4_text": _GROUPED | _LINEAR | {"layer_types": ["indexed_attention"] * 2},
    "llama4_text": {
        "attention_chunk_size": 12,
        "no_rope_layers": [1, 0],
        "moe_layers": [],
        "intermediate_size_mlp": 32,
    },
}
SPARSE = pytest.mark.parametrize("family", ["deepseek_v32", "qwen4_text"])


def small(family, **changes):
    return tiny_model(family, **{"num_hidden_layers": 2} | _SETTINGS[family] | changes)


def index_tiers(cache):
    return {piece.tier for store in cache.sequence.stores if store.is_index for piece in store.pieces()}


@pytest.mark.parametrize(("family", "decode"), list(zip(_SETTINGS, ["prefetch", "host", "host", "auto"], strict=True)))
def test_beams_on_a_padded_batch_in_chunks(gpus, family, decode):
    reference, inputs = small(family), prompt(130, (0, 11))
    expected, model = run(reference.generate, inputs, 7, num_beams=2), on_gpus(reference, gpus(2))
    cache, counts = OffloadedCache(model, budget=60_000, decode=decode), count_tokens(model)
    assert_same(run(offloading(model), to_gpu(inputs), 7, num_beams=2, cache=cache, prefill_chunk_size=27), expected)
    assert (path_of(cache), max(counts), bool(cache.stats().host_bytes)) == (BLOCK, 54, True)
    assert max(cache.stats().device_bytes.values()) <= 60_000
    assert index_tiers(cache) <= {Tier.DEVICE}


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen4_text", "llama4_text"])
@pytest.mark.parametrize("where", ["gpu", "disk"])
def test_steps_of_any_length_with_padding_anywhere(family, where, tmp_path):
    model, inputs = small(family), prompt(150, (0, 5, 30))
    inputs["attention_mask"][0, 100:103] = inputs["attention_mask"][1, 141:143] = 0
    expected, is_text = model(**inputs).logits, inputs["attention_mask"].bool()
    with Machine(num_gpus=1):
        model, inputs = (model.cuda(), to_gpu(inputs)) if where == "gpu" else (model, inputs)
        cache = (
            OffloadedCache(model, budget=60_000, offload_folder=tmp_path) if where == "disk" else ResidentCache(model)
        )
        logits, end = [], 0
        for ids in inputs["input_ids"].split([20, 1, 2, 77, 1, 3, 20, 16, 1, 1, 1, 2, 5], dim=1):
            end += ids.shape[1]
            logits.append(model(ids, attention_mask=inputs["attention_mask"][:, :end], cache=cache).logits.cpu())
        assert bool(cache.stats().disk_bytes) == (where == "disk")
    assert_close(torch.cat(logits, dim=1)[is_text], expected[is_text])


@SPARSE
def test_a_draft_is_cropped_at_any_token(family):
    model, ids = small(family), prompt(80)["input_ids"]
    cache, expected = ResidentCache(model), model(ids).logits
    model(ids[:, :50], cache=cache)
    cache.activate_past_recording()
    for kept in (1, 2, 3, 4, 6):
        start = cache.get_seq_length()
        draft = torch.cat((ids[:, start : start + kept], prompt(7 - kept, seed=kept)["input_ids"]), dim=1)
        assert_close(model(draft, cache=cache).logits[:, :kept], expected[:, start : start + kept])
        cache.crop(kept - 7)


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa", "qwen4_text"])
@pytest.mark.parametrize("way", ["itself", "fork", "file", "store"])
def test_a_document_is_read_once(family, way, tmp_path):
    model, document = small(family), prompt(301)
    first, second = (followed_by(document, prompt(20, seed=seed)) for seed in (1, 2))
    cache = PrefixStore(model, folder=tmp_path) if way == "store" else OffloadedCache(model)
    run(offloading(model), first, 3, cache=cache)
    if way == "file":
        cache.save(tmp_path / "kv")
        cache = OffloadedCache(model, budget=60_000, offload_folder=tmp_path).load(tmp_path / "kv")
    elif way == "store":
        cache.close()
        cache = PrefixStore(model, folder=tmp_path)
    cache = cache.fork() if way == "fork" else cache
    assert_same(run(offloading(model), second, 5, cache=cache), run(model.generate, second, 5))
    assert cache.stats().reused_tokens > 200


def test_changed_index_keys_are_not_reused():
    model, inputs = small("deepseek_v32"), prompt(60)
    cache = ResidentCache(model)
    run(offloading(model), inputs, 2, cache=cache)
    model.model.layers[1].self_attn.indexer.wk.register_forward_hook(lambda module, args, output: -output)
    assert_same(run(offloading(model), inputs, 2, cache=cache), run(model.generate, inputs, 2))


@pytest.mark.parametrize(("family", "way"), [("deepseek_v32", "generate"), ("qwen4_text", "kvoffload.generate")])
def test_a_step_moves_only_the_selected_tokens_at_any_length(family, way):
    for tokens in (100, 1000):
        with Machine(num_gpus=1):
            model, ids = small(family).cuda(), prompt(tokens)["input_ids"].cuda()
            cache = OffloadedCache(model, budget=20_000 + tokens * (140 if family == "deepseek_v32" else 70))
            generate = model.generate if way == "generate" else offloading(model)
            generate(ids, max_new_tokens=1, cache=cache, prefill_chunk_size=250)
            before = cache.stats()
            for token in ids[:, :3].split(1, dim=1):
                model(token, cache=cache)
            after = cache.stats()
            assert (
                0
                < after.uploaded_bytes - before.uploaded_bytes
                <= 6 * (SELECTED + 3) * cache.layers[0].store.token_bytes
            )
            assert after.passes - before.passes == 3
            assert after.device_bytes["cuda:0"] <= cache.options.budget
            assert index_tiers(cache) == {Tier.DEVICE}


def test_index_keys_take_room_from_the_kv_as_they_grow_and_leave_only_when_nothing_is_left(gpus, caplog):
    reference, ids = small("deepseek_v32", num_hidden_layers=1, mlp_layer_types=["dense"]), prompt(900)["input_ids"]
    model, expected = on_gpus(reference, gpus(1)), reference(ids).logits
    cache, logits = OffloadedCache(model, budget=30_000), []
    with caplog.at_level(logging.WARNING, "kvoffload"):
        for part in ids.cuda().split(50, dim=1):
            logits.append(model(part, cache=cache).logits.cpu())
            assert cache.stats().device_bytes["cuda:0"] <= 30_000
            if cache.get_seq_length() <= 400:
                assert (index_tiers(cache), caplog.text) == ({Tier.DEVICE}, "")
    assert Tier.HOST in index_tiers(cache)
    assert caplog.text.count("cannot hold sparse attention's index keys") == 1
    assert_close(torch.cat(logits, dim=1), expected)


def test_a_store_brings_index_keys_back_to_the_gpu(gpus):
    reference, documents = small("deepseek_v32"), [prompt(300, seed=seed) for seed in range(4)]
    model = on_gpus(reference, gpus(1))
    with PrefixStore(model, budget=60_000) as store:
        for document in documents:
            run(offloading(model), to_gpu(document), 1, cache=store)
        uploads = []
        for count in (2, 12):
            before = store.stats().uploaded_bytes
            actual = run(offloading(model), to_gpu(documents[count > 2]), count, cache=store)
            assert_same(actual, run(reference.generate, documents[count > 2], count))
            assert store.stats().reused_tokens > 290
            uploads.append(store.stats().uploaded_bytes - before)
    assert uploads[1] - uploads[0] < 10 * 2 * 300 * 32 / 2  # Half of what fetching the keys at every step would add.


@SPARSE
def test_int8_records_give_what_their_dequantized_tensors_do(gpus, family):
    model, ids = on_gpus(small(family, num_hidden_layers=2), gpus(1)), prompt(301)["input_ids"].cuda()
    cache, stock = OffloadedCache(model, budget=55_000, kv_dtype="int8"), DynamicCache(config=model.config)
    for each in (cache, stock):
        model(ids[:, :300], cache=each)
    for ours, theirs in zip(cache.layers, stock.layers, strict=True):
        theirs.keys, theirs.values = ours.keys, ours.values
    assert_close(model(ids[:, 300:], cache=cache).logits, model(ids[:, 300:], cache=stock).logits)
    assert cache.stats().host_bytes


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32", "qwen4_text"])
def test_a_plan_runs_within_its_memory(family):
    settings = {"hidden_size": 128, "intermediate_size": 512, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
    model = small(family, **settings) if family in _SETTINGS else tiny_model(family, num_hidden_layers=2, **settings)
    plan = device_maps.plan(model, tokens=700, max_memory={0: 20_000_000 if family != "deepseek_v3" else 3_500_000})
    with Machine(num_gpus=1) as machine:
        machine.set_memory(0, plan.devices[0].capacity)
        kvoffload.generate(model.cuda(), **to_gpu(prompt(698)), budget=plan.budget, max_new_tokens=2)
        assert plan.devices[0].peak == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.2)


def test_chunks_shrink_as_the_indexers_scores_grow():
    model, sizes = small("qwen4_text"), []
    counts = count_tokens(model)
    for tokens in (200, 800):
        counts.clear()
        kvoffload.generate(model, **prompt(tokens), max_new_tokens=1, budget=2_000_000)
        sizes.append(max(counts))
    assert sizes[1] < sizes[0] / 1.5


@pytest.mark.parametrize(("family", "capacity"), [("qwen4_text", None), ("llama4_text", 80)])
def test_whole_graphs_decode(graphs, family, capacity):  # noqa: F811
    model, inputs = small(family), prompt(40, (0, 7))
    expected = run(model.generate, inputs, 14)
    cache = ResidentCache(model, max_cache_len=capacity)
    model.forward = torch.compile(model.forward, fullgraph=True, backend=graphs)
    assert_same(run(model.generate, inputs, 14, cache=cache, disable_compile=True), expected)
    assert 1 <= len(graphs) <= 2
    assert path_of(cache) == BLOCK


def test_stock_generate_compiles_a_sparse_model_by_itself(graphs):  # noqa: F811
    model, inputs = small("deepseek_v32"), prompt(40, (0, 7))
    cache = ResidentCache(model, max_cache_len=80)
    assert_same(run(model.generate, inputs, cache=cache, compile_config=config(graphs)), run(model.generate, inputs))
    assert len(graphs) == 1
