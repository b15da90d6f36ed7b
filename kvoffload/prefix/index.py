"""Finds, among many prompts, those that begin like a new one."""

import bisect
import hashlib
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Generic, Protocol, TypeVar

import numpy
from torch import Tensor

from kvoffload.prefix.transcript import Mark

_SCOPE_BYTES = 16
_TOKEN_BYTES = 2
# Prompts that cannot go back to where they part from the new one are passed over, but only this many.
_MOST_CANDIDATES = 64
NEAR_TOKENS = 64
"""A prompt is replaced by one that extends it and can go back to within this many tokens of its end."""

Starts = list[tuple[int, int]]
"""The ranges of lengths that a prompt can go back to, each with both its ends."""


def key_of(scope: str, marks: Tensor) -> bytes:
    """A digest of `scope`, and then 16 bits for each token of one row.

    Keys only choose a candidate, whose whole marks are compared later, so a collision costs no correctness.
    """
    row = marks.numpy().astype(numpy.uint64, copy=False)
    mixed = (row[:, Mark.CONTENT] * 4 + row[:, Mark.ROLE] + (row[:, Mark.POSITION] << 32)) * 0x9E3779B97F4A7C15
    return _digest(scope) + (mixed >> 48).astype("<u2").tobytes()


def rescoped(key: bytes, scope: str) -> bytes:
    return _digest(scope) + key[_SCOPE_BYTES:]


def latest_start(starts: Starts, length: int) -> int:
    return max((min(latest, length) for earliest, latest in starts if earliest <= length), default=0)


def num_tokens(key: bytes) -> int:
    return (len(key) - _SCOPE_BYTES) // _TOKEN_BYTES


def common_tokens(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    differs = numpy.frombuffer(first, numpy.uint8, size) != numpy.frombuffer(second, numpy.uint8, size)
    return max(0, ((int(differs.argmax()) if differs.any() else size) - _SCOPE_BYTES) // _TOKEN_BYTES)


class Keyed(Protocol):
    @property
    def key(self) -> bytes: ...
    @property
    def starts(self) -> Starts: ...


Item = TypeVar("Item", bound=Keyed)


class Index(Generic[Item]):
    """Items in the order of their keys, in which those with the most in common with any key are its neighbours."""

    def __init__(self) -> None:
        self._items: list[Item] = []

    def __len__(self) -> int:
        return len(self._items)

    def add(self, item: Item) -> None:
        bisect.insort_left(self._items, item, key=_key)  # Of equal keys, the newest is found first.

    def discard(self, item: Item) -> None:
        first = bisect.bisect_left(self._items, item.key, key=_key)
        last = bisect.bisect_right(self._items, item.key, key=_key)
        self._items[first:last] = [other for other in self._items[first:last] if other is not item]

    def nearest(self, key: bytes) -> Iterator[tuple[int, Item]]:
        """Each item that begins like `key`, with the number of tokens in common: the most first."""
        items = self._items
        after = bisect.bisect_left(items, key, key=_key)
        before = after - 1
        while True:
            left, right = (common_tokens(items[at].key, key) if 0 <= at < len(items) else 0 for at in (before, after))
            if not (left or right):
                return
            yield (left, items[before]) if left > right else (right, items[after])
            before, after = (before - 1, after) if left > right else (before, after + 1)

    def best(self, key: bytes, cut: Callable[[int], int]) -> tuple[int, Item | None]:
        """The most tokens of `key` that an item can supply, and the item. `cut` lowers a length to one allowed."""
        most, found = 0, None
        for common, item in islice(self.nearest(key), _MOST_CANDIDATES):
            if (common := cut(common)) <= most:
                break
            if (usable := latest_start(item.starts, common)) > most:
                most, found = usable, item
        return most, found

    def most_in_common(self, key: bytes) -> int:
        return next((common for common, _ in self.nearest(key)), 0)

    def covering(self, key: bytes, starts: Starts) -> Item | None:
        """An item that can supply all that one with this key and these starts could."""
        for common, item in islice(self.nearest(key), _MOST_CANDIDATES):
            if common < num_tokens(key):
                break
            if all(any(low <= earliest and latest <= high for low, high in item.starts) for earliest, latest in starts):
                return item
        return None

    def replaced_by(self, new: Keyed) -> list[Item]:
        return [
            item
            for common, item in islice(self.nearest(new.key), _MOST_CANDIDATES)
            if common == num_tokens(item.key) and latest_start(new.starts, common) >= common - NEAR_TOKENS
        ]

    def num_tokens(self) -> int:
        """Of all items, with each shared prefix once."""
        keys = [item.key for item in self._items]
        return sum(map(num_tokens, keys)) - sum(map(common_tokens, keys, keys[1:]))


def _digest(scope: str) -> bytes:
    return hashlib.sha256(scope.encode()).digest()[:_SCOPE_BYTES]


def _key(item: Keyed) -> bytes:
    return item.key
