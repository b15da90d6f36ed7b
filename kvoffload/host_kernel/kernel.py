"""What each thread runs: take tasks until none is left, then merge their partial results."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from kvoffload.host_kernel.job import BLOCK_QUERIES, LINE_FLOATS, TILE_TOKENS, Job, Span
from kvoffload.host_kernel.tile import STEP, TOKEN_SCORE_BYTES, Block, Lookahead, Tile, attend_tile, inlined
from kvoffload.host_kernel.vectors import LANES, as_pointer, take_ticket

_JOB, _SPAN = np.dtype(Job), np.dtype(Span)
_NEXT_THREAD, _NEXT_TASK = Job.next_thread.offset, Job.next_task.offset
# A finite stand-in for the top score of no tokens: subtracting -inf from -inf would give NaN.
_LOWEST = float(np.finfo(np.float32).min)


class _Task(NamedTuple):
    chunk: int
    start: int
    stop: int
    stored_row: int
    first_head: int
    num_heads: int


class _Scratch(NamedTuple):
    """A task's working state. A *slot* is one of the queries that read each of its KV heads."""

    scores: int
    vectors: Any
    """`[head, slot, query then weighted sum]`"""
    sums_column: int
    softmax: Any
    """`[head, block, peak or total, lane]`"""
    slots: Any
    """`[slot, (batch row, query index, head within the group)]`"""
    visible: Any
    """`[slot]`: the bits of the current tile's tokens that it sees."""


@inlined
def _ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


@inlined
def _stored_row(job: Any, span: Any, row: int) -> int:
    return carray(as_pointer(span.rows), job.batch, np.int64)[row] if span.rows else row


@inlined
def _partials(job: Any) -> Any:
    shape = (job.num_chunks, job.batch * job.num_queries * job.query_heads, job.value_width + 2)
    return carray(as_pointer(job.partials), shape, np.float32)


@inlined
def _carve_scratch(job: Any, address: int, num_heads: int, num_slots: int) -> _Scratch:
    num_blocks = _ceil_div(num_slots, BLOCK_QUERIES)
    num_slots = num_blocks * BLOCK_QUERIES
    sums_column = _ceil_div(job.key_width, LINE_FLOATS) * LINE_FLOATS
    width = sums_column + _ceil_div(job.value_width, LINE_FLOATS) * LINE_FLOATS
    scores = address
    address += TILE_TOKENS * TOKEN_SCORE_BYTES + 4 * LINE_FLOATS
    vectors = carray(as_pointer(address), (num_heads, num_slots, width), np.float32)
    address += 4 * vectors.size
    softmax = carray(as_pointer(address), (num_heads, num_blocks, 2, LANES), np.float32)
    address += 4 * softmax.size
    slots = carray(as_pointer(address), (num_slots, 3), np.int64)
    visible = carray(as_pointer(address + 8 * slots.size), num_slots, np.int64)
    return _Scratch(scores, vectors, sums_column, softmax, slots, visible)


@inlined
def _begin(job: Any, span: Any, task: _Task, scratch: _Scratch) -> None:
    """Gather the scaled queries of every batch row that reads the task's stored row."""
    group = job.query_heads // job.kv_heads
    slots = scratch.slots
    slot = 0
    for row in range(job.batch):
        if _stored_row(job, span, row) == task.stored_row:
            for index in range(job.num_queries * group):
                slots[slot, 0], slots[slot, 1], slots[slot, 2] = row, index // group, index % group
                slot += 1
    for spare in range(slot, len(slots)):  # copies fill the last block
        for field in range(3):
            slots[spare, field] = slots[slot - 1, field]

    shape = (job.batch, job.query_heads, job.num_queries, job.key_width)
    query = carray(as_pointer(job.query), shape, np.float32)
    for head in range(task.num_heads):
        for slot in range(len(slots)):
            source = query[slots[slot, 0], (task.first_head + head) * group + slots[slot, 2], slots[slot, 1]]
            target = scratch.vectors[head, slot]
            for column in range(len(target)):
                target[column] = 0
            for column in range(len(source)):
                target[column] = source[column] * job.scale
        for block in range(len(slots) // BLOCK_QUERIES):
            for lane in range(LANES):
                scratch.softmax[head, block, 0, lane] = _LOWEST
                scratch.softmax[head, block, 1, lane] = 0


@inlined
def _bits_below(count: int) -> int:
    return (1 << min(max(count, 0), TILE_TOKENS)) - 1


@inlined
def _find_visible(job: Any, scratch: _Scratch, start: int, num_tokens: int) -> bool:
    """Note which of a tile's tokens each slot sees. Returns whether any sees one."""
    seen = present = 0
    for slot in range(len(scratch.slots)):
        row = scratch.slots[slot, 0]
        if slot == 0 or row != scratch.slots[slot - 1, 0]:
            present = _bits_below(num_tokens)
            if job.padding:
                address = job.padding + row * job.padding_row_stride + start * job.padding_token_stride
                flags = carray(as_pointer(address), (num_tokens, job.padding_token_stride), np.uint8)
                for token in range(num_tokens):
                    present ^= (flags[token, 0] == 0) << token
        reach = job.position + scratch.slots[slot, 1] + 1 - start
        scratch.visible[slot] = present & _bits_below(reach) & ~_bits_below(reach - job.window)
        seen |= scratch.visible[slot]
    return seen != 0


@inlined
def _stream(element: int, job: Any, span: Any, task: _Task, scratch: _Scratch) -> None:
    """Attend to the task's tokens tile by tile, finishing all heads of one before the next."""
    stride, run_bytes = span.token_stride, task.num_heads * span.head_stride
    origin = span.records + task.stored_row * span.row_stride + task.first_head * span.head_stride
    num_blocks = len(scratch.slots) // BLOCK_QUERIES
    slot_bytes = scratch.vectors.strides[1]
    # The lookahead should cross one tile in the passes that the inner loops make over one tile.
    value_vectors = _ceil_div(job.value_width, LANES)
    passes = job.key_width // LANES + STEP * (value_vectors // STEP + value_vectors % STEP)
    step = _ceil_div(span.head_stride * STEP, passes * num_blocks)

    for start in range(task.start, task.stop, TILE_TOKENS):
        num_tokens = min(TILE_TOKENS, task.stop - start)
        if not _find_visible(job, scratch, start, num_tokens):
            continue
        first = origin + (start - span.start) * stride
        following = first + TILE_TOKENS * stride if start + TILE_TOKENS < task.stop else first
        ahead = Lookahead(following, following + run_bytes, run_bytes, stride, step)
        for head in range(task.num_heads):
            records = first + head * span.head_stride
            last = records + (num_tokens - 1) * stride
            tile = Tile(records, last, stride, job.key_width, job.value_width, span.head_stride - 8)
            for index in range(num_blocks):
                slot = index * BLOCK_QUERIES
                queries = np.int64(scratch.vectors[head, slot].ctypes.data)
                peak = np.int64(scratch.softmax[head, index].ctypes.data)
                visible = np.int64(scratch.visible.ctypes.data) + 8 * slot
                sums = queries + 4 * scratch.sums_column
                block = Block(queries, sums, slot_bytes, peak, peak + 4 * LANES, visible)
                ahead = attend_tile(element, tile, block, job.softcap, scratch.scores, ahead)


@inlined
def _finish(job: Any, task: _Task, scratch: _Scratch, num_slots: int) -> None:
    """Scatter the slots' states to the chunk's partial results."""
    group = job.query_heads // job.kv_heads
    for head in range(task.num_heads):
        for slot in range(num_slots):
            token = scratch.slots[slot, 0] * job.num_queries + scratch.slots[slot, 1]
            query_head = (task.first_head + head) * group + scratch.slots[slot, 2]
            partial = _partials(job)[task.chunk, token * job.query_heads + query_head]
            sums = scratch.vectors[head, slot, scratch.sums_column :]
            for column in range(job.value_width):
                partial[column] = sums[column]
            softmax = scratch.softmax[head, slot // BLOCK_QUERIES]
            total = 0.0
            for lane in range(slot % BLOCK_QUERIES, LANES, BLOCK_QUERIES):
                total += softmax[1, lane]
            partial[-2], partial[-1] = softmax[0, slot % BLOCK_QUERIES], total


@inlined
def _count_led_rows(job: Any, span: Any, row: int) -> int:
    """How many batch rows read the same stored row as `row`, or 0 if an earlier one does and so leads."""
    count = 0
    for other in range(job.batch):
        if _stored_row(job, span, other) == _stored_row(job, span, row):
            if other < row:
                return 0
            count += 1
    return count


@inlined
def run_tasks(element: int, address: int) -> None:
    """Take tasks of the job at `address`, leaving out the spans whose records are not of type `element`."""
    job = carray(as_pointer(address), 1, _JOB)[0]
    spans = carray(as_pointer(job.spans), job.num_spans, _SPAN)
    memory = job.scratch + take_ticket(address + _NEXT_THREAD) * job.scratch_bytes
    head_parts = _ceil_div(job.kv_heads, job.task_heads)
    span_index = first_chunk = 0
    while True:
        ticket = take_ticket(address + _NEXT_TASK)
        chunk, row = ticket // head_parts // job.batch, ticket // head_parts % job.batch
        if chunk >= job.num_chunks:
            return
        while True:  # tickets only grow, so the search for the chunk's span resumes where it stopped
            span = spans[span_index]
            start = span.start + (chunk - first_chunk) * job.chunk_tokens
            if start < span.stop:
                break
            first_chunk += _ceil_div(span.stop - span.start, job.chunk_tokens)
            span_index += 1
        num_slots = _count_led_rows(job, span, row) * job.num_queries * (job.query_heads // job.kv_heads)
        if span.element != element or not num_slots:
            continue
        first_head = ticket % head_parts * job.task_heads
        num_heads = min(job.task_heads, job.kv_heads - first_head)
        stop = min(start + job.chunk_tokens, span.stop)
        task = _Task(chunk, start, stop, _stored_row(job, span, row), first_head, num_heads)
        scratch = _carve_scratch(job, memory, num_heads, num_slots)
        _begin(job, span, task, scratch)
        _stream(element, job, span, task, scratch)
        _finish(job, task, scratch, num_slots)


@inlined
def merge_chunks(address: int) -> None:
    """Take groups of queries of the job at `address`, and combine the partial results of each."""
    job = carray(as_pointer(address), 1, _JOB)[0]
    partials = _partials(job)
    num_outputs = partials.shape[1]
    outputs = carray(as_pointer(job.output), (num_outputs, job.value_width), np.float32)
    lse = carray(as_pointer(job.lse), num_outputs, np.float32)
    while True:
        first = take_ticket(address + _NEXT_TASK) * BLOCK_QUERIES
        if first >= num_outputs:
            return
        for index in range(first, min(first + BLOCK_QUERIES, num_outputs)):
            peak, total = _LOWEST, 0.0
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
