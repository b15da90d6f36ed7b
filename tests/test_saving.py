"""Saved caches: they load anywhere, and a bad file or a bad moment loses nothing."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

import kvoffload
from kvoffload import BudgetError, KVOffloadError, OffloadedCache, ResidentCache
from kvoffload.prefix import files
from kvoffload.prefix.probe import WITNESS_TOKENS
from tests.models import (
    AGAIN,
    as_prompt,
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

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"


def filled(model, length=60, seed=0):
    cache = OffloadedCache(model)
    run(offloading(model), prompt(length, seed=seed), 1, cache=cache)
    return cache


def in_another_process(program, *arguments):
    prelude = "import os, sys, torch, kvoffload\nfrom tests.models import *\ntorch.set_grad_enabled(False)\n"
    return subprocess.run([sys.executable, "-c", prelude + program, *map(str, arguments)], cwd=ROOT).returncode


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma4_text", "qwen3_5_text", "falcon_h1", "deepseek_v3"])
def test_saved_from_gpus_and_loaded_on_other_devices(gpus, family, tmp_path):
    reference, inputs, path = tiny_model(family), prompt(90, (0, 6)), tmp_path / "kv"
    model = on_gpus(reference, gpus(1))
    cache = OffloadedCache(model, budget={0: 60_000, "cpu": 16_384}, offload_folder=tmp_path)
    answer = run(offloading(model), to_gpu(inputs), 3, cache=cache).sequences[:, 90:].cpu()
    assert cache.stats().downloaded_bytes
    cache.save(path)
    turn = followed_by(followed_by(inputs, as_prompt(answer)), prompt(9, (0, 0), seed=1))
    expected = run(reference.generate, turn, 3)
    for target, make in [(reference, ResidentCache), (model, lambda model: OffloadedCache(model, budget=70_000))]:
        loaded = make(target).load(path)
        moved = {name: tensor.to(target.device) for name, tensor in turn.items()}
        assert_same(run(offloading(target), moved, 3, cache=loaded), expected)
        assert loaded.stats().computed_tokens in (10, 10 + AGAIN)


def test_a_file_from_another_process_loads_onto_two_gpus_within_the_budget(machine, tmp_path):
    program = """
model = tiny_model()
cache = kvoffload.ResidentCache(model)
run(offloading(model), prompt(300), 1, cache=cache)
cache.save(sys.argv[1])
"""
    assert in_another_process(program, tmp_path / "kv") == 0
    inputs = followed_by(prompt(300), prompt(5, seed=1))
    model = on_gpus(tiny_model(), [0, 1])
    cache, counts = OffloadedCache(model, budget=30_000).load(tmp_path / "kv"), count_tokens(model)
    assert max(cache.stats().device_bytes.values()) <= 30_000
    assert [layer.device.index for layer in cache.layers] == [0, 0, 1, 1]
    assert_same(run(offloading(model), to_gpu(inputs), cache=cache), run(tiny_model().generate, inputs))
    assert counts[0] == 5 + AGAIN


def test_the_safetensors_library_reads_the_file(tmp_path):
    cache = filled(tiny_model())
    cache.save(tmp_path / "kv")
    with safe_open(tmp_path / "kv", "pt") as file:
        assert (file.metadata()["format"], file.metadata()["version"]) == ("kvoffload", "2")
        assert torch.equal(file.get_tensor("token_ids"), prompt(60)["input_ids"])
        assert torch.equal(file.get_tensor("layers.2.records")[..., :16].permute(1, 2, 0, 3), cache.layers[2].keys)
    assert (tmp_path / "kv").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("version*.safetensors")), ids=lambda path: path.stem)
@pytest.mark.parametrize("is_stock", [False, True])
def test_a_file_of_every_version_opens_whole_and_is_reused(path, is_stock):
    kind = path.stem.partition("-")[2]
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / ("model" if kind in ("exact", "int8") else kind))
    inputs = as_prompt(torch.cat((files.saved_ids(path), torch.tensor([[5, 6]])), dim=1))
    expected, counts = run(model.generate, inputs, 1), count_tokens(model)
    cache = OffloadedCache(model, kv_dtype="int8" if kind == "int8" else None).load(path)
    actual = run(model.generate if is_stock else offloading(model), inputs, 1, cache=cache)
    assert_same(actual, expected, 2e-2 if kind == "int8" else 2e-4)
    assert counts in ([2], [2 + AGAIN], [WITNESS_TOKENS, 2])


@pytest.mark.parametrize(("kind", "name"), [("exact", "model"), ("hybrid", "hybrid")])
def test_a_folder_of_version_1_is_reused(kind, name, tmp_path):
    model, ids = (
        AutoModelForCausalLM.from_pretrained(FIXTURES / name),
        files.saved_ids(FIXTURES / f"version2-{kind}.safetensors"),
    )
    inputs = as_prompt(torch.cat((ids, torch.tensor([[5, 6]])), dim=1))
    with kvoffload.PrefixStore(model, folder=shutil.copytree(FIXTURES / "folder1", tmp_path / "kv")) as store:
        assert_same(run(offloading(model), inputs, 1, cache=store), run(model.generate, inputs, 1))
        assert store.stats().computed_tokens <= 2 + AGAIN


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "falcon_h1"])
@pytest.mark.parametrize("kv_dtype", [None, "int8"])
def test_rows_that_shared_their_kv_load_under_the_budget_that_held_them(family, kv_dtype, tmp_path):
    model, document = tiny_model(family), prompt(900)["input_ids"]
    middles = torch.cat([prompt(100, seed=seed)["input_ids"] for seed in (1, 1, 1, 2, 2, 2)])
    inputs = as_prompt(torch.cat((document.expand(6, -1), middles, prompt(5, (0,) * 6, seed=3)["input_ids"]), dim=1))
    unlimited = OffloadedCache(model, kv_dtype=kv_dtype)
    kvoffload.generate(model, **inputs, cache=unlimited, max_new_tokens=0)
    budget = 2 * unlimited.stats().device_bytes["cpu"]
    unlimited.save(tmp_path / "kv")
    assert (tmp_path / "kv").stat().st_size > budget
    longer = followed_by(inputs, prompt(3, (0,) * 6, seed=4))
    loaded = OffloadedCache(model, budget=budget, kv_dtype=kv_dtype).load(tmp_path / "kv")
    actual = run(offloading(model), longer, 2, cache=loaded)
    assert loaded.stats().reused_tokens >= 1000
    again = run(model.generate, as_prompt(actual.sequences), 2, cache=loaded)
    assert loaded.stats().device_bytes["cpu"] <= budget
    assert_same(actual, run(offloading(model), longer, 2, cache=unlimited), 2e-2 if kv_dtype else 2e-4)
    if kv_dtype is None:
        assert_same(actual, run(model.generate, longer, 2))
        assert_same(again, run(model.generate, as_prompt(actual.sequences), 2))


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gemma3_text", {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]}), ("qwen3_5_text", {})],
)
def test_saved_beams_load_or_are_refused_with_nothing_lost(family, changes, tmp_path):
    model, loaded = tiny_model(family, **changes), []
    source = OffloadedCache(model)
    run(offloading(model), prompt(1500, (0, 1)), 3, num_beams=3, cache=source)
    source.save(tmp_path / "kv")
    held = source.stats().device_bytes["cpu"] - source.sequence.ledger.shares.parked_bytes
    for tenths in range(4, 22):
        target = OffloadedCache(model, budget=held * tenths // 10)
        model(**prompt(3), cache=target)
        try:
            target.load(tmp_path / "kv")
        except BudgetError:
            assert target.get_seq_length() == 3
        else:
            loaded.append(tenths)
            assert torch.equal(target.layers[-1].keys, source.layers[-1].keys)
    assert loaded == list(range(loaded[0], 22))
    assert 4 < loaded[0] <= 15


def test_notes_and_ids_are_read_without_a_model(tmp_path):
    cache = filled(tiny_model())
    cache.crop(-59)
    with pytest.raises(ValueError, match="notes must be a dict"):
        cache.save(tmp_path / "kv", notes="Log")
    cache.save(tmp_path / "kv", notes={"title": "Log\n\x1b é"})
    assert files.read_notes(tmp_path / "kv") == {"title": "Log\n\x1b é"}
    assert torch.equal(files.saved_ids(tmp_path / "kv"), prompt(60)["input_ids"][:, :1])
    assert ResidentCache(tiny_model()).load(tmp_path / "kv").get_seq_length() == 1


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :]


DAMAGE = {
    "empty": lambda data: b"",
    "text": lambda data: b"A shopping list, not a cache.",
    "nested": lambda data: (200_000).to_bytes(8, "little") + b"[" * 200_000,
    "cut_in_the_header": lambda data: data[:100],
    "cut_in_the_data": lambda data: data[:-1000],
    "longer": lambda data: data + b"\0",
    "flipped_length": lambda data: flipped(data, 3),
    "flipped_shape": lambda data: flipped(data, data.index(b'"shape": [') + 10),
    "flipped_data": lambda data: flipped(data, len(data) // 2),
}


@pytest.mark.parametrize("fault", [*DAMAGE, "missing", "fine_tune", "dtype", "newer", "int8", "too_long"])
def test_a_bad_file_is_refused_and_the_cache_is_intact(fault, tmp_path, monkeypatch):
    model, path = tiny_model(), tmp_path / "kv"
    other = tiny_model(dtype=torch.bfloat16 if fault == "dtype" else torch.float32)
    if fault == "fine_tune":
        other.model.layers[3].mlp.up_proj.weight[7, 7] += 1e-3
    source = OffloadedCache(other, kv_dtype="int8" if fault == "int8" else None)
    run(offloading(other), prompt(900 if fault == "too_long" else 80, seed=1), 1, cache=source)
    with monkeypatch.context() as patch:
        patch.setattr(files, "VERSION", files.VERSION + (fault == "newer"))
        source.save(path)
    if fault in DAMAGE:
        path.write_bytes(DAMAGE[fault](path.read_bytes()))
    if fault == "missing":
        path.unlink()
    causes = {"missing": "No such file", "newer": "version 3", "int8": "8-bit", "too_long": "900 tokens need"}
    cache = OffloadedCache(model, budget=400_000)
    run(offloading(model), prompt(60), 1, cache=cache)
    with pytest.raises(KVOffloadError, match="damaged" if fault in DAMAGE else causes.get(fault, "another model")):
        cache.load(path)
    counts = count_tokens(model)
    assert_same(run(offloading(model), prompt(60), cache=cache), run(tiny_model().generate, prompt(60)))
    assert counts[0] == 1 + AGAIN


@pytest.fixture
def small_disk():
    """Writes past 100 kB of a file fail, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Disk:
        def __enter__(self):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))

        def __exit__(self, *error):
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return Disk()


def test_a_full_disk_leaves_the_earlier_file_and_the_cache(tmp_path, small_disk):
    model, path = tiny_model(), tmp_path / "kv"
    filled(model).save(path)
    earlier, cache = path.read_bytes(), filled(model, 300)
    with pytest.raises(KVOffloadError, match="Cannot save to"), small_disk:
        cache.save(path)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (earlier, ["kv"])
    assert_same(run(offloading(model), prompt(300), cache=cache), run(model.generate, prompt(300)))


def test_a_full_disk_under_the_offload_folder_leaves_the_cache(tmp_path, small_disk):
    model, ids = tiny_model(), prompt(400)["input_ids"]
    cache = OffloadedCache(model, budget=40_000, offload_folder=tmp_path)
    model(ids[:, :50], cache=cache)
    with pytest.raises(BudgetError, match="Free some space"), small_disk:
        model(ids[:, 50:], cache=cache)
    assert cache.get_seq_length() == 50
    assert_same(run(model.generate, as_prompt(ids), cache=cache), run(model.generate, as_prompt(ids)))


def test_a_kill_during_save_leaves_the_earlier_file(tmp_path):
    program = """
from kvoffload.transfer import tensor_file
model = tiny_model()
cache, bytes_of, parts = kvoffload.ResidentCache(model), tensor_file.bytes_of, iter(range(99))
model(prompt(200)["input_ids"], cache=cache)
tensor_file.bytes_of = lambda part: os.kill(os.getpid(), 9) if next(parts) == 2 else bytes_of(part)
cache.save(sys.argv[1])
"""
    model = tiny_model()
    filled(model).save(tmp_path / "kv")
    assert in_another_process(program, tmp_path / "kv") == -signal.SIGKILL
    assert ResidentCache(model).load(tmp_path / "kv").get_seq_length() == 60


def test_an_empty_cache_round_trips(tmp_path):
    model = tiny_model()
    ResidentCache(model).save(tmp_path / "kv")
    assert filled(model).load(tmp_path / "kv").get_seq_length() == 0


@pytest.mark.parametrize("difference", ["buffer", "window"])
def test_a_model_that_differs_in_a_buffer_or_a_window_is_another_model(difference, tmp_path):
    saved = tiny_model("mistral")
    other = tiny_model("mistral", sliding_window=None if difference == "window" else 8)
    for model, value in [(saved, 1), (other, 1 + (difference == "buffer"))]:
        model.model.layers[0].mlp.register_buffer("qweight", torch.full((3,), value))
    filled(saved).save(tmp_path / "kv")
    with pytest.raises(KVOffloadError, match="another model"):
        ResidentCache(other).load(tmp_path / "kv")
