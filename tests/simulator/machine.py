"""The simulated machine: its GPUs, and the calls through which all work reaches them."""

import threading
from contextlib import ExitStack

import torch

from . import active
from .host import HostMemory
from .install import install
from .memory import DeviceMemory, block_of
from .profiles import A100
from .races import RaceDetector, RaceError, Region
from .streams import Selection, Stream
from .timeline import Launch, Timeline

DEFAULT_MEMORY = 16 * 2**30


class Machine:
    """Inside `with Machine():`, torch sees `num_gpus` CUDA devices. Leaving raises if any race was found.

    With `compute=False`, large device tensors hold no values: only shapes, memory and order are real.
    """

    def __init__(self, num_gpus=2, profile=A100, compute=True):
        self.num_gpus = num_gpus
        self.profile = profile
        self.compute = compute
        self.log = []
        self.label = None
        self.pin_limit = profile.pin_limit
        self.cudnn_plans = set()

        self.lock = threading.RLock()
        self.timeline = Timeline()
        self.detector = RaceDetector(self.timeline)
        self.memory = [DeviceMemory(self.detector, index, DEFAULT_MEMORY) for index in range(num_gpus)]
        self.default_streams = [Stream.default(index) for index in range(num_gpus)]
        self.selection = Selection(self.default_streams)
        self.capture = None
        self.grid = None
        self.host = HostMemory(self)

    def __enter__(self):
        if active.machine is not None:
            raise RuntimeError("Another Machine is already running")
        with ExitStack() as undo:
            install(self, undo)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, error_type, *_error):
        self._undo.close()
        if self.races and error_type is None:
            raise RaceError("\n".join([f"{len(self.races)} race(s):", *self.races[:10]]))

    @property
    def races(self):
        return self.detector.reports

    @property
    def pinned_bytes(self):
        """Pinned memory that is in use."""
        with self.lock:
            return self.host.pinned_in_use

    @property
    def host_bytes(self):
        """All that is pinned, with the freed blocks that torch keeps, and anonymous mappings behind tensors."""
        with self.lock:
            return self.host.held

    def set_host_memory(self, nbytes):
        """From now on psutil finds `nbytes` free, less `host_bytes`."""
        self.host.total = int(nbytes)

    def set_memory(self, index, nbytes):
        self.memory[index].total = int(nbytes)
        self.memory[index].empty_cache()

    # The rest is for the simulator's own modules.

    def index_of(self, device):
        if isinstance(device, str):
            device = torch.device(device)
        if isinstance(device, torch.device):
            if device.type != "cuda":
                raise ValueError(f"Expected a cuda device, but got: {device}")
            device = device.index
        if device is None:
            return self.selection.device
        if not 0 <= device < self.num_gpus:
            raise torch.AcceleratorError("CUDA error: invalid device ordinal")
        return device

    def current_stream(self, device=None):
        return self.selection.streams[self.index_of(device)]

    def allocate(self, backing, gpu):
        stream = self.selection.streams[gpu]
        lease = self.memory[gpu].allocate(backing.untyped_storage(), stream)
        if stream.capture is not None:
            stream.capture.adopt(backing)
        return lease

    def pin(self, tensor):
        with self.lock:
            self.host.pin(tensor)
        return tensor

    def launch(self, launch, reads, writes):
        """Queue `launch`, which touches the given CPU tensors: backings, or pinned buffers."""
        if launch.kind == "kernel":
            self.host.raise_pending_error()
        launch.label = self.label
        self.timeline.enqueue(launch)
        if launch.stream.capture is None:
            self.log.append(launch)
        for tensors, is_write in ((reads, False), (writes, True)):
            for tensor in tensors:
                block = block_of(tensor)
                if block is not None and tensor.numel():
                    self.detector.on_launch(launch, block, Region.of(tensor), is_write)

    def touch_on_host(self, name, tensor, writes):
        block = block_of(tensor)
        if block is not None:
            with self.lock:
                self.detector.on_host_access(name, block, Region.of(tensor), writes)

    def sync(self, cause, stream, clock=None):
        """Block the host until `stream` reaches `clock`, or by default until it is idle."""
        self._block_host(Launch("sync", cause, stream.device_index, stream), stream.clock if clock is None else clock)

    def sync_device(self, device=None):
        index = self.index_of(device)
        with self.lock:
            self._block_host(Launch("sync", "synchronize", index, None), self.timeline.clock_of_device(index))

    def observe(self, cause, clock):
        self.refuse_during_capture(cause)
        with self.lock:
            self.timeline.observe(clock)

    def refuse_during_capture(self, cause):
        if self.capture is not None:
            raise torch.AcceleratorError(f"CUDA error: operation not permitted when stream is capturing ({cause})")

    def _block_host(self, sync, clock):
        self.refuse_during_capture(sync.name)
        sync.blocking, sync.label = True, self.label
        with self.lock:
            self.timeline.block_host(sync, clock)
            self.log.append(sync)
