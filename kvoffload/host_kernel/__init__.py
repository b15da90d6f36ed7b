"""Attention on the CPU: at the speed of memory for few queries on a KV head, and of a matrix product for many.

A call is checked and divided by `plan`, described as a `job`, and run here. The compiled side is, from the
outside in: `build` (entry points and their cache), `kernel` (tasks), `state` (their memory), `results`, the routines
`direct`, `paired` and `packed`, `panel` and `tile` (what those share), `functions` (exp and tanh), `vectors` and
`words` (SIMD operations) and `codegen` (the SIMD type).
"""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from device_maps.compat import torch_extension_path
from kvoffload.host_kernel.job import Job
from kvoffload.host_kernel.plan import FLOATS, plan_call
from kvoffload.records import Layout, Piece, Tier

__all__ = ["FLOATS", "MAX_SLOTS", "Call", "Importance", "attend", "load"]

# Queries on each KV head in one job, whose sums then stay in the CPU's caches. Reading the KV again for more
# of them costs little beside their arithmetic.
MAX_SLOTS = 256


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
    if query.shape[2] > 1 and query.shape[2] > (most := max(MAX_SLOTS * layout.heads // (query.shape[1] or 1), 1)):
        whole = functools.partial(attend, scale=scale, window=window, softcap=softcap, padding=padding, dtype=dtype)
        step, parts = math.ceil(query.shape[2] / math.ceil(query.shape[2] / most)), []
        for at in range(0, query.shape[2], step):
            own = importance and importance._replace(baseline=importance.baseline[:, at : at + step])
            parts.append(whole(query[:, :, at : at + step], pieces, layout, position=position + at, importance=own))
        return torch.cat([output for output, _ in parts], dim=1), torch.cat([lse for _, lse in parts], dim=1)
    if query.dtype not in FLOATS:
        query = query.float()
    if query.stride(3) != 1:
        query = query.contiguous()
    call = Call(query, pieces, layout, scale, position, dtype, window, softcap, padding, importance)
    return call.run(query, list(map(_address, pieces))), call.lse


class Call:
    """A checked and divided call of `attend`, with its scratch memory. The layers of one step can each `run` it."""

    def __init__(
        self,
        query: Tensor,
        pieces: Sequence[Piece],
        layout: Layout,
        scale: float,
        position: int,
        dtype: torch.dtype,
        window: int | None = None,
        softcap: float | None = None,
        padding: Tensor | None = None,
        importance: Importance | None = None,
    ) -> None:
        """`query` is in one of `FLOATS`, and dense along its width."""
        batch, query_heads, num_queries, _ = shape = query.shape
        self._dtype, self._written = dtype, dtype if dtype is torch.bfloat16 else torch.float32
        self._shape = batch, num_queries, query_heads, layout.value_width
        self.lse = query.new_empty(self._shape[:3], dtype=torch.float32)
        """That of the last run."""
        shapes = tuple([(piece.records.shape, piece.records.dtype, piece.start, piece.rows) for piece in pieces])
        if window is None and pieces:  # Queries behind all keys see the same anywhere, so later steps share this plan.
            position = min(position, max([start + size[0] for size, _, start, _ in shapes]))
        of_query, threads = (shape, query.stride(), query.dtype, self._written), torch.get_num_threads()
        self._plan = plan = plan_call(layout, *of_query, shapes, position, window, importance is not None, threads)
        if plan is None:
            self.lse.fill_(-torch.inf)
            return
        job, spans = Job.from_buffer_copy(plan.job), type(plan.spans).from_buffer_copy(plan.spans)
        job.scale, job.softcap, job.spans, job.lse = scale, softcap or 0.0, ctypes.addressof(spans), self.lse.data_ptr()
        baseline = importance and importance.baseline.contiguous()
        if padding is not None:
            _set_padding(job, padding, plan.num_positions)
        if importance is not None and baseline is not None:
            _set_importance(job, importance.tokens, baseline, plan.num_positions)
        memory = self.lse.new_empty((plan.scratch_bytes + plan.partials_bytes) // 4)
        job.scratch = scratch = memory.data_ptr()
        job.partials = scratch + plan.scratch_bytes
        self._job, self._address = job, ctypes.addressof(job)
        self._spans = [(span, span.records, index) for span, index in zip(spans, plan.pieces, strict=True)]
        self._referenced = spans, memory, padding, importance, baseline  # The job has only their addresses.

    def run(self, query: Tensor, addresses: Sequence[int]) -> Tensor:
        """The output. It trusts `query`, and the pieces at `addresses`, to be laid out as those it was made for."""
        if self._plan is None:
            return query.new_zeros(self._shape, dtype=self._dtype)
        job, address, output = self._job, self._address, query.new_empty(self._shape, dtype=self._written)
        job.query, job.output = query.data_ptr(), output.data_ptr()
        for span, offset, index in self._spans:
            span.records = addresses[index] + offset
        for function, num_threads in self._plan.passes:
            job.next_thread = job.next_task = 0
            if num_threads == 1:
                function.ctypes(address)
            elif parallel := _openmp_parallel():
                parallel(function.address, address, num_threads, 0)
            else:
                with ThreadPoolExecutor(num_threads) as pool:
                    pool.map(function.ctypes, [address] * num_threads)
        return output if self._written is self._dtype else output.to(self._dtype)


def load(dtype: torch.dtype) -> None:
    """Loads or compiles the kernel for `dtype` now, so that the first token does not wait for that."""
    if dtype in FLOATS:
        query, records = (torch.zeros((1, 1, 1, width), dtype=dtype, device="cpu") for width in (16, 32))
        attend(query, [Piece(records, 0)], Layout(1, 16, 16, dtype, dtype), scale=1.0, position=0)


@functools.cache
def _openmp_parallel() -> Callable[..., None] | None:
    """The call behind `#pragma omp parallel`, which the GNU, LLVM and Intel runtimes all export.

    It runs a job on torch's own threads. Those spin for a while after each matmul, so a second pool would compete with
    them. Numba's pools are also unsuitable: one sets the process's OpenMP thread count, another is not thread-safe.
    """
    try:
        # A lookup through torch's extension searches the libraries that it links to.
        parallel = ctypes.CDLL(torch_extension_path).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel.restype = None
    return parallel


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
