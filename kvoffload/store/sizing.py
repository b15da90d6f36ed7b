"""How large buffers are made, and when small ones merge, in plain integers."""

from collections.abc import Sequence
from typing import NamedTuple

from device_maps.placement import HOST_SPARE_PARTS

# Large enough that launches are a small part of a run's time.
SLAB_BYTES = 32 << 20
_MOST_NEIGHBOURS = 8
_SHORTEST_BLOCK_PARTS = 4


class Room(NamedTuple):
    """What one layer may still allocate on its device, in tokens."""

    resident: int
    """For KV that stays. Negative when the layer holds more than it may."""
    momentary: int
    """While a buffer is copied to a larger one."""
    block: int
    """For new tokens on their way to the next tier; 0 if there is none."""
    share: int
    """The bytes that the layer may hold in all."""

    def regrown(self, capacity: int, needed: int, wanted: int) -> int | None:
        """The capacity of a buffer that replaces some of `capacity` in all, or `None` if `needed` would not fit."""
        possible = min(self._up_to(wanted, self.resident + capacity), self.momentary)
        return possible if possible >= needed else None

    def next_tail(self, wanted: int) -> int | None:
        """The capacity of a further resident buffer, or `None` if there is only room for a block."""
        return self._up_to(wanted, self.resident) if self.resident > 0 else None

    def _up_to(self, wanted: int, most: int) -> int:
        # Less than a block would be too small for a buffer of its own, so it is not left over.
        return wanted if wanted + self.block <= most else most


def least_block(block: int, to_come: int) -> int:
    """How short a block may be where a share has shrunk, since the alternative is to move a whole buffer on."""
    short = -(-block // _SHORTEST_BLOCK_PARTS)
    return min(short, to_come) if to_come > 0 else short


def slab_tokens(needed: int, offloaded: int, certain: int, possible: int, token_bytes: int) -> int:
    """The capacity of a layer's next slab on the host or the disk.

    The layer has `needed` tokens to write and has written `offloaded`. It is expected to write `certain` more, and
    will not write more than `possible`.
    """
    wanted = min(max(certain, offloaded // HOST_SPARE_PARTS), possible)
    return max(1, min(max(needed, wanted), SLAB_BYTES // token_bytes))


def num_to_merge(sizes: Sequence[int]) -> int:
    """How many of the last of some neighbouring segments should become one, if any.

    A segment is left alone while it is larger than all behind it, so a token is copied only a few times.
    """
    if len(sizes) < _MOST_NEIGHBOURS:
        return 0
    first = next((index for index, size in enumerate(sizes) if size <= sum(sizes[index + 1 :])), len(sizes) - 2)
    return len(sizes) - first


def spare_after_forks(inherited: Sequence[int]) -> int:
    """Spare tokens for a tail behind shared segments of these sizes, which cannot be regrown.

    Along a chain of forks the tails double, while each of many forks of one document takes little.
    """
    return min(max(sum(inherited[1:]), 32), 1024, sum(inherited) // 2)
