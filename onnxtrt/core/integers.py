"""Integer arithmetic from the few ONNX operators that TensorRT and ONNX Runtime compute exactly on int32 and int64.

`op` makes the nodes, for the exporter or for a rewrite.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

_EXPONENT_BITS = 6  # with a larger exponent, only the powers of 0, 1 and -1 fit in 64 bits


def truncated_remainder(op: Any, x: Any, divisor: Any) -> Any:
    """The remainder that has the sign of `x`."""
    return op.Sub(x, op.Mul(op.Div(x, divisor), divisor))


def remainder(op: Any, x: Any, divisor: Any) -> Any:
    """The remainder that is never negative, for a positive divisor."""
    rest = truncated_remainder(op, x, divisor)
    return op.Where(op.Less(rest, 0), op.Add(rest, divisor), rest)


def floor_divide(op: Any, x: Any, divisor: Any) -> Any:
    """The divisor must be positive."""
    quotient = op.Div(x, divisor)
    return op.Where(op.Less(x, op.Mul(quotient, divisor)), op.Sub(quotient, 1), quotient)


def power(op: Any, x: Any, exponent: Any) -> Any:
    """`x ** exponent` by repeated squaring, since Pow goes through floats."""
    limit = 1 << _EXPONENT_BITS
    negative = op.Less(exponent, 0)
    beyond = op.Or(negative, op.GreaterOrEqual(exponent, limit))
    rest = op.Where(beyond, op.Add(remainder(op, exponent, 2), limit - 2), exponent)
    square = op.Where(op.And(negative, op.Not(op.Equal(op.Abs(x), 1))), 0, x)
    result = 1
    for _ in range(_EXPONENT_BITS):
        half = op.Div(rest, 2)
        result = op.Where(op.Equal(op.Add(half, half), rest), result, op.Mul(result, square))
        rest, square = half, op.Mul(square, square)
    return result


class Shift:
    """A bit shift as a product with, or a floor division by, a power of two.

    The values have `bits` bits and are held in the signed type `carrier`. `amount` is an array if it is known now.
    A negative amount, or one of `bits` or more, shifts everything out. `constant` makes a tensor of an array.
    """

    def __init__(self, op: Any, constant: Callable[[np.ndarray], Any], amount: Any, bits: int, carrier: Any) -> None:
        self.op, self.constant, self.bits, self.carrier = op, constant, bits, carrier
        if isinstance(amount, np.ndarray):
            self.amount = np.where((amount < 0) | (amount > bits), bits, amount)
        else:
            self.amount = op.Where(op.Or(op.Less(amount, 0), op.Greater(amount, bits)), bits, amount)

    def left(self, x: Any) -> Any:
        return self.op.Mul(x, self.look_up(lambda n: (1 << n) % (1 << self.bits)))

    def right(self, x: Any) -> Any:
        most = 8 * self.carrier.itemsize - 2  # larger powers do not fit the carrier, so they divide in two steps
        x = floor_divide(self.op, x, self.look_up(lambda n: 1 << min(n, most)))
        if self.bits <= most or (isinstance(self.amount, np.ndarray) and (self.amount <= most).all()):
            return x
        return floor_divide(self.op, x, self.look_up(lambda n: 1 << max(n - most, 0)))

    def look_up(self, entry: Callable[[int], int]) -> Any:
        """`entry(amount)` as a tensor, from a table for the amounts from 0 to `bits`."""
        table = np.array([entry(n) for n in range(self.bits + 1)], np.uint64).astype(self.carrier)
        if isinstance(self.amount, np.ndarray):
            return self.constant(table[self.amount])
        return self.op.Gather(self.constant(table), self.amount)
