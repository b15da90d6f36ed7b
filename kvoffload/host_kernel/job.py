"""The description of one call, as C structures that Python fills and the compiled kernel reads.

A *task* is one chunk of a piece's tokens, for a range of rows and of KV heads. It leaves a partial
result for each query that reads them, and a second pass merges every query's chunks in order. So the
result does not depend on which thread took which task.
"""

from collections.abc import Sequence
from ctypes import Structure, c_double, c_int64

# The kernel's names for the dtypes of records.
BFLOAT16, FLOAT16, FLOAT32, INT8 = range(4)
ELEMENT_BYTES = (2, 2, 4, 1)

MAX_TILE_TOKENS = 64
"""The most tokens per step of the online softmax. Which of them a query sees is one integer's bits."""
BLOCK_QUERIES = 4
"""Queries whose scores share a vector."""
PANEL_QUERIES = 2 * BLOCK_QUERIES
"""Queries that the `packed` routine takes at a time."""
LINE_BYTES = 64
"""A cache line, and the widest vector."""
SCORES_BYTES = 4 * MAX_TILE_TOKENS * BLOCK_QUERIES + LINE_BYTES
"""A block's scores for one tile, and one more vector."""

# Tuned on AMD EPYC Zen 5, 2 cores. Work is counted in multiply-adds.
_MIN_THREADED_WORK = 1 << 19
_MIN_TASK_WORK = 1 << 24
_MAX_TASKS_PER_THREAD = 2
_MAX_RUN_BYTES = 16384  # of each token for one task, so that the tile in use and the next one stay in L2
_PAGE_BYTES = 4096
_TILE_TOKENS = 32


def _integers(names: str) -> list[tuple[str, type]]:
    return [(name, c_int64) for name in names.split()]


class Span(Structure):
    """The tokens of a piece that lie within some query's reach. Strides are in bytes."""

    _fields_ = (
        *_integers("element records token_stride row_stride head_stride"),
        *_integers("start stop"),  # positions in the sequence
        *_integers("rows"),  # address of int64 [batch], or 0 for one stored row each
    )


class Job(Structure):
    """Sizes, and the addresses of contiguous float32 arrays unless noted."""

    _fields_ = (
        *_integers("kv_heads key_width value_width"),
        *_integers("value_offset scales_offset"),  # within a record: in elements, and in bytes
        *_integers("query_bytes sum_bytes"),  # what one query, and its weighted sum, take in scratch
        *_integers("batch query_heads num_queries position window"),
        ("scale", c_double),
        ("softcap", c_double),  # 0 for none
        # [batch, query_heads, num_queries, key_width] of any float type. Strides are in elements.
        *_integers("query query_element query_row_stride query_head_stride query_token_stride"),
        *_integers("output output_element"),  # [batch, num_queries, query_heads, value_width], float32 or bfloat16
        *_integers("lse"),  # [batch, num_queries, query_heads]
        *_integers("padding padding_row_stride padding_token_stride"),  # bool; address 0 for none
        *_integers("importance importance_length"),  # [batch, kv_heads, importance_length]; address 0 for none
        *_integers("baseline"),  # like `lse`; only with `importance`
        *_integers("spans num_spans"),  # Span [num_spans]
        *_integers("tile_tokens chunk_tokens num_chunks task_heads"),
        *_integers("task_rows"),  # 1 where batch rows share stored rows
        # [num_chunks, batch, num_queries, query_heads, value_width + 2]: weighted sum, top score, weight
        *_integers("partials"),
        # Each thread has a workspace for one tile, followed by the state of each of its task's rows.
        *_integers("scratch workspace_bytes row_bytes"),
        *_integers("next_thread next_task"),  # atomic counters
    )


def padded_bytes(width: int) -> int:
    """What `width` floats take in scratch: pairs of cache lines, since the kernel works on two vectors at a time."""
    return -(-width // (LINE_BYTES // 2)) * 2 * LINE_BYTES


def size_scratch(job: Job, max_slots: int) -> int:
    """Set upper bounds on what a tile routine and `state.row_state` take. Returns the bytes for one thread."""
    record_bytes = job.query_bytes + job.sum_bytes
    job.workspace_bytes = workspace = 4 * SCORES_BYTES + MAX_TILE_TOKENS * record_bytes
    job.row_bytes = row_bytes = job.task_heads * (max_slots + PANEL_QUERIES) * (record_bytes + 2 * LINE_BYTES)
    return workspace + job.task_rows * row_bytes


def divide(job: Job, spans: Sequence[Span], num_distinct_rows: int, max_threads: int) -> int:
    """Set the size of the job's tasks and tiles. Returns the number of threads to run them on."""
    lengths = [span.stop - span.start for span in spans]
    num_tokens, batch, kv_heads, record_bytes = sum(lengths), job.batch, job.kv_heads, spans[0].head_stride
    num_slots = job.query_heads // kv_heads * job.num_queries
    work = num_tokens * batch * kv_heads * max(num_slots, BLOCK_QUERIES) * (job.key_width + job.value_width)
    if work < _MIN_THREADED_WORK:  # one task for each row and span: dividing further would take longer
        job.task_heads, job.task_rows, job.tile_tokens = kv_heads, 1, _TILE_TOKENS
        job.chunk_tokens, job.num_chunks = num_tokens, len(spans)
        return 1
    # All of torch's threads or one: GNU OpenMP ends the threads that a smaller team leaves out.
    num_threads = max_threads

    # Long runs stream best, so a task takes many records of each token, if that leaves each thread a tile.
    fair_share = num_tokens * num_distinct_rows * kv_heads // (num_threads * _TILE_TOKENS)
    num_records = max(min(_MAX_RUN_BYTES // record_bytes, fair_share), 1)
    job.task_heads = task_heads = min(num_records, kv_heads)
    job.task_rows = task_rows = min(num_records // task_heads, batch) if num_distinct_rows == batch else 1

    # More tasks even out padding, unequal spans and busy cores, but each starts with a cold cache.
    tasks_per_thread = min(work // (num_threads * _MIN_TASK_WORK) + len(spans), _MAX_TASKS_PER_THREAD)
    tasks_per_chunk = -(-num_distinct_rows // task_rows) * -(-kv_heads // task_heads)
    num_chunks = -(-num_threads * tasks_per_thread // tasks_per_chunk)
    job.chunk_tokens = chunk_tokens = -(-num_tokens // (num_chunks * _TILE_TOKENS)) * _TILE_TOKENS
    job.num_chunks = sum([-(-length // chunk_tokens) for length in lengths])

    # Where every token of a tile lies in other pages, shorter tiles stream faster but compute slower.
    scattered = spans[0].token_stride > _PAGE_BYTES and task_heads * record_bytes >= _PAGE_BYTES
    if num_slots * batch > PANEL_QUERIES * num_distinct_rows:
        job.tile_tokens = MAX_TILE_TOKENS
    else:
        job.tile_tokens = _TILE_TOKENS // 2 if scattered and num_slots <= BLOCK_QUERIES else _TILE_TOKENS
    return num_threads
