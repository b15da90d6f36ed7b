"""What both tile routines share: their arguments, the prefetch cursor, and one step of the online softmax.

A tile's scores are laid out `[token, query]` for each block of queries, so one vector holds `STEP` tokens for the
whole block and the softmax needs almost no work across lanes.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import carray

from kvoffload.host_kernel import vectors as v
from kvoffload.host_kernel.codegen import LANES, inlined
from kvoffload.host_kernel.functions import exp, maximum, tanh
from kvoffload.host_kernel.job import BLOCK_QUERIES, ELEMENT_BYTES, FLOAT32, INT8, MAX_TILE_TOKENS

STEP = LANES // BLOCK_QUERIES
"""Tokens in a vector of scores."""
VECTOR_BYTES = 4 * LANES
TOKEN_SCORE_BYTES = 4 * BLOCK_QUERIES
DECAYS_OFFSET = MAX_TILE_TOKENS * TOKEN_SCORE_BYTES
"""After a block's scores comes the vector of factors by which its earlier weights shrink."""
# Each line is prefetched twice, at least this far apart. A CPU may drop prefetches when it is busy, and asking
# again streams faster, if the first answer is still in L1. Tuned on AMD EPYC Zen 5, 2 cores.
LEAD_BYTES = 4096


class Tile(NamedTuple):
    """Up to `MAX_TILE_TOKENS` records of one KV head."""

    first: int
    num_tokens: int
    stride: int
    importance: int
    """The address of the first token's importance, or 0 if the caller wants none."""


class Block(NamedTuple):
    """The addresses of the softmax state of `BLOCK_QUERIES` queries on one KV head."""

    queries: int
    sums: int
    """The weighted sums of values."""
    softmax: int
    """Three vectors: each query's top score so far, `STEP` times over; its total weight, in `STEP` parts; and its
    baseline, `STEP` times over."""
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
def bits_below(count: int) -> int:
    return -1 if count >= 64 else (1 << max(count, 0)) - 1


@inlined
def advance(element: int, ahead: Lookahead) -> Lookahead:
    address, run_end, run_bytes, stride, step, lead = ahead
    for offset in range(0, STEP * LANES * ELEMENT_BYTES[element], 64):
        v.prefetch(address + offset)
        v.prefetch(address + offset + lead)
    address += step
    if address >= run_end:
        run_end += stride
        address = run_end - run_bytes
    return Lookahead(address, run_end, run_bytes, stride, step, lead)


@inlined
def read(address: int) -> Any:
    return v.load(FLOAT32, (address,), 0, LANES)


@inlined
def next_block(job: Any, block: Block, count: int) -> Block:
    """The block that lies `count` blocks further on."""
    num_slots = count * BLOCK_QUERIES
    return Block(
        block.queries + num_slots * job.query_bytes,
        block.sums + num_slots * job.sum_bytes,
        block.softmax + count * 3 * VECTOR_BYTES,
        block.visible + 8 * num_slots,
    )


@inlined
def records_at(tile: Tile, token: int) -> Any:
    """The addresses of `STEP` records. A short tile repeats its last one."""
    last = tile.first + (tile.num_tokens - 1) * tile.stride
    return v.capped(v.spaced(tile.first + token * tile.stride, tile.stride, STEP), last)


@inlined
def _hide(tile: Tile, block: Block, scores: int) -> int:
    """Set the scores of hidden tokens to -inf. Returns the bits of the tokens that every query sees."""
    visible = carray(v.as_pointer(block.visible), BLOCK_QUERIES, np.int64)
    table = carray(v.as_pointer(scores), (MAX_TILE_TOKENS, BLOCK_QUERIES), np.float32)
    common = scored = bits_below(ceil_div(tile.num_tokens, STEP) * STEP)
    for query in range(BLOCK_QUERIES):
        common &= visible[query]
        hidden = scored ^ visible[query]
        while hidden:
            table[v.lowest_bit(hidden), query] = -np.inf
            hidden &= hidden - 1
    return common


@inlined
def _note_importance(tile: Tile, block: Block, scores: int) -> None:
    """Raise each token's importance to the most by which a query's score exceeds that query's baseline."""
    baseline = read(block.softmax + 2 * VECTOR_BYTES)
    for token in range(0, tile.num_tokens, STEP):
        excess = read(scores + token * TOKEN_SCORE_BYTES) - baseline
        v.raise_to_block_maxima(tile.importance + 4 * token, excess, tile.num_tokens - token)


@inlined
def weigh(element: int, operand: int, job: Any, tile: Tile, block: Block, scores: int) -> int:
    """Turn a block's scores into weights in place, and write its decays.

    Returns the bits of the tokens that every query of the block sees.
    """
    end = scores + tile.num_tokens * TOKEN_SCORE_BYTES
    if element == INT8:
        for token in range(0, tile.num_tokens, STEP):
            address = scores + token * TOKEN_SCORE_BYTES
            v.store((address,), read(address) * v.join_blocks(v.broadcast(records_at(tile, token), job.scales_offset)))
    if job.softcap:
        for address in range(scores, end, VECTOR_BYTES):
            v.store((address,), tanh(read(address) * v.fill(1 / job.softcap, 1)) * v.fill(job.softcap, 1))
    common = _hide(tile, block, scores)
    if tile.importance:
        _note_importance(tile, block, scores)

    peak = old_peak = read(block.softmax)
    for address in range(scores, end, VECTOR_BYTES):
        peak = maximum(peak, read(address))
    for _ in range(STEP - 1):
        peak = maximum(peak, v.rotate_block(peak))
    total = v.fill(0.0, 1)
    for token in range(0, tile.num_tokens, STEP):
        address = scores + token * TOKEN_SCORE_BYTES
        weights = exp(operand, read(address) - peak)
        total = total + weights
        if element == INT8:
            weights = weights * v.join_blocks(v.broadcast(records_at(tile, token), job.scales_offset + 4))
        v.store((address,), weights)
    decay = exp(operand, old_peak - peak)
    v.store((block.softmax,), peak)
    v.store((block.softmax + VECTOR_BYTES,), v.multiply_add(read(block.softmax + VECTOR_BYTES), decay, total))
    v.store((scores + DECAYS_OFFSET,), decay)
    return common


@inlined
def add_unshared(element: int, job: Any, tile: Tile, block: Block, scores: int, shared: int) -> None:
    """Add the values that a query sees beyond the bits of `shared` for it alone: a zero weight would not hide a NaN."""
    visible = carray(v.as_pointer(block.visible), BLOCK_QUERIES, np.int64)
    for query in range(BLOCK_QUERIES):
        if visible[query] == shared:
            continue
        for column in range(0, job.value_width, LANES):
            tokens, added = visible[query] ^ shared, v.fill(0.0, 1)
            while tokens:
                token = v.lowest_bit(tokens)
                tokens &= tokens - 1
                record = (tile.first + token * tile.stride,)
                value = v.load(element, record, job.value_offset + column, job.value_width - column)
                added = v.multiply_add(v.broadcast((scores + 4 * query,), token * TOKEN_SCORE_BYTES), value, added)
            target = block.sums + query * job.sum_bytes + 4 * column
            v.store((target,), read(target) + added)
