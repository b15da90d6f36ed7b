"""A state machine: whatever is done to a cache, it stores a stock layer's bits and accounts for every byte."""

import contextlib
import gc
import tempfile

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from transformers import DynamicCache

from device_maps import placement
from kvoffload import OffloadedCache, ResidentCache
from kvoffload.records import Tier
from tests.models import tiny_model
from tests.simulator import Machine

HEADS, KEY_WIDTH, VALUE_WIDTH = 2, 24, 8
ROW_BYTES = HEADS * (KEY_WIDTH + VALUE_WIDTH) * 4
CAPACITY = 600


def rounded(size):
    return size + -size % 512


class CacheMachine(RuleBasedStateMachine):
    kind = None

    @initialize(budget=st.integers(12_000, 90_000), window=st.sampled_from([None, None, 5, 40]))
    def start(self, budget, window):
        self.stack, self.budget, self.window = contextlib.ExitStack(), budget, window
        self.device = "cpu" if self.kind == "cpu_and_disk" else "cuda:0"
        self.machine = None if self.device == "cpu" else self.stack.enter_context(Machine(num_gpus=1))
        model = tiny_model("mistral", num_hidden_layers=2, sliding_window=window).to(self.device)
        folder = self.stack.enter_context(tempfile.TemporaryDirectory())
        self.cache = {
            "resident": lambda: ResidentCache(model),
            "fixed": lambda: ResidentCache(model, max_cache_len=CAPACITY),
            "host": lambda: OffloadedCache(model, budget=budget),
            "disk": lambda: OffloadedCache(model, budget={0: budget, "cpu": 40_000}, offload_folder=folder),
            "cpu_and_disk": lambda: OffloadedCache(model, budget=budget, offload_folder=folder),
        }[self.kind]()
        self.stock, self.rows, self.forks = DynamicCache(), 1, []
        self.generator = torch.Generator().manual_seed(0)
        gc.collect()
        self.baseline = torch.cuda.memory_allocated() if self.machine else 0

    def teardown(self):
        self.cache = self.forks = None
        with contextlib.suppress(AttributeError):
            self.stack.close()

    @property
    def length(self):
        return self.stock.get_seq_length()

    def visible(self, states, position):
        return states[:, :, max(0, position - self.window + 1) if self.window else 0 :]

    @precondition(lambda self: self.length < CAPACITY - 300)
    @rule(count=st.sampled_from([1, 1, 2, 7, 16, 17, 64, 290]), records=st.booleans())
    def append(self, count, records):
        position = self.length
        if records:
            self.cache.activate_past_recording()
        for layer in range(2):
            shapes = [(self.rows, HEADS, count, width) for width in (KEY_WIDTH, VALUE_WIDTH)]
            states = [torch.randn(shape, generator=self.generator) for shape in shapes]
            ours = self.cache.update(*(state.to(self.device) for state in states), layer)
            for actual, expected in zip(ours, self.stock.update(*states, layer), strict=True):
                assert torch.equal(actual.cpu(), self.visible(expected, position))

    @precondition(lambda self: self.length)
    @rule(data=st.data())
    def crop(self, data):
        count = data.draw(st.integers(0, self.length - 1))
        if self.cache.layers[0].store.can_truncate(self.length - count):
            self.cache.crop(-count)
            self.stock.crop(-count)

    @precondition(lambda self: self.length)
    @rule(data=st.data(), method=st.sampled_from(["reorder_cache", "batch_select_indices"]))
    def pick_rows(self, data, method):
        size = self.rows if method == "reorder_cache" else data.draw(st.integers(1, 4))
        indices = torch.tensor(data.draw(st.lists(st.integers(0, self.rows - 1), min_size=size, max_size=size)))
        getattr(self.cache, method)(indices.to(self.device))
        getattr(self.stock, method)(indices)
        self.rows = size

    @precondition(lambda self: self.length and self.rows <= 2)
    @rule()
    def repeat(self):
        for cache in (self.cache, self.stock):
            cache.batch_repeat_interleave(2)
        self.rows *= 2

    @rule(rows=st.integers(1, 3))
    def reset(self, rows):
        self.cache.reset()
        self.stock, self.rows = DynamicCache(), rows

    @precondition(lambda self: self.length and len(self.forks) < 2)
    @rule(continue_with_fork=st.booleans())
    def fork(self, continue_with_fork):
        other = self.cache.fork()
        if continue_with_fork:
            self.cache, other = other, self.cache
        self.forks.append((other, self.visible(self.stock.layers[1].keys, self.length)))

    @invariant()
    def contents_match(self):
        assert self.cache.get_seq_length() == self.length
        for ours, theirs in zip(self.cache.layers, self.stock.layers, strict=False):
            for actual, expected in ((ours.keys, theirs.keys), (ours.values, theirs.values)):
                expected = self.visible(expected, self.length)
                assert torch.equal(actual.cpu()[:, :, -expected.shape[2] :], expected)
        for fork, expected in self.forks:
            assert torch.equal(fork.layers[1].keys.cpu()[:, :, -expected.shape[2] :], expected)

    @invariant()
    def bytes_are_accounted_for(self):
        stats = self.cache.stats()
        segments = [segment for layer in self.cache.layers for segment in layer.store.segments]
        stored = {
            tier: sum(s.used * s.buffer.shape[1] * ROW_BYTES for s in segments if s.tier is tier) for tier in Tier
        }
        assert (stats.host_bytes, stats.disk_bytes) == (stored[Tier.HOST], stored[Tier.DISK])
        on_device = sum(stats.device_bytes.values())
        assert on_device >= stored[Tier.DEVICE]
        if self.kind not in ("resident", "fixed"):
            assert on_device <= self.budget
        if self.kind == "disk":
            assert stats.pinned_bytes <= 40_000
        if self.machine and not self.forks:
            buffers = [s.buffer.nbytes for s in segments if s.tier is Tier.DEVICE]
            counters = sum(512 for layer in self.cache.layers if layer.counter() is not None)
            expected = sum(map(rounded, buffers)) + rounded(on_device - sum(buffers)) + counters
            assert torch.cuda.memory_allocated() - self.baseline == expected
            assert self.machine.pinned_bytes == stats.pinned_bytes


@pytest.mark.parametrize("kind", ["resident", "fixed", "host", "disk", "cpu_and_disk"])
def test_any_sequence_of_operations(kind):
    machine = type("CacheMachine", (CacheMachine,), {"kind": kind})
    chosen = settings(max_examples=15, stateful_step_count=20, deadline=None, derandomize=True, database=None)
    run_state_machine_as_test(machine, settings=chosen)


def test_layers_that_need_little_leave_the_rest_to_the_others():
    unlimited = placement.UNLIMITED
    assert placement.fair_share(1000, [unlimited] * 4, spills=False) == 250
    assert placement.fair_share(1000, [100, unlimited, 100, unlimited], spills=False) == 400
    assert placement.fair_share(900, [unlimited] * 2, spills=True) == 400
