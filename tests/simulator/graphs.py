"""CUDA graphs: kernels are recorded with their addresses, and replayed without the caller's Python."""

from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from . import active
from .kernels import map_tensors, tensors_in
from .memory import block_of, poison
from .streams import Stream
from .timeline import Launch


class Node(NamedTuple):
    launch: Launch
    function: object
    args: tuple
    kwargs: dict
    results: list
    reads: list
    writes: list


@contextmanager
def _on_backings():
    # Inference mode allows writes to tensors made in either mode. It must come first: it resets dispatch.
    with torch.inference_mode(), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


class Capture:
    """Captured kernels do run, which gives their results a shape, and are undone when the capture ends."""

    def __init__(self, origin):
        self.nodes = []
        self.own_blocks = set()
        self.origin = origin
        self.streams = set()
        self._allocated = []
        self._overwritten = []
        self.join(origin)

    def join(self, stream):
        self.streams.add(stream)
        stream.capture = self

    def adopt(self, backing):
        self.own_blocks.add(block_of(backing))
        self._allocated.append(backing)

    def save(self, backings):
        self._overwritten += [(backing.detach(), backing.clone()) for backing in backings]

    def record(self, launch, function, *operands):
        def freeze(tensor):
            # A CPU scalar is baked into the kernel. Anything else is an address and a layout.
            return tensor.clone() if block_of(tensor) is None else tensor.detach()

        self.nodes.append(Node(launch, function, *map_tensors(freeze, operands)))

    def end(self):
        for stream in self.streams:
            stream.capture = None
        with _on_backings():
            for backing, values in reversed(self._overwritten):
                backing.copy_(values)
            for backing in self._allocated:
                poison(backing)
        self._overwritten.clear()


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self._capture = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        machine = active.require()
        stream = machine.current_stream()
        if stream in machine.default_streams:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if self._capture is not None:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        machine.refuse_during_capture("capture_begin")
        machine.capture = Capture(stream)

    def capture_end(self):
        machine = active.require()
        capture, machine.capture = machine.capture, None
        capture.end()
        # Nothing is really in flight, so later work cannot race with the capture.
        for stream in capture.streams:
            machine.observe("capture_end", stream.clock)
        if not all(node.launch.is_complete_at(capture.origin.clock) for node in capture.nodes):
            raise torch.AcceleratorError("CUDA error: capturing stream has unjoined work")
        self._capture = capture

    def replay(self):
        machine = active.require()
        if self._capture is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        machine.refuse_during_capture("replay")
        stream = machine.current_stream(self._capture.origin.device_index)
        with machine.lock, _on_backings():
            for node in self._capture.nodes:
                self._check_alive(machine, node)
                if machine.compute:
                    results = tensors_in([node.function(*node.args, **node.kwargs)])
                    for captured, result in zip(node.results, results, strict=True):
                        captured.copy_(result)
                machine.launch(replace(node.launch, stream=stream, replayed=True), node.reads, node.writes)

    def reset(self):
        self._capture = None

    def pool(self):
        return id(self)

    def _check_alive(self, machine, node):
        for block in map(block_of, node.reads + node.writes):
            if block.lease() is None and block not in self._capture.own_blocks:
                machine.detector.report(f"a graph replays {node.launch.name} on {block} that was freed")


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    """`torch.cuda.graph`"""
    active.require().sync_device()
    with stream or Stream():
        cuda_graph.capture_begin()
        try:
            yield
        finally:
            cuda_graph.capture_end()
