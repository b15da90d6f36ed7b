"""Scores index keys on the CPU where they lie.

An indexer computes `matmul(queries, keys.transpose(-1, -2).float().unsqueeze(1))`. On a CPU that copies all keys twice
in fp32, which for one token takes several times as long as the product.
"""

from collections.abc import Callable
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from kvoffload.hf.deferred import Deferred

_CALLS = (("transpose", -1, -2), ("float",), ("unsqueeze", 1))
# Keys are widened in runs that stay in the CPU's caches.
_RUN_ELEMENTS = 1 << 19


class DeferredKeys(Deferred):
    """Stands for `[batch, groups, width]` keys, given in parts along the groups, after the first few of `_CALLS`."""

    def __init__(self, parts: list[Tensor], num_calls: int = 0) -> None:
        self._parts, self._num_calls = parts, num_calls
        self._tensor: Tensor | None = None
        self.ndim = 3 + (num_calls == len(_CALLS))

    def tensor(self) -> Tensor:
        if self._tensor is None:
            keys = torch.cat(self._parts, dim=1)
            for call in _CALLS[: self._num_calls]:
                keys = methodcaller(*call)(keys)
            self._tensor = keys
        return self._tensor

    def transpose(self, dim0: int, dim1: int) -> Any:
        return self._after("transpose", dim0, dim1)

    def float(self) -> Any:
        return self._after("float")

    def unsqueeze(self, dim: int) -> Any:
        return self._after("unsqueeze", dim)

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.matmul and not kwargs and isinstance(args[0], Tensor) and args[1]._is_ready_for(args[0]):
            return args[1]._scores(args[0])
        return super().__torch_function__(func, types, args, kwargs)

    def _after(self, name: str, *args: int) -> Any:
        if self._tensor is None and _CALLS[self._num_calls : self._num_calls + 1] == ((name, *args),):
            return DeferredKeys(self._parts, self._num_calls + 1)
        return getattr(self.tensor(), name)(*args)

    def _is_ready_for(self, queries: Tensor) -> bool:
        is_untouched = self._tensor is None and self._num_calls == len(_CALLS)
        is_plain = queries.ndim == 4 and queries.dtype == torch.float32 and not queries.requires_grad
        return is_untouched and is_plain and len(queries) == len(self._parts[0])

    def _scores(self, queries: Tensor) -> Tensor:
        """From `[batch, tokens, heads, width]` to `[batch, tokens, heads, groups]`."""
        columns = queries.flatten(1, 2).mT.contiguous()
        step = max(1, _RUN_ELEMENTS // (len(queries) * queries.shape[3]))
        runs = [run for part in self._parts for run in part.split(step, dim=1)]
        lengths = [run.shape[1] for run in runs]
        widened = queries.new_empty((len(queries), max(lengths), queries.shape[3]))
        scores = queries.new_empty((len(queries), sum(lengths), columns.shape[2]))
        for run, out in zip(runs, scores.split(lengths, dim=1), strict=True):
            # With the keys on the left, the product is three times as fast on AMD EPYC Zen 5.
            torch.bmm(widened[:, : run.shape[1]].copy_(run), columns, out=out)
        return scores.mT.unflatten(1, queries.shape[1:3])
