"""A task's working state in its thread's scratch memory: filled from the queries, emptied into the results.

A *slot* is one of the queries that read a KV head of a stored row: there is one for each batch row that
shares the stored row, each query position and each head of the group.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import carray

from kvoffload.host_kernel import vectors as v
from kvoffload.host_kernel import words as w
from kvoffload.host_kernel.codegen import LANES, inlined
from kvoffload.host_kernel.job import BFLOAT16, BLOCK_QUERIES, ELEMENT_BYTES, FLOAT16, FLOAT32, PANEL_QUERIES
from kvoffload.host_kernel.panel import RUN_BYTES, RUN_WORDS
from kvoffload.host_kernel.results import LOWEST, write_chunk
from kvoffload.host_kernel.tile import Block, bits_below, ceil_div
from kvoffload.host_kernel.vectors import as_pointer

DIRECT, PAIRED, PACKED = range(3)
"""The tile routines, each in the module of its name."""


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
    routine: int


class State(NamedTuple):
    """A task's working state for one stored row. Copies of the last slot fill the last block or panel."""

    queries: int
    """The address of `[head, slot, job.query_bytes]`."""
    sums: Any
    """`[head, slot, column]`"""
    softmax: Any
    """`[head, block, peak or total or baseline, lane]`"""
    slots: Any
    """`[slot, (batch row, query index, head within the group)]`"""
    visible: Any
    """`[slot]`: the bits of the current tile's tokens that it sees."""


@inlined
def stored_row(job: Any, span: Any, row: int) -> int:
    return carray(as_pointer(span.rows), job.batch, np.int64)[row] if span.rows else row


@inlined
def read_together(job: Any, span: Any, row: int, other: int) -> bool:
    """Whether two batch rows are served by one task. Importance is kept for each row, so rows then read apart."""
    return row == other or (job.importance == 0 and stored_row(job, span, row) == stored_row(job, span, other))


@inlined
def row_state(job: Any, task: Task, memory: int, row: int) -> State:
    """Lay out a row's part of the thread's `memory`. `plan` must allow for what this takes."""
    queries = memory + job.workspace_bytes + row % job.task_rows * job.row_bytes
    multiple = BLOCK_QUERIES if task.routine == DIRECT else PANEL_QUERIES
    num_heads, num_slots = task.num_heads, ceil_div(task.num_slots, multiple) * multiple
    address = queries + num_heads * num_slots * job.query_bytes
    sums = carray(as_pointer(address), (num_heads, num_slots, job.sum_bytes // 4), np.float32)
    address += 4 * sums.size
    softmax = carray(as_pointer(address), (num_heads, num_slots // BLOCK_QUERIES, 3, LANES), np.float32)
    address += 4 * softmax.size
    slots = carray(as_pointer(address), (num_slots, 3), np.int64)
    visible = carray(as_pointer(address + 8 * slots.size), num_slots, np.int64)
    return State(queries, sums, softmax, slots, visible)


@inlined
def _address(array: Any) -> Any:
    """An array's address, signed like all the others here."""
    return np.int64(array.ctypes.data)


@inlined
def first_block(job: Any, state: State, head: int) -> Block:
    """The addresses of a head's first block of slots."""
    queries = state.queries + head * len(state.slots) * job.query_bytes
    sums, softmax = _address(state.sums) + head * state.sums.strides[0], _address(state.softmax)
    return Block(queries, sums, softmax + head * state.softmax.strides[0], _address(state.visible))


@inlined
def _copy_query(operand: int, job: Any, routine: int, source: int, queries: int, slot: int) -> None:
    """Write a query among a head's `queries` as its routine reads it, padded with zeros to whole vectors."""
    target, run_stride = queries + slot * job.query_bytes, RUN_BYTES
    if routine != DIRECT:
        target += slot % PANEL_QUERIES * (RUN_BYTES - job.query_bytes)
        run_stride *= PANEL_QUERIES
    as_pairs = operand == BFLOAT16 and routine != DIRECT
    for column in range(0, job.key_width, 2 * LANES if as_pairs else LANES):
        rest = job.key_width - column
        if as_pairs:
            words = w.load(BFLOAT16, BFLOAT16, (source,), column, rest)
        elif job.query_element == BFLOAT16:
            words = v.load(BFLOAT16, (source,), column, rest)
        elif job.query_element == FLOAT16:
            words = v.load(FLOAT16, (source,), column, rest)
        else:
            words = v.load(FLOAT32, (source,), column, rest)
        w.store_runs(target, run_stride, words)
        target += LANES // RUN_WORDS * run_stride


@inlined
def _output_index(job: Any, task: Task, state: State, head: int, slot: int) -> int:
    """A slot's place in `[batch, num_queries, query_heads]`."""
    query_head = (task.first_head + head) * (job.query_heads // job.kv_heads) + state.slots[slot, 2]
    return (state.slots[slot, 0] * job.num_queries + state.slots[slot, 1]) * job.query_heads + query_head


@inlined
def gather_queries(operand: int, job: Any, span: Any, task: Task, row: int, state: State) -> None:
    """Gather the queries of every batch row that reads together with `row`, and start their softmax."""
    group = job.query_heads // job.kv_heads
    slots = state.slots
    slot = 0
    for reader in range(row, job.batch):
        if read_together(job, span, row, reader):
            for index in range(job.num_queries):
                for member in range(group):
                    slots[slot, 0], slots[slot, 1], slots[slot, 2] = reader, index, member
                    slot += 1
    for spare in range(slot, len(slots)):
        for field in range(3):
            slots[spare, field] = slots[slot - 1, field]

    baselines = carray(as_pointer(job.baseline), job.batch * job.num_queries * job.query_heads, np.float32)
    for head in range(task.num_heads):
        for slot in range(len(slots)):
            block, query = slot // BLOCK_QUERIES, slot % BLOCK_QUERIES
            query_head = (task.first_head + head) * group + slots[slot, 2]
            offset = slots[slot, 0] * job.query_row_stride + slots[slot, 1] * job.query_token_stride
            source = job.query + (offset + query_head * job.query_head_stride) * ELEMENT_BYTES[job.query_element]
            _copy_query(operand, job, task.routine, source, first_block(job, state, head).queries, slot)
            for column in range(state.sums.shape[2]):
                state.sums[head, slot, column] = 0
            baseline = baselines[_output_index(job, task, state, head, slot)] if job.importance else np.float32(0)
            for lane in range(query, LANES, BLOCK_QUERIES):
                state.softmax[head, block, 0, lane] = LOWEST
                state.softmax[head, block, 1, lane] = 0
                state.softmax[head, block, 2, lane] = baseline


@inlined
def _unpadded(job: Any, row: int, start: int, num_tokens: int) -> int:
    """The bits of a row's tokens from `start` on that are not padding."""
    stride, bits, done = job.padding_token_stride, 0, 0
    address = job.padding + row * job.padding_row_stride + start * stride
    if stride == 1:
        for word in carray(as_pointer(address), num_tokens // 8, np.int64):
            # The product gathers the lowest bits of eight bytes in its highest byte.
            bits |= (word * 0x0102_0408_1020_4080 >> 56 & 0xFF) << done
            done += 8
    flags = carray(as_pointer(address), (num_tokens, stride), np.uint8)
    for token in range(done, num_tokens):
        bits |= (flags[token, 0] != 0) << token
    return bits


@inlined
def find_visible(job: Any, state: State, start: int, num_tokens: int) -> bool:
    """Note which of a tile's tokens each slot sees. Returns whether any sees one."""
    seen = present = 0
    for slot in range(len(state.slots)):
        row = state.slots[slot, 0]
        if slot == 0 or row != state.slots[slot - 1, 0]:
            present = _unpadded(job, row, start, num_tokens) if job.padding else bits_below(num_tokens)
        reach = job.position + state.slots[slot, 1] + 1 - start
        state.visible[slot] = present & bits_below(reach) & ~bits_below(reach - job.window)
        seen |= state.visible[slot]
    return seen != 0


@inlined
def scatter_results(job: Any, task: Task, state: State) -> None:
    """Hand the slots' sums, top scores and weights to `results`."""
    for head in range(task.num_heads):
        for slot in range(task.num_slots):
            block, query = slot // BLOCK_QUERIES, slot % BLOCK_QUERIES
            total = 0.0
            for lane in range(query, LANES, BLOCK_QUERIES):
                total += state.softmax[head, block, 1, lane]
            index, peak = _output_index(job, task, state, head, slot), state.softmax[head, block, 0, query]
            write_chunk(job, task.chunk, index, state.sums[head, slot], peak, total)
