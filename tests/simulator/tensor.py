"""A tensor that says it is on a GPU and keeps its values in a CPU tensor."""

import torch
from torch import nn

from . import active


class DeviceTensor(torch.Tensor):
    backing: torch.Tensor
    lease: object
    gpu: int

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data, requires_grad=True, **_attributes):
        # accelerate rebuilds a parameter as `type(parameter)(value, requires_grad=...)`.
        return nn.Parameter(data, requires_grad)

    def __init__(self, *_args, **_kwargs):
        pass

    @classmethod
    def __torch_dispatch__(cls, op, _types, args=(), kwargs=None):
        active.require()
        raise RuntimeError(f"{op} ran on a thread that was started before the Machine was entered")

    # These three answer even outside a machine, as pytest needs when it explains a failure.
    def __repr__(self):
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return f"{self.backing!r} on cuda:{self.gpu}"

    def data_ptr(self):
        return self.backing.data_ptr()

    def untyped_storage(self):
        return self.backing.untyped_storage()

    def __format__(self, spec):
        return format(self.item(), spec) if self.dim() == 0 else repr(self)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)


def backing_of(tensor):
    return tensor.backing if isinstance(tensor, DeviceTensor) else tensor


def wrap(backing, gpu, lease):
    tensor = torch.Tensor._make_wrapper_subclass(
        DeviceTensor,
        backing.shape,
        backing.stride(),
        backing.storage_offset(),
        dtype=backing.dtype,
        device=torch.device("cuda", gpu),
    )
    tensor.backing, tensor.gpu, tensor.lease = backing, gpu, lease
    return tensor


def wrap_view(backing, base):
    """A view is an inference tensor if its base is one, whatever the current mode."""
    if base.is_inference() == torch.is_inference_mode_enabled():
        return wrap(backing, base.gpu, base.lease)
    with torch.inference_mode(base.is_inference()):
        return wrap(backing, base.gpu, base.lease)


def refresh_layout(tensor):
    """Follow an op that changed the backing's shape in place, as `unsqueeze_` and `out=` can."""
    backing = tensor.backing
    layout = (backing.shape, backing.stride(), backing.storage_offset())
    if layout != (tensor.shape, tensor.stride(), tensor.storage_offset()):
        with torch._C._DisableTorchDispatch():
            torch.Tensor.data.__set__(tensor, wrap_view(backing, tensor))


def assign_data(tensor, value):
    """`tensor.data = value`, where a move to or from a GPU changes the class of `tensor` too."""
    is_parameter = isinstance(tensor, nn.Parameter)
    replacement = value.detach()
    if tensor.requires_grad:
        replacement.requires_grad_()
    torch._C._swap_tensor_impl(tensor, replacement)
    for name in ("backing", "gpu", "lease", "_is_param"):
        vars(tensor).pop(name, None)
    if isinstance(value, DeviceTensor):
        tensor.__class__ = DeviceTensor
        vars(tensor).update(vars(replacement), _is_param=is_parameter)
    else:
        tensor.__class__ = nn.Parameter if is_parameter else torch.Tensor


def record_stream(tensor, stream):
    if not isinstance(tensor, DeviceTensor):
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend")
    block = tensor.lease.block
    if stream not in block.recorded_streams:
        block.recorded_streams += (stream,)
