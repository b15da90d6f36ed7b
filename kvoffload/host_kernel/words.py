"""SIMD operations on the 32-bit words of the `packed` routine. `Vectors` carry a pair of bfloat16 as a float's bits."""

from typing import Any

from llvmlite import ir

from kvoffload.host_kernel.codegen import FLOATS, I16, I32, INTS, LANES, Typed, Vectors, operation, pointer_to, shuffle
from kvoffload.host_kernel.job import BFLOAT16, BLOCK_QUERIES, FLOAT32
from kvoffload.host_kernel.vectors import load_stored, widen

_RUN = LANES // BLOCK_QUERIES
"""The words of one query in a vector."""
_HALVES = ir.VectorType(I16, 2 * LANES)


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


@operation
def repeat(addresses: Any, offset: Any) -> Typed:
    """For each address, the run of words that lies `offset` bytes past it, once for each query of a block."""
    run = ir.VectorType(I32, _RUN)

    def emit(builder: Any, addresses: Any, offset: Any) -> Any:
        runs = [builder.load(pointer_to(builder, address, offset, run), align=1) for address in addresses]
        return [builder.bitcast(shuffle(builder, each, each, [*range(_RUN)] * BLOCK_QUERIES), FLOATS) for each in runs]

    return Vectors(addresses.count), emit


@operation
def sum_runs(products: Any, token: Any, block: Any) -> Typed:
    """From vectors `[token, 2 blocks]` of lanes `[query, word]`, one block's vector of lanes `[token, query]`."""

    def emit(builder: Any, products: Any, *_: Any) -> Any:
        vectors = products[2 * token.literal_value + block.literal_value :: 2][:_RUN]
        while len(vectors) > 1:
            even, odd = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
            vectors = [
                builder.fadd(shuffle(builder, first, second, even), shuffle(builder, first, second, odd))
                for first, second in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors

    return Vectors(1), emit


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
        for token in range(0, 2 * _RUN, 2)
        for query in range(BLOCK_QUERIES)
        for second in range(2)
    ]

    def emit(builder: Any, weights: Any) -> Any:
        rounded = (builder.add(builder.bitcast(vector, INTS), INTS(0x8000)) for vector in weights)
        first, second = (builder.bitcast(vector, _HALVES) for vector in rounded)
        return [builder.bitcast(shuffle(builder, first, second, lanes), FLOATS)]

    return Vectors(1), emit
