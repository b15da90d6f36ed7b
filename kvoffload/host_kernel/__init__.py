"""Attention on the CPU: at the speed of memory for few queries on a KV head, and of a matrix product for many.

This file checks a call and describes it as a `job`, which `threads` runs. The compiled side is, from the
outside in: `build` (entry points and their cache), `kernel` (tasks), `state` (their memory), `direct` and `packed`
(the two tile routines), `tile` (the softmax that they share), `functions` (exp and tanh), `vectors` and `words`
(SIMD operations) and `codegen` (the SIMD type).
"""

import ctypes
import functools
from array import array
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from kvoffload.host_kernel.job import BFLOAT16, FLOAT16, FLOAT32, INT8, Job, Span, divide, padded_bytes, size_scratch
from kvoffload.host_kernel.threads import run_on_threads
from kvoffload.records import SCALE_BYTES, Layout, Piece, Tier

__all__ = ["Importance", "attend"]

_FLOATS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32}
_ELEMENTS = {**_FLOATS, torch.int8: INT8}
_CPU = torch.device("cpu")

# A smaller merge is done sooner than other threads join in. Tuned on AMD EPYC Zen 5, 2 cores.
_MIN_THREADED_MERGE_FLOATS = 1 << 15


class Importance(NamedTuple):
    """Asks `attend` how much the queries weigh each token, from the same pass over the KV.

    Each token's entry is raised to the most by which the score of a query that sees it exceeds that query's baseline.
    Where the baseline is the query's log-sum-exp, this is the logarithm of the token's largest softmax weight.
    An estimate serves too, such as the log-sum-exp over a sample of the tokens.
    """

    tokens: Tensor
    """float32 `[batch, kv_heads, positions]`, updated in place. Fill it with -inf before the first call."""
    baseline: Tensor
    """float32 `[batch, num_queries, query_heads]`. A baseline of +inf leaves that query out."""


def attend(
    query: Tensor,
    pieces: Sequence[Piece],
    layout: Layout | int,
    *,
    scale: float,
    position: int,
    window: int | None = None,
    softcap: float | None = None,
    padding: Tensor | None = None,
    importance: Importance | None = None,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """Attend to pieces of KV in host memory, on torch's threads.

    Scores and sums are float32. With bfloat16 queries, weights may be rounded to bfloat16, as in flash attention.

    Args:
        query: `[batch, query_heads, num_queries, key_width]`. Query `i` is at `position + i`, and sees the
            keys at or before it.
        pieces: Records of `layout` in bfloat16, float16, float32 or int8.
        window: A query sees only this many positions, its own included.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        padding: Boolean `[batch, positions]`, false where a key is hidden.

    Returns:
        The output in `dtype`, `[batch, num_queries, query_heads, value_width]`, and the log-sum-exp of the scores in
        float32, `[batch, num_queries, query_heads]`. They are 0 and -inf for a query that sees no key.
    """
    batch, query_heads, num_queries, key_width = query.shape
    if isinstance(layout, int):
        layout = Layout(pieces[0].records.shape[2], key_width, layout, dtype, dtype)
    if not query.is_cpu or query_heads % layout.heads or key_width != layout.key_width:
        raise ValueError(f"Expected a CPU query that fits {layout}, got {_describe(query)}")
    if query.dtype not in _FLOATS:
        query = query.float()
    if (strides := query.stride())[3] != 1:
        query = query.contiguous()
        strides = query.stride()
    written = dtype if dtype is torch.bfloat16 else torch.float32
    lse = torch.empty(batch, num_queries, query_heads, dtype=torch.float32, device=_CPU)
    output = torch.empty(batch, num_queries, query_heads, layout.value_width, dtype=written, device=_CPU)
    end = position + num_queries
    job = Job(
        *_layout_fields(layout),
        *(batch, query_heads, num_queries, position, end if window is None else min(window, end)),
        *(scale, softcap or 0.0, query.data_ptr(), _FLOATS[query.dtype], *strides[:3]),
        *(output.data_ptr(), _FLOATS[written], lse.data_ptr()),
    )

    # The job holds addresses only, so what they point to must stay referenced until it has run.
    spans, row_tables, num_distinct = [], [], batch
    for piece in pieces:
        if span := _span(job, layout, piece):
            spans.append(span)
            if piece.rows is not None:
                row_tables.append(array("q", piece.rows))
                span.rows = row_tables[-1].buffer_info()[0]
                num_distinct = min(num_distinct, len(set(piece.rows)))
    if not (spans and batch and query_heads and num_queries):
        return output.zero_().to(dtype), lse.fill_(-torch.inf)
    if padding is not None:
        _set_padding(job, padding, max(span.stop for span in spans))
    if importance is not None:
        baseline, num_distinct = importance.baseline.contiguous(), batch
        _set_importance(job, importance.tokens, baseline, max(span.stop for span in spans))
    _run(job, spans, num_distinct)
    return output if written is dtype else output.to(dtype), lse


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"


@functools.cache
def _layout_fields(layout: Layout) -> tuple[int, ...]:
    """The first fields of a `Job`."""
    widths = layout.key_width, layout.value_width
    if layout.value_offset + layout.value_width > layout.width:
        raise ValueError(f"Expected a value that lies within its record, got {layout}")
    return layout.heads, *widths, layout.value_offset, layout.quantized_width - SCALE_BYTES, *map(padded_bytes, widths)


def _span(job: Job, layout: Layout, piece: Piece) -> Span | None:
    """The tokens of a piece that are within reach, if any. The kernel trusts what is checked here."""
    records = piece.records
    element = _ELEMENTS.get(records.dtype)
    width = layout.quantized_width if element == INT8 else layout.width
    num_tokens, stored_rows, kv_heads, stored_width = records.shape
    if element is None or kv_heads != layout.heads or stored_width != width or not records.is_contiguous():
        raise ValueError(
            f"Expected contiguous records of {layout.heads} heads and width {width} in one of "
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


def _set_importance(job: Job, tokens: Tensor, baseline: Tensor, num_positions: int) -> None:
    queries = job.batch, job.num_queries, job.query_heads
    if baseline.dtype != torch.float32 or baseline.shape != queries:
        raise ValueError(f"Expected a float32 baseline {list(queries)}, got {_describe(baseline)}")
    fits = tokens.dim() == 3 and tokens.shape[:2] == (job.batch, job.kv_heads) and tokens.shape[2] >= num_positions
    if tokens.dtype != torch.float32 or not fits or not tokens.is_contiguous():
        shape = f"[{job.batch}, {job.kv_heads}, >= {num_positions}]"
        raise ValueError(f"Expected contiguous float32 importance {shape}, got {_describe(tokens)}")
    job.importance, job.importance_length = tokens.numpy().ctypes.data, tokens.shape[2]
    job.baseline = baseline.numpy().ctypes.data


def _run(job: Job, spans: Sequence[Span], num_distinct_rows: int) -> None:
    num_threads = divide(job, spans, num_distinct_rows, torch.get_num_threads())
    table = spans[0] if len(spans) == 1 else (Span * len(spans))(*spans)
    job.spans, job.num_spans = ctypes.addressof(table), len(spans)

    queries_per_row = job.num_queries * job.query_heads
    max_slots = (job.batch - num_distinct_rows + 1) * queries_per_row // job.kv_heads
    all_scratch = num_threads * size_scratch(job, max_slots)
    num_partials = job.num_chunks * job.batch * queries_per_row * (job.value_width + 2)
    memory = torch.empty(all_scratch + 4 * num_partials, dtype=torch.uint8, device=_CPU)
    job.scratch = scratch = memory.data_ptr()
    job.partials = scratch + all_scratch

    address, build = ctypes.addressof(job), _build()
    for element in {span.element for span in spans}:
        run_on_threads(build.task_runner(element, job.query_element), address, num_threads)
        job.next_thread = job.next_task = 0
    merge_threads = num_threads if num_partials >= _MIN_THREADED_MERGE_FLOATS else 1
    run_on_threads(build.chunk_merger(), address, merge_threads)


@functools.cache
def _build() -> ModuleType:
    """Numba is slow to import, and a program whose KV fits on its GPUs never needs it."""
    from kvoffload.host_kernel import build

    return build
