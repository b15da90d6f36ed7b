"""Elementwise functions of a single vector, accurate to a few float32 roundings."""

import math
from typing import Any

from kvoffload.host_kernel import vectors as v
from kvoffload.host_kernel.codegen import inlined
from kvoffload.host_kernel.job import BFLOAT16

# Adding this to a float32 rounds it to an integer, and leaves that integer's biased exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
# Minimax fits of `(2**x - 1) / x` for `abs(x) <= 0.5`, highest power first. `2**x` is then within 2e-9, or 3e-6.
_FINE = (0.000153533621, 0.00133988746, 0.00961843736, 0.0555033247, 0.240226479, 0.693147203)
_COARSE = (0.00958285322, 0.0559064262, 0.240240986, 0.693124193)


@inlined
def _split_exp(x: Any, coefficients: tuple[float, ...]) -> tuple[Any, Any, Any]:
    """`power`, `rest` and `series` such that `exp(x) = power * (1 + rest * series)`, for `abs(x) < 87`."""
    log2_e = v.fill(1 / math.log(2), 1)
    rounded = v.multiply_add(x, log2_e, v.fill(_ROUNDER, 1))
    rest = v.multiply_add(x, log2_e, v.fill(_ROUNDER, 1) - rounded)
    series = v.fill(coefficients[0], 1)
    for index in range(1, len(coefficients)):
        series = v.multiply_add(series, rest, v.fill(coefficients[index], 1))
    return v.low_bits_as_exponent(rounded), rest, series


@inlined
def exp(operand: int, x: Any) -> Any:
    """For `x <= 0`, as precisely as a weight of type `operand` needs. What could lead to slow subnormals is 0."""
    power, rest, series = _split_exp(x, _COARSE) if operand == BFLOAT16 else _split_exp(x, _FINE)
    return v.where_less(x, v.fill(-70.0, 1), v.fill(0.0, 1), v.multiply_add(power * rest, series, power))


@inlined
def maximum(left: Any, right: Any) -> Any:
    """Gives `left` where either is NaN."""
    return v.where_less(left, right, right, left)


@inlined
def tanh(x: Any) -> Any:
    """Through `exp(2x) - 1`, which keeps its relative precision near 0."""
    limit = v.fill(20.0, 1)
    doubled = maximum(x + x, v.fill(-20.0, 1))
    power, rest, series = _split_exp(v.where_less(limit, doubled, limit, doubled), _FINE)
    growth = v.multiply_add(power * rest, series, power - v.fill(1.0, 1))
    return growth / (growth + v.fill(2.0, 1))
