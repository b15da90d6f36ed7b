"""The type `Vectors`, which lets Numba code hold SIMD registers, and the means to define operations on it.

Everything is generic LLVM IR, which lowers to AVX-512, AVX2, SSE or NEON.
"""

import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, overload, register_model, type_callable

from kvoffload.host_kernel.job import BFLOAT16

FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")

LANES = 16 if "+avx512f" in FEATURES else 8
"""Floats per vector. The inner loops keep `LANES` accumulators: half the registers of AVX-512 or AVX2."""

# Used on AMD's CPUs (the ones with SSE4a), where it is known to be twice as fast as multiply-adds. Intel's keep those.
HAS_FAST_BFLOAT16_DOT = {"+avx512f", "+avx512bf16", "+sse4a"} <= set(FEATURES)

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)

# Compiled code runs as a C callback, where an exception would be lost.
OPTIONS = {"error_model": "numpy"}
inlined = njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)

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
        super().__init__(manager, vectors, ir.ArrayType(FLOATS, vectors.count))


def operation(define: Callable[..., Typed]) -> Any:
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


def only_for_bfloat16(function: Callable[..., Any]) -> Any:
    """Compile `function` if its first two arguments are the constant `BFLOAT16`, or else one that returns its last.

    Numba would otherwise compile it for every type, even in a branch that is never taken.
    """

    @overload(function, jit_options={"forceinline": True, **OPTIONS}, strict=False, prefer_literal=True)
    def choose(element: Any, operand: Any, *_: Any) -> Callable[..., Any]:
        return function if element.literal_value == operand.literal_value == BFLOAT16 else lambda *given: given[-1]

    return function


def _unpack(builder: Any, value: Any) -> Any:
    return cgutils.unpack_tuple(builder, value) if isinstance(value.type, ir.ArrayType) else value


def call(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    """Call one of LLVM's intrinsics."""
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def pointer_to(builder: Any, address: Any, offset: Any, pointee: Any) -> Any:
    """A pointer to what lies `offset` bytes past an integer address."""
    byte = builder.gep(builder.inttoptr(address, I8.as_pointer()), [offset])
    return builder.bitcast(byte, pointee.as_pointer())


def shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """Pick lanes from two vectors. Those of `second` are numbered after those of `first`."""
    picked = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(picked))(picked))


def deal(builder: Any, vectors: Sequence[Any], level: int) -> tuple[list[Any], list[Any]]:
    """One level of a transposition: the even and the odd parts of each two neighbouring vectors.

    The first two levels shuffle within 128 bits and the rest move whole 128 bits: both are cheap.
    """
    unit, span = (1, 4) if level < 2 else (4, LANES)
    even = [
        source + base + lane
        for base in range(0, LANES, span)
        for source in (0, LANES)
        for lane in range(span)
        if lane // unit % 2 == 0
    ]
    odd, pairs = [lane + unit for lane in even], list(zip(vectors[::2], vectors[1::2], strict=True))
    return [shuffle(builder, *pair, even) for pair in pairs], [shuffle(builder, *pair, odd) for pair in pairs]


def splat(builder: Any, scalar: Any, length: int = LANES) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, length)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, vector, vector, [0] * length)


def fused(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`, in one instruction where the CPU has one."""
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, addend)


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
