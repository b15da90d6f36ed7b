"""The tile routine for one panel of queries on bfloat16 records, where the CPU has dot products of pairs.

A single panel uses each word once, so packing would not pay: the records are read where they lie. It is written for
vectors of 16 lanes, which all such CPUs have.
"""

from typing import Any

from kvoffload.host_kernel import vectors as v
from kvoffload.host_kernel import words as w
from kvoffload.host_kernel.codegen import LANES, inlined, only_for_bfloat16
from kvoffload.host_kernel.job import BFLOAT16, BLOCK_QUERIES, FLOAT32, SCORES_BYTES
from kvoffload.host_kernel.panel import ROWS, RUN_WORDS, STRIP, add_rest, add_strip, row_addresses, weigh_panel
from kvoffload.host_kernel.tile import STEP, TOKEN_SCORE_BYTES, VECTOR_BYTES, Block, Lookahead, Tile, advance, ceil_div

RUN_COLUMNS = 2 * RUN_WORDS
"""A vector of queries holds a run of each of a block's. The key's width must be a multiple of this."""


@inlined
def count_advances(job: Any) -> int:
    """How often `attend_tile` moves the lookahead for every `STEP` tokens."""
    return (job.key_width // RUN_COLUMNS * STEP) // ROWS + ceil_div(job.value_width, STRIP) * STEP // 2


@inlined
def _score(job: Any, tile: Tile, queries: int, scores: int, ahead: Lookahead) -> Lookahead:
    blocks, last = v.spaced(queries, VECTOR_BYTES, 2), tile.first + (tile.num_tokens - 1) * tile.stride
    scale = v.fill(job.scale, 4)
    for token in range(0, tile.num_tokens, ROWS):
        keys = v.capped(v.spaced(tile.first + token * tile.stride, tile.stride, ROWS), last)
        products = v.fill(0.0, LANES)
        for column in range(0, job.key_width, RUN_COLUMNS):
            ahead = advance(BFLOAT16, ahead)
            loaded = v.load(FLOAT32, blocks, 4 * column, LANES)
            products = v.add_outer(BFLOAT16, products, w.repeat_run(keys, 2 * column), loaded)
        targets = v.grid(v.spaced(scores, SCORES_BYTES, 2), token * TOKEN_SCORE_BYTES, VECTOR_BYTES, 2)
        v.store(targets, w.runs_as_scores(products) * scale)
    return ahead


@only_for_bfloat16
def attend_tile(
    element: int, operand: int, job: Any, tile: Tile, panel: Block, scores: int, ahead: Lookahead
) -> Lookahead:
    """Fold a tile into the state of a panel. `scores` is the address of the thread's workspace."""
    ahead = _score(job, tile, panel.queries, scores, ahead)
    weights = weigh_panel(element, operand, job, tile, panel, scores)
    factors = row_addresses(weights.address)
    for column in range(0, job.value_width, STRIP):
        added, tokens, first, rest = (
            v.fill(0.0, LANES),
            weights.starts,
            job.value_offset + column,
            job.value_width - column,
        )
        while tokens:
            token = v.lowest_bit(tokens)
            tokens &= tokens - 1
            ahead = advance(element, ahead)
            records = v.spaced(tile.first + token * tile.stride, tile.stride, 2)
            loaded = w.interleave(w.load(element, operand, records, first, rest))
            added = v.add_outer(operand, added, v.broadcast(factors, token * BLOCK_QUERIES * 2), loaded)
        add_strip(job, panel.sums + 4 * column, scores, added)
    add_rest(element, job, tile, panel, scores, weights)
    return ahead
