"""Attention on the CPU: at the speed of memory for few queries on a KV head, and of a matrix product for many.

A call is checked and divided by `plan`, described as a `job`, and run by `threads`. The compiled side is, from the
outside in: `build` (entry points and their cache), `kernel` (tasks), `state` (their memory), `results`, the routines
`direct`, `paired` and `packed`, `panel` and `tile` (what those share), `functions` (exp and tanh), `vectors` and
`words` (SIMD operations) and `codegen` (the SIMD type).
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvoffload.host_kernel.job import Job
from kvoffload.host_kernel.plan import FLOATS, plan_call
from kvoffload.host_kernel.threads import run_on_threads
from kvoffload.records import Layout, Piece, Tier

__all__ = ["Importance", "attend"]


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
    layout: Layout,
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
    if not query.is_cpu:
        raise ValueError(f"Expected a CPU query, got {_describe(query)}")
    if query.dtype not in FLOATS:
        query = query.float()
    if (strides := query.stride())[3] != 1:
        query = query.contiguous()
        strides = query.stride()
    batch, query_heads, num_queries, _ = shape = query.shape
    written = dtype if dtype is torch.bfloat16 else torch.float32
    lse = query.new_empty(batch, num_queries, query_heads, dtype=torch.float32)
    output = query.new_empty(batch, num_queries, query_heads, layout.value_width, dtype=written)
    shapes = tuple([(piece.records.shape, piece.records.dtype, piece.start, piece.rows) for piece in pieces])
    apart, threads = importance is not None, torch.get_num_threads()
    plan = plan_call(layout, shape, strides, query.dtype, written, shapes, position, window, apart, threads)
    if plan is None:
        return output.zero_().to(dtype), lse.fill_(-torch.inf)

    # The job holds addresses only, so what they point to must stay referenced until it has run.
    job, spans = Job.from_buffer_copy(plan.job), type(plan.spans).from_buffer_copy(plan.spans)
    for span, index in enumerate(plan.pieces):
        spans[span].records += _address(pieces[index])
    job.scale, job.softcap, job.spans = scale, softcap or 0.0, ctypes.addressof(spans)
    job.query, job.output, job.lse = query.data_ptr(), output.data_ptr(), lse.data_ptr()
    if padding is not None:
        _set_padding(job, padding, plan.num_positions)
    if importance is not None:
        baseline = importance.baseline.contiguous()
        _set_importance(job, importance.tokens, baseline, plan.num_positions)
    memory = lse.new_empty((plan.scratch_bytes + plan.partials_bytes) // 4)
    job.scratch = scratch = memory.data_ptr()
    job.partials = scratch + plan.scratch_bytes
    address = ctypes.addressof(job)
    for function, num_threads in plan.passes:
        job.next_thread = job.next_task = 0
        run_on_threads(function, address, num_threads)
    return output if written is dtype else output.to(dtype), lse


def load(dtype: torch.dtype) -> None:
    """Loads or compiles the kernel for `dtype` now, so that the first token does not wait for that."""
    if dtype in FLOATS:
        query, records = (torch.zeros((1, 1, 1, width), dtype=dtype, device="cpu") for width in (16, 32))
        attend(query, [Piece(records, 0)], Layout(1, 16, 16, dtype, dtype), scale=1.0, position=0)


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"


def _address(piece: Piece) -> int:
    records = piece.records
    if not records.is_contiguous():
        raise ValueError(f"Expected contiguous records, got {_describe(records)}")
    if piece.tier is Tier.DEVICE and records.is_cpu:
        return records.data_ptr()
    # Slower, but `numpy` refuses memory that the CPU cannot read. It has no bfloat16.
    return records.view(torch.uint8).numpy().ctypes.data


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
