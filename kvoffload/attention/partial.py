"""The result of attending to some of the keys, and how such results merge."""

from typing import NamedTuple

import torch
from torch import Tensor

# Stands for minus infinity, so that a query that sees no key of a piece gets no weight there and no NaN.
MASKED = -1e30
# Merging once is the fewest launches, but peak memory must not grow with the context.
_MAX_PENDING = 32


class Partial(NamedTuple):
    output: Tensor
    """`[batch, kv_heads, group, queries, value_width]`"""
    lse: Tensor
    """`[batch, kv_heads, group, queries]`, in fp32 or wider."""

    @classmethod
    def from_host(cls, output: Tensor, lse: Tensor, kv_heads: int) -> "Partial":
        """From the host kernel's layout, `[batch, queries, query_heads, ...]`."""
        by_group = (kv_heads, -1)
        return cls(
            output.transpose(1, 2).unflatten(1, by_group),
            lse.clamp_min(MASKED).transpose(1, 2).unflatten(1, by_group),
        )


class Merger:
    def __init__(self, *, eager: bool) -> None:
        """An `eager` merger holds one result at a time, which suits the large ones of prefill."""
        self._max_pending = 2 if eager else _MAX_PENDING
        self._pending: list[Partial] = []

    def add(self, partial: Partial) -> None:
        self._pending.append(partial)
        if len(self._pending) == self._max_pending:
            self._pending = [self.result()]

    def result(self) -> Partial:
        if len(self._pending) == 1:
            return self._pending[0]
        if len(self._pending) == 2:
            first, second = self._pending
            weight = torch.sigmoid(second.lse - first.lse).unsqueeze(-1)
            output = first.output.to(weight.dtype).lerp_(second.output.to(weight.dtype), weight)
            return Partial(output, torch.logaddexp(first.lse, second.lse))
        outputs, lses = (torch.stack(parts) for parts in zip(*self._pending, strict=True))
        return Partial((outputs * lses.softmax(0).unsqueeze(-1)).sum(0), lses.logsumexp(0))
