"""What each thread runs: take tasks until none is left, and in a second pass merge their partial results."""

from typing import Any, NamedTuple

import numpy as np
from numba import carray

from kvoffload.host_kernel import direct, packed, paired
from kvoffload.host_kernel.codegen import inlined
from kvoffload.host_kernel.job import BFLOAT16, PANEL_QUERIES, Job, Span
from kvoffload.host_kernel.results import merge
from kvoffload.host_kernel.state import (
    DIRECT,
    PACKED,
    PAIRED,
    Task,
    find_visible,
    first_block,
    gather_queries,
    read_together,
    row_state,
    scatter_results,
    stored_row,
)
from kvoffload.host_kernel.tile import LEAD_BYTES, STEP, Lookahead, Tile, ceil_div
from kvoffload.host_kernel.vectors import as_pointer, take_ticket

_JOB, _SPAN = np.dtype(Job), np.dtype(Span)
_NEXT_THREAD, _NEXT_TASK = Job.next_thread.offset, Job.next_task.offset
_MERGED_AT_ONCE = 32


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
def _take_turn(
    element: int, operand: int, job: Any, span: Any, task: Task, memory: int, turn: _Turn, following: int
) -> None:
    """Fold a tile into each head's state, while prefetching the tile at address `following`."""
    state = row_state(job, task, memory, turn.row)
    find_visible(job, state, turn.start, turn.num_tokens)
    stride, run_bytes, num_slots = span.token_stride, task.num_heads * span.head_stride, len(state.slots)
    if task.routine == DIRECT:
        num_advances = direct.count_advances(job, num_slots)
    elif task.routine == PAIRED:
        num_advances = paired.count_advances(job)
    else:
        num_advances = packed.count_advances(operand, job, num_slots)
    step = ceil_div(run_bytes, max(task.num_heads * num_advances // STEP, 1))
    lead = ceil_div(LEAD_BYTES, stride) * stride
    ahead = Lookahead(following, following + run_bytes, run_bytes, stride, step, lead)
    for head in range(task.num_heads):
        importance = job.importance
        if importance:
            run = turn.row * job.kv_heads + task.first_head + head
            importance += 4 * (run * job.importance_length + turn.start)
        tile = Tile(turn.address + head * span.head_stride, turn.num_tokens, stride, importance)
        block = first_block(job, state, head)
        if task.routine == DIRECT:
            ahead = direct.attend_tile(element, job, tile, block, num_slots, memory, ahead)
        elif task.routine == PAIRED:
            ahead = paired.attend_tile(element, operand, job, tile, block, memory, ahead)
        else:
            ahead = packed.attend_tile(element, operand, job, tile, block, num_slots, memory, ahead)


@inlined
def _run_task(element: int, operand: int, job: Any, span: Any, task: Task, memory: int) -> None:
    for row in range(task.first_row, task.first_row + task.num_rows):
        gather_queries(operand, job, span, task, row, row_state(job, task, memory, row))
    turn = _visible_turn(job, span, task, memory, np.int64(0))  # a literal 0 would compile it twice
    while turn.num_tokens > 0:
        upcoming = _visible_turn(job, span, task, memory, turn.number + 1)
        following = upcoming.address if upcoming.num_tokens > 0 else turn.address
        _take_turn(element, operand, job, span, task, memory, turn, following)
        turn = upcoming
    for row in range(task.first_row, task.first_row + task.num_rows):
        scatter_results(job, task, row_state(job, task, memory, row))


@inlined
def _count_led_rows(job: Any, span: Any, row: int) -> int:
    """How many batch rows read together with `row`, or 0 if an earlier one does and so leads."""
    count = 0
    for other in range(job.batch):
        if read_together(job, span, row, other):
            if other < row:
                return 0
            count += 1
    return count


@inlined
def _choose_routine(element: int, operand: int, job: Any, num_slots: int) -> int:
    if num_slots < job.min_panel_slots:
        return DIRECT
    are_pairs = element == BFLOAT16 and operand == BFLOAT16 and job.key_width % paired.RUN_COLUMNS == 0
    return PAIRED if are_pairs and num_slots <= PANEL_QUERIES else PACKED


@inlined
def run_tasks(element: int, operand: int, address: int) -> None:
    """Take tasks of the job at `address`, leaving out the spans whose records are not of type `element`."""
    job = carray(as_pointer(address), 1, _JOB)[0]
    spans = carray(as_pointer(job.spans), job.num_spans, _SPAN)
    memory = job.scratch + take_ticket(address + _NEXT_THREAD) * (job.workspace_bytes + job.task_rows * job.row_bytes)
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
            routine = _choose_routine(element, operand, job, num_slots)
            task = Task(chunk, start, stop, row, num_rows, head, num_heads, num_slots, routine)
            _run_task(element, operand, job, span, task, memory)


@inlined
def merge_chunks(address: int) -> None:
    """Take groups of queries of the job at `address`, and combine the partial results of each."""
    job = carray(as_pointer(address), 1, _JOB)[0]
    num_outputs = job.batch * job.num_queries * job.query_heads
    while True:
        first = take_ticket(address + _NEXT_TASK) * _MERGED_AT_ONCE
        if first >= num_outputs:
            return
        for index in range(first, min(first + _MERGED_AT_ONCE, num_outputs)):
            merge(job, index)
