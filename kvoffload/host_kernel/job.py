"""The description of one call, as C structures that Python fills and the compiled kernel reads.

A *task* is one chunk of a piece's tokens, for one stored row and a range of KV heads. It leaves a partial
result for each query that reads that row, and a second pass merges every query's chunks in order. So the
result does not depend on which thread took which task.
"""

from ctypes import Structure, c_double, c_int64

# The kernel's names for the dtypes of records.
BFLOAT16, FLOAT16, FLOAT32, INT8 = range(4)

TILE_TOKENS = 32
"""Tokens per step of the online softmax. Which of them a query sees is one integer's bits."""
BLOCK_QUERIES = 4
"""Queries that share each load of a key or value."""
LINE_FLOATS = 16
"""Floats in a cache line, and in the widest vector. Scratch rows are padded to whole lines."""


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
        ("scale", c_double),
        ("softcap", c_double),  # 0 for none
        *_integers("query"),  # [batch, query_heads, num_queries, key_width]
        *_integers("output lse"),  # [batch, num_queries, query_heads], with and without value_width
        *_integers("padding padding_row_stride padding_token_stride"),  # bool; address 0 for none
        *_integers("spans num_spans"),  # Span [num_spans]
        *_integers("chunk_tokens num_chunks task_heads"),
        # [num_chunks, batch, num_queries, query_heads, value_width + 2]: weighted sum, top score, weight
        *_integers("partials"),
        *_integers("scratch scratch_bytes"),  # one stretch of scratch_bytes per thread
        *_integers("next_thread next_task"),  # atomic counters
    )


def scratch_floats(num_heads: int, num_slots: int, key_width: int, value_width: int) -> int:
    """An upper bound on what `kernel._carve_scratch` takes for `num_slots` queries on each KV head."""
    num_lines = -(-key_width // LINE_FLOATS) - (-value_width // LINE_FLOATS) + 2
    return (num_heads * num_lines * (num_slots + BLOCK_QUERIES) + TILE_TOKENS) * LINE_FLOATS
