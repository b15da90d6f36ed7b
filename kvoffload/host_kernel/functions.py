"""Elementwise functions of a single vector, accurate to a few float32 roundings."""

import math
from typing import Any

from kvoffload.host_kernel import vectors as v
from kvoffload.host_kernel.codegen import inlined

# Adding this to a float32 rounds it to an integer, and leaves that integer's biased exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
# ln 2 in two parts; the first has few enough bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_TAYLOR = tuple(1 / math.factorial(power) for power in range(6, 0, -1))


@inlined
def _split_exp(x: Any) -> tuple[Any, Any]:
    """`power` and `fraction` such that `exp(x) = power * (1 + fraction)`, for `abs(x) < 87`."""
    rounded = v.multiply_add(x, v.fill(1 / math.log(2), 1), v.fill(_ROUNDER, 1))
    exponent = rounded - v.fill(_ROUNDER, 1)
    rest = v.multiply_add(exponent, v.fill(-_LN2_HIGH, 1), x)
    rest = v.multiply_add(exponent, v.fill(-_LN2_LOW, 1), rest)
    series = v.fill(_TAYLOR[0], 1)
    for index in range(1, len(_TAYLOR)):
        series = v.multiply_add(series, rest, v.fill(_TAYLOR[index], 1))
    return v.low_bits_as_exponent(rounded), series * rest


@inlined
def exp(x: Any) -> Any:
    """For `x <= 0`. Results that could lead to slow subnormal products are 0."""
    power, fraction = _split_exp(x)
    return v.where_less(x, v.fill(-70.0, 1), v.fill(0.0, 1), v.multiply_add(power, fraction, power))


@inlined
def maximum(left: Any, right: Any) -> Any:
    """Gives `left` where either is NaN."""
    return v.where_less(left, right, right, left)


@inlined
def tanh(x: Any) -> Any:
    """Through `exp(2x) - 1`, which keeps its relative precision near 0."""
    limit = v.fill(20.0, 1)
    doubled = maximum(x + x, v.fill(-20.0, 1))
    power, fraction = _split_exp(v.where_less(limit, doubled, limit, doubled))
    growth = v.multiply_add(power, fraction, power - v.fill(1.0, 1))
    return growth / (growth + v.fill(2.0, 1))
