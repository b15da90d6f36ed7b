"""What was launched, and what is ordered after what.

A clock maps each stream, and the host, to the number of its launches that are known to be complete.
Clocks are never changed in place, so holding one is a snapshot.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

HOST = "host"

# Nominal costs, which only give `Event.elapsed_time` something plausible to report. The link is PCIe 4.
LAUNCH_SECONDS = 5e-6
LINK_BYTES_PER_SECOND = 25e9


def merge(first, second):
    merged = dict(first)
    for actor, tick in second.items():
        if tick > merged.get(actor, 0):
            merged[actor] = tick
    return merged


def covers(clock, other):
    return all(clock.get(actor, 0) >= tick for actor, tick in other.items())


class Grid(NamedTuple):
    """How an attention kernel spreads over the GPU."""

    thread_blocks: int
    keys: int
    """Over all rows and heads."""


@dataclass(slots=True, eq=False)
class Launch:
    kind: str
    """One of "kernel", "upload", "download", "peer" and "sync"."""
    name: str
    """The aten op, such as "cat", or what caused a sync."""
    device: int
    stream: object
    """`None` for a sync with a whole device."""
    nbytes: int = 0
    pinned: bool = False
    dense: bool = False
    """Whether a copy is a single memcpy, with no temporary on either side."""
    blocking: bool = False
    replayed: bool = False
    """Whether a CUDA graph issued it."""
    label: object = None
    grid: Grid | None = None
    clock: dict = field(default=None, repr=False)

    def is_complete_at(self, clock):
        actor = HOST if self.kind == "sync" else self.stream
        return clock.get(actor, 0) >= self.clock[actor]

    def after(self, other):
        """Whether `other` is certain to finish before this starts."""
        return other is not self and other.is_complete_at(self.clock)


class Timeline:
    def __init__(self):
        # One clock serves all host threads: the locks that order them are invisible from here.
        self.host_clock = {}
        self._busy_streams = set()

    def clock_of(self, stream):
        """Everything that the next launch on `stream` will come after."""
        if stream.host_clock_seen is not self.host_clock:
            stream.clock = merge(stream.clock, self.host_clock)
            stream.host_clock_seen = self.host_clock
        return stream.clock

    def enqueue(self, launch):
        stream = launch.stream
        clock = self.clock_of(stream)
        launch.clock = stream.clock = {**clock, stream: clock.get(stream, 0) + 1}
        stream.busy_seconds += LAUNCH_SECONDS + launch.nbytes / LINK_BYTES_PER_SECOND
        self._busy_streams.add(stream)

    def make_wait(self, stream, clock):
        stream.clock = merge(stream.clock, clock)
        self._busy_streams.add(stream)

    def observe(self, clock):
        """The host learns that everything in `clock` is complete."""
        self.host_clock = merge(self.host_clock, clock)

    def block_host(self, sync, clock):
        self.observe({**clock, HOST: self.host_clock.get(HOST, 0) + 1})
        sync.clock = self.host_clock

    def clock_of_device(self, index):
        clock = {}
        for stream in self._busy_streams:
            if stream.device_index == index:
                clock = merge(clock, stream.clock)
        return clock
