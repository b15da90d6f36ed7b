"""From each chunk's weighted sums to the output. A query's `index` is its place in `[batch, queries, query_heads]`."""

import math
from typing import Any

import numpy as np
from numba import carray

from kvoffload.host_kernel.codegen import inlined
from kvoffload.host_kernel.job import BFLOAT16
from kvoffload.host_kernel.vectors import as_pointer

# A finite stand-in for the top score of no tokens: subtracting -inf from -inf would give NaN.
LOWEST = float(np.finfo(np.float32).min)


@inlined
def _partial(job: Any, chunk: int, index: int) -> Any:
    width, num_outputs = job.value_width + 2, job.batch * job.num_queries * job.query_heads
    return carray(as_pointer(job.partials + 4 * width * (chunk * num_outputs + index)), width, np.float32)


@inlined
def _as_bfloat16(value: Any) -> Any:
    """The bits of the nearest bfloat16, ties to even."""
    bits = np.float32(value).view(np.uint32)
    return np.uint16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if value == value else 0x7FC0)


@inlined
def _write_output(job: Any, index: int, sums: Any, peak: float, total: float) -> None:
    carray(as_pointer(job.lse), index + 1, np.float32)[index] = peak + math.log(total)
    width, divisor = job.value_width, np.float32(total if total != 0 else 1.0)
    if job.output_element == BFLOAT16:
        halves = carray(as_pointer(job.output + 2 * width * index), width, np.uint16)
        for column in range(width):
            halves[column] = _as_bfloat16(sums[column] / divisor)
    else:
        floats = carray(as_pointer(job.output + 4 * width * index), width, np.float32)
        for column in range(width):
            floats[column] = sums[column] / divisor


@inlined
def write_chunk(job: Any, chunk: int, index: int, sums: Any, peak: float, total: float) -> None:
    """Keep a query's result over one chunk. That of the only chunk is the output."""
    if job.num_chunks == 1:
        _write_output(job, index, sums, peak, total)
        return
    partial = _partial(job, chunk, index)
    for column in range(job.value_width):
        partial[column] = sums[column]
    partial[-2], partial[-1] = peak, total


@inlined
def merge(job: Any, index: int) -> None:
    """Combine a query's results over all chunks, in order."""
    peak, total, sums = LOWEST, 0.0, _partial(job, 0, index)
    for chunk in range(job.num_chunks):
        peak = max(peak, _partial(job, chunk, index)[-2])
    for chunk in range(job.num_chunks):
        partial = _partial(job, chunk, index)
        weight = np.float32(math.exp(partial[-2] - peak))
        total += weight * partial[-1]
        if chunk:
            for column in range(job.value_width):
                sums[column] += weight * partial[column]
        else:
            for column in range(job.value_width):
                sums[column] *= weight
    _write_output(job, index, sums, peak, total)
