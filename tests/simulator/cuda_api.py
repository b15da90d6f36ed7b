"""What `torch.cuda` and `torch.accelerator` answer inside a machine."""

from contextlib import nullcontext
from types import SimpleNamespace

import psutil
import torch

from . import active
from .attention.selection import QUESTIONS
from .graphs import CUDAGraph, graph
from .streams import Event, Stream
from .tensor import record_stream

# transformers picks its mixture-of-experts kernel from the memory bandwidth.
A100_PROPERTIES = {"memory_clock_rate": 1_215_000, "memory_bus_width": 5120}


class DeviceScope:
    """`torch.cuda.device`"""

    def __init__(self, device):
        keeps_current = isinstance(device, int) and device < 0
        self._machine = active.require()
        self.idx = self._machine.index_of(None if keeps_current else device)

    def __enter__(self):
        selection = self._machine.selection
        self._outer, selection.device = selection.device, self.idx

    def __exit__(self, *_error):
        self._machine.selection.device = self._outer


def do_nothing(*_args, **_kwargs):
    pass


def replacements(machine):
    """For each module or class, the attributes to replace."""
    devices, memory = _device_functions(machine), _memory_functions(machine)
    shared = ("is_available", "device_count", "current_stream", "set_stream", "synchronize")
    accelerator = {name: devices[name] for name in shared} | {
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "current_device_index": devices["current_device"],
        "set_device_index": devices["set_device"],
        "device_index": DeviceScope,
        "get_memory_info": memory["mem_get_info"],
    }
    caps = {
        "get_per_process_memory_fraction": lambda device=None: machine.memory[machine.index_of(device)].fraction,
        "set_per_process_memory_fraction": lambda fraction, device=None: setattr(
            machine.memory[machine.index_of(device)], "fraction", fraction
        ),
    }
    classes = {"Stream": Stream, "Event": Event}
    return {
        torch.backends.cuda: QUESTIONS,
        torch.version: {"hip": "7.2" if machine.profile.is_rocm else None},
        psutil: {"virtual_memory": _virtual_memory(machine, psutil.virtual_memory)},
        torch: classes | {"frombuffer": _frombuffer(machine, torch.frombuffer)},
        # torch's argument parser rejects a stand-in stream before any mode sees the call.
        torch.Tensor: {"record_stream": record_stream},
        torch.cuda: devices | memory | caps | classes | {"CUDAGraph": CUDAGraph, "graph": graph},
        torch.accelerator: accelerator | {name: memory[name] for name in memory if name != "mem_get_info"},
    }


def _virtual_memory(machine, real):
    def virtual_memory():
        total = machine.host.total
        return real() if total is None else real()._replace(total=total, available=max(0, total - machine.host_bytes))

    return virtual_memory


def _frombuffer(machine, real):
    def frombuffer(buffer, **options):
        tensor = real(buffer, **options)
        machine.host.note_buffer(buffer, tensor)
        return tensor

    return frombuffer


def _device_functions(machine):
    def set_device(device):
        machine.selection.device = machine.index_of(device)

    def set_stream(stream):
        machine.selection.device = stream.device_index
        machine.selection.streams[stream.device_index] = stream

    def properties(device=None):
        name, (major, minor), multiprocessors, *_ = machine.profile
        total = machine.memory[machine.index_of(device)].total
        return SimpleNamespace(
            name=f"Simulated {name}",
            major=major,
            minor=minor,
            multi_processor_count=multiprocessors,
            total_memory=total,
            **A100_PROPERTIES,
        )

    return {
        "_lazy_init": do_nothing,
        "init": do_nothing,
        "cudart": lambda: machine.host,
        # Random ops draw from the CPU's generator, which `torch.manual_seed` seeds anyway.
        "default_generators": (torch.default_generator,) * machine.num_gpus,
        "manual_seed": do_nothing,
        "manual_seed_all": do_nothing,
        "is_available": lambda: machine.num_gpus > 0,
        "is_initialized": lambda: True,
        "device_count": lambda: machine.num_gpus,
        "current_device": lambda: machine.selection.device,
        "set_device": set_device,
        "device": DeviceScope,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: properties(device).name,
        "get_device_capability": lambda device=None: (properties(device).major, properties(device).minor),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or machine.profile.capability >= (8,),
        "current_stream": machine.current_stream,
        "default_stream": lambda device=None: machine.default_streams[machine.index_of(device)],
        "set_stream": set_stream,
        "stream": lambda stream: stream or nullcontext(),
        "synchronize": machine.sync_device,
        "is_current_stream_capturing": lambda: machine.current_stream().capture is not None,
        "graph_pool_handle": object,
    }


def _memory_functions(machine):
    def on_device(function):
        def call(device=None):
            with machine.lock:
                return function(machine.memory[machine.index_of(device)])

        return call

    def empty_cache():
        with machine.lock:
            for memory in machine.memory:
                memory.empty_cache()

    return {
        "mem_get_info": on_device(lambda memory: (max(memory.total - memory.reserved, 0), memory.total)),
        "memory_allocated": on_device(lambda memory: memory.allocated),
        "memory_reserved": on_device(lambda memory: memory.reserved),
        "max_memory_allocated": on_device(lambda memory: memory.peak_allocated),
        "max_memory_reserved": on_device(lambda memory: memory.peak_reserved),
        "reset_peak_memory_stats": on_device(lambda memory: memory.reset_peaks()),
        "empty_cache": empty_cache,
    }
