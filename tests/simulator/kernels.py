"""Runs one op on the backings of its device tensors, and accounts for it as one kernel."""

import torch

from .memory import block_of, poison
from .tensor import DeviceTensor, backing_of, refresh_layout, wrap, wrap_view
from .timeline import Launch

CPU = torch.device("cpu")
META = torch.device("meta")
# Under `Machine(compute=False)`, larger tensors are hollow: a meta tensor backs them. Token ids, positions
# and padding masks, which steer control flow, are not floats and always keep their values.
MAX_COMPUTED_BYTES = 2**16


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


def map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {name: map_tensors(function, item) for name, item in value.items()}
    return value


def allocate(machine, template, gpu):
    """Uninitialised device memory, laid out like the meta tensor `template`."""
    if _is_hollow(machine, template):
        return wrap(template, gpu, machine.allocate(template, gpu))
    # Refuse an absurd size before the host is asked for it.
    machine.memory[gpu].make_room(template.untyped_storage().nbytes())
    backing = torch.empty_strided(template.shape, template.stride(), dtype=template.dtype, device=CPU)
    poison(backing)
    return wrap(backing, gpu, machine.allocate(backing, gpu))


def run_view(op, args, kwargs):
    base = args[0]
    return map_tensors(lambda view: wrap_view(view, base), op(base.backing, *args[1:], **kwargs))


def run_kernel(machine, name, function, args, kwargs, written=(), launches=True):
    inputs = tensors_in((*args, *kwargs.values()))
    gpu = _common_gpu(machine, name, inputs, kwargs.get("device"), written)
    stream = machine.selection.streams[gpu]
    writes = [tensor.backing for tensor in written]
    reads = [tensor.backing for tensor in inputs if isinstance(tensor, DeviceTensor)]
    if writes:
        reads = [backing for backing in reads if not any(backing is write for write in writes)]
    for scalar in inputs:
        if not isinstance(scalar, DeviceTensor):
            machine.touch_on_host(name, scalar, writes=False)
    args, kwargs = map_tensors(backing_of, args), map_tensors(backing_of, kwargs)
    if kwargs.get("device") is not None:
        kwargs["device"] = CPU

    if stream.capture is not None:
        stream.capture.save(writes)
    machine.grid = None
    if machine.compute:
        result = function(*args, **kwargs)
    else:
        result = _run_without_values(machine, function, args, kwargs, reads + writes, written)
    for tensor in written:
        _follow_resize(machine, tensor)

    fresh = []

    def to_device(backing):
        for tensor in written:
            if tensor.backing is backing:
                return tensor
        block = block_of(backing)
        if block is not None:
            return wrap(backing, gpu, block.lease())
        fresh.append(backing)
        return wrap(backing, gpu, machine.allocate(backing, gpu))

    outputs = map_tensors(to_device, result)
    if launches and any(tensor.numel() for tensor in writes + fresh):
        launch = Launch("kernel", name, gpu, stream, grid=machine.grid)
        machine.launch(launch, reads, writes + fresh)
        if stream.capture is not None:
            stream.capture.record(launch, function, args, kwargs, tensors_in([result]), reads, writes + fresh)
    return outputs


def _common_gpu(machine, name, inputs, device, written):
    gpus = {tensor.gpu for tensor in inputs if isinstance(tensor, DeviceTensor)}
    if device is not None:
        gpus.add(machine.index_of(device))
    # A CPU scalar travels as a kernel argument, so it may be read but not written.
    on_host = [
        tensor
        for tensor in inputs
        if not isinstance(tensor, DeviceTensor) and (tensor.dim() or any(tensor is out for out in written))
    ]
    if len(gpus) > 1 or on_host:
        places = [f"cuda:{gpu}" for gpu in sorted(gpus)] + [str(tensor.device) for tensor in on_host]
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{places[0]} and {places[1]}! (in {name})"
        )
    return gpus.pop()


def _follow_resize(machine, tensor):
    refresh_layout(tensor)
    block = block_of(tensor.backing)
    if tensor.backing.untyped_storage().nbytes() > block.nbytes:
        tensor.lease = machine.allocate(tensor.backing, tensor.gpu)
    else:
        tensor.lease = block.lease() or tensor.lease


def _is_hollow(machine, tensor):
    holds_kv_or_weights = tensor.is_floating_point() or tensor.dtype in (torch.uint8, torch.int8)
    return not machine.compute and holds_kv_or_weights and tensor.nbytes > MAX_COMPUTED_BYTES


def _run_without_values(machine, function, args, kwargs, operands, written):
    """Compute for real only if nothing involved is hollow. Small results of hollow inputs are zeros."""
    has_hollow_input = any(backing.is_meta for backing in operands)
    stand_ins = {}

    def to_meta(tensor):
        if tensor.is_meta:
            return tensor
        stand_in = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)
        stand_ins[stand_in] = tensor
        return stand_in

    def settle(tensor):
        if tensor in stand_ins:
            return stand_ins[tensor]
        if block_of(tensor) is not None or _is_hollow(machine, tensor):
            return tensor
        return torch.zeros_like(tensor, device=CPU)

    meta_kwargs = map_tensors(to_meta, kwargs) | ({"device": META} if kwargs.get("device") else {})
    try:
        result = function(*map_tensors(to_meta, args), **meta_kwargs)
    except (NotImplementedError, RuntimeError):
        if has_hollow_input:
            raise
        return function(*args, **kwargs)  # Its shape depends on values.
    if has_hollow_input or (not written and any(_is_hollow(machine, out) for out in tensors_in([result]))):
        return map_tensors(settle, result)
    return function(*args, **kwargs)
