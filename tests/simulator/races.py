"""Finds accesses to the same bytes that nothing puts in order."""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .timeline import covers


class RaceError(AssertionError):
    """The code could give wrong results on a real GPU."""


class Region(NamedTuple):
    """The bytes of a block that one view covers. Strides and offset count elements."""

    shape: tuple
    strides: tuple
    offset: int
    itemsize: int

    @classmethod
    def of(cls, tensor):
        return cls(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.itemsize)

    @property
    def __array_interface__(self):
        # numpy's exact overlap solver compares addresses and never reads them, so any base will do.
        return {
            "version": 3,
            "data": (4096 + self.offset * self.itemsize, True),
            "typestr": f"|V{self.itemsize}",
            "shape": tuple(self.shape),
            "strides": tuple(stride * self.itemsize for stride in self.strides),
        }

    def __str__(self):
        return f"{list(self.shape)} at byte {self.offset * self.itemsize}"


@lru_cache(maxsize=4096)
def overlap(first, second):
    return np.shares_memory(np.asarray(first), np.asarray(second))


def describe(launch):
    label = "" if launch.label is None else f" ({launch.label})"
    return f"{launch.kind} {launch.name}{label} on {launch.stream}"


def verb(writes):
    return "writes" if writes else "reads"


class RaceDetector:
    def __init__(self, timeline):
        self.reports = []
        self._timeline = timeline
        # block -> stream -> (region, writes) -> the last such launch, oldest first
        self._accesses = {}
        # block -> the clock of its stream when it was allocated
        self._births = {}
        # stream -> (block, launch elsewhere) for freed blocks that the stream is free to reuse
        self._freed_in_use = defaultdict(list)

    def report(self, description):
        if description not in self.reports:
            self.reports.append(description)

    def on_launch(self, launch, block, region, writes):
        stream = launch.stream
        if writes and stream is not block.stream and not covers(launch.clock, self._births.get(block, {})):
            self.report(
                f"{describe(launch)} writes {block} without waiting for {block.stream}, which allocated it: "
                "it may be recycled memory that earlier work there still uses"
            )
        by_stream = self._accesses.setdefault(block, {})
        if len(by_stream) > (stream in by_stream):
            self._check(launch, launch.clock, block, region, writes)

        history = by_stream.setdefault(stream, {})
        history.pop((region, writes), None)
        if history:
            self._prune(history)
        history[region, writes] = launch

    def on_host_access(self, name, block, region, writes):
        # It is over before any later launch is issued, so it needs no place in the history.
        self._check(f"{name} on the host", self._timeline.host_clock, block, region, writes)

    def on_allocate(self, block):
        clock = self._births[block] = self._timeline.clock_of(block.stream)
        for freed, launch in self._freed_in_use.pop(block.stream, ()):
            if not launch.is_complete_at(clock):
                self.report(
                    f"{freed} was freed without record_stream, and {block.stream} may reuse it "
                    f"while {describe(launch)} still does"
                )

    def on_free(self, block):
        self._births.pop(block, None)
        by_stream = self._accesses.pop(block, {})
        if block.stream is None:
            return  # The pinned allocator waits for a block's copies before it reuses the block.
        for stream, history in by_stream.items():
            if stream is not block.stream and stream not in block.recorded_streams:
                self._freed_in_use[block.stream].append((block, next(reversed(history.values()))))

    def on_unregister(self, block):
        for history in self._accesses.pop(block, {}).values():
            last = next(reversed(history.values()))
            if not last.is_complete_at(self._timeline.host_clock):
                self.report(f"{block} was unregistered while {describe(last)} still uses it")

    def _check(self, accessor, clock, block, region, writes):
        for history in self._accesses.get(block, {}).values():
            for (earlier_region, earlier_writes), earlier in reversed(history.items()):
                if earlier.is_complete_at(clock):
                    break
                if (writes or earlier_writes) and overlap(region, earlier_region):
                    who = accessor if isinstance(accessor, str) else describe(accessor)
                    self.report(
                        f"{who} {verb(writes)} {region} of {block} "
                        f"while {describe(earlier)} {verb(earlier_writes)} {earlier_region}"
                    )
                    return

    def _prune(self, history):
        """Forget what the host has seen finish, since all later work comes after it."""
        while history:
            oldest = next(iter(history))
            if not history[oldest].is_complete_at(self._timeline.host_clock):
                break
            del history[oldest]
