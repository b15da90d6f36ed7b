"""The description of one call, as C structures that Python fills and the compiled kernel reads.

A *task* is one chunk of a piece's tokens, for a range of rows and of KV heads. It leaves a partial
result for each query that reads them, and a second pass merges every query's chunks in order. So the
result does not depend on which thread took which task.
"""

from collections.abc import Callable
from ctypes import Structure, c_double, c_int64
from typing import Protocol

# The kernel's names for the dtypes of records.
BFLOAT16, FLOAT16, FLOAT32, INT8 = range(4)
ELEMENT_BYTES = (2, 2, 4, 1)

MAX_TILE_TOKENS = 64
"""The most tokens per step of the online softmax. Which of them a query sees is one integer's bits."""
BLOCK_QUERIES = 4
"""Queries whose scores share a vector."""
PANEL_QUERIES = 2 * BLOCK_QUERIES
"""Queries that the `packed` and `paired` routines take at a time."""
LINE_BYTES = 64
"""A cache line, and the widest vector."""
SCORES_BYTES = 4 * MAX_TILE_TOKENS * BLOCK_QUERIES + LINE_BYTES
"""A block's scores for one tile, and one more vector."""


class EntryPoint(Protocol):
    """A Numba `cfunc` of a job's address."""

    address: int
    ctypes: Callable[[int], None]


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
        *_integers("batch query_heads kv_heads num_queries key_width value_width position window"),
        *_integers("value_offset scales_offset"),  # within a record: in elements, and in bytes
        *_integers("query_bytes sum_bytes"),  # what one query, and its weighted sum, take in scratch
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
        *_integers("min_panel_slots"),  # with fewer queries on a KV head, a task takes the `direct` routine
        *_integers("task_rows"),  # 1 where batch rows share stored rows
        # [num_chunks, batch, num_queries, query_heads, value_width + 2]: weighted sum, top score, weight
        *_integers("partials"),
        # Each thread has a workspace for one tile, followed by the state of each of its task's rows.
        *_integers("scratch workspace_bytes row_bytes"),
        *_integers("next_thread next_task"),  # atomic counters
    )
