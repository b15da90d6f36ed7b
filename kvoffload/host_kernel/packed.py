"""The tile routine for many queries on a KV head, which is bound by arithmetic: it is shaped like a matrix product.

The tile is first packed into the thread's workspace, as 32-bit *words* of one `operand` type: a float32, or a pair of
bfloat16 that one instruction multiplies and adds. So a record is converted once, however many queries read it, and
the products run on dense memory. A pair holds neighbouring columns of a key or query, but neighbouring tokens of a
value or weight. The queries are taken a *panel* of two blocks at a time.
"""

from typing import Any

import numpy as np
from numba import carray

from kvoffload.host_kernel import vectors as v
from kvoffload.host_kernel import words as w
from kvoffload.host_kernel.codegen import LANES, inlined
from kvoffload.host_kernel.job import (
    BFLOAT16,
    BLOCK_QUERIES,
    ELEMENT_BYTES,
    FLOAT32,
    MAX_TILE_TOKENS,
    PANEL_QUERIES,
    SCORES_BYTES,
)
from kvoffload.host_kernel.tile import (
    DECAYS_OFFSET,
    STEP,
    TOKEN_SCORE_BYTES,
    VECTOR_BYTES,
    Block,
    Lookahead,
    Tile,
    add_unshared,
    advance,
    ceil_div,
    next_block,
    store_scores,
    weigh,
)

# Both products keep `LANES` accumulators: this many tokens by two blocks, or this many queries by two vectors.
_HALF = LANES // 2
_BLOCKS_AT_ONCE = _HALF // BLOCK_QUERIES
_STRIP_COLUMNS = 2 * LANES
"""Packed values lie in strips of this many columns: `[strip, token or pair of tokens, column]`."""
_EVEN_BITS = 0x5555_5555_5555_5555


@inlined
def _per_word(operand: int) -> int:
    return 4 // ELEMENT_BYTES[operand]


@inlined
def count_advances(operand: int, job: Any, num_slots: int) -> int:
    """How often `attend_tile` moves the lookahead for every `STEP` tokens."""
    for_keys = ceil_div(job.key_width, STEP * _per_word(operand)) * STEP // _HALF
    for_values = ceil_div(job.value_width, _STRIP_COLUMNS) * (PANEL_QUERIES // _HALF) * STEP // _per_word(operand)
    return num_slots // PANEL_QUERIES * (for_keys + for_values)


@inlined
def pack_query(operand: int, job: Any, row: int, block: int, query: int) -> None:
    """Spread the float32 at address `row` over the vectors at address `block`, as the block's `query`th query."""
    num_steps = ceil_div(job.key_width, STEP * _per_word(operand))
    source = carray(v.as_pointer(row), (num_steps, STEP * _per_word(operand)), np.uint32)
    target = carray(v.as_pointer(block), (num_steps, BLOCK_QUERIES, STEP), np.uint32)
    for step in range(num_steps):
        for word in range(STEP):
            if operand == BFLOAT16:
                target[step, query, word] = source[step, 2 * word] >> 16 | source[step, 2 * word + 1]
            else:
                target[step, query, word] = source[step, word]


@inlined
def _pack_keys(element: int, operand: int, job: Any, tile: Tile, keys: Tile) -> None:
    """Write each key as whole vectors of words, padded with zeros."""
    columns, width = LANES * _per_word(operand), job.key_width
    whole, size = width - width % columns, ELEMENT_BYTES[operand]
    for token in range(tile.num_tokens):
        source, target = (tile.first + token * tile.stride,), keys.first + token * keys.stride
        for column in range(0, whole, columns):
            v.store((target + size * column,), w.load(element, operand, source, column, columns))
        if whole < width:
            v.store((target + size * whole,), w.load(element, operand, source, whole, width - whole))


@inlined
def _pack_strip(element: int, operand: int, tile: Tile, column: int, num_columns: int, strip: int) -> None:
    last = tile.first + (tile.num_tokens - 1) * tile.stride
    for row in range(ceil_div(tile.num_tokens, _per_word(operand))):
        first = tile.first + row * _per_word(operand) * tile.stride
        targets = v.spaced(strip + row * 2 * VECTOR_BYTES, VECTOR_BYTES, 2)
        if operand == BFLOAT16:
            pair = v.capped(v.spaced(first, tile.stride, 2), last)
            v.store(targets, w.interleave(w.load(element, operand, pair, column, num_columns)))
        else:
            v.store((targets[0],), v.load(element, (first,), column, num_columns))
            v.store((targets[1],), v.load(element, (first,), column + LANES, num_columns - LANES))


@inlined
def _strip_at(operand: int, values: int, column: int) -> int:
    return values + column * MAX_TILE_TOKENS * ELEMENT_BYTES[operand]


@inlined
def _pack_values(element: int, operand: int, job: Any, tile: Tile, values: int) -> None:
    for column in range(0, job.value_width, _STRIP_COLUMNS):
        source, strip, rest = job.value_offset + column, _strip_at(operand, values, column), job.value_width - column
        if rest >= _STRIP_COLUMNS:
            _pack_strip(element, operand, tile, source, _STRIP_COLUMNS, strip)
        else:
            _pack_strip(element, operand, tile, source, rest, strip)


@inlined
def _score(
    element: int, operand: int, job: Any, tile: Tile, keys: Tile, panel: Block, scores: int, ahead: Lookahead
) -> Lookahead:
    """Write a panel's scores. A vector of queries holds `STEP` words of each of a block's queries."""
    queries = v.spaced(panel.queries, BLOCK_QUERIES * job.query_bytes, 2)
    num_steps, scale = ceil_div(job.key_width, STEP * _per_word(operand)), v.fill(job.scale, 1)
    last = keys.first + (tile.num_tokens - 1) * keys.stride
    for token in range(0, tile.num_tokens, _HALF):
        rows = v.capped(v.spaced(keys.first + token * keys.stride, keys.stride, _HALF), last)
        products = v.fill(0.0, LANES)
        for step in range(num_steps):
            ahead = advance(element, ahead)
            loaded = v.load(FLOAT32, queries, step * LANES, LANES)
            products = v.add_outer(operand, products, w.repeat(rows, 4 * STEP * step), loaded)
        store_scores(element, job, tile, token, w.sum_runs(products, 0, 0) * scale, scores)
        store_scores(element, job, tile, token, w.sum_runs(products, 0, 1) * scale, scores + SCORES_BYTES)
        store_scores(element, job, tile, token + STEP, w.sum_runs(products, STEP, 0) * scale, scores)
        store_scores(element, job, tile, token + STEP, w.sum_runs(products, STEP, 1) * scale, scores + SCORES_BYTES)
    return ahead


@inlined
def _add_values(
    element: int,
    operand: int,
    job: Any,
    tokens: int,
    weights: Any,
    decays: Any,
    values: int,
    sums: Any,
    ahead: Lookahead,
) -> Lookahead:
    """Decay the sums of `_HALF` queries, and add the words of values that start at the set bits of `tokens`."""
    size = ELEMENT_BYTES[operand]
    for column in range(0, job.value_width, _STRIP_COLUMNS):
        strip = v.spaced(_strip_at(operand, values, column), VECTOR_BYTES, 2)
        added, remaining = v.fill(0.0, LANES), tokens
        while remaining:
            token = v.lowest_bit(remaining)
            remaining &= remaining - 1
            ahead = advance(element, ahead)
            loaded = v.load(FLOAT32, strip, token * (_STRIP_COLUMNS * size // 4), LANES)
            added = v.add_outer(operand, added, v.broadcast(weights, token * BLOCK_QUERIES * size), loaded)
        targets = v.grid(sums, 4 * column, VECTOR_BYTES, 2)
        decay = v.broadcast(v.grid(decays, 0, 0, 2), 0)
        v.store(targets, v.multiply_add(v.load(FLOAT32, targets, 0, LANES), decay, added))
    return ahead


@inlined
def attend_tile(
    element: int, operand: int, job: Any, tile: Tile, first_block: Block, num_slots: int, scores: int, ahead: Lookahead
) -> Lookahead:
    """Fold a tile into the state of `num_slots` queries. `scores` is the address of the thread's workspace."""
    pairs = scores + 2 * SCORES_BYTES
    key_bytes = ceil_div(job.key_width, LANES * _per_word(operand)) * VECTOR_BYTES
    keys = Tile(pairs + 2 * SCORES_BYTES, tile.num_tokens, key_bytes, 0)
    values = keys.first + MAX_TILE_TOKENS * keys.stride
    if element == operand and num_slots == PANEL_QUERIES and job.key_width % (STEP * _per_word(operand)) == 0:
        keys = tile  # They are words already, and are read once.
    else:
        _pack_keys(element, operand, job, tile, keys)
    _pack_values(element, operand, job, tile, values)

    for index in range(0, num_slots // BLOCK_QUERIES, 2):
        panel = next_block(job, first_block, index)
        ahead = _score(element, operand, job, tile, keys, panel, scores, ahead)
        shared = -1
        for half in range(2):
            shared &= weigh(element, job, tile, next_block(job, panel, half), scores + half * SCORES_BYTES)
        weights, starts = scores, shared
        if operand == BFLOAT16:
            weights, starts = pairs, shared & (shared >> 1) & _EVEN_BITS
            shared = starts | starts << 1
            for half in range(2):
                for offset in range(0, tile.num_tokens * TOKEN_SCORE_BYTES, 2 * VECTOR_BYTES):
                    both = v.load(FLOAT32, v.spaced(scores + half * SCORES_BYTES + offset, VECTOR_BYTES, 2), 0, LANES)
                    v.store((pairs + half * SCORES_BYTES + offset // 2,), w.pair_tokens(both))
        for half in range(PANEL_QUERIES // _HALF):
            offsets = v.grid(v.spaced(half * SCORES_BYTES, SCORES_BYTES, _BLOCKS_AT_ONCE), 0, 4, BLOCK_QUERIES)
            factors, decays = v.grid(offsets, weights, 0, 1), v.grid(offsets, scores + DECAYS_OFFSET, 0, 1)
            sums = v.spaced(panel.sums + half * _HALF * job.sum_bytes, job.sum_bytes, _HALF)
            ahead = _add_values(element, operand, job, starts, factors, decays, values, sums, ahead)
        for half in range(2):
            add_unshared(element, job, tile, next_block(job, panel, half), scores + half * SCORES_BYTES, shared)
    return ahead
