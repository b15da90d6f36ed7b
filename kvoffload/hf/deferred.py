"""Stand-ins for the tensors that a model would only pass on to its attention function.

If one reaches that function untouched, attention reads the blocks and the tensor is never built. Any other
use builds the real tensor first, so no model can get part of its KV, or no mask, without noticing.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from device_maps.compat import tree_map_only


class Deferred:
    """Acts as the 4D tensor that `tensor` builds."""

    ndim = 4

    def tensor(self) -> Tensor:
        raise NotImplementedError

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*tree_map_only(Deferred, real, args), **tree_map_only(Deferred, real, kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        # Probes such as `hasattr(x, "_fields")` must not build anything.
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.tensor(), name)


def real(value: Any) -> Any:
    return value.tensor() if isinstance(value, Deferred) else value


def device_move(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device | None:
    """The target of a `.to(...)` that changes only the device, as accelerate's hooks call it."""
    if len(args) == 1 and isinstance(args[0], int | str | torch.device) and set(kwargs) <= {"non_blocking"}:
        return torch.device("cuda", args[0]) if isinstance(args[0], int) else torch.device(args[0])
    return None


def _forward_operator(name: str) -> None:
    apply = getattr(operator, f"__{name}__")
    setattr(Deferred, f"__{name}__", lambda self, *others: apply(self.tensor(), *map(real, others)))
    if hasattr(Tensor, f"__r{name}__"):
        setattr(Deferred, f"__r{name}__", lambda self, other: apply(other, self.tensor()))


for _name in "add sub mul truediv pow matmul neg invert and or xor eq ne lt le gt ge getitem setitem".split():  # noqa: SIM905
    _forward_operator(_name)
