"""What each thread runs: take tasks until none is left, then merge their partial results."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from kvoffload.host_kernel.codegen import inlined
from kvoffload.host_kernel.job import BLOCK_QUERIES, Job, Span
from kvoffload.host_kernel.state import (
    LOWEST,
    State,
    Task,
    block_at,
    find_visible,
    gather_queries,
    partial_results,
    row_state,
    scatter_results,
    stored_row,
)
from kvoffload.host_kernel.tile import LEAD_BYTES, STEP, Lookahead, Tile, attend_tile, ceil_div, count_advances
from kvoffload.host_kernel.vectors import as_pointer, take_ticket

_JOB, _SPAN = np.dtype(Job), np.dtype(Span)
_NEXT_THREAD, _NEXT_TASK = Job.next_thread.offset, Job.next_task.offset


class _Turn(NamedTuple):
    """One tile of one row. A task's rows take turns, since a token's rows are neighbours in memory."""

    number: int
    row: int
    start: int
    num_tokens: int
    """0 or less after the task's last turn."""
    address: int


@inlined
def _visible_turn(job: Any, span: Any, task: Task, memory: int, number: int) -> _Turn:
    """The first turn from `number` on in which some query sees a token."""
    while True:
        row = task.first_row + number % task.num_rows
        start = task.start + number // task.num_rows * job.tile_tokens
        num_tokens = min(job.tile_tokens, task.stop - start)
        if num_tokens <= 0 or find_visible(job, row_state(job, task, memory, row), start, num_tokens):
            address = span.records + (start - span.start) * span.token_stride
            address += stored_row(job, span, row) * span.row_stride + task.first_head * span.head_stride
            return _Turn(number, row, start, num_tokens, address)
        number += 1


@inlined
def _take_turn(element: int, job: Any, span: Any, task: Task, state: State, turn: _Turn, following: int) -> None:
    """Fold a tile into each head's state, while prefetching the tile at address `following`."""
    find_visible(job, state, turn.start, turn.num_tokens)
    stride, run_bytes = span.token_stride, task.num_heads * span.head_stride
    num_blocks = len(state.slots) // BLOCK_QUERIES
    step = ceil_div(STEP * span.head_stride, num_blocks * count_advances(job.key_width, job.value_width))
    ahead = Lookahead(following, following + run_bytes, run_bytes, stride, step, ceil_div(LEAD_BYTES, stride) * stride)
    for head in range(task.num_heads):
        first = turn.address + head * span.head_stride
        tile = Tile(first, turn.num_tokens, stride, job.key_width, job.value_width, span.head_stride - 8)
        for index in range(num_blocks):
            ahead = attend_tile(element, tile, block_at(state, head, index), job.softcap, state.scores, ahead)


@inlined
def _run_task(element: int, job: Any, span: Any, task: Task, memory: int) -> None:
    for row in range(task.first_row, task.first_row + task.num_rows):
        gather_queries(job, span, task, row, row_state(job, task, memory, row))
    turn = _visible_turn(job, span, task, memory, np.int64(0))  # a literal 0 would compile it twice
    while turn.num_tokens > 0:
        upcoming = _visible_turn(job, span, task, memory, turn.number + 1)
        following = upcoming.address if upcoming.num_tokens > 0 else turn.address
        _take_turn(element, job, span, task, row_state(job, task, memory, turn.row), turn, following)
        turn = upcoming
    for row in range(task.first_row, task.first_row + task.num_rows):
        scatter_results(job, task, row_state(job, task, memory, row))


@inlined
def _count_led_rows(job: Any, span: Any, row: int) -> int:
    """How many batch rows read the same stored row as `row`, or 0 if an earlier one does and so leads."""
    count = 0
    for other in range(job.batch):
        if stored_row(job, span, other) == stored_row(job, span, row):
            if other < row:
                return 0
            count += 1
    return count


@inlined
def run_tasks(element: int, address: int) -> None:
    """Take tasks of the job at `address`, leaving out the spans whose records are not of type `element`."""
    job = carray(as_pointer(address), 1, _JOB)[0]
    spans = carray(as_pointer(job.spans), job.num_spans, _SPAN)
    memory = job.scratch + take_ticket(address + _NEXT_THREAD) * job.task_rows * job.scratch_bytes
    row_parts, head_parts = ceil_div(job.batch, job.task_rows), ceil_div(job.kv_heads, job.task_heads)
    span_index = first_chunk = 0
    while True:
        ticket = take_ticket(address + _NEXT_TASK)
        chunk = ticket // head_parts // row_parts
        if chunk >= job.num_chunks:
            return
        while True:  # tickets only grow, so the search for the chunk's span resumes where it stopped
            span = spans[span_index]
            start = span.start + (chunk - first_chunk) * job.chunk_tokens
            if start < span.stop:
                break
            first_chunk += ceil_div(span.stop - span.start, job.chunk_tokens)
            span_index += 1
        stop = min(start + job.chunk_tokens, span.stop)
        row, head = ticket // head_parts % row_parts * job.task_rows, ticket % head_parts * job.task_heads
        num_rows, num_heads = min(job.task_rows, job.batch - row), min(job.task_heads, job.kv_heads - head)
        num_slots = _count_led_rows(job, span, row) * job.num_queries * (job.query_heads // job.kv_heads)
        if span.element == element and num_slots:
            task = Task(chunk, start, stop, row, num_rows, head, num_heads, num_slots)
            _run_task(element, job, span, task, memory)


@inlined
def merge_chunks(address: int) -> None:
    """Take groups of queries of the job at `address`, and combine the partial results of each."""
    job = carray(as_pointer(address), 1, _JOB)[0]
    partials = partial_results(job)
    num_outputs = partials.shape[1]
    outputs = carray(as_pointer(job.output), (num_outputs, job.value_width), np.float32)
    lse = carray(as_pointer(job.lse), num_outputs, np.float32)
    while True:
        first = take_ticket(address + _NEXT_TASK) * BLOCK_QUERIES
        if first >= num_outputs:
            return
        for index in range(first, min(first + BLOCK_QUERIES, num_outputs)):
            peak, total = LOWEST, 0.0
            for chunk in range(job.num_chunks):
                peak = max(peak, partials[chunk, index, -2])
            output = outputs[index]
            for column in range(len(output)):
                output[column] = 0
            for chunk in range(job.num_chunks):
                partial = partials[chunk, index]
                weight = np.float32(math.exp(partial[-2] - peak))
                total += weight * partial[-1]
                for column in range(len(output)):
                    output[column] += weight * partial[column]
            lse[index] = peak + math.log(total)
            if total != 0:
                for column in range(len(output)):
                    output[column] /= np.float32(total)
