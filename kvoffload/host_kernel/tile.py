"""The inner loops: one step of the online softmax, for one KV head's tile and a block of queries.

A tile's scores are laid out `[token, query]`, so one vector holds `STEP` tokens for the whole block and the
softmax needs almost no work across lanes.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import carray

from kvoffload.host_kernel import vectors as v
from kvoffload.host_kernel.codegen import LANES, inlined
from kvoffload.host_kernel.functions import exp, maximum, tanh
from kvoffload.host_kernel.job import BLOCK_QUERIES, ELEMENT_BYTES, FLOAT32, INT8, LINE_FLOATS, TILE_TOKENS

STEP = LANES // BLOCK_QUERIES
"""Vectors of KV that an inner loop loads at a time: of different tokens for keys, of columns for values."""
VECTOR_BYTES = 4 * LANES
TOKEN_SCORE_BYTES = 4 * BLOCK_QUERIES
SCORES_BYTES = TILE_TOKENS * TOKEN_SCORE_BYTES + 4 * LINE_FLOATS
"""A tile's scores, and after them the vector of factors by which earlier weights shrink."""
# Each line is prefetched twice, at least this far apart. A CPU may drop prefetches when it is busy, and asking
# again streams faster, if the first answer is still in L1. Tuned on AMD EPYC Zen 5, 2 cores.
LEAD_BYTES = 4096


class Tile(NamedTuple):
    """Up to `TILE_TOKENS` records of one KV head."""

    first: int
    num_tokens: int
    stride: int
    key_width: int
    value_width: int
    scales_offset: int
    """Where an int8 record keeps its two scales."""


class Block(NamedTuple):
    """The addresses of the softmax state of `BLOCK_QUERIES` queries on one KV head."""

    queries: int
    sums: int
    """The weighted sums of values."""
    stride: int
    """The bytes from one query, or one sum, to the next."""
    peak: int
    """A vector that holds each query's top score so far, `STEP` times over."""
    total: int
    """A vector that holds each query's total weight, in `STEP` parts."""
    visible: int
    """For each query, an int64 with a bit for each token of the tile that it sees."""


class Lookahead(NamedTuple):
    """A cursor that prefetches the next tile in memory order while this one is read head by head.

    The hardware's prefetchers cannot follow reads that hop a whole token at a time, and the memory system
    is fastest on a steady sequential stream. So each pass of an inner loop moves the cursor a little.
    """

    address: int
    run_end: int
    """The end of the current token's records for this task."""
    run_bytes: int
    stride: int
    step: int
    lead: int
    """Whole tokens, in bytes."""


@inlined
def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


@inlined
def _advance(element: int, ahead: Lookahead) -> Lookahead:
    address, run_end, run_bytes, stride, step, lead = ahead
    for offset in range(0, STEP * LANES * ELEMENT_BYTES[element], 64):
        v.prefetch(address + offset)
        v.prefetch(address + offset + lead)
    address += step
    if address >= run_end:
        address += stride - run_bytes
        run_end += stride
    return Lookahead(address, run_end, run_bytes, stride, step, lead)


@inlined
def count_advances(key_width: int, value_width: int) -> int:
    """How often `attend_tile` moves the lookahead for every `STEP` tokens."""
    value_vectors = ceil_div(value_width, LANES)
    per_token = value_vectors // STEP + value_vectors % STEP
    return key_width // LANES + STEP * per_token


@inlined
def _read(address: int) -> Any:
    return v.load(FLOAT32, (address,), 0, LANES)


@inlined
def _tokens(tile: Tile, token: int) -> Any:
    """The addresses of `STEP` records. A short tile repeats its last one."""
    last = tile.first + (tile.num_tokens - 1) * tile.stride
    return v.capped(v.spaced(tile.first + token * tile.stride, tile.stride, STEP), last)


@inlined
def _score(element: int, tile: Tile, block: Block, scores: int, ahead: Lookahead) -> Lookahead:
    """Write the dot product of each key with each query."""
    queries = v.spaced(block.queries, block.stride, BLOCK_QUERIES)
    rest = tile.key_width % LANES
    whole = tile.key_width - rest
    for token in range(0, tile.num_tokens, STEP):
        keys = _tokens(tile, token)
        products = v.fill(0.0, LANES)
        for column in range(0, whole, LANES):
            ahead = _advance(element, ahead)
            loaded = v.load(element, keys, column, LANES)
            products = v.add_outer(products, loaded, v.load(FLOAT32, queries, column, LANES))
        if rest:
            loaded = v.load(element, keys, whole, rest)
            products = v.add_outer(products, loaded, v.load(FLOAT32, queries, whole, rest))
        dots = v.sum_each(products)
        if element == INT8:
            dots = dots * v.join_blocks(v.broadcast(keys, tile.scales_offset))
        v.store((scores + token * TOKEN_SCORE_BYTES,), dots)
    return ahead


@inlined
def _hide(tile: Tile, block: Block, scores: int) -> int:
    """Set the scores of hidden tokens to -inf. Returns the bits of the tokens that every query sees."""
    visible = carray(v.as_pointer(block.visible), BLOCK_QUERIES, np.int64)
    table = carray(v.as_pointer(scores), (TILE_TOKENS, BLOCK_QUERIES), np.float32)
    common = scored = (1 << ceil_div(tile.num_tokens, STEP) * STEP) - 1
    for query in range(BLOCK_QUERIES):
        common &= visible[query]
        hidden = scored ^ visible[query]
        while hidden:
            table[v.lowest_bit(hidden), query] = -np.inf
            hidden &= hidden - 1
    return common


@inlined
def _weigh(element: int, tile: Tile, block: Block, scores: int) -> Any:
    """Turn scores into weights in place. Returns the factor by which the earlier weights shrink."""
    peak = old_peak = _read(block.peak)
    for token in range(0, tile.num_tokens, STEP):
        peak = maximum(peak, _read(scores + token * TOKEN_SCORE_BYTES))
    for _ in range(STEP - 1):
        peak = maximum(peak, v.rotate_block(peak))
    total = v.fill(0.0, 1)
    for token in range(0, tile.num_tokens, STEP):
        address = scores + token * TOKEN_SCORE_BYTES
        weights = exp(_read(address) - peak)
        total = total + weights
        if element == INT8:
            weights = weights * v.join_blocks(v.broadcast(_tokens(tile, token), tile.scales_offset + 4))
        v.store((address,), weights)
    decay = exp(old_peak - peak)
    v.store((block.peak,), peak)
    v.store((block.total,), v.multiply_add(_read(block.total), decay, total))
    return decay


@inlined
def _add_columns(
    element: int,
    tile: Tile,
    tokens: int,
    weights: Any,
    sums: Any,
    column: int,
    count: int,
    num_lanes: int,
    ahead: Lookahead,
) -> Lookahead:
    """Add `count` vectors of weighted value columns to `sums`, over the set bits of `tokens`.

    `weights` and `sums` hold an address for each query. The tile is summed apart, which limits rounding.
    """
    size = ELEMENT_BYTES[element]
    values = tile.first + (tile.key_width + column) * size
    targets = v.grid(sums, 4 * column, VECTOR_BYTES, count)
    added = v.zeros_like(targets)
    while tokens:
        token = v.lowest_bit(tokens)
        tokens &= tokens - 1
        ahead = _advance(element, ahead)
        loaded = v.load(element, v.spaced(values + token * tile.stride, LANES * size, count), 0, num_lanes)
        added = v.add_outer(added, v.broadcast(weights, token * TOKEN_SCORE_BYTES), loaded)
    v.store(targets, v.load(FLOAT32, targets, 0, LANES) + added)
    return ahead


@inlined
def _add_values(element: int, tile: Tile, tokens: int, weights: Any, sums: Any, ahead: Lookahead) -> Lookahead:
    """Cover the value's width with full register blocks, then whole vectors, then a part of one."""
    column, width = 0, tile.value_width
    while column + STEP * LANES <= width:
        ahead = _add_columns(element, tile, tokens, weights, sums, column, STEP, LANES, ahead)
        column += STEP * LANES
    while column + LANES <= width:
        ahead = _add_columns(element, tile, tokens, weights, sums, column, 1, LANES, ahead)
        column += LANES
    if column < width:
        ahead = _add_columns(element, tile, tokens, weights, sums, column, 1, width - column, ahead)
    return ahead


@inlined
def attend_tile(element: int, tile: Tile, block: Block, softcap: float, scores: int, ahead: Lookahead) -> Lookahead:
    """Fold a tile into a block's state. `scores` is the address of `SCORES_BYTES` of scratch."""
    ahead = _score(element, tile, block, scores, ahead)
    decays = scores + TILE_TOKENS * TOKEN_SCORE_BYTES
    if softcap:
        for address in range(scores, scores + tile.num_tokens * TOKEN_SCORE_BYTES, VECTOR_BYTES):
            v.store((address,), tanh(_read(address) * v.fill(1 / softcap, 1)) * v.fill(softcap, 1))
    common = _hide(tile, block, scores)
    v.store((decays,), _weigh(element, tile, block, scores))

    sums = v.spaced(block.sums, block.stride, BLOCK_QUERIES)
    decay = v.broadcast(v.spaced(decays, 4, BLOCK_QUERIES), 0)
    for column in range(0, tile.value_width, LANES):
        targets = v.grid(sums, 4 * column, 0, 1)
        v.store(targets, v.load(FLOAT32, targets, 0, LANES) * decay)
    weights = v.spaced(scores, 4, BLOCK_QUERIES)
    ahead = _add_values(element, tile, common, weights, sums, ahead)

    # A token that only some queries see is added for each alone, since a zero weight would not hide a NaN.
    visible = carray(v.as_pointer(block.visible), BLOCK_QUERIES, np.int64)
    for query in range(BLOCK_QUERIES):
        own = visible[query] ^ common
        if own:
            _add_values(element, tile, own, (weights[query],), (sums[query],), ahead)
    return ahead
