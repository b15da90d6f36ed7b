"""The result of attending to some of the keys, and how such results merge."""

from typing import NamedTuple

import torch
from torch import Tensor

# Stands for minus infinity, so that a query that sees no key of a piece gets no weight there and no NaN.
MASKED = -1e30
# Merging once is the fewest launches, but peak memory must not grow with the context.
_MAX_PENDING = 32
_MAX_STACKED_BYTES = 2 << 20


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


class Stack(NamedTuple):
    """Partial results along a new first dimension, as a kernel gives them for keys that were split."""

    output: Tensor
    lse: Tensor


def merge(parts: list[Partial | Stack]) -> Partial:
    if len(parts) == 1 and isinstance(parts[0], Partial):
        return parts[0]
    if Stack in map(type, parts):
        stacks = [part if isinstance(part, Stack) else Stack(part.output[None], part.lse[None]) for part in parts]
        outputs, lses = stacks[0] if len(stacks) == 1 else map(torch.cat, zip(*stacks, strict=True))
    elif len(parts) == 2:
        first, second = parts
        weight = torch.sigmoid(second.lse - first.lse).unsqueeze(-1)
        output = first.output.to(weight.dtype).lerp_(second.output.to(weight.dtype), weight)
        return Partial(output, torch.logaddexp(first.lse, second.lse))
    else:
        outputs, lses = map(torch.stack, zip(*parts, strict=True))
    return Partial((outputs * lses.softmax(0).unsqueeze(-1)).sum(0), lses.logsumexp(0))


def join_queries(tiles: list[Partial]) -> Partial:
    if len(tiles) == 1:
        return tiles[0]
    return Partial(*(torch.cat(parts, dim=3) for parts in zip(*tiles, strict=True)))


class Merger:
    """Collects partial results, and merges them before they take much memory."""

    def __init__(self, *, eager: bool) -> None:
        """An `eager` merger holds one result at a time, which suits the large ones of prefill."""
        self._max_pending = 2 if eager else _MAX_PENDING
        self._pending: list[Partial | Stack] = []
        self._stacked_bytes = 0

    def add(self, *parts: Partial | Stack) -> None:
        for part in parts:
            self._pending.append(part)
            if isinstance(part, Stack):
                self._stacked_bytes += part.output.nbytes
            if len(self._pending) == self._max_pending or self._stacked_bytes > _MAX_STACKED_BYTES:
                self._pending, self._stacked_bytes = [self.result()], 0

    def result(self) -> Partial:
        return merge(self._pending)
