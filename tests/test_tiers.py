"""The disk tier and 8-bit KV."""

import copy
import ctypes
import gc
import json
import mmap
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from kvoffload import BudgetError, KVOffloadError, OffloadedCache
from kvoffload.transfer import disk
from tests.models import assert_close, assert_same, kv_bytes, offloading, on_gpus, prompt, run, tiny_model, to_gpu


def files_in(folder):
    """The status of each file that this process has open in `folder`, with or without a name."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return [link.stat() for link in links if os.readlink(link).startswith(str(folder))]


@pytest.mark.parametrize("decode", ["prefetch", "host", "auto"])
@pytest.mark.parametrize("beams", [1, 2])
def test_kv_fills_the_gpu_then_the_host_then_the_disk(gpus, decode, beams, tmp_path):
    reference, inputs = tiny_model(), prompt(200, (0, 11))
    model = on_gpus(reference, gpus(1))
    cache = OffloadedCache(model, budget={0: 60_000, "cpu": 100_000}, decode=decode, offload_folder=tmp_path)
    actual = run(offloading(model), to_gpu(inputs), 5, num_beams=beams, cache=cache, prefill_chunk_size=70)
    assert_same(actual, run(reference.generate, inputs, 5, num_beams=beams))
    stats = cache.stats()
    assert 0 < stats.host_bytes <= stats.pinned_bytes <= 100_000 < stats.disk_bytes


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
@pytest.mark.parametrize("end", ["close", "drop"])
def test_the_file_is_private_nameless_and_goes_with_the_cache(tmp_path, end):
    model = tiny_model()
    cache = OffloadedCache(model, budget=40_000, offload_folder=tmp_path)
    model(prompt(200)["input_ids"], cache=cache)
    (file,) = files_in(tmp_path)
    assert (file.st_mode & 0o077, file.st_nlink, os.listdir(tmp_path)) == (0, 0, [])
    assert file.st_size > 150_000
    cache = cache.close() if end == "close" else None
    gc.collect()
    assert not files_in(tmp_path)


def test_without_a_folder_nothing_goes_to_disk():
    model = tiny_model()
    cache = OffloadedCache(model, budget=40_000)
    with pytest.raises(BudgetError, match="offload_folder"):
        model(prompt(200)["input_ids"], cache=cache)
    assert cache.stats().disk_bytes == cache.get_seq_length() == 0


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_kv_of_four_times_the_budget_keeps_the_process_small(tmp_path):
    command = [sys.executable, "-m", "tests.disk_memory", str(tmp_path)]
    output = subprocess.run(command, cwd=Path(__file__).parents[1], check=True, stdout=subprocess.PIPE).stdout
    figures = json.loads(output)
    assert figures["kv"] >= 4 * figures["budget"]
    assert figures["growth"] < figures["budget"] + (64 << 20)


@pytest.mark.parametrize("decode", ["prefetch", "host"])
def test_int8_halves_what_is_stored_and_uploaded(gpus, decode):
    model = on_gpus(tiny_model(dtype=torch.bfloat16, head_dim=64, num_hidden_layers=2, initializer_range=0.05), gpus(1))
    ids, logits, stats = prompt(1501)["input_ids"].cuda(), [], []
    for kv_dtype in (None, "int8"):
        cache = OffloadedCache(model, budget=100_000, decode=decode, kv_dtype=kv_dtype)
        model(ids[:, :-1], cache=cache)
        logits.append(model(ids[:, -1:], cache=cache).logits)
        stats.append(cache.stats())
    assert_close(logits[1], logits[0], 3e-2)
    assert stats[1].host_bytes < 0.55 * stats[0].host_bytes
    assert stats[1].uploaded_bytes <= 0.55 * stats[0].uploaded_bytes


def test_int8_keeps_the_newest_tokens_exact_and_the_rest_within_a_step():
    model, ids = tiny_model(), prompt(300)["input_ids"]
    cache, exact = OffloadedCache(model, kv_dtype="int8"), model(ids).cache
    for part in ids.split([250, *[1] * 50], dim=1):
        model(part, cache=cache)
    ours, keys = cache.layers[0].keys, exact.layers[0].keys
    assert_close(ours[:, :, -32:], keys[:, :, -32:], 1e-6)
    assert 1e-4 < ((ours - keys).abs() / keys.abs().amax(dim=3, keepdim=True)).max() < 0.51 / 127
    assert cache.stats().device_bytes["cpu"] < 0.6 * kv_bytes(exact)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3"])
def test_int8_with_padding_beams_disk_and_a_file(family, tmp_path):
    model, inputs = tiny_model(family, initializer_range=0.05), prompt(200, (0, 30))
    expected = run(model.generate, inputs, 2, num_beams=2)
    options = {"budget": 70_000, "offload_folder": tmp_path, "kv_dtype": "int8"}
    cache = OffloadedCache(model, **options)
    assert_same(run(offloading(model), inputs, 2, num_beams=2, cache=cache, prefill_chunk_size=64), expected, 2e-2)
    assert cache.stats().disk_bytes
    cache.save(tmp_path / "kv")
    loaded = OffloadedCache(model, **options).load(tmp_path / "kv")
    assert_close(loaded.layers[1].values, cache.layers[1].values, 1e-2)
    assert_same(run(offloading(model), inputs, 2, num_beams=2, cache=loaded), expected, 2e-2)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_the_disk_needs_no_call_that_windows_or_macos_lacks(machine, device, tmp_path, monkeypatch):
    def no_library(name, **options):
        raise TypeError("argument of type 'NoneType' is not iterable")

    reference, inputs = tiny_model(), prompt(200)
    expected, model = run(reference.generate, inputs, 3), copy.deepcopy(reference).to(device)
    run(offloading(reference), inputs, 2)  # Loads the kernels.
    for name in ("pwrite", "pwritev", "pread", "preadv", "posix_fallocate", "posix_fadvise"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.delattr(mmap, "MADV_REMOVE", raising=False)
    monkeypatch.setattr(ctypes, "CDLL", no_library)
    monkeypatch.setattr(disk, "_libc", disk._libc.__wrapped__)
    cache = OffloadedCache(model, budget={0: 30_000, "cpu": 40_000}, offload_folder=tmp_path, decode="prefetch")
    for _ in range(2):
        assert_same(run(offloading(model), {k: v.to(device) for k, v in inputs.items()}, 3, cache=cache), expected)
        assert cache.stats().disk_bytes > 100_000
        cache.crop(-150)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks the process")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("before", [5, 200], ids=["in_memory", "on_disk"])
def test_forked_workers_leave_the_parents_file_alone(tmp_path, before):
    model, ids = tiny_model(), prompt(300)["input_ids"]
    other = torch.cat((ids[:, :before], prompt(300 - before, seed=1)["input_ids"]), dim=1)
    expected, cache = model(other).logits[:, before:], OffloadedCache(model, budget=40_000, offload_folder=tmp_path)
    model(ids[:, :before], cache=cache)

    def work():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, with or without this cache.
        if before == 200:
            with pytest.raises(KVOffloadError, match="forked worker"):
                model(other[:, before:], cache=cache)
            with pytest.raises(KVOffloadError, match="forked worker"):
                cache.layers[0].store.ledger.check_process()
            cache.reset()
            model(other[:, :before], cache=cache)
        assert_close(model(other[:, before:], cache=cache).logits, expected)
        assert cache.stats().disk_bytes
        cache.close()

    workers = [multiprocessing.get_context("fork").Process(target=work, daemon=True) for _ in range(2)]
    for worker in workers:
        worker.start()
    first = model(ids[:, before:250], cache=cache).logits
    for worker in workers:
        worker.join(120)
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert_close(torch.cat((first, model(ids[:, 250:], cache=cache).logits), dim=1), model(ids).logits[:, before:])
