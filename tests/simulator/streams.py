"""Stand-ins for the streams and events of both `torch` and `torch.cuda`."""

import itertools
import threading

import torch

from . import active
from .timeline import LAUNCH_SECONDS, covers


class Selection(threading.local):
    """One thread's current device, and its current stream on each device."""

    def __init__(self, default_streams):
        self.device = 0
        self.streams = list(default_streams)
        self.outer_streams = []


class Stream:
    _ids = itertools.count(1)

    def __init__(self, device=None, priority=0):
        self._start(active.require().index_of(device), next(self._ids))
        self.priority = priority

    @classmethod
    def default(cls, index):
        stream = cls.__new__(cls)
        stream._start(index, stream_id=0)
        return stream

    def _start(self, index, stream_id):
        self.device_index = index
        self.device = torch.device("cuda", index)
        self.stream_id = self.cuda_stream = stream_id
        self.clock = {}
        self.host_clock_seen = None
        self.busy_seconds = 0.0
        self.capture = None

    def __repr__(self):
        return f"{self.device} " + (f"stream {self.stream_id}" if self.stream_id else "default stream")

    def __enter__(self):
        selection = active.require().selection
        selection.outer_streams.append((selection.device, selection.streams[self.device_index]))
        selection.device = self.device_index
        selection.streams[self.device_index] = self
        return self

    def __exit__(self, *_error):
        selection = active.require().selection
        selection.device, selection.streams[self.device_index] = selection.outer_streams.pop()

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        active.require().sync("Stream.synchronize", self)

    def query(self):
        active.require().observe("Stream.query", self.clock)
        return True


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False, device=None):
        self.enable_timing = enable_timing
        self.device = None
        self._stream = None

    def record(self, stream=None):
        machine = active.require()
        stream = stream or machine.current_stream()
        if self.device not in (None, stream.device):
            raise RuntimeError(f"Event device {self.device} does not match recording stream's device {stream.device}.")
        self.device, self._stream, self._capture, self._machine = stream.device, stream, stream.capture, machine
        self._clock, self._seconds, self._polled = stream.clock, stream.busy_seconds, False

    def wait(self, stream=None):
        machine = active.require()
        stream = stream or machine.current_stream()
        if self._stream is None:
            return  # CUDA treats an event that was never recorded as complete.
        with machine.lock:
            if self._capture is not None and self._capture is machine.capture:
                self._capture.join(stream)
            elif stream.capture is not None:
                raise torch.AcceleratorError("CUDA error: dependency created on uncaptured work in another stream")
            machine.timeline.make_wait(stream, self._clock)

    def synchronize(self):
        if self._stream is not None:
            self._machine.sync("Event.synchronize", self._stream, self._clock)  # It may have been switched off.

    def query(self):
        """Unfinished work is found busy once and then done, so that callers meet both answers."""
        if self._stream is None or self._is_known_complete():
            return True
        was_polled, self._polled = self._polled, True
        active.require().observe("Event.query", self._clock if was_polled else {})
        return was_polled

    def elapsed_time(self, end_event):
        if not (self.enable_timing and end_event.enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._stream is None or end_event._stream is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (self._is_known_complete() and end_event._is_known_complete()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * max(end_event._seconds - self._seconds, LAUNCH_SECONDS)

    def _is_known_complete(self):
        return covers(active.require().timeline.host_clock, self._clock)
