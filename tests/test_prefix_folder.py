"""A store's folder: restarts, the disk's budget, other processes, and what can go wrong with files."""

import errno
import functools
import multiprocessing
import os
import random
import signal
import stat

import psutil
import pytest
import torch

import kvoffload
from kvoffload import BudgetError, KVOffloadError, PrefixStore
from kvoffload.transfer import tensor_file
from tests.models import AGAIN, assert_same, offloading, on_gpus, prompt, run, tiny_model
from tests.test_prefix_store import KINDS, QUESTION, ask, own_threads, question, size_of_one

WHOLE = 400 + QUESTION
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def sizes(folder):
    return {path.name: path.stat().st_size for path in folder.iterdir()}


def fill(model, folder, documents, **options):
    with PrefixStore(model, folder=folder, **options) as store:
        for document in documents:
            kvoffload.generate(model, **question(document, document), cache=store, max_new_tokens=3)


def in_a_process(function, *args):
    def alone():
        torch.set_num_threads(1)  # The parent's threads are not there.
        function(*args)

    process = multiprocessing.get_context("fork").Process(target=alone, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(120)
    return process.exitcode


@pytest.mark.parametrize("family", KINDS.values())
def test_more_documents_than_memory_holds_and_a_restart(family, tmp_path):
    model = tiny_model(family)
    one = size_of_one(model)
    budget = {"cpu": 2 * one, "disk": 8 * one}
    seen = set()
    for documents in ([0, 1, 2, 3, 0, 2], [3, 1, 0]):
        with PrefixStore(model, budget=budget, folder=tmp_path) as store:
            for document in documents:
                computed = ask(model, store, question(document, len(seen) + 10 * len(documents) + document))
                assert computed <= 128 if document in seen else computed == WHOLE
                seen.add(document)
                store.flush()
                assert store.stats().device_bytes["cpu"] <= budget["cpu"]
                assert store.stats().disk_bytes == sum(sizes(tmp_path).values()) <= budget["disk"]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_from_a_gpu_to_the_folder_and_back(gpus, family, tmp_path):
    reference = tiny_model(family)
    model, budget = on_gpus(reference, gpus(1)), {0: 100_000, "cpu": 300_000}
    for number in range(2):
        with PrefixStore(model, budget=budget, folder=tmp_path) as store:
            assert (ask(model, store, question(0, number), reference) <= 96) == bool(number)


@pytest.mark.parametrize("options", [{}, {"kv_dtype": "int8"}])
def test_a_new_turn_writes_only_what_is_new(options, tmp_path):
    model, ids, before = tiny_model(), prompt(1000)["input_ids"], {}
    for turn in range(4):
        with PrefixStore(model, folder=tmp_path, **options) as store:
            actual = run(offloading(model), {"input_ids": ids}, 1, cache=store)
            assert store.stats().computed_tokens == (20 + AGAIN if turn else 1000)
        assert_same(actual, run(model.generate, {"input_ids": ids}, 1), 0.1 if options else 2e-4)
        after = sizes(tmp_path)
        assert not turn or sum(after[name] for name in after.keys() - before.keys()) < sum(before.values()) / 4
        assert sum(name.endswith(".head") for name in after) == 1
        ids, before = torch.cat((ids, prompt(20, seed=turn)["input_ids"]), dim=1), after


def test_a_long_conversation_keeps_few_files(tmp_path, monkeypatch):
    monkeypatch.setattr("kvoffload.prefix.parts._MOST_SPANS", 8)
    model, ids = tiny_model(num_hidden_layers=1), prompt(200)["input_ids"]
    with PrefixStore(model, folder=tmp_path) as store:
        for end in range(40, 200, 8):
            kvoffload.generate(model, ids[:, :end], cache=store, max_new_tokens=0)
    assert len(sizes(tmp_path)) <= 10
    assert ask(model, PrefixStore(model, folder=tmp_path), {"input_ids": ids}) == 8 + AGAIN


def test_a_new_store_reads_only_the_prompt_that_it_needs(tmp_path, monkeypatch):
    model, verified = tiny_model(), []
    fill(model, tmp_path, range(5))
    verify = tensor_file.TensorFile.verify
    monkeypatch.setattr(tensor_file.TensorFile, "verify", lambda file: (verified.append(file), verify(file)))
    assert ask(model, PrefixStore(model, folder=tmp_path), question(2, 9)) == QUESTION + AGAIN
    assert len(verified) == 2


def test_the_disk_drops_the_least_recently_used(tmp_path):
    model = tiny_model()
    budget = {"disk": int(2.5 * size_of_one(model))}
    for document in (0, 1, 0, 2):
        fill(model, tmp_path, [document], budget=budget)
        assert sum(sizes(tmp_path).values()) <= budget["disk"]
    store = PrefixStore(model, folder=tmp_path)
    assert [ask(model, store, question(document, 9)) == WHOLE for document in range(3)] == [False, True, False]
    store.close()
    assert 0 < PrefixStore(model, budget=budget, folder=tmp_path).stats().disk_bytes <= budget["disk"]


def test_a_prompt_larger_than_memory_spills_within_the_budget(tmp_path):
    model = tiny_model()
    one = size_of_one(model)
    budget = {"cpu": one // 4, "disk": int(3.5 * one)}
    with PrefixStore(model, budget=budget, folder=tmp_path) as store:
        for number, document in enumerate([0, 1, 0, 2, 2]):
            assert (ask(model, store, question(document, number)) == WHOLE) == (number in (0, 1, 3))
            store.flush()
            assert store.stats().device_bytes["cpu"] <= budget["cpu"]
            assert sum(sizes(tmp_path).values()) < store.stats().disk_bytes <= budget["disk"]
        with pytest.raises(BudgetError, match="Raise the budget for 'disk'"):
            kvoffload.generate(model, **prompt(3000), cache=store, max_new_tokens=1)
        assert ask(model, store, question(2, 9)) == QUESTION + AGAIN


def test_only_the_owner_can_read_it_and_nothing_is_written_without_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model, folder = tiny_model(), tmp_path / "kv"
    fill(model, None, range(3), budget={"cpu": 2 * size_of_one(model), "disk": "1GB"})
    assert sizes(tmp_path) == {}
    fill(model, folder, [0])
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.iterdir())} == {0}
    with pytest.raises(KVOffloadError, match="Cannot use"):
        PrefixStore(model, folder=next(folder.iterdir()))


@pytest.mark.parametrize("suffix", ["head", "part"])
@pytest.mark.parametrize("damage", ["removed", "emptied", "truncated", "header", "data"])
def test_a_damaged_file_costs_only_its_prompt(suffix, damage, tmp_path):
    model = tiny_model(num_hidden_layers=1)
    fill(model, tmp_path, [0])
    (path,) = tmp_path.glob(f"*.{suffix}")
    fill(model, tmp_path, [1])
    data = bytearray(path.read_bytes())
    data[200 if damage == "header" else -20] ^= 1
    path.write_bytes({"emptied": b"", "truncated": data[: len(data) // 2]}.get(damage, data))
    if damage == "removed":
        path.unlink()
    for first in (WHOLE, QUESTION + AGAIN):
        with PrefixStore(model, folder=tmp_path) as store:
            assert [ask(model, store, question(document, first)) for document in (0, 1)] == [first, QUESTION + AGAIN]
    assert not path.exists()


@pytest.mark.parametrize("damage", ["none", "removed", "emptied", "overwritten"])
def test_a_large_part_is_read_in_place_for_as_long_as_it_is_unchanged(damage, tmp_path, monkeypatch):
    monkeypatch.setattr("kvoffload.prefix.parts.MAPPED_BYTES", 100_000)
    model = tiny_model(num_hidden_layers=2)
    fill(model, tmp_path, [0])
    (path,) = tmp_path.glob("*.part")
    data = path.read_bytes()
    with PrefixStore(model, folder=tmp_path) as store:
        assert ask(model, store, question(0, 1)) == QUESTION + AGAIN
        store.flush()
        assert path.read_bytes() == data
        assert str(path) in [each.path for each in psutil.Process().open_files()]
        if damage == "removed":
            path.unlink()
        elif damage != "none":
            path.write_bytes(b"" if damage == "emptied" else data[:5000] + bytes(256) + data[5256:])
        assert ask(model, store, question(0, 2)) == (QUESTION + AGAIN if damage == "none" else WHOLE)


def test_other_models_and_other_files_share_the_folder(tmp_path):
    models = [tiny_model(seed=0), tiny_model(seed=1), tiny_model("gemma3_text")]
    foreign = {"notes.txt": 3, f"{'0' * 32}.v2.part": 3}
    for name in foreign:
        (tmp_path / name).write_text("abc")
    for number in range(2):
        for model in models:
            with PrefixStore(model, folder=tmp_path) as store:
                assert (ask(model, store, question(0, number)) <= 96) == bool(number)
    assert foreign.items() <= sizes(tmp_path).items()


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="needs to give files away")
def test_another_users_files_are_neither_trusted_nor_removed(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    fill(model, tmp_path, [0])
    for path in (theirs := list(tmp_path.glob("*.v1.*"))):
        os.chown(path, 12345, 12345)
    with PrefixStore(model, folder=tmp_path) as store:
        assert ask(model, store, question(0, 0)) == WHOLE
    assert all(path.exists() for path in theirs)


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch, caplog):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = tiny_model()
    fill(model, tmp_path, [0])
    before = sizes(tmp_path)
    with PrefixStore(model, folder=tmp_path) as store:
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            assert [ask(model, store, question(1, number)) for number in range(2)] == [WHOLE, QUESTION + AGAIN]
            store.flush()
        assert sizes(tmp_path) == before
        assert caplog.text.count("No space left") == 1
        ask(model, store, question(1, 1))
    store = PrefixStore(model, folder=tmp_path)
    assert [ask(model, store, question(document, 9)) for document in (0, 1)] == [QUESTION + AGAIN] * 2


@forks
def test_a_kill_at_any_step_of_a_write(tmp_path):
    model = tiny_model("gemma3_text", num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
    fill(model, tmp_path, [0])

    def die_at(step):
        steps = iter(range(step))

        def counted(original, *args, **kwargs):
            if next(steps, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*args, **kwargs)

        for name in ("fsync", "replace", "unlink"):
            setattr(os, name, functools.partial(counted, getattr(os, name)))
        fill(model, tmp_path, [100 + step])

    for step in range(0, 100, 2):  # A file takes three steps.
        code = exit_code(in_a_process(die_at, step))
        with PrefixStore(model, folder=tmp_path) as store:
            assert ask(model, store, question(0, 0)) <= 96
            ask(model, store, question(100 + step, 9))
        assert not list(tmp_path.glob("*.partial"))
        if code == 0:
            break
        assert code == -signal.SIGKILL
    assert 6 <= step < 98


@forks
def test_two_processes_on_one_folder(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    one = size_of_one(model, 100)
    budget = {"cpu": 3 * one, "disk": 6 * one}
    requests = [question(number % 6, number, 100) for number in range(18)]
    expected = [run(model.generate, inputs, 2) for inputs in requests]

    def work(seed):
        process, reused = psutil.Process(), 0
        with PrefixStore(model, budget=budget, folder=tmp_path) as store:
            descriptors = process.num_fds()
            for number in random.Random(seed).choices(range(18), k=40):
                assert_same(run(offloading(model), requests[number], 2, cache=store), expected[number])
                reused += store.stats().reused_tokens > 0
                with store._shelf.archive.folder.locked():
                    assert sum(sizes(tmp_path).values()) <= budget["disk"]
        assert reused > 10
        assert (process.num_fds(), own_threads()) == (descriptors, [])

    assert list(map(exit_code, [in_a_process(work, seed) for seed in range(2)])) == [0, 0]


@forks
def test_a_forked_worker_is_told_to_make_its_own(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    store = PrefixStore(model, folder=tmp_path)

    def work():
        with pytest.raises(KVOffloadError, match="parent process"):
            kvoffload.generate(model, **prompt(30), cache=store, max_new_tokens=1)

    assert exit_code(in_a_process(work)) == 0
