"""Decode attention on the CPU, at the speed of memory.

This file checks a call and describes it as a `job`, which `threads` runs. The compiled side is, from the
outside in: `build` (entry points and their cache), `kernel` (tasks), `state` (their memory), `tile` (inner
loops), `functions` (exp and tanh), `vectors` (SIMD operations) and `codegen` (the SIMD type).
"""

import ctypes
import functools
from array import array
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from kvoffload.host_kernel.job import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INT8,
    Job,
    Span,
    divide,
    scratch_floats,
)
from kvoffload.host_kernel.threads import run_on_threads
from kvoffload.records import Piece, Tier

__all__ = ["attend"]

_ELEMENTS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32, torch.int8: INT8}

# A smaller merge is done sooner than other threads join in. Tuned on AMD EPYC Zen 5, 2 cores.
_MIN_THREADED_MERGE_FLOATS = 1 << 18


def attend(
    query: Tensor,
    pieces: Sequence[Piece],
    value_width: int,
    *,
    scale: float,
    position: int,
    window: int | None = None,
    softcap: float | None = None,
    padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attend to pieces of KV in host memory, in float32, on torch's threads.

    Args:
        query: `[batch, query_heads, num_queries, key_width]`. Query `i` is at `position + i`, and sees the
            keys at or before it.
        pieces: Records of bfloat16, float16, float32 or int8. An int8 record is padded to a multiple of 4
            bytes and followed by two float32 scales, the key's and the value's.
        window: A query sees only this many positions, its own included.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        padding: Boolean `[batch, positions]`, false where a key is hidden.

    Returns:
        The output, `[batch, num_queries, query_heads, value_width]`, and the log-sum-exp of the scores,
        `[batch, num_queries, query_heads]`. They are 0 and -inf for a query that sees no key.
    """
    batch, query_heads, num_queries, key_width = query.shape
    kv_heads = pieces[0].records.shape[2]
    if not query.is_cpu or query_heads % kv_heads:
        raise ValueError(f"Expected a CPU query with a multiple of {kv_heads} heads, got {_describe(query)}")
    query = query.float().contiguous()
    output = query.new_empty(batch, num_queries, query_heads, value_width)
    lse = query.new_empty(batch, num_queries, query_heads)
    end = position + num_queries
    window = end if window is None else min(window, end)
    sizes = batch, query_heads, kv_heads, num_queries, key_width, value_width
    job = Job(*sizes, position, window, scale, softcap or 0.0, query.data_ptr(), output.data_ptr(), lse.data_ptr())

    # The job holds addresses only, so what they point to must stay referenced until it has run.
    spans, row_tables, num_distinct = [], [], batch
    for piece in pieces:
        if span := _span(job, piece):
            spans.append(span)
            if piece.rows is not None:
                row_tables.append(array("q", piece.rows))
                span.rows = row_tables[-1].buffer_info()[0]
                num_distinct = min(num_distinct, len(set(piece.rows)))
    if not spans or not lse.numel():
        return output.zero_(), lse.fill_(-torch.inf)
    if padding is not None:
        _set_padding(job, padding, max(span.stop for span in spans))
    _run(job, spans, num_distinct, query)
    return output, lse


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"


def _span(job: Job, piece: Piece) -> Span | None:
    """The tokens of a piece that are within reach, if any. The kernel trusts what is checked here."""
    records = piece.records
    element = _ELEMENTS.get(records.dtype)
    width = job.key_width + job.value_width
    if element == INT8:
        width += -width % 4 + 8
    num_tokens, stored_rows, kv_heads, stored_width = records.shape
    if element is None or kv_heads != job.kv_heads or stored_width != width or not records.is_contiguous():
        raise ValueError(
            f"Expected contiguous records of {job.kv_heads} heads and width {width} in one of "
            f"{list(_ELEMENTS)}, got {_describe(records)}"
        )
    if piece.rows is None:
        rows_fit = stored_rows == job.batch
    else:
        rows_fit = len(piece.rows) == job.batch and all(0 <= row < stored_rows for row in piece.rows)
    if not rows_fit:
        raise ValueError(f"A batch of {job.batch} cannot read {stored_rows} stored rows as {piece.rows}")

    if piece.tier is Tier.DEVICE and records.is_cpu:
        address = records.data_ptr()
    else:  # Slower, but `numpy` refuses memory that the CPU cannot read. It has no bfloat16.
        address = records.view(torch.uint8).numpy().ctypes.data
    start = max(piece.start, job.position + 1 - job.window, 0)
    stop = min(piece.start + num_tokens, job.position + job.num_queries)
    if start >= stop:
        return None
    head_stride = width * records.itemsize
    row_stride = kv_heads * head_stride
    token_stride = stored_rows * row_stride
    address += (start - piece.start) * token_stride
    return Span(element, address, token_stride, row_stride, head_stride, start, stop)


def _set_padding(job: Job, padding: Tensor, num_positions: int) -> None:
    num_rows, length = padding.shape
    if padding.dtype != torch.bool or num_rows != job.batch or length < num_positions:
        raise ValueError(f"Expected bool padding [{job.batch}, >= {num_positions}], got {_describe(padding)}")
    job.padding = padding.numpy().ctypes.data
    job.padding_row_stride, job.padding_token_stride = padding.stride()


def _run(job: Job, spans: Sequence[Span], num_distinct_rows: int, like: Tensor) -> None:
    num_threads = divide(job, spans, num_distinct_rows, torch.get_num_threads())
    table = (Span * len(spans))(*spans)
    job.spans, job.num_spans = ctypes.addressof(table), len(spans)

    queries_per_row = job.num_queries * job.query_heads
    max_slots = (job.batch - num_distinct_rows + 1) * queries_per_row // job.kv_heads
    num_scratch = scratch_floats(job.task_heads, max_slots, job.key_width, job.value_width)
    num_partials = job.num_chunks * job.batch * queries_per_row * (job.value_width + 2)
    all_scratch = num_threads * job.task_rows * num_scratch
    memory = like.new_empty(all_scratch + num_partials)
    job.scratch, job.scratch_bytes = memory.data_ptr(), 4 * num_scratch
    job.partials = job.scratch + 4 * all_scratch

    address = ctypes.addressof(job)
    for element in {span.element for span in spans}:
        run_on_threads(_build().task_runner(element), address, num_threads)
        job.next_thread = job.next_task = 0
    merge_threads = num_threads if num_partials >= _MIN_THREADED_MERGE_FLOATS else 1
    run_on_threads(_build().chunk_merger(), address, merge_threads)


@functools.cache
def _build() -> ModuleType:
    """Numba is slow to import, and a program whose KV fits on its GPUs never needs it."""
    from kvoffload.host_kernel import build

    return build
