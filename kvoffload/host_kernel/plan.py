"""Checks the shapes of a call and divides it into tasks. A plan has no addresses, so a step's layers share one."""

import ctypes
import functools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from kvoffload.host_kernel.job import (
    BFLOAT16,
    BLOCK_QUERIES,
    FLOAT16,
    FLOAT32,
    INT8,
    LINE_BYTES,
    MAX_TILE_TOKENS,
    PANEL_QUERIES,
    SCORES_BYTES,
    EntryPoint,
    Job,
    Span,
)
from kvoffload.records import SCALE_BYTES, Layout

FLOATS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32}
_ELEMENTS = {**FLOATS, torch.int8: INT8}

# Tuned on AMD EPYC Zen 5, 2 cores. Work is counted in multiply-adds.
_MIN_THREADED_WORK = 1 << 19
_MIN_THREADED_MERGE_FLOATS = 1 << 17
_MIN_TASK_WORK = 1 << 24
_MAX_TASKS_PER_THREAD = 2
_MAX_RUN_BYTES = 16384  # of each token for one task, so that the tile in use and the next one stay in L2
_MAX_PANEL_RUN_BYTES = 8192  # the same bound for one panel of queries, whose tiles are twice as long
_CACHED_BYTES = 550 << 10  # the same bound for many queries, which counts their state too
_MEMORY_BOUND_SLOTS = 24
_PAGE_BYTES = 4096
_TILE_TOKENS = 32
_TOKENS_PER_SLOT = 16  # a task starts and ends with work for each of its queries, which its tokens must outweigh
_MIN_PANEL_SLOTS = {BFLOAT16: BLOCK_QUERIES + 1, FLOAT32: 40}  # by the type of the products' operands

PieceShape = tuple[Sequence[int], torch.dtype, int, tuple[int, ...] | None]
"""The shape and dtype of a piece's records, its start, and its rows."""


class Plan(NamedTuple):
    """A call without its addresses. Callers fill those in on copies of `job` and `spans`."""

    job: Job
    spans: ctypes.Array[Span]
    """Each `records` is an offset into its piece."""
    pieces: list[int]
    """The index of each span's piece."""
    row_tables: list["array[int]"]
    """What the spans' `rows` point to."""
    num_positions: int
    passes: list[tuple[EntryPoint, int]]
    """What to run, and on how many threads."""
    scratch_bytes: int
    partials_bytes: int


@functools.lru_cache(maxsize=32)
def plan_call(
    layout: Layout,
    query_shape: Sequence[int],
    query_strides: Sequence[int],
    query_dtype: torch.dtype,
    output_dtype: torch.dtype,
    pieces: Sequence[PieceShape],
    position: int,
    window: int | None,
    rows_read_apart: bool,
    max_threads: int,
) -> Plan | None:
    """`None` if no query has a key within reach. The kernel trusts what is checked here."""
    # Numba is slow to import, and a program whose KV fits on its GPUs never needs it.
    from kvoffload.host_kernel import build

    batch, query_heads, num_queries, key_width = query_shape
    if query_heads % layout.heads or key_width != layout.key_width:
        raise ValueError(f"Expected a query that fits {layout}, got the shape {list(query_shape)}")
    if layout.value_offset + layout.value_width > layout.width:
        raise ValueError(f"Expected a value that lies within its record, got {layout}")
    end = position + num_queries
    job = Job(batch, query_heads, layout.heads, num_queries, key_width, layout.value_width, position)
    job.window = end if window is None else min(window, end)
    job.value_offset, job.scales_offset = layout.value_offset, layout.quantized_width - SCALE_BYTES
    job.query_element, job.output_element = FLOATS[query_dtype], FLOATS[output_dtype]
    job.query_row_stride, job.query_head_stride, job.query_token_stride, _ = query_strides
    job.query_bytes, job.sum_bytes = _padded_bytes(key_width), _padded_bytes(layout.value_width)

    spans, indices, row_tables, num_distinct_rows = [], [], [], batch
    for index, piece in enumerate(pieces):
        if span := _span(job, layout, *piece):
            spans.append(span)
            indices.append(index)
            if (rows := piece[3]) is not None:
                row_tables.append(array("q", rows))
                span.rows = row_tables[-1].buffer_info()[0]
                num_distinct_rows = batch if rows_read_apart else min(num_distinct_rows, len(set(rows)))
    if not spans or not all(query_shape):
        return None
    job.num_spans = len(spans)

    operands = {span.element: build.operand_for(span.element, job.query_element) for span in spans}
    job.min_panel_slots = _MIN_PANEL_SLOTS[operands[spans[0].element]]
    num_threads = _divide(job, spans, num_distinct_rows, max_threads)
    max_slots = (batch - num_distinct_rows + 1) * num_queries * query_heads // layout.heads
    passes, num_partials = [(build.task_runner(*types), num_threads) for types in operands.items()], 0
    merger = build.chunk_merger()  # Compiled now, so that no later token waits for it.
    if job.num_chunks > 1:
        num_partials = job.num_chunks * batch * num_queries * query_heads * (layout.value_width + 2)
        passes.append((merger, num_threads if num_partials >= _MIN_THREADED_MERGE_FLOATS else 1))
    sizes = num_threads * _size_scratch(job, max_slots), 4 * num_partials
    table = (Span * len(spans))(*spans)
    return Plan(job, table, indices, row_tables, max(span.stop for span in spans), passes, *sizes)


def _span(
    job: Job, layout: Layout, shape: Sequence[int], dtype: torch.dtype, first: int, rows: tuple[int, ...] | None
) -> Span | None:
    """The tokens of a piece that are within reach, if any."""
    element = _ELEMENTS.get(dtype)
    width = layout.quantized_width if element == INT8 else layout.width
    num_tokens, stored_rows, kv_heads, stored_width = shape
    if element is None or kv_heads != layout.heads or stored_width != width:
        raise ValueError(
            f"Expected records of {layout.heads} heads and width {width} in one of {list(_ELEMENTS)}, "
            f"got {dtype} {list(shape)}"
        )
    if rows is None:
        rows_fit = stored_rows == job.batch
    else:
        rows_fit = len(rows) == job.batch and all(0 <= row < stored_rows for row in rows)
    if not rows_fit:
        raise ValueError(f"A batch of {job.batch} cannot read {stored_rows} stored rows as {rows}")

    start = max(first, job.position + 1 - job.window, 0)
    stop = min(first + num_tokens, job.position + job.num_queries)
    if start >= stop:
        return None
    head_stride = width * dtype.itemsize
    row_stride = kv_heads * head_stride
    token_stride = stored_rows * row_stride
    return Span(element, (start - first) * token_stride, token_stride, row_stride, head_stride, start, stop)


def _padded_bytes(width: int) -> int:
    """What `width` floats take in scratch: pairs of cache lines, since the kernel works on two vectors at a time."""
    return -(-4 * width // (2 * LINE_BYTES)) * 2 * LINE_BYTES


def _size_scratch(job: Job, max_slots: int) -> int:
    """Set upper bounds on what a tile routine and `state.row_state` take. Returns the bytes for one thread."""
    record_bytes = job.query_bytes + job.sum_bytes
    job.workspace_bytes = 4 * SCORES_BYTES + (MAX_TILE_TOKENS + 1) * record_bytes
    job.row_bytes = job.task_heads * (max_slots + PANEL_QUERIES) * (record_bytes + 2 * LINE_BYTES)
    return job.workspace_bytes + job.task_rows * job.row_bytes


def _divide(job: Job, spans: Sequence[Span], num_distinct_rows: int, max_threads: int) -> int:
    """Set the size of the job's tasks and tiles. Returns the number of threads to run them on."""
    lengths = [span.stop - span.start for span in spans]
    num_tokens, batch, kv_heads = sum(lengths), job.batch, job.kv_heads
    row_slots = job.query_heads // kv_heads * job.num_queries
    work = num_tokens * batch * kv_heads * max(row_slots, BLOCK_QUERIES) * (job.key_width + job.value_width)
    if work < _MIN_THREADED_WORK:  # one task for each row and span: dividing further would take longer
        job.task_heads, job.task_rows, job.tile_tokens = kv_heads, 1, _TILE_TOKENS
        job.chunk_tokens, job.num_chunks = num_tokens, len(spans)
        return 1
    # All of torch's threads or one: GNU OpenMP ends the threads that a smaller team leaves out.
    num_threads = max_threads

    # Long runs stream best, so a task takes many records of each token, if that leaves each thread enough tokens.
    num_slots = row_slots * batch // num_distinct_rows
    enough_tokens = max(_TILE_TOKENS, _TOKENS_PER_SLOT * num_slots)
    fair_share = num_tokens * num_distinct_rows * kv_heads // (num_threads * enough_tokens)
    neighbours = kv_heads * batch if num_distinct_rows == batch else kv_heads
    wanted = max(min(_MAX_RUN_BYTES // spans[0].head_stride, fair_share, neighbours), 1)
    job.tile_tokens, num_records = _shape_tiles(job, spans[0], num_slots, wanted)
    job.task_heads = -(-kv_heads // -(-kv_heads // num_records))  # In equal parts.
    job.task_rows = max(num_records // kv_heads, 1)

    # More tasks even out padding, unequal spans and busy cores, but each starts with a cold cache.
    tasks_per_thread = min(work // (num_threads * _MIN_TASK_WORK) + len(spans), _MAX_TASKS_PER_THREAD)
    tasks_per_chunk = -(-num_distinct_rows // job.task_rows) * -(-kv_heads // job.task_heads)
    num_chunks = -(-num_threads * tasks_per_thread // tasks_per_chunk)
    job.chunk_tokens = -(-num_tokens // (num_chunks * _TILE_TOKENS)) * _TILE_TOKENS
    job.num_chunks = sum(-(-length // job.chunk_tokens) for length in lengths)
    return num_threads


def _shape_tiles(job: Job, span: Span, num_slots: int, num_records: int) -> tuple[int, int]:
    """The tokens in a tile, and how many of each token's records a task takes, up to `num_records`."""
    record_bytes = span.head_stride
    if num_slots < job.min_panel_slots:
        # Where every token of a tile lies in other pages, shorter tiles stream faster but compute slower.
        scattered = span.token_stride > _PAGE_BYTES and min(num_records, job.kv_heads) * record_bytes >= _PAGE_BYTES
        return _TILE_TOKENS // 2 if scattered and num_slots <= BLOCK_QUERIES else _TILE_TOKENS, num_records
    if num_slots <= PANEL_QUERIES:
        num_records = max(min(_MAX_PANEL_RUN_BYTES // record_bytes, num_records), 1)
        return MAX_TILE_TOKENS if num_records * record_bytes < _PAGE_BYTES else _TILE_TOKENS, num_records
    # Long tiles compute faster, but long runs matter more for as long as memory is the limit.
    state_bytes, tokens = num_slots * (job.query_bytes + job.sum_bytes), MAX_TILE_TOKENS
    if num_slots <= _MEMORY_BOUND_SLOTS and num_records * (2 * tokens * record_bytes + state_bytes) > _CACHED_BYTES:
        tokens = _TILE_TOKENS
    return tokens, max(min(_CACHED_BYTES // (2 * tokens * record_bytes + state_bytes), num_records), 1)
