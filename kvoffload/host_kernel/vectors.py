"""SIMD for Numba: a type that holds a few float32 vectors in registers, and operations on it.

Everything is generic LLVM IR, which lowers to AVX-512, AVX2, SSE or NEON. Addresses are plain integers.
An argument named `count` or `element` must be a compile-time constant.
"""

import inspect
import itertools
import operator
import platform
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from kvoffload.host_kernel.job import BFLOAT16, BLOCK_QUERIES, FLOAT16, FLOAT32, INT8

FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
# Without F16C, LLVM widens halves by calling a runtime library that Numba does not link.
_CONVERTS_HALVES = "+f16c" in FEATURES or platform.machine().lower() in ("aarch64", "arm64")

LANES = 16 if "+avx512f" in FEATURES else 8
"""Floats per vector. The inner loops keep `LANES` accumulators: half the registers of each target."""

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)
_STORED = {BFLOAT16: (_I16, "i16"), FLOAT16: (_I16, "i16"), FLOAT32: (_I32, "i32"), INT8: (_I8, "i8")}

Typed = tuple[Any, Callable[..., Any]]
"""What an operation returns for its argument types: the result's type, and `emit(builder, *arguments)`."""


class Vectors(types.Type):
    """`count` vectors of `LANES` floats."""

    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Vectors({count})")


@register_model(Vectors)
class _VectorsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vectors: Vectors) -> None:
        super().__init__(manager, vectors, ir.ArrayType(_FLOATS, vectors.count))


def _operation(define: Callable[..., Typed]) -> Any:
    """Make a Numba intrinsic whose `emit` takes and returns `Vectors` and tuples as Python lists."""

    def typer(typing_context: Any, *argument_types: Any) -> Any:
        result_type, emit = define(*argument_types)

        def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
            result = emit(builder, *(_unpack(builder, value) for value in arguments))
            if result_type == types.void:
                return context.get_dummy_value()
            return cgutils.pack_array(builder, result) if isinstance(result, list) else result

        return result_type(*argument_types), generate

    # Numba binds arguments by the typer's signature, and would pack `*argument_types` into a tuple.
    parameters = inspect.signature(define).parameters.values()
    context = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    typer.__signature__ = inspect.Signature([context, *parameters])  # type: ignore[attr-defined]
    typer.__name__ = define.__name__
    return intrinsic(prefer_literal=True)(typer)


def _unpack(builder: Any, value: Any) -> Any:
    return cgutils.unpack_tuple(builder, value) if isinstance(value.type, ir.ArrayType) else value


def _call(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _pointer(builder: Any, address: Any, offset: Any, pointee: Any) -> Any:
    byte = builder.gep(builder.inttoptr(address, _I8.as_pointer()), [offset])
    return builder.bitcast(byte, pointee.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    return builder.shuffle_vector(first, second, _INTS(list(lanes)))


def _splat(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, _I32(0))
    return _shuffle(builder, vector, vector, [0] * LANES)


def _multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, left, right, addend)


def _widen(builder: Any, element: int, stored: Any) -> Any:
    if element == FLOAT32:
        return builder.bitcast(stored, _FLOATS)
    if element == INT8:
        return builder.sitofp(stored, _FLOATS)
    if element == FLOAT16 and _CONVERTS_HALVES:
        return builder.fpext(builder.bitcast(stored, ir.VectorType(ir.HalfType(), LANES)), _FLOATS)
    high = builder.shl(builder.zext(stored, _INTS), _INTS(16))
    if element == BFLOAT16:
        return builder.bitcast(high, _FLOATS)
    # Move the half's fields into place, then rebias the exponent; an all-ones exponent stays all ones.
    moved = builder.and_(builder.ashr(high, _INTS(3)), _INTS(0x8FFFE000))
    finite = builder.fmul(builder.bitcast(moved, _FLOATS), _FLOATS(2.0**112))
    special = builder.bitcast(builder.or_(moved, _INTS(0x7F800000)), _FLOATS)
    is_special = builder.icmp_unsigned("==", builder.and_(high, _INTS(0x7C000000)), _INTS(0x7C000000))
    return builder.select(is_special, special, finite)


# Memory


@_operation
def spaced(first: Any, stride: Any, count: Any) -> Typed:
    """A tuple of `count` addresses, `stride` apart."""
    steps = range(count.literal_value)

    def emit(builder: Any, first: Any, stride: Any, _: Any) -> Any:
        return [builder.add(first, builder.mul(stride, _I64(step))) for step in steps]

    return types.UniTuple(types.int64, len(steps)), emit


@_operation
def grid(rows: Any, offset: Any, stride: Any, count: Any) -> Typed:
    """For each address in `rows`, `count` addresses that start `offset` past it and lie `stride` apart."""
    steps = range(count.literal_value)
    return types.UniTuple(types.int64, rows.count * len(steps)), lambda builder, rows, offset, stride, _: [
        builder.add(builder.add(row, offset), builder.mul(stride, _I64(step)))
        for row in rows
        for step in steps
    ]


@_operation
def capped(addresses: Any, last: Any) -> Typed:
    """The addresses, with `last` in place of those beyond it."""
    return addresses, lambda builder, addresses, last: [
        _call(builder, "llvm.umin.i64", _I64, address, last) for address in addresses
    ]


@_operation
def load(element: Any, addresses: Any, column: Any, num_lanes: Any) -> Typed:
    """One vector from `column` elements past each address. Lanes from `num_lanes` on are 0, and not read."""
    scalar, suffix = _STORED[element.literal_value]
    stored = ir.VectorType(scalar, LANES)
    name = f"llvm.masked.load.v{LANES}{suffix}.p0"

    def emit(builder: Any, _: Any, addresses: Any, column: Any, num_lanes: Any) -> Any:
        # LLVM makes this a plain load where `num_lanes` is the constant `LANES`.
        limit = _splat(builder, builder.trunc(num_lanes, _I32))
        mask = builder.icmp_signed("<", _INTS(list(range(LANES))), limit)
        offset = builder.mul(column, _I64(scalar.width // 8))
        pointers = [_pointer(builder, address, offset, stored) for address in addresses]
        loaded = [_call(builder, name, stored, pointer, _I32(1), mask, stored(0)) for pointer in pointers]
        return [_widen(builder, element.literal_value, vector) for vector in loaded]

    return Vectors(addresses.count), emit


@_operation
def broadcast(addresses: Any, offset: Any) -> Typed:
    """For each address, a vector filled with the float that lies `offset` bytes past it."""
    return Vectors(addresses.count), lambda builder, addresses, offset: [
        _splat(builder, builder.load(_pointer(builder, address, offset, ir.FloatType()), align=1))
        for address in addresses
    ]


@_operation
def store(addresses: Any, vectors: Any) -> Typed:
    """Write each vector to its address."""

    def emit(builder: Any, addresses: Any, vectors: Any) -> None:
        for address, vector in zip(addresses, vectors, strict=True):
            builder.store(vector, _pointer(builder, address, _I64(0), _FLOATS), align=4)

    return types.void, emit


@_operation
def prefetch(address: Any) -> Typed:
    """Start bringing a line into the L2 cache. Any address is safe."""

    def emit(builder: Any, address: Any) -> None:
        pointer = builder.inttoptr(address, _I8.as_pointer())
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(2), _I32(1))

    return types.void, emit


# Arithmetic


@_operation
def fill(value: Any, count: Any) -> Typed:
    """`count` vectors with a float64 `value`, rounded, in every lane."""
    return (
        Vectors(count.literal_value),
        lambda builder, value, _: (
            [_splat(builder, builder.fptrunc(value, ir.FloatType()))] * count.literal_value
        ),
    )


@_operation
def zeros_like(addresses: Any) -> Typed:
    """A vector of zeros for each address."""
    return Vectors(addresses.count), lambda builder, addresses: [_FLOATS(0.0)] * len(addresses)


@_operation
def multiply_add(left: Any, right: Any, addend: Any) -> Typed:
    """`left * right + addend`, vector by vector."""
    return addend, lambda builder, *operands: [
        _multiply_add(builder, *vectors) for vectors in zip(*operands, strict=True)
    ]


@_operation
def add_outer(sums: Any, rows: Any, columns: Any) -> Typed:
    """`sums[i * len(columns) + j] + rows[i] * columns[j]`."""
    return sums, lambda builder, sums, rows, columns: [
        _multiply_add(builder, row, column, addend)
        for (row, column), addend in zip(itertools.product(rows, columns), sums, strict=True)
    ]


@_operation
def where_less(left: Any, right: Any, then: Any, otherwise: Any) -> Typed:
    """For single vectors, `then` in the lanes where `left < right`. A NaN compares false."""
    return then, lambda builder, left, right, then, otherwise: [
        builder.select(builder.fcmp_ordered("<", left[0], right[0]), then[0], otherwise[0])
    ]


@_operation
def low_bits_as_exponent(vector: Any) -> Typed:
    """The floats whose exponent fields are the low bits of a single vector's lanes."""
    return vector, lambda builder, vector: [
        builder.bitcast(builder.shl(builder.bitcast(vector[0], _INTS), _INTS(23)), _FLOATS)
    ]


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    @type_callable(function)
    def result_type(context: Any) -> Callable[..., Any]:
        return lambda left, right: left if isinstance(left, Vectors) and left == right else None

    @lower_builtin(function, Vectors, Vectors)
    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        operands = (_unpack(builder, argument) for argument in arguments)
        return cgutils.pack_array(builder, list(map(getattr(builder, instruction), *operands)))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


# Across lanes


@_operation
def sum_each(vectors: Any) -> Typed:
    """One vector whose lane `i` is the sum of the lanes of the `i`th of `LANES` vectors."""

    def emit(builder: Any, vectors: Any) -> Any:
        while len(vectors) > 1:
            # The first two rounds shuffle within 128 bits and the rest move whole 128 bits: both are cheap.
            unit, span = (1, 4) if len(vectors) > LANES // 4 else (4, LANES)
            even = [
                source + base + lane
                for base in range(0, LANES, span)
                for source in (0, LANES)
                for lane in range(span)
                if lane // unit % 2 == 0
            ]
            odd = [lane + unit for lane in even]
            vectors = [
                builder.fadd(_shuffle(builder, first, second, even), _shuffle(builder, first, second, odd))
                for first, second in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors

    return Vectors(1), emit


@_operation
def rotate_block(vector: Any) -> Typed:
    """A single vector with its lanes rotated by `BLOCK_QUERIES`."""
    lanes = [(lane + BLOCK_QUERIES) % LANES for lane in range(LANES)]
    return vector, lambda builder, vector: [_shuffle(builder, vector[0], vector[0], lanes)]


@_operation
def join_blocks(vectors: Any) -> Typed:
    """One vector whose `i`th run of `BLOCK_QUERIES` lanes comes from the `i`th vector."""

    def emit(builder: Any, vectors: Any) -> Any:
        joined = vectors[0]
        for index, vector in enumerate(vectors):
            lanes = [lane + LANES * (lane // BLOCK_QUERIES == index) for lane in range(LANES)]
            joined = _shuffle(builder, joined, vector, lanes)
        return [joined]

    return Vectors(1), emit


# Scalars


@_operation
def as_pointer(address: Any) -> Typed:
    """The address in the form that `numba.carray` takes."""
    return types.voidptr, lambda builder, address: builder.inttoptr(address, _I8.as_pointer())


@_operation
def take_ticket(counter: Any) -> Typed:
    """Atomically add one to the int64 at an address, and return what it held."""
    return types.int64, lambda builder, counter: builder.atomic_rmw(
        "add", builder.inttoptr(counter, _I64.as_pointer()), _I64(1), "monotonic"
    )


@_operation
def lowest_bit(bits: Any) -> Typed:
    """The index of the lowest set bit of a nonzero int64."""
    return types.int64, lambda builder, bits: builder.cttz(bits, ir.IntType(1)(1))
