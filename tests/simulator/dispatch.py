"""The dispatch mode: decides what each operator means on the simulated machine."""

import math
from contextlib import contextmanager
from functools import cache

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from . import active, copies
from .attention import ATTENTION_OPS
from .functions import FunctionMode
from .kernels import allocate, map_tensors, run_kernel, run_view, tensors_in
from .tensor import DeviceTensor, backing_of

aten = torch.ops.aten

ALLOCATORS = {aten.empty, aten.empty_strided, aten.empty_permuted}
ALLOCATORS_LIKE = {aten.empty_like, aten.new_empty, aten.new_empty_strided}
# These read only the shape, type and device of their first argument.
FILLERS_LIKE = {
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like, aten.randint_like),
    *(aten.new_zeros, aten.new_ones, aten.new_full),
}
INDEXERS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
NO_SUBCLASS_DISPATCH = torch.Tensor.__torch_dispatch__


def _histc(values, *args, **kwargs):
    """CUDA counts integers too, which mixture-of-experts routing relies on."""
    return aten.histc(values.double(), *args, **kwargs).to(values.dtype)


def _mm(left, right, out_dtype=None, **kwargs):
    """Only CUDA's takes an `out_dtype`."""
    return aten.mm(left.to(out_dtype or left.dtype), right.to(out_dtype or right.dtype), **kwargs)


CUDA_ONLY_OPS = ATTENTION_OPS | {aten.histc: _histc, aten.mm: _mm}


class OpFacts:
    """What an operator's schema and tags say, looked up once."""

    def __init__(self, op):
        self.packet = op.overloadpacket
        self.name = self.packet.__name__
        self.is_custom = op._defined_in_python and op.namespace not in ("aten", "prims")
        self.is_composite = (
            torch._C._dispatch_has_kernel(op.name())
            and op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
            and not op.has_kernel_for_dispatch_key(DispatchKey.CPU)
        )
        self.is_view = op.is_view or self.packet in (aten._unsafe_view, aten.unsafe_split)
        self.changes_only_layout = torch.Tag.inplace_view in op.tags
        self.needs_values = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags})
        self._written = [
            (position, argument.name)
            for position, argument in enumerate(op._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]

    def written(self, args, kwargs):
        return tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in self._written])


facts_of = cache(OpFacts)


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled inside a machine, and the guard against it is paid on every op.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        machine, kwargs = active.machine, kwargs or {}
        if machine is None:
            return op(*args, **kwargs)  # A thread that outlived its machine.
        if any(cls is not DeviceTensor and cls.__torch_dispatch__ is not NO_SUBCLASS_DISPATCH for cls in types):
            return NotImplemented

        facts = facts_of(op)
        device = kwargs.get("device")
        on_gpu = DeviceTensor in types or (device is not None and device.type == "cuda")
        if facts.is_custom:
            with simulating():
                backend = DispatchKey.CUDA if on_gpu else DispatchKey.CPU
                return op.redispatch(torch._C.DispatchKeySet(backend), *args, **kwargs)
        if facts.is_composite:
            # Autograd normally takes these apart, but under inference mode they arrive whole.
            with _dispatching():
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

        with torch._C.DisableTorchFunction():
            if not on_gpu:
                return _run_on_host(machine, op, facts, args, kwargs)
            if facts.is_view:
                return run_view(op, args, kwargs)
            with machine.lock:
                return _run_on_gpu(machine, op, facts, args, kwargs)


# The modes go straight onto torch's per-thread stacks: `with mode:` also flips process-wide flags, which
# threads that come and go would leave wrong.
@contextmanager
def _dispatching():
    torch._C._push_on_torch_dispatch_stack(_DISPATCH_MODE)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


@contextmanager
def simulating():
    """Route the calling thread's torch calls through the simulator."""
    lifted_only_cpu = torch._C._only_lift_cpu_tensors()
    # With this, `torch.tensor(data, device=...)` builds on the CPU and makes a copy that can be seen.
    torch._C._set_only_lift_cpu_tensors(True)
    try:
        with FunctionMode(), _dispatching():
            yield
    finally:
        torch._C._set_only_lift_cpu_tensors(lifted_only_cpu)


_DISPATCH_MODE = DispatchMode()


def _run_on_host(machine, op, facts, args, kwargs):
    ignores_values = facts.packet in ALLOCATORS_LIKE or facts.packet in FILLERS_LIKE
    if not (facts.is_view or facts.changes_only_layout or ignores_values):
        written = facts.written(args, kwargs)
        for tensor in tensors_in((*args, *kwargs.values())):
            machine.touch_on_host(facts.name, tensor, writes=any(tensor is out for out in written))
    return op(*args, **kwargs)


def _run_on_gpu(machine, op, facts, args, kwargs):
    packet = facts.packet
    if packet is aten._to_copy:
        return copies.to_copy(machine, *args, **kwargs)
    if packet is aten.copy_:
        return copies.copy(machine, *args, **kwargs)
    if packet in ALLOCATORS or packet in ALLOCATORS_LIKE or packet in FILLERS_LIKE:
        return _create(machine, op, facts, args, kwargs)
    if facts.name.endswith("_for_cpu") or ("cudnn" in facts.name and packet not in CUDA_ONLY_OPS):
        raise NotImplementedError(f"Could not run '{op.name()}' with arguments from the 'CUDA' backend")

    if packet is aten.zeros:
        # Run out of device memory before filling that much of the host's.
        itemsize = (kwargs.get("dtype") or torch.get_default_dtype()).itemsize
        machine.memory[machine.index_of(kwargs.get("device"))].make_room(math.prod(args[0]) * itemsize)

    needs_values = facts.needs_values and kwargs.get("output_size") is None
    if packet in INDEXERS:
        args, needs_values = _prepare_indices(machine, args)
    if needs_values:
        machine.refuse_during_capture(facts.name)
        return _run_and_wait(machine, op, facts, args, kwargs)
    function = CUDA_ONLY_OPS.get(packet, op)
    written = facts.written(args, kwargs)
    return run_kernel(machine, facts.name, function, args, kwargs, written, not facts.changes_only_layout)


def _create(machine, op, facts, args, kwargs):
    device = kwargs.get("device") or args[0].device
    args = map_tensors(lambda like: torch.empty_like(backing_of(like), device="meta"), args)
    if device.type != "cuda":
        return op(*args, **kwargs | {"device": device})
    if facts.packet not in FILLERS_LIKE:
        return allocate(machine, op(*args, **kwargs | {"device": "meta"}), machine.index_of(device))
    return run_kernel(machine, facts.name, lambda **options: op(*args, **options), (), kwargs | {"device": device})


def _prepare_indices(machine, args):
    """Upload any CPU indices, and tell whether a mask must be turned into positions, which takes a sync."""
    indexed, indices, *rest = args
    if not isinstance(indexed, DeviceTensor):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    given = tensors_in(indices)
    has_device_mask = any(isinstance(index, DeviceTensor) and index.dtype is torch.bool for index in given)
    is_masked_fill = len(given) == 1 and rest and not isinstance(rest[0], DeviceTensor)

    def upload(index):
        return index if isinstance(index, DeviceTensor) else copies.to_copy(machine, index, indexed.device)

    return (indexed, map_tensors(upload, indices), *rest), has_device_mask and not is_masked_fill


def _run_and_wait(machine, op, facts, args, kwargs):
    """An op whose result, or the shape of it, the host has to read from the device."""
    on_device = [tensor for tensor in tensors_in(args) if isinstance(tensor, DeviceTensor)]
    stream = machine.current_stream(on_device[0].gpu)
    if facts.packet is aten._local_scalar_dense and on_device[0].backing.is_meta:
        result = torch.zeros((), dtype=on_device[0].dtype).item()
    else:
        result = run_kernel(machine, facts.name, op, args, kwargs, facts.written(args, kwargs))
    # The stream is idle afterwards, so this read can only collide with work that is still unfinished.
    cause = "item" if facts.packet is aten._local_scalar_dense else facts.name
    machine.sync(cause, stream)
    for tensor in on_device:
        machine.touch_on_host(cause, tensor.backing, writes=False)
    return result
