"""A task's working state in its thread's scratch memory: filled from the queries, emptied into the results.

A *slot* is one of the queries that read a KV head of a stored row: there is one for each batch row that
shares the stored row, each query position and each head of the group.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import carray

from kvoffload.host_kernel.codegen import LANES, inlined
from kvoffload.host_kernel.job import BLOCK_QUERIES, LINE_FLOATS, TILE_TOKENS
from kvoffload.host_kernel.tile import SCORES_BYTES, Block, ceil_div
from kvoffload.host_kernel.vectors import as_pointer

# A finite stand-in for the top score of no tokens: subtracting -inf from -inf would give NaN.
LOWEST = float(np.finfo(np.float32).min)


class Task(NamedTuple):
    """Positions `start` to `stop` of one span, for a range of batch rows and a range of KV heads."""

    chunk: int
    start: int
    stop: int
    first_row: int
    num_rows: int
    first_head: int
    num_heads: int
    num_slots: int


class State(NamedTuple):
    """A task's working state for one stored row."""

    scores: int
    """The address of scratch for one tile's scores."""
    vectors: Any
    """`[head, slot, query then weighted sum]`"""
    sums_column: int
    """Where the sum starts. It and the query are padded to whole cache lines."""
    softmax: Any
    """`[head, block, peak or total, lane]`"""
    slots: Any
    """`[slot, (batch row, query index, head within the group)]`"""
    visible: Any
    """`[slot]`: the bits of the current tile's tokens that it sees."""


@inlined
def stored_row(job: Any, span: Any, row: int) -> int:
    return carray(as_pointer(span.rows), job.batch, np.int64)[row] if span.rows else row


@inlined
def partial_results(job: Any) -> Any:
    shape = (job.num_chunks, job.batch * job.num_queries * job.query_heads, job.value_width + 2)
    return carray(as_pointer(job.partials), shape, np.float32)


@inlined
def row_state(job: Any, task: Task, memory: int, row: int) -> State:
    """Lay out a row's part of the thread's `memory`. `job.scratch_floats` must cover what this takes."""
    address = memory + row % job.task_rows * job.scratch_bytes
    num_heads, num_blocks = task.num_heads, ceil_div(task.num_slots, BLOCK_QUERIES)
    num_slots = num_blocks * BLOCK_QUERIES
    sums_column = ceil_div(job.key_width, LINE_FLOATS) * LINE_FLOATS
    width = sums_column + ceil_div(job.value_width, LINE_FLOATS) * LINE_FLOATS
    scores = address
    address += SCORES_BYTES
    vectors = carray(as_pointer(address), (num_heads, num_slots, width), np.float32)
    address += 4 * vectors.size
    softmax = carray(as_pointer(address), (num_heads, num_blocks, 2, LANES), np.float32)
    address += 4 * softmax.size
    slots = carray(as_pointer(address), (num_slots, 3), np.int64)
    visible = carray(as_pointer(address + 8 * slots.size), num_slots, np.int64)
    return State(scores, vectors, sums_column, softmax, slots, visible)


@inlined
def _address(array: Any) -> Any:
    """An array's address, signed like all the others here."""
    return np.int64(array.ctypes.data)


@inlined
def block_at(state: State, head: int, index: int) -> Block:
    """The addresses of the `index`th block of slots on a head."""
    slot = index * BLOCK_QUERIES
    queries = _address(state.vectors[head, slot])
    peak = _address(state.softmax[head, index])
    visible = _address(state.visible) + 8 * slot
    return Block(queries, queries + 4 * state.sums_column, state.vectors.strides[1], peak, peak + 4 * LANES, visible)


@inlined
def gather_queries(job: Any, span: Any, task: Task, row: int, state: State) -> None:
    """Gather the scaled queries of every batch row that reads the same stored row as `row`."""
    group = job.query_heads // job.kv_heads
    slots = state.slots
    slot = 0
    for reader in range(row, job.batch):
        if stored_row(job, span, reader) == stored_row(job, span, row):
            for index in range(job.num_queries * group):
                slots[slot, 0], slots[slot, 1], slots[slot, 2] = reader, index // group, index % group
                slot += 1
    for spare in range(slot, len(slots)):  # copies fill the last block
        for field in range(3):
            slots[spare, field] = slots[slot - 1, field]

    shape = (job.batch, job.query_heads, job.num_queries, job.key_width)
    query = carray(as_pointer(job.query), shape, np.float32)
    for head in range(task.num_heads):
        for slot in range(len(slots)):
            source = query[slots[slot, 0], (task.first_head + head) * group + slots[slot, 2], slots[slot, 1]]
            target = state.vectors[head, slot]
            for column in range(len(target)):
                target[column] = 0
            for column in range(len(source)):
                target[column] = source[column] * job.scale
        for block in range(len(slots) // BLOCK_QUERIES):
            for lane in range(LANES):
                state.softmax[head, block, 0, lane] = LOWEST
                state.softmax[head, block, 1, lane] = 0


@inlined
def _bits_below(count: int) -> int:
    return (1 << min(max(count, 0), TILE_TOKENS)) - 1


@inlined
def find_visible(job: Any, state: State, start: int, num_tokens: int) -> bool:
    """Note which of a tile's tokens each slot sees. Returns whether any sees one."""
    seen = present = 0
    for slot in range(len(state.slots)):
        row = state.slots[slot, 0]
        if slot == 0 or row != state.slots[slot - 1, 0]:
            present = _bits_below(num_tokens)
            if job.padding:
                address = job.padding + row * job.padding_row_stride + start * job.padding_token_stride
                flags = carray(as_pointer(address), (num_tokens, job.padding_token_stride), np.uint8)
                for token in range(num_tokens):
                    present ^= (flags[token, 0] == 0) << token
        reach = job.position + state.slots[slot, 1] + 1 - start
        state.visible[slot] = present & _bits_below(reach) & ~_bits_below(reach - job.window)
        seen |= state.visible[slot]
    return seen != 0


@inlined
def scatter_results(job: Any, task: Task, state: State) -> None:
    """Copy the slots' sums, top scores and weights to the chunk's partial results."""
    group = job.query_heads // job.kv_heads
    for head in range(task.num_heads):
        for slot in range(task.num_slots):
            token = state.slots[slot, 0] * job.num_queries + state.slots[slot, 1]
            query_head = (task.first_head + head) * group + state.slots[slot, 2]
            partial = partial_results(job)[task.chunk, token * job.query_heads + query_head]
            sums = state.vectors[head, slot, state.sums_column :]
            for column in range(job.value_width):
                partial[column] = sums[column]
            softmax = state.softmax[head, slot // BLOCK_QUERIES]
            total = 0.0
            for lane in range(slot % BLOCK_QUERIES, LANES, BLOCK_QUERIES):
                total += softmax[1, lane]
            partial[-2], partial[-1] = softmax[0, slot % BLOCK_QUERIES], total
