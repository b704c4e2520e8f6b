"""Python's float arithmetic, bit for bit, in int64 operators.

TensorRT has no doubles, and a size such as `int(height * (800 / height))` depends on their last bit.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from onnxtrt.symbolic.toolkit import INT64, Value, cast, constant, op

_DIGITS = 53
_POWERS = [2**n for n in range(63)]
_EXPONENT_OF_ZERO = -4096  # below every other, so that zero never decides where a sum is rounded


@dataclasses.dataclass(frozen=True)
class Double:
    """mantissa * 2**exponent, from two 0-D int64 values. It is finite.

    A mantissa is 0 or has a magnitude from 2**52 to 2**53. Arithmetic, whose other operand may be a Python number,
    works out spare bits, of which the last is set if any were lost, and then rounds.
    """

    mantissa: Value
    exponent: Value

    @classmethod
    def of(cls, number: Double | float) -> Double:
        if isinstance(number, Double):
            return number
        fraction, exponent = math.frexp(number)
        parts = int(fraction * 2**_DIGITS), exponent - _DIGITS if number else _EXPONENT_OF_ZERO
        return cls(*(constant(part, INT64) for part in parts))

    @classmethod
    def of_integer(cls, value: Value) -> Double:
        return cls(value, constant(0, INT64)).rounded()

    def rounded(self) -> Double:
        """To 53 bits, with ties to even."""
        magnitude = op.Abs(self.mantissa)
        length = op.ReduceSum(cast(op.GreaterOrEqual(magnitude, constant(_POWERS, INT64)), INT64), keepdims=0)
        excess = length - _DIGITS
        kept = _nearest_quotient(magnitude, _power(excess)) * _power(-excess)
        exponent = op.Where(op.Equal(length, 0), _EXPONENT_OF_ZERO, self.exponent + excess)
        return Double(kept * _sign(self.mantissa), exponent)

    def __neg__(self) -> Double:
        return Double(-self.mantissa, self.exponent)

    def __abs__(self) -> Double:
        return Double(op.Abs(self.mantissa), self.exponent)

    def __add__(self, other: Double | float) -> Double:
        other = Double.of(other)
        top = op.Max(self.exponent, other.exponent)

        def aligned(term: Double) -> Value:
            return _marked(*_divided(op.Abs(term.mantissa) * 2**7, _power(top - term.exponent))) * _sign(term.mantissa)

        return Double(aligned(self) + aligned(other), top - 8).rounded()

    def __sub__(self, other: Double | float) -> Double:
        return self + -other

    def __rsub__(self, other: float) -> Double:
        return -self + other

    def __mul__(self, other: Double | float) -> Double:
        """In halves of 27 bits, whose products fit."""
        other = Double.of(other)
        (a, b), (c, d) = (_divided(op.Abs(factor.mantissa), 2**27) for factor in (self, other))
        carry, lowest = _divided(b * d, 2**27)
        middle, low = _divided(a * d + b * c + carry, 2**22)
        magnitude = _marked(a * c * 2**5 + middle, low + lowest)
        sign = _sign(self.mantissa) * _sign(other.mantissa)
        return Double(magnitude * sign, self.exponent + other.exponent + 48).rounded()

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Double | float) -> Double:
        """Long division, nine bits at a time. Python raises an error for a divisor of zero."""
        other = Double.of(other)
        divisor = op.Abs(other.mantissa) + cast(op.Equal(other.mantissa, 0), INT64)
        quotient, rest = _divided(op.Abs(self.mantissa), divisor)
        for _ in range(6):
            digits, rest = _divided(rest * 2**9, divisor)
            quotient = quotient * 2**9 + digits
        sign = _sign(self.mantissa) * _sign(other.mantissa)
        return Double(_marked(quotient, rest) * sign, self.exponent - other.exponent - 55).rounded()

    def where(self, condition: Value, other: Double) -> Double:
        return Double(
            op.Where(condition, self.mantissa, other.mantissa), op.Where(condition, self.exponent, other.exponent)
        )

    def to_integer(self, rounding: Any) -> Value:
        """`rounding` is NumPy's `round`, `floor`, `ceil` or `trunc`.

        The last step must be a Where. TensorRT works out shapes in 64 bits, but its kernels repeat the arithmetic that
        follows the last Where or Gather, and an engine fails at run time if a value passed to them exceeds 32 bits.
        """
        magnitude, unit, sign = op.Abs(self.mantissa), _power(-self.exponent), _sign(self.mantissa)
        whole, rest = _divided(magnitude, unit)
        if rounding is np.round:
            whole = _nearest_quotient(magnitude, unit)
        elif rounding in (np.floor, np.ceil):
            outwards = op.Equal(sign, -1 if rounding is np.floor else 1)
            whole = whole + cast(op.And(outwards, op.Greater(rest, 0)), INT64)
        return op.Where(op.Equal(self.mantissa, 0), 0, whole * sign * _power(self.exponent))


def _power(exponent: Value) -> Value:
    """Of two, with the exponent held between 0 and 62."""
    return op.Gather(constant(_POWERS, INT64), op.Min(op.Max(exponent, 0), len(_POWERS) - 1))


def _sign(x: Value) -> Value:
    return 1 - cast(op.Less(x, 0), INT64) * 2


def _divided(x: Value, divisor: Any) -> tuple[Value, Value]:
    quotient = op.Div(x, divisor)
    return quotient, x - quotient * divisor


def _marked(quotient: Value, rest: Value) -> Value:
    """The quotient with one more bit, which says whether there was a remainder."""
    return quotient * 2 + cast(op.Greater(rest, 0), INT64)


def _nearest_quotient(x: Value, unit: Value) -> Value:
    quotient, rest = _divided(x, unit)
    return quotient + cast(op.Greater(rest * 2 + _divided(quotient, 2)[1], unit), INT64)
