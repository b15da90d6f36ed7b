"""What the `packed` and `paired` routines share. They take the queries a *panel* of two blocks at a time.

Their products run on 32-bit *words* of one `operand` type: a float32, or a pair of bfloat16 that one instruction
multiplies and adds. A pair holds neighbouring columns of a key or query, but neighbouring tokens of a value or weight.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from kvoffload.host_kernel import vectors as v
from kvoffload.host_kernel import words as w
from kvoffload.host_kernel.codegen import LANES, inlined, only_for_bfloat16
from kvoffload.host_kernel.job import BLOCK_QUERIES, ELEMENT_BYTES, FLOAT32, PANEL_QUERIES, SCORES_BYTES
from kvoffload.host_kernel.tile import (
    DECAYS_OFFSET,
    STEP,
    TOKEN_SCORE_BYTES,
    VECTOR_BYTES,
    Block,
    Tile,
    add_unshared,
    bits_below,
    next_block,
    read,
    weigh,
)

# A product keeps `LANES` accumulators: `ROWS` queries by a *strip* of two vectors.
ROWS = LANES // 2
ROW_BLOCKS = ROWS // BLOCK_QUERIES
STRIP = 2 * LANES
RUN_WORDS = 4
"""A panel's queries are laid out `[run, query, word of the run]`."""
RUN_BYTES = 4 * RUN_WORDS
WEIGHTS_BYTES = 4 * SCORES_BYTES
"""The start of the workspace: each block's scores, then each block's weights as pairs."""
# The most that a lane's weights in one tile may add up to without a new top score. So a token that towers over the
# others still gets the weight 1, which bfloat16 holds exactly.
_STEADY_WEIGHT = 4.0
_EVEN_BITS = 0x5555_5555_5555_5555


class Weights(NamedTuple):
    """A panel's weights for one tile, as words `[block, word of tokens, query]`."""

    address: int
    starts: int
    """The bits of the tokens that start a word which every query sees whole."""
    shared: int
    """The bits of all the tokens in those words."""


@inlined
def per_word(operand: int) -> int:
    return 4 // ELEMENT_BYTES[operand]


@inlined
def sees_any(panel: Block) -> bool:
    visible, seen = carray(v.as_pointer(panel.visible), PANEL_QUERIES, np.int64), 0
    for query in range(PANEL_QUERIES):
        seen |= visible[query]
    return seen != 0


@only_for_bfloat16
def _weigh_steadily(element: int, operand: int, job: Any, tile: Tile, panel: Block, scores: int, failure: int) -> int:
    """The usual step, in one pass: every query sees every token, and no score is much above its query's top so far.

    Returns the bits of the tile's tokens; or, where the step is not such a one, `failure` with the state unchanged.
    """
    tokens, visible = bits_below(tile.num_tokens), carray(v.as_pointer(panel.visible), PANEL_QUERIES, np.int64)
    for query in range(PANEL_QUERIES):
        tokens &= visible[query]
    if job.softcap or tile.importance or tile.num_tokens % (2 * STEP) or tokens != bits_below(tile.num_tokens):
        return failure
    log2_e, other = v.fill(1 / math.log(2), 2), next_block(job, panel, 1)
    first_shift = v.fill(0.0, 2) - v.load(FLOAT32, (panel.softmax, panel.softmax), 0, LANES) * log2_e
    second_shift = v.fill(0.0, 2) - v.load(FLOAT32, (other.softmax, other.softmax), 0, LANES) * log2_e
    first_total = second_total = v.fill(0.0, 2)
    for offset in range(0, tile.num_tokens * TOKEN_SCORE_BYTES, 2 * VECTOR_BYTES):
        both, pairs = v.spaced(scores + offset, VECTOR_BYTES, 2), scores + 2 * SCORES_BYTES + offset // 2
        first = w.power_of_two(v.multiply_add(v.load(FLOAT32, both, 0, LANES), log2_e, first_shift))
        second = w.power_of_two(v.multiply_add(v.load(FLOAT32, both, SCORES_BYTES // 4, LANES), log2_e, second_shift))
        first_total, second_total = first_total + first, second_total + second
        v.store((pairs,), w.pair_tokens(first))
        v.store((pairs + SCORES_BYTES,), w.pair_tokens(second))
    if w.any_above(first_total, _STEADY_WEIGHT) or w.any_above(second_total, _STEADY_WEIGHT):
        return failure
    v.store((panel.softmax + VECTOR_BYTES,), read(panel.softmax + VECTOR_BYTES) + w.add_both(first_total))
    v.store((other.softmax + VECTOR_BYTES,), read(other.softmax + VECTOR_BYTES) + w.add_both(second_total))
    v.store(v.spaced(scores + DECAYS_OFFSET, SCORES_BYTES, 2), v.fill(1.0, 2))
    return tokens


@inlined
def weigh_panel(element: int, operand: int, job: Any, tile: Tile, panel: Block, scores: int) -> Weights:
    """Take both blocks through one step of the softmax."""
    tokens = _weigh_steadily(element, operand, job, tile, panel, scores, np.int64(0))
    if tokens != 0:
        return Weights(scores + 2 * SCORES_BYTES, tokens & _EVEN_BITS, tokens)
    shared = -1
    for half in range(2):
        shared &= weigh(element, operand, job, tile, next_block(job, panel, half), scores + half * SCORES_BYTES)
    if operand == FLOAT32:
        return Weights(scores, shared, shared)
    pairs, starts = scores + 2 * SCORES_BYTES, shared & (shared >> 1) & _EVEN_BITS
    for offset in range(0, tile.num_tokens * TOKEN_SCORE_BYTES, 2 * VECTOR_BYTES):
        for block in range(0, 2 * SCORES_BYTES, SCORES_BYTES):
            both = v.load(FLOAT32, v.spaced(scores + block + offset, VECTOR_BYTES, 2), 0, LANES)
            v.store((pairs + block + offset // 2,), w.pair_tokens(both))
    return Weights(pairs, starts, starts | starts << 1)


@inlined
def row_addresses(address: int) -> Any:
    """Where `ROWS` queries have their first score, weight or decay, given the address of the first block's."""
    return v.grid(v.spaced(address, SCORES_BYTES, ROW_BLOCKS), 0, 4, BLOCK_QUERIES)


@inlined
def add_strip(job: Any, sums: int, scores: int, added: Any) -> None:
    """Decay the strip at address `sums` for `ROWS` queries, whose scores are at `scores`, and add to it."""
    targets = v.grid(v.spaced(sums, job.sum_bytes, ROWS), 0, VECTOR_BYTES, 2)
    decays = v.broadcast(v.grid(row_addresses(scores), 0, 0, 2), DECAYS_OFFSET)
    v.store(targets, v.multiply_add(v.load(FLOAT32, targets, 0, LANES), decays, added))


@inlined
def add_rest(element: int, job: Any, tile: Tile, panel: Block, scores: int, weights: Weights) -> None:
    """Add the values that are not in `weights.shared`."""
    for half in range(2):
        add_unshared(element, job, tile, next_block(job, panel, half), scores + half * SCORES_BYTES, weights.shared)
