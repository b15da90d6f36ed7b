"""How a cache divides its memory, in plain integers. The store follows it and the planner predicts from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

NUM_SLOTS = 4
# Copies reach link speed from a few MB up.
BLOCK_BYTES = 4 << 20
# Large enough that launches are a small part of a run's time, small enough that a last slab wastes little.
SLAB_BYTES = 32 << 20
# A step of up to this many tokens is decoding, or the verification of a draft; a longer one is prefill.
FEW_TOKENS = 16
UNLIMITED = 1 << 62
_BLOCKS_PER_SHARE = 4
_SLOT_ALIGNMENT = 16


def slot_bytes(limit: int, token_bytes: int) -> int:
    """The size of one staging slot: the ring takes at most a quarter of the limit, if a token fits in that."""
    wanted = min(limit // (4 * NUM_SLOTS), SLAB_BYTES) // _SLOT_ALIGNMENT
    return max(wanted, math.ceil(token_bytes / _SLOT_ALIGNMENT)) * _SLOT_ALIGNMENT


def fair_share(usable: int, needs: Sequence[int], *, spills: bool) -> int:
    """The most bytes that any one layer may hold. Layers that need less leave the rest to the others.

    Equal shares spread the offloaded KV over all layers, which keeps the link busy throughout a step.
    """
    # One layer at a time holds a block twice: the one that is leaving and its successor.
    parts = len(needs) * _BLOCKS_PER_SHARE + spills
    for need in sorted(needs)[:-1]:
        if need * parts >= usable * _BLOCKS_PER_SHARE:
            break
        usable -= need
        parts -= _BLOCKS_PER_SHARE
    return usable * _BLOCKS_PER_SHARE // parts


def block_tokens(share: int, token_bytes: int) -> int:
    return max(1, min(BLOCK_BYTES, share // _BLOCKS_PER_SHARE) // token_bytes)


def window_bytes(window: int, token_bytes: int) -> int:
    """The share with which a sliding layer never spills."""
    resident = with_spare(window + FEW_TOKENS) * token_bytes
    return resident + max(min(BLOCK_BYTES, resident // (_BLOCKS_PER_SHARE - 1)), token_bytes)


def with_spare(tokens: int) -> int:
    """A capacity for `tokens` that makes regrowing rare. Attention reads the KV far more often than that."""
    return tokens + max(tokens // 8, min(tokens, 64), 8)


class Room(NamedTuple):
    """What one layer may still allocate on its device, in tokens."""

    resident: int
    """For KV that stays. Negative when the layer holds more than it may."""
    momentary: int
    """While a buffer is copied to a larger one."""
    block: int
    """For new tokens on their way to the next tier; 0 if there is none."""

    def regrown(self, capacity: int, needed: int, wanted: int) -> int | None:
        """The capacity of a buffer that replaces one of `capacity`, or `None` if `needed` would not fit."""
        possible = min(self._up_to(wanted, self.resident + capacity), self.momentary)
        return possible if possible >= needed else None

    def next_tail(self, wanted: int) -> int | None:
        """The capacity of a further resident buffer, or `None` if there is only room for a block."""
        return self._up_to(wanted, self.resident) if self.resident >= max(1, self.block) else None

    def _up_to(self, wanted: int, most: int) -> int:
        # Less than a block would be too small for a buffer of its own, so it is not left over.
        return wanted if wanted + self.block <= most else most


def slab_bytes(needed: int, token_bytes: int, previous: int, room: int) -> int:
    """The size of the next host or disk slab: a power of two, which torch would round a pinned one up to."""
    wanted = power_of_two_above(max(min(max(needed, 2 * previous), SLAB_BYTES), token_bytes))
    return min(wanted, power_of_two_above(room + 1) // 2) if room > 0 else 0


def power_of_two_above(size: int) -> int:
    return 1 << (size - 1).bit_length()


def smallest_limit(num_layers: int, token_bytes: int) -> int:
    """A limit that has room for staging and for a block of one token in every layer."""
    blocks = (num_layers + 1) * token_bytes
    return max(blocks + NUM_SLOTS * slot_bytes(0, token_bytes), math.ceil(blocks * 4 / 3))


def pinned_bytes(offloaded: int, num_layers: int) -> int:
    """What must be pinned for `offloaded` bytes at worst, when every layer has just begun a slab."""
    return offloaded + min(offloaded, num_layers * SLAB_BYTES)
