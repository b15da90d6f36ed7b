"""What `check_fits` accepts does fit, what it refuses nearly would not, and a refusal changes nothing."""

import contextlib
import random
import shutil
import sys

import pytest
import torch

from device_maps.resolver import DeviceResolver
from kvoffload import BudgetError, OffloadedCache
from kvoffload.records import Layout
from kvoffload.store.ledger import Ledger
from kvoffload.store.pool import Pool
from kvoffload.store.quantized import QuantizedStore
from kvoffload.store.store import Store
from tests.models import assert_close, on_gpus, prompt, tiny_model

ROW_BYTES = 2 * 32 * 4


def stores_of(model, budget, pool_or_folder=None, kind=Store, windows=(None, None, None)):
    pool = pool_or_folder if isinstance(pool_or_folder, Pool) else Pool(pool_or_folder)
    ledger = Ledger(pool, DeviceResolver(model.model), budget, dict, 0)
    return ledger, [Store(i, ledger, window) if window else kind(i, ledger) for i, window in enumerate(windows)]


def fill(stores, tokens, rows, device, chunk):
    for count in [chunk] * (tokens // chunk) + [tokens % chunk] * bool(tokens % chunk):
        states = torch.zeros(rows, 2, count, 16, device=device)
        for store in stores:
            store.append(states, states)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("kind", [Store, QuantizedStore])
def test_the_longest_prompt_that_is_accepted_fits(machine, device, kind):
    model = tiny_model(num_hidden_layers=3).to(device)
    for seed in range(25):
        draw = random.Random(seed)
        total, on_gpu = draw.randint(200_000, 500_000), draw.randint(70_000, 190_000)
        budget = total if device == "cpu" else {0: on_gpu, "cpu": total - on_gpu}
        windows = draw.choice([(None,) * 3, (None,) * 3, (8, None, None)])
        ledger, stores = stores_of(model, budget, kind=kind, windows=windows)
        fill(stores, 150, 1, device, draw.choice([40, 150]))
        fork = stores_of(model, budget, kind=kind, windows=windows)[1]
        for store, original in zip(fork, stores, strict=True) if draw.random() < 0.5 else ():
            store.take(original)
        beams, answer, kept = draw.choice([1, 1, 4]), draw.randint(1, 12), draw.choice([0, 0, 10, 100, 150])
        kept *= not windows[0]
        for length in range(3000, 150, -7):
            with contextlib.suppress(BudgetError):
                ledger.check_fits([(length, 1), (answer, beams)])
                break
        assert (length + answer * beams) * stores[1].row_bytes(stores[1].layout) * 3 > 0.5 * total, seed
        for store in stores:
            store.truncate(kept) if kept else store.clear()
        if not kept:
            ledger.clear()
        ledger.expect(length + answer)
        fill(stores, length - kept, 1, device, draw.choice([37, 256, 3000]))
        ledger.select_rows([0] * beams)
        for _ in range(answer):
            fill(stores, 1, beams, device, 1)
            ledger.select_rows([draw.randrange(beams) for _ in range(beams)])
        usage = ledger.usage()
        assert usage.device_bytes[torch.device(device)] <= (total if device == "cpu" else on_gpu), seed
        assert usage.pinned_bytes <= total - on_gpu, seed


@contextlib.contextmanager
def file_size_limit(size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("before", [20, 1500])
def test_a_limit_on_the_files_size_is_met_before_anything_is_dropped(tmp_path, before):
    ledger, stores = stores_of(tiny_model(num_hidden_layers=3), 60_000, tmp_path)
    fill(stores, before, 1, "cpu", 100)
    with file_size_limit(2000 * 3 * ROW_BYTES):
        with pytest.raises(BudgetError, match="File too large"):
            ledger.check_fits([(2100, 1)])
        ledger.check_fits([(1950, 1)])
        for store in stores:
            store.clear()
        ledger.clear()
        ledger.expect(1950)
        fill(stores, 1950, 1, "cpu", 100)


def test_a_disk_that_is_nearly_full_is_refused(tmp_path, monkeypatch):
    ledger, _stores = stores_of(tiny_model(num_hidden_layers=3), 60_000, tmp_path)
    usage, layouts = shutil.disk_usage(tmp_path), dict.fromkeys(range(3), Layout(2, 16, 16, *[torch.float32] * 2))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000 * 3 * ROW_BYTES))
    ledger.check_fits([(1000, 1)], layouts)
    with pytest.raises(BudgetError, match="No space left"):
        ledger.check_fits([(1100, 1)], layouts)


@pytest.mark.parametrize("kv_dtype", [None, "int8"])
@pytest.mark.parametrize("budget", [{0: 24_000}, {0: 90_000, "cpu": 0}], ids=["device", "host"])
def test_rows_that_do_not_fit_leave_every_layer_as_it_was(machine, budget, kv_dtype):
    model, ids = on_gpus(tiny_model(), [0]), prompt(41)["input_ids"].cuda()
    cache = OffloadedCache(model, budget=budget, kv_dtype=kv_dtype)
    model(ids[:, :40], cache=cache)
    keys = [layer.keys.clone() for layer in cache.layers]
    with pytest.raises(BudgetError):
        cache.layers[0].store.ledger.select_rows([0] * (42 if "cpu" in budget else 16))
    assert all(torch.equal(layer.keys, before) for layer, before in zip(cache.layers, keys, strict=True))
    assert_close(model(ids[:, 40:], cache=cache).logits, model(ids).logits[:, 40:], 0.1 if kv_dtype else 2e-4)


def test_the_accounts_cost_the_same_for_each_layer_however_many_there_are():
    def calls_per_layer(count):
        ledger, stores = stores_of(tiny_model(num_hidden_layers=1), 10**9, windows=(8, None) * (count // 2))
        ledger.resolver = ledger.shares.resolver = DeviceResolver(tiny_model(num_hidden_layers=count).model)
        calls = []
        sys.setprofile(lambda frame, event, _: calls.append(event == "call"))
        try:
            ledger.check_fits([(40, 1)])
            fill(stores, 40, 1, "cpu", 10)
        finally:
            sys.setprofile(None)
        return sum(calls) / count

    assert calls_per_layer(64) <= calls_per_layer(16)


def test_state_that_cannot_be_offloaded_is_held_to_the_budget():
    cpu, resolver = torch.device("cpu"), DeviceResolver(tiny_model().model)
    state = {0: {cpu: 60_000}}
    ledger = Ledger(Pool(), resolver, 61_226, lambda: state, 0)
    ledger.check_other_state()
    state[0][cpu] = 183_680
    for _ in range(2):
        with pytest.raises(BudgetError, match=r"needs 179\.4 KiB on cpu.*cannot be offloaded"):
            ledger.check_other_state()
