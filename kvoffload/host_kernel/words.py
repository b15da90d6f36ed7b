"""SIMD operations on the 32-bit words of `panel`. `Vectors` carry a pair of bfloat16 as a float's bits."""

import functools
from typing import Any

from llvmlite import ir
from numba import types

from kvoffload.host_kernel.codegen import (
    FLOATS,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    Typed,
    Vectors,
    call,
    deal,
    fused,
    operation,
    pointer_to,
    shuffle,
    splat,
)
from kvoffload.host_kernel.job import BFLOAT16, BLOCK_QUERIES, FLOAT32
from kvoffload.host_kernel.vectors import load_stored, widen

_HALVES = ir.VectorType(I16, 2 * LANES)
# A minimax fit of `2**x` for `0 <= x < 1`, highest power first.
_POWER_SERIES = (0.0134266886, 0.0522424672, 0.241280208, 0.693044844, 1.0)


@operation
def load(element: Any, operand: Any, addresses: Any, column: Any, num_columns: Any) -> Typed:
    """One vector of words from `column` elements past each address. Elements from `num_columns` on are 0."""
    kind, as_floats = element.literal_value, operand.literal_value == FLOAT32

    def convert(builder: Any, stored: Any) -> Any:
        if as_floats:
            return widen(builder, kind, stored)
        if kind != BFLOAT16:  # int8, which bfloat16 holds exactly
            floats = builder.sitofp(stored, ir.VectorType(ir.FloatType(), 2 * LANES))
            halves = builder.bitcast(floats, ir.VectorType(I16, 4 * LANES))
            stored = shuffle(builder, halves, halves, range(1, 4 * LANES, 2))
        return builder.bitcast(stored, FLOATS)

    def emit(builder: Any, _: Any, __: Any, addresses: Any, column: Any, num_columns: Any) -> Any:
        length = LANES if as_floats else 2 * LANES
        return [convert(builder, load_stored(builder, kind, length, at, column, num_columns)) for at in addresses]

    return Vectors(addresses.count), emit


def _transposed(builder: Any, vectors: list[Any]) -> list[Any]:
    """The transpose of `LANES` vectors, or of each 128 bits of four vectors."""
    for level in range(len(vectors).bit_length() - 1):
        evens, odds = deal(builder, vectors, level)
        vectors = evens + odds
    return vectors


@operation
def transpose(vectors: Any) -> Typed:
    """Transpose `LANES` vectors."""
    return vectors, _transposed


@operation
def as_scores(products: Any) -> Typed:
    """From a strip for each query, the vectors of scores of each block in turn.

    Lane `4 * i + j` of a product must be for token `j * LANES / 4 + i`, so that no lane leaves its 128 bits.
    """

    def emit(builder: Any, products: Any) -> Any:
        blocks = [products[first : first + 2 * BLOCK_QUERIES] for first in range(0, LANES, 2 * BLOCK_QUERIES)]
        return [vector for block in blocks for half in range(2) for vector in _transposed(builder, block[half::2])]

    return products, emit


@operation
def repeat_run(addresses: Any, offset: Any) -> Typed:
    """For each address, a vector filled with the run of four words that lies `offset` bytes past it."""
    four = ir.VectorType(ir.FloatType(), 4)

    def emit(builder: Any, addresses: Any, offset: Any) -> Any:
        runs = [builder.load(pointer_to(builder, address, offset, four), align=1) for address in addresses]
        return [shuffle(builder, run, run, [lane % 4 for lane in range(LANES)]) for run in runs]

    return Vectors(addresses.count), emit


@operation
def store_runs(address: Any, stride: Any, vector: Any) -> Typed:
    """Write each run of four words of a single vector, `stride` bytes apart."""

    def emit(builder: Any, address: Any, stride: Any, vector: Any) -> None:
        for index in range(LANES // 4):
            run = shuffle(builder, vector[0], vector[0], range(4 * index, 4 * index + 4))
            builder.store(run, pointer_to(builder, address, builder.mul(stride, I64(index)), run.type), align=4)

    return types.void, emit


@operation
def runs_as_scores(products: Any) -> Typed:
    """From vectors `[8 tokens, 2 blocks]` of lanes `[query, word of a run]`, each block's two vectors of scores."""
    by_token = [lane for token in range(4) for lane in range(token, LANES, 4)]

    def sum_runs(builder: Any, vectors: list[Any]) -> Any:
        for level in range(2):
            vectors = list(map(builder.fadd, *deal(builder, vectors, level)))
        return shuffle(builder, vectors[0], vectors[0], by_token)

    return Vectors(4), lambda builder, products: [
        sum_runs(builder, products[block::2][token : token + 4]) for block in range(2) for token in (0, 4)
    ]


@operation
def interleave(tokens: Any) -> Typed:
    """From a vector of bfloat16 for each of two tokens, two vectors with a pair for each column."""

    def emit(builder: Any, tokens: Any) -> Any:
        first, second = (builder.bitcast(vector, _HALVES) for vector in tokens)
        lanes = [column + source for column in range(2 * LANES) for source in (0, 2 * LANES)]
        parts = lanes[: 2 * LANES], lanes[2 * LANES :]
        return [builder.bitcast(shuffle(builder, first, second, part), FLOATS) for part in parts]

    return tokens, emit


@operation
def pair_tokens(weights: Any) -> Typed:
    """Round two vectors of floats `[token, query]` to one vector of bfloat16 `[pair of tokens, query, 2]`."""
    lanes = [
        2 * ((token + second) * BLOCK_QUERIES + query) + 1
        for token in range(0, 2 * LANES // BLOCK_QUERIES, 2)
        for query in range(BLOCK_QUERIES)
        for second in range(2)
    ]

    def emit(builder: Any, weights: Any) -> Any:
        rounded = (builder.add(builder.bitcast(vector, INTS), INTS(0x8000)) for vector in weights)
        first, second = (builder.bitcast(vector, _HALVES) for vector in rounded)
        return [builder.bitcast(shuffle(builder, first, second, lanes), FLOATS)]

    return Vectors(1), emit


@operation
def power_of_two(vectors: Any) -> Typed:
    """`2**x` within 3e-6, in six instructions of AVX-512."""
    every_lane, usual_rounding, round_down = I16(-1), I32(4), I32(9)

    def power(builder: Any, x: Any) -> Any:
        fraction = call(
            builder, "llvm.x86.avx512.mask.reduce.ps.512", FLOATS, x, round_down, x, every_lane, usual_rounding
        )
        series = FLOATS(_POWER_SERIES[0])
        for coefficient in _POWER_SERIES[1:]:
            series = fused(builder, series, fraction, FLOATS(coefficient))
        return call(builder, "llvm.x86.avx512.mask.scalef.ps.512", FLOATS, series, x, x, every_lane, usual_rounding)

    return vectors, lambda builder, vectors: [power(builder, x) for x in vectors]


@operation
def any_above(vectors: Any, limit: Any) -> Typed:
    """Whether a lane exceeds a float64 `limit`. NaN does."""

    def emit(builder: Any, vectors: Any, limit: Any) -> Any:
        limits = splat(builder, builder.fptrunc(limit, ir.FloatType()))
        above = functools.reduce(builder.or_, (builder.fcmp_unordered(">", vector, limits) for vector in vectors))
        return builder.icmp_unsigned("!=", builder.bitcast(above, ir.IntType(LANES)), ir.IntType(LANES)(0))

    return types.boolean, emit


@operation
def add_both(vectors: Any) -> Typed:
    """The sum of two vectors."""
    return Vectors(1), lambda builder, vectors: [builder.fadd(*vectors)]
