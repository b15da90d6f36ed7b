"""The function mode: handles the calls that would reach CUDA before, or without, the dispatcher."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import active
from .attention import scaled_dot_product_attention
from .memory import block_of, poison
from .tensor import DeviceTensor, assign_data

TAKE_DEVICE_BY_POSITION = {Tensor.to: 1, torch._C._nn._parse_to: 0}
UNINITIALISED = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty}


class FunctionMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        machine, kwargs = active.machine, kwargs or {}
        if machine is None:
            return function(*args, **kwargs)  # A thread that outlived its machine.
        if types and any(map(_overrides_functions, types)) and torch._C._is_torch_function_enabled():
            return NotImplemented  # The subclass goes first, and the calls it makes come back here.

        position = TAKE_DEVICE_BY_POSITION.get(function)
        if position is not None and len(args) > position:
            args = (*args[:position], _with_index(machine, args[position]), *args[position + 1 :])
        if kwargs:
            if "device" in kwargs and function is not torch.device:
                kwargs = kwargs | {"device": _with_index(machine, kwargs["device"])}
            if kwargs.get("pin_memory"):
                return _create_pinned(machine, function, args, kwargs)
        handler = HANDLERS.get(function)
        return function(*args, **kwargs) if handler is None else handler(machine, *args, **kwargs)


def _overrides_functions(cls):
    return cls is not Tensor and cls.__torch_function__ is not torch._C._disabled_torch_function_impl


def _with_index(machine, device):
    """Spell out `0` and a bare `"cuda"`, for which torch would ask the driver."""
    is_bare = isinstance(device, (str, torch.device)) and str(device) == "cuda"
    return torch.device("cuda", machine.index_of(device)) if is_bare or type(device) is int else device


def _create_pinned(machine, function, args, kwargs):
    tensor = function(*args, **kwargs | {"pin_memory": False})
    _require_host(tensor)
    machine.pin(tensor)
    if function in UNINITIALISED and machine.compute:
        with torch._C._DisableTorchDispatch():
            poison(tensor)
    return tensor


def _require_host(tensor):
    if not tensor.is_cpu:
        raise RuntimeError("Only dense CPU tensors can be pinned")


def _device(_machine, *args, **kwargs):
    return torch.device("cuda", *args) if args and type(args[0]) is int else torch.device(*args, **kwargs)


def _cuda(machine, tensor, device=None, non_blocking=False, **options):
    return tensor.to(torch.device("cuda", machine.index_of(device)), non_blocking=non_blocking, **options)


def _new_tensor(_machine, tensor, data, **options):
    return tensor.new_tensor(data, **{"device": tensor.device} | options)


def _tensor(_machine, data, *args, **options):
    """torch reads the scalars of a list with dispatch switched off."""
    if isinstance(data, list):
        data = [item.item() if isinstance(item, DeviceTensor) else item for item in data]
    return torch.tensor(data, *args, **options)


def _is_pinned(_machine, tensor, device=None):
    return tensor.is_cpu and block_of(tensor) is not None


def _pin_memory(machine, tensor, device=None):
    _require_host(tensor)
    return tensor if _is_pinned(machine, tensor) else machine.pin(tensor.clone())


def _tolist(machine, tensor):
    if isinstance(tensor, DeviceTensor):
        return tensor.cpu().tolist()
    machine.touch_on_host("tolist", tensor, writes=False)
    return tensor.tolist()


def _numpy(machine, tensor, force=False):
    if isinstance(tensor, DeviceTensor):
        if not force:
            raise TypeError(f"can't convert {tensor.device} device type tensor to numpy. Use Tensor.cpu()")
        tensor = tensor.cpu()
    machine.touch_on_host("numpy", tensor, writes=False)
    return tensor.numpy(force=force)


def _array(machine, tensor, dtype=None):
    array = _numpy(machine, tensor)
    return array if dtype is None else array.astype(dtype, copy=False)


def _set_data(_machine, tensor, value):
    if isinstance(tensor, DeviceTensor) or isinstance(value, DeviceTensor):
        assign_data(tensor, value)
    else:
        tensor.data = value


HANDLERS = {
    torch.device: _device,
    torch.tensor: _tensor,
    torch.nn.functional.scaled_dot_product_attention: scaled_dot_product_attention,
    Tensor.cuda: _cuda,
    Tensor.new_tensor: _new_tensor,
    Tensor.is_pinned: _is_pinned,
    Tensor.pin_memory: _pin_memory,
    Tensor.tolist: _tolist,
    Tensor.numpy: _numpy,
    Tensor.__array__: _array,
    Tensor.data.__set__: _set_data,
    # A subclass that forwards a call passes on the base method, which skips DeviceTensor's own.
    Tensor.data_ptr: lambda _machine, tensor: tensor.data_ptr(),
    Tensor.untyped_storage: lambda _machine, tensor: tensor.untyped_storage(),
}
