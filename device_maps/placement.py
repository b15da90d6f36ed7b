"""How a plan divides a cache's memory, in plain integers. The planner predicts from it, and a cache follows it."""

import math
from collections.abc import Sequence

UNLIMITED = 1 << 62
WINDOW_SLACK = 16
"""A sliding layer has room for this many tokens beyond its window, so that a short step is written in place."""
HOST_SPARE_PARTS = 24
"""Host memory runs ahead of the KV in it by at most one part in this many."""
# Copies reach link speed from a few MB up.
_LARGEST_BLOCK = 4 << 20
_BLOCKS_PER_SHARE = 4
_PARTS_LEFT_BY_INDEX = 32
_MOST_STAGING = 128 << 20
_FEWEST_STAGED_TOKENS = 4
_ALIGNMENT = 16


def staging_bytes(limit: int, token_bytes: int) -> int:
    """The memory for KV on its way back from the next tier: a quarter of the limit, if a few tokens fit in that."""
    wanted = min(limit // 4, _MOST_STAGING) // (_FEWEST_STAGED_TOKENS * _ALIGNMENT)
    return max(wanted, math.ceil(token_bytes / _ALIGNMENT)) * _FEWEST_STAGED_TOKENS * _ALIGNMENT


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


def index_share(usable: int, indexes: Sequence[tuple[int, int]], least_for_kv: int) -> int:
    """What each layer's index keys, given as (tokens, token bytes), get before the KV divides the rest."""
    if not indexes:
        return 0
    most = (usable - max(least_for_kv, usable // _PARTS_LEFT_BY_INDEX)) // len(indexes)
    return max(max(min(window_bytes(tokens, size), most), size) for tokens, size in indexes)


def block_bytes(share: int, token_bytes: int) -> int:
    """The part of a layer's share in which new tokens gather before they move to the next tier."""
    return max(token_bytes, min(_LARGEST_BLOCK, share // _BLOCKS_PER_SHARE))


def window_bytes(window: int, token_bytes: int) -> int:
    """The share with which a sliding layer never spills."""
    resident = with_spare(window + WINDOW_SLACK) * token_bytes
    return resident + max(min(_LARGEST_BLOCK, resident // (_BLOCKS_PER_SHARE - 1)), token_bytes)


def with_spare(tokens: int) -> int:
    """A capacity for `tokens` that makes regrowing rare. Attention reads the KV far more often than that."""
    return tokens + max(tokens // 8, min(tokens, 64), 8)


def smallest_limit(num_layers: int, token_bytes: int) -> int:
    """A limit that has room for staging and for a block of one token in every layer."""
    blocks = (num_layers + 1) * token_bytes
    return max(blocks + staging_bytes(0, token_bytes), math.ceil(blocks * 4 / 3))


def host_bytes(offloaded: int) -> int:
    """The most host memory that `offloaded` bytes of KV take."""
    return offloaded + offloaded // HOST_SPARE_PARTS
