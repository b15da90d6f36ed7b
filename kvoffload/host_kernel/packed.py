"""The tile routine for many queries on a KV head, which is bound by arithmetic: it is shaped like a matrix product.

The tile is first packed into the thread's workspace, so that a record is converted once however many queries read it,
and both products run on dense memory with no sums across lanes. Keys become `[strip, word of the key, token]`, and
values `[strip, word of tokens, column]`.
"""

from typing import Any

from kvoffload.host_kernel import vectors as v
from kvoffload.host_kernel import words as w
from kvoffload.host_kernel.codegen import LANES, inlined
from kvoffload.host_kernel.job import (
    BFLOAT16,
    BLOCK_QUERIES,
    ELEMENT_BYTES,
    FLOAT32,
    LINE_BYTES,
    MAX_TILE_TOKENS,
    PANEL_QUERIES,
    SCORES_BYTES,
)
from kvoffload.host_kernel.panel import (
    ROW_BLOCKS,
    ROWS,
    RUN_BYTES,
    RUN_WORDS,
    STRIP,
    WEIGHTS_BYTES,
    add_rest,
    add_strip,
    per_word,
    row_addresses,
    sees_any,
    weigh_panel,
)
from kvoffload.host_kernel.tile import (
    STEP,
    TOKEN_SCORE_BYTES,
    VECTOR_BYTES,
    Block,
    Lookahead,
    Tile,
    advance,
    ceil_div,
    next_block,
)

_STRIP_BYTES = 2 * VECTOR_BYTES
_STRIP_SCORE_VECTORS = STRIP // STEP
# With fp32 records the rounding of a long sum is all the error there is, so a score is summed in parts.
_SUMMED_RUNS = 8


@inlined
def count_advances(operand: int, job: Any, num_slots: int) -> int:
    """How often `attend_tile` moves the lookahead for every `STEP` tokens."""
    packing = job.key_width // (LANES * per_word(operand)) + STEP // per_word(operand)
    columns = job.key_width + ceil_div(job.value_width, STRIP) * STRIP
    return packing + ceil_div(num_slots // ROWS * columns * STEP, STRIP * per_word(operand))


@inlined
def _pack_keys(element: int, operand: int, job: Any, tile: Tile, keys: int, ahead: Lookahead) -> Lookahead:
    """A short tile repeats its last key. Tokens are dealt to the lanes in the order that `words.as_scores` takes."""
    columns, last = LANES * per_word(operand), tile.first + (tile.num_tokens - 1) * tile.stride
    whole = job.key_width - job.key_width % columns
    for token in range(0, ceil_div(tile.num_tokens, STRIP) * STRIP, LANES):
        first = tile.first + token * tile.stride
        records = v.capped(v.grid(v.spaced(first, tile.stride, STEP), 0, STEP * tile.stride, BLOCK_QUERIES), last)
        target = keys + token // STRIP * STRIP * job.query_bytes + token % STRIP * 4
        for column in range(0, whole, columns):
            for _ in range(BLOCK_QUERIES):
                ahead = advance(element, ahead)
            loaded = w.load(element, operand, records, column, columns)
            v.store(v.spaced(target, _STRIP_BYTES, LANES), w.transpose(loaded))
            target += LANES * _STRIP_BYTES
        if whole < job.key_width:
            loaded = w.load(element, operand, records, whole, job.key_width - whole)
            v.store(v.spaced(target, _STRIP_BYTES, LANES), w.transpose(loaded))
    return ahead


@inlined
def _strip_at(operand: int, values: int, column: int) -> int:
    """A gap between strips spreads a token's over the sets of the cache."""
    return values + column * (MAX_TILE_TOKENS * ELEMENT_BYTES[operand] + LINE_BYTES // STRIP)


@inlined
def _pack_columns(element: int, operand: int, records: Any, column: int, num_columns: int, target: int) -> None:
    """Write one row of a strip, from the first of two `records`, or from both if a word is a pair."""
    if operand == BFLOAT16:
        v.store(v.spaced(target, VECTOR_BYTES, 2), w.interleave(w.load(element, operand, records, column, num_columns)))
    else:
        v.store((target,), v.load(element, records[:1], column, num_columns))
        v.store((target + VECTOR_BYTES,), v.load(element, records[:1], column + LANES, num_columns - LANES))


@inlined
def _pack_values(element: int, operand: int, job: Any, tile: Tile, values: int, ahead: Lookahead) -> Lookahead:
    width, offset, last = job.value_width, job.value_offset, tile.first + (tile.num_tokens - 1) * tile.stride
    whole = width - width % STRIP
    for token in range(0, tile.num_tokens, per_word(operand)):
        ahead = advance(element, ahead)
        records = v.capped(v.spaced(tile.first + token * tile.stride, tile.stride, 2), last)
        row = values + token * STRIP * ELEMENT_BYTES[operand]
        for column in range(0, whole, STRIP):
            _pack_columns(element, operand, records, offset + column, STRIP, _strip_at(operand, row, column))
        if whole < width:
            _pack_columns(element, operand, records, offset + whole, width - whole, _strip_at(operand, row, whole))
    return ahead


@inlined
def _multiply(element: int, operand: int, strip: int, queries: int, first: int, end: int, ahead: Lookahead) -> Any:
    """The products of a strip of keys with `ROWS` queries over some runs of their words, and the lookahead."""
    products = v.fill(0.0, LANES)
    for run in range(first, end):
        rows = v.spaced(queries + run * PANEL_QUERIES * RUN_BYTES, RUN_BYTES, ROWS)
        words = v.spaced(strip + run * RUN_WORDS * _STRIP_BYTES, VECTOR_BYTES, 2)
        for word in range(RUN_WORDS):
            ahead = advance(element, ahead)
            loaded = v.load(FLOAT32, words, word * STRIP, LANES)
            products = v.add_outer(operand, products, v.broadcast(rows, 4 * word), loaded)
    return products, ahead


@inlined
def _score(
    element: int, operand: int, job: Any, tile: Tile, keys: int, queries: int, scores: int, ahead: Lookahead
) -> Lookahead:
    """Write the scores of `ROWS` queries."""
    blocks, scale = v.spaced(scores, SCORES_BYTES, ROW_BLOCKS), v.fill(job.scale, LANES)
    num_runs = ceil_div(job.key_width, RUN_WORDS * per_word(operand))
    for token in range(0, tile.num_tokens, STRIP):
        strip = keys + token * job.query_bytes
        end = min(_SUMMED_RUNS, num_runs) if element == FLOAT32 else num_runs
        products, ahead = _multiply(element, operand, strip, queries, 0, end, ahead)
        while element == FLOAT32 and end < num_runs:
            first, end = end, min(end + _SUMMED_RUNS, num_runs)
            more, ahead = _multiply(element, operand, strip, queries, first, end, ahead)
            products = products + more
        targets = v.grid(blocks, token * TOKEN_SCORE_BYTES, VECTOR_BYTES, _STRIP_SCORE_VECTORS)
        v.store(targets, w.as_scores(products * scale))
    return ahead


@inlined
def attend_tile(
    element: int, operand: int, job: Any, tile: Tile, first_block: Block, num_slots: int, scores: int, ahead: Lookahead
) -> Lookahead:
    """Fold a tile into the state of `num_slots` queries. `scores` is the address of the thread's workspace."""
    keys, size = scores + WEIGHTS_BYTES, ELEMENT_BYTES[operand]
    values = keys + MAX_TILE_TOKENS * job.query_bytes
    ahead = _pack_keys(element, operand, job, tile, keys, ahead)
    ahead = _pack_values(element, operand, job, tile, values, ahead)
    for index in range(0, num_slots // BLOCK_QUERIES, 2):
        panel = next_block(job, first_block, index)
        if not sees_any(panel):  # as for half of the panels where a prompt attends to itself
            continue
        for part in range(PANEL_QUERIES // ROWS):
            queries = panel.queries + part * ROWS * RUN_BYTES
            ahead = _score(element, operand, job, tile, keys, queries, scores + part * SCORES_BYTES, ahead)
        weights = weigh_panel(element, operand, job, tile, panel, scores)
        for part in range(PANEL_QUERIES // ROWS):
            factors, sums = (
                row_addresses(weights.address + part * SCORES_BYTES),
                panel.sums + part * ROWS * job.sum_bytes,
            )
            for column in range(0, job.value_width, STRIP):
                strip = v.spaced(_strip_at(operand, values, column), VECTOR_BYTES, 2)
                added, tokens = v.fill(0.0, LANES), weights.starts
                while tokens:
                    token = v.lowest_bit(tokens)
                    tokens &= tokens - 1
                    ahead = advance(element, ahead)
                    loaded = v.load(FLOAT32, strip, token * (STRIP * size // 4), LANES)
                    added = v.add_outer(operand, added, v.broadcast(factors, token * BLOCK_QUERIES * size), loaded)
                add_strip(job, sums + 4 * column, scores + part * SCORES_BYTES, added)
        add_rest(element, job, tile, panel, scores, weights)
    return ahead
