"""SIMD operations for Numba code. `+`, `-`, `*` and `/` also work on `Vectors`.

Addresses are plain integers. An argument named `count`, `element` or `operand` is a compile-time constant.
"""

import itertools
import platform
from typing import Any

from llvmlite import ir
from numba import types

from kvoffload.host_kernel.codegen import (
    FEATURES,
    FLOATS,
    I8,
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
from kvoffload.host_kernel.job import BFLOAT16, BLOCK_QUERIES, FLOAT16, FLOAT32, INT8

_STORED = {BFLOAT16: I16, FLOAT16: I16, FLOAT32: I32, INT8: I8}
# Without F16C, LLVM widens halves by calling a runtime library that Numba does not link.
_CONVERTS_HALVES = "+f16c" in FEATURES or platform.machine().lower() in ("aarch64", "arm64")


def load_stored(builder: Any, element: int, length: int, address: Any, column: Any, num_lanes: Any) -> Any:
    """The bits of `length` elements, from `column` on. LLVM makes it a plain load if `num_lanes` is that constant."""
    scalar = _STORED[element]
    stored, lanes = ir.VectorType(scalar, length), ir.VectorType(I32, length)
    limit = splat(builder, builder.trunc(num_lanes, I32), length)
    mask = builder.icmp_signed("<", lanes(list(range(length))), limit)
    pointer = pointer_to(builder, address, builder.mul(column, I64(scalar.width // 8)), stored)
    return call(builder, f"llvm.masked.load.v{length}{scalar}.p0", stored, pointer, I32(1), mask, stored(0))


def widen(builder: Any, element: int, stored: Any) -> Any:
    if element == FLOAT32:
        return builder.bitcast(stored, FLOATS)
    if element == INT8:
        return builder.sitofp(stored, FLOATS)
    if element == FLOAT16 and _CONVERTS_HALVES:
        return builder.fpext(builder.bitcast(stored, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    high = builder.shl(builder.zext(stored, INTS), INTS(16))
    if element == BFLOAT16:
        return builder.bitcast(high, FLOATS)
    # Move the half's fields into place, then rebias the exponent; an all-ones exponent stays all ones.
    moved = builder.and_(builder.ashr(high, INTS(3)), INTS(0x8FFFE000))
    finite = builder.fmul(builder.bitcast(moved, FLOATS), FLOATS(2.0**112))
    special = builder.bitcast(builder.or_(moved, INTS(0x7F800000)), FLOATS)
    is_special = builder.icmp_unsigned("==", builder.and_(high, INTS(0x7C000000)), INTS(0x7C000000))
    return builder.select(is_special, special, finite)


class _BFloat(ir.Type):
    """LLVM's `bfloat`, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloat(), 2 * LANES)


def _dot_pairs(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    pairs = (builder.bitcast(vector, _PAIRS) for vector in (left, right))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, addend, *pairs)


# Memory


@operation
def spaced(first: Any, stride: Any, count: Any) -> Typed:
    """A tuple of `count` addresses, `stride` apart."""
    steps = range(count.literal_value)

    def emit(builder: Any, first: Any, stride: Any, _: Any) -> Any:
        return [builder.add(first, builder.mul(stride, I64(step))) for step in steps]

    return types.UniTuple(types.int64, len(steps)), emit


@operation
def grid(rows: Any, offset: Any, stride: Any, count: Any) -> Typed:
    """For each address in `rows`, `count` addresses that start `offset` past it and lie `stride` apart."""
    steps = range(count.literal_value)
    return types.UniTuple(types.int64, rows.count * len(steps)), lambda builder, rows, offset, stride, _: [
        builder.add(builder.add(row, offset), builder.mul(stride, I64(step))) for row in rows for step in steps
    ]


@operation
def capped(addresses: Any, last: Any) -> Typed:
    """The addresses, with `last` in place of those beyond it."""
    return addresses, lambda builder, addresses, last: [
        call(builder, "llvm.umin.i64", I64, address, last) for address in addresses
    ]


@operation
def load(element: Any, addresses: Any, column: Any, num_lanes: Any) -> Typed:
    """One vector from `column` elements past each address. Lanes from `num_lanes` on are 0, and not read."""

    def emit(builder: Any, _: Any, addresses: Any, column: Any, num_lanes: Any) -> Any:
        loaded = [load_stored(builder, element.literal_value, LANES, at, column, num_lanes) for at in addresses]
        return [widen(builder, element.literal_value, vector) for vector in loaded]

    return Vectors(addresses.count), emit


@operation
def broadcast(addresses: Any, offset: Any) -> Typed:
    """For each address, a vector filled with the float that lies `offset` bytes past it."""
    return Vectors(addresses.count), lambda builder, addresses, offset: [
        splat(builder, builder.load(pointer_to(builder, address, offset, ir.FloatType()), align=1))
        for address in addresses
    ]


@operation
def store(addresses: Any, vectors: Any) -> Typed:
    """Write each vector to its address."""

    def emit(builder: Any, addresses: Any, vectors: Any) -> None:
        for address, vector in zip(addresses, vectors, strict=True):
            builder.store(vector, pointer_to(builder, address, I64(0), FLOATS), align=4)

    return types.void, emit


@operation
def prefetch(address: Any) -> Typed:
    """Start bringing a line into the L1 cache. Any address is safe."""
    for_reading, locality, of_data = I32(0), I32(3), I32(1)

    def emit(builder: Any, address: Any) -> None:
        pointer = builder.inttoptr(address, I8.as_pointer())
        call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, locality, of_data)

    return types.void, emit


# Arithmetic


@operation
def fill(value: Any, count: Any) -> Typed:
    """`count` vectors with a float64 `value`, rounded, in every lane."""
    return (
        Vectors(count.literal_value),
        lambda builder, value, _: [splat(builder, builder.fptrunc(value, ir.FloatType()))] * count.literal_value,
    )


@operation
def zeros_like(addresses: Any) -> Typed:
    """A vector of zeros for each address."""
    return Vectors(addresses.count), lambda builder, addresses: [FLOATS(0.0)] * len(addresses)


@operation
def multiply_add(left: Any, right: Any, addend: Any) -> Typed:
    """`left * right + addend`, vector by vector."""
    return addend, lambda builder, *operands: [fused(builder, *vectors) for vectors in zip(*operands, strict=True)]


@operation
def add_outer(operand: Any, sums: Any, rows: Any, columns: Any) -> Typed:
    """`sums[i * len(columns) + j] + rows[i] * columns[j]`. A lane of bfloat16 operands adds two products."""
    multiply = _dot_pairs if operand.literal_value == BFLOAT16 else fused
    return sums, lambda builder, _, sums, rows, columns: [
        multiply(builder, row, column, addend)
        for (row, column), addend in zip(itertools.product(rows, columns), sums, strict=True)
    ]


@operation
def where_less(left: Any, right: Any, then: Any, otherwise: Any) -> Typed:
    """For single vectors, `then` in the lanes where `left < right`. A NaN compares false."""
    return then, lambda builder, left, right, then, otherwise: [
        builder.select(builder.fcmp_ordered("<", left[0], right[0]), then[0], otherwise[0])
    ]


@operation
def low_bits_as_exponent(vector: Any) -> Typed:
    """The floats whose exponent fields are the low bits of a single vector's lanes."""
    return vector, lambda builder, vector: [
        builder.bitcast(builder.shl(builder.bitcast(vector[0], INTS), INTS(23)), FLOATS)
    ]


# Across lanes


@operation
def sum_each(vectors: Any) -> Typed:
    """One vector whose lane `i` is the sum of the lanes of the `i`th of `LANES` vectors."""

    def emit(builder: Any, vectors: Any) -> Any:
        for level in range(LANES.bit_length() - 1):
            vectors = list(map(builder.fadd, *deal(builder, vectors, level)))
        return vectors

    return Vectors(1), emit


@operation
def rotate_block(vector: Any) -> Typed:
    """A single vector with its lanes rotated by `BLOCK_QUERIES`."""
    lanes = [(lane + BLOCK_QUERIES) % LANES for lane in range(LANES)]
    return vector, lambda builder, vector: [shuffle(builder, vector[0], vector[0], lanes)]


@operation
def join_blocks(vectors: Any) -> Typed:
    """One vector whose `i`th run of `BLOCK_QUERIES` lanes comes from the `i`th vector."""

    def emit(builder: Any, vectors: Any) -> Any:
        joined = vectors[0]
        for index, vector in enumerate(vectors):
            lanes = [lane + LANES * (lane // BLOCK_QUERIES == index) for lane in range(LANES)]
            joined = shuffle(builder, joined, vector, lanes)
        return [joined]

    return Vectors(1), emit


@operation
def raise_to_block_maxima(address: Any, vector: Any, limit: Any) -> Typed:
    """Raise the `i`th of up to `limit` floats to the maximum of the `i`th run of `BLOCK_QUERIES` lanes. NaN loses."""
    length = LANES // BLOCK_QUERIES
    floats, lanes = ir.VectorType(ir.FloatType(), length), ir.VectorType(I32, length)

    def emit(builder: Any, address: Any, vector: Any, limit: Any) -> None:
        top = builder.bitcast(load_stored(builder, FLOAT32, length, address, I64(0), limit), floats)
        for query in range(BLOCK_QUERIES):
            other = shuffle(builder, vector[0], vector[0], range(query, LANES, BLOCK_QUERIES))
            top = builder.select(builder.fcmp_ordered("<", top, other), other, top)
        mask = builder.icmp_signed("<", lanes(list(range(length))), splat(builder, builder.trunc(limit, I32), length))
        pointer = pointer_to(builder, address, I64(0), floats)
        call(builder, f"llvm.masked.store.v{length}f32.p0", ir.VoidType(), top, pointer, I32(4), mask)

    return types.void, emit


# Scalars


@operation
def as_pointer(address: Any) -> Typed:
    """The address in the form that `numba.carray` takes."""
    return types.voidptr, lambda builder, address: builder.inttoptr(address, I8.as_pointer())


@operation
def take_ticket(counter: Any) -> Typed:
    """Atomically add one to the int64 at an address, and return what it held."""
    return types.int64, lambda builder, counter: builder.atomic_rmw(
        "add", builder.inttoptr(counter, I64.as_pointer()), I64(1), "monotonic"
    )


@operation
def lowest_bit(bits: Any) -> Typed:
    """The index of the lowest set bit of a nonzero int64."""
    return types.int64, lambda builder, bits: builder.cttz(bits, ir.IntType(1)(1))
