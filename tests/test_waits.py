"""Every wait in the product is needed: with any one of them removed, the simulator finds a fault."""

import ast
import gc
import sys
import time
from pathlib import Path

import pytest
import torch

import kvoffload
from kvoffload import OffloadedCache
from kvoffload.records import Piece
from kvoffload.store.parked import Parked
from kvoffload.store.pool import Pool
from kvoffload.transfer.disk import DiskReader
from kvoffload.transfer.host_memory import allocate_host
from kvoffload.transfer.link import Fetch, Link
from kvoffload.transfer.tensor_file import Entry
from tests.models import on_gpus, prompt, tiny_model
from tests.simulator import Machine, streams

GPU = torch.device("cuda", 0)
WAITS = {"wait_event", "wait_stream", "synchronize", "record_stream"}


def wait_sites():
    for path in sorted(Path(kvoffload.__file__).parent.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in WAITS:
                yield pytest.param((str(path), node.lineno), id=f"{path.stem}:{node.lineno}:{node.func.attr}")


def remove_wait(site, monkeypatch):
    def skipping(method):
        def call(*args, **kwargs):
            caller = sys._getframe(1)
            return None if (caller.f_code.co_filename, caller.f_lineno) == site else method(*args, **kwargs)

        return call

    for owner in (streams.Stream, streams.Event, torch.Tensor):
        for name in WAITS & set(dir(owner)):
            monkeypatch.setattr(owner, name, skipping(getattr(owner, name)))


def generate(machine, decode, **options):
    model = on_gpus(tiny_model(num_hidden_layers=2), [0])
    cache = OffloadedCache(model, decode=decode, **{"budget": 12_000, **options})
    model.generate(prompt(90)["input_ids"].cuda(), cache=cache, max_new_tokens=6, prefill_chunk_size=45)


def prefetch(machine, tmp_path, monkeypatch):
    generate(machine, "prefetch")


def host(machine, tmp_path, monkeypatch):
    generate(machine, "host")


def pageable(machine, tmp_path, monkeypatch):
    machine.pin_limit = 4_000
    link, records = Link(GPU), allocate_host((100, 1, 1, 16), torch.float32, GPU)
    link.resize(1_600)
    link.download(torch.ones_like(records, device=GPU), records)
    for slot in range(3):
        link.start(slot, Piece(records[:25], 0))


def resized_with_uploads_in_flight(machine, tmp_path, monkeypatch):
    link, records = Link(GPU), allocate_host((25, 1, 1, 16), torch.float32, GPU)
    link.resize(1_600)
    link.start(0, Piece(records, 0))
    link.resize(3_200)


def fetched(machine, tmp_path, monkeypatch):
    Fetch(torch.ones(4, device=GPU)).result()[0].sum()


def parked(machine, tmp_path, monkeypatch):
    state = torch.ones(64, device=GPU)
    copy = Parked(Pool(), {"state": Entry((64,), state.dtype, [state])}, on_disk=False, gpu=GPU)
    state.zero_()
    next(iter(copy.entries()["state"].parts)).sum()


def brought_back(machine, tmp_path, monkeypatch):
    link, records = Link(GPU), allocate_host((25, 1, 1, 16), torch.float32, GPU)
    target = torch.empty_like(records, device=GPU)
    link.upload(records, target, link.download(torch.ones_like(records, device=GPU), records))


def written_in_the_background(machine, tmp_path, monkeypatch):
    model = on_gpus(tiny_model(num_hidden_layers=1), [0])
    with kvoffload.PrefixStore(model, folder=tmp_path / "store") as store:
        kvoffload.generate(model, prompt(40)["input_ids"].cuda(), cache=store, max_new_tokens=0)


def through_disk(machine, tmp_path, monkeypatch):
    start = DiskReader.start

    def visible_start(reader, slot, run):
        reader._ring[slot].zero_()  # The simulator cannot see the operating system write to the slot.
        start(reader, slot, run)

    monkeypatch.setattr(DiskReader, "start", visible_start)
    generate(machine, "prefetch", budget={0: 12_000, "cpu": 8_000}, offload_folder=tmp_path)


def dropped_with_uploads_in_flight(machine, tmp_path, monkeypatch):
    model = on_gpus(tiny_model(), [0])
    cache, ids = OffloadedCache(model, budget=40_000, decode="prefetch"), prompt(90)["input_ids"].cuda()
    model(ids, cache=cache)

    def interrupt(*args):
        raise KeyboardInterrupt

    model.model.layers[0].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(ids[:, :1], cache=cache)
    del cache
    gc.collect()
    for size in (10_000, 40_000):
        torch.zeros(size, dtype=torch.uint8, device="cuda")


def timed_split(machine, tmp_path, monkeypatch):
    """A rate is only right if the clock is read when the GPU has finished."""
    read_clock = time.perf_counter

    def checked_clock():
        if sys._getframe(1).f_globals["__name__"].startswith("kvoffload"):
            last = next(launch for launch in reversed(machine.log) if launch.kind == "kernel")
            if not last.is_complete_at(machine.timeline.host_clock):
                machine.races.append("the clock was read while the GPU was busy")
        return read_clock()

    monkeypatch.setattr(time, "perf_counter", checked_clock)
    generate(machine, "auto")


SCENARIOS = [
    pageable,
    fetched,
    parked,
    brought_back,
    resized_with_uploads_in_flight,
    prefetch,
    host,
    through_disk,
    dropped_with_uploads_in_flight,
    timed_split,
    written_in_the_background,
]


def finds_race(scenario, site, tmp_path):
    with Machine(num_gpus=1) as machine, pytest.MonkeyPatch.context() as monkeypatch:
        remove_wait(site, monkeypatch)
        scenario(machine, tmp_path, monkeypatch)
        found = bool(machine.races)
        machine.races.clear()
    return found


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_no_race_with_every_wait(scenario, tmp_path):
    assert not finds_race(scenario, None, tmp_path)


@pytest.mark.parametrize("site", list(wait_sites()))
def test_removing_a_wait_is_caught(site, tmp_path):
    assert any(finds_race(scenario, site, tmp_path) for scenario in SCENARIOS)
