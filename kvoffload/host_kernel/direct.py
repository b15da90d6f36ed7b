"""The tile routine for few queries on a KV head, which is bound by memory: it reads the records where they lie.

The lanes of a vector are neighbouring columns of a key or a value, widened to float32 at each use.
"""

from typing import Any

from kvoffload.host_kernel import vectors as v
from kvoffload.host_kernel.codegen import LANES, inlined
from kvoffload.host_kernel.job import BLOCK_QUERIES, ELEMENT_BYTES, FLOAT32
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
    records_at,
    weigh,
)


@inlined
def count_advances(job: Any, num_slots: int) -> int:
    """How often `attend_tile` moves the lookahead for every `STEP` tokens."""
    value_vectors = ceil_div(job.value_width, LANES)
    per_token = value_vectors // STEP + value_vectors % STEP
    return num_slots // BLOCK_QUERIES * (job.key_width // LANES + STEP * per_token)


@inlined
def _score(element: int, job: Any, tile: Tile, block: Block, scores: int, ahead: Lookahead) -> Lookahead:
    """Write the dot product of each key with each query."""
    queries = v.spaced(block.queries, job.query_bytes, BLOCK_QUERIES)
    rest = job.key_width % LANES
    whole = job.key_width - rest
    scale = v.fill(job.scale, 1)
    for token in range(0, tile.num_tokens, STEP):
        keys = records_at(tile, token)
        products = v.fill(0.0, LANES)
        for column in range(0, whole, LANES):
            ahead = advance(element, ahead)
            loaded = v.load(element, keys, column, LANES)
            products = v.add_outer(FLOAT32, products, loaded, v.load(FLOAT32, queries, column, LANES))
        if rest:
            loaded = v.load(element, keys, whole, rest)
            products = v.add_outer(FLOAT32, products, loaded, v.load(FLOAT32, queries, whole, LANES))
        v.store((scores + token * TOKEN_SCORE_BYTES,), v.sum_each(products) * scale)
    return ahead


@inlined
def _add_columns(
    element: int,
    tile: Tile,
    tokens: int,
    scores: int,
    sums: Any,
    column: int,
    count: int,
    num_lanes: int,
    ahead: Lookahead,
) -> Lookahead:
    """Decay `count` vectors of each query's sum, and add the weighted values of the set bits of `tokens`.

    `tile` starts at the first value. It is summed apart, which limits rounding.
    """
    size = ELEMENT_BYTES[element]
    values, weights = tile.first + column * size, v.spaced(scores, 4, BLOCK_QUERIES)
    targets = v.grid(sums, 4 * column, VECTOR_BYTES, count)
    added = v.zeros_like(targets)
    while tokens:
        token = v.lowest_bit(tokens)
        tokens &= tokens - 1
        ahead = advance(element, ahead)
        loaded = v.load(element, v.spaced(values + token * tile.stride, LANES * size, count), 0, num_lanes)
        added = v.add_outer(FLOAT32, added, v.broadcast(weights, token * TOKEN_SCORE_BYTES), loaded)
    decays = v.broadcast(v.grid(weights, DECAYS_OFFSET, 0, count), 0)
    v.store(targets, v.multiply_add(v.load(FLOAT32, targets, 0, LANES), decays, added))
    return ahead


@inlined
def attend_tile(
    element: int, job: Any, tile: Tile, first_block: Block, num_slots: int, scores: int, ahead: Lookahead
) -> Lookahead:
    """Fold a tile into the state of `num_slots` queries. `scores` is the address of the thread's workspace."""
    values = Tile(tile.first + job.value_offset * ELEMENT_BYTES[element], tile.num_tokens, tile.stride, 0)
    for index in range(num_slots // BLOCK_QUERIES):
        block = next_block(job, first_block, index)
        ahead = _score(element, job, tile, block, scores, ahead)
        shared = weigh(element, FLOAT32, job, tile, block, scores)
        # The value's width is covered with full register blocks, then whole vectors, then a part of one.
        sums = v.spaced(block.sums, job.sum_bytes, BLOCK_QUERIES)
        column, width = 0, job.value_width
        while column + STEP * LANES <= width:
            ahead = _add_columns(element, values, shared, scores, sums, column, STEP, LANES, ahead)
            column += STEP * LANES
        while column + LANES <= width:
            ahead = _add_columns(element, values, shared, scores, sums, column, 1, LANES, ahead)
            column += LANES
        if column < width:
            ahead = _add_columns(element, values, shared, scores, sums, column, 1, width - column, ahead)
        add_unshared(element, job, tile, block, scores, shared)
    return ahead
