"""Powers of integers, by multiplication."""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, constant
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.datatypes.arithmetic import carried, is_integer, remainder

_EXPONENT_BITS = 6  # with a larger exponent, only the powers of 0, 1 and -1 fit in 64 bits


@rewrite("Pow", kind=Kind.ALWAYS)
def integer_power(node: Node, op: Emitter) -> Replacement:
    """Raises integers to whole powers by repeated squaring.

    A power that is computed in float is not exact, and one that comes out just below a whole number loses 1.
    """
    base, exponent = node.inputs
    if not is_integer(base):
        return None
    x, known = carried(op, base), constant(exponent)
    if known is not None and known.size == 1 and known.ndim <= len(x.shape or ()):
        value = known.item()
        if value >= 0 and float(value).is_integer():
            return op.cast(_constant_power(op, x, int(value)), base.dtype)
    result = _power(op, x, op.cast(exponent, np.int64))
    if not is_integer(exponent):
        real = op.cast(exponent, np.float32)
        rooted = op.Pow(op.cast(base, np.float32), real)
        nudged = op.Mul(rooted, 1 + 2.0**-22)  # so that a whole root is not truncated to the number below it
        result = op.Where(op.Equal(op.Floor(real), real), result, op.cast(nudged, x.dtype))
    return op.cast(result, base.dtype)


def _constant_power(op: Emitter, x: Tensor, exponent: int) -> Tensor:
    if exponent == 0:
        return op.Add(op.Mul(x, 0), 1)
    result = x
    for bit in f"{exponent:b}"[1:]:
        result = op.Mul(result, result)
        result = op.Mul(result, x) if bit == "1" else result
    return result


def _power(op: Emitter, x: Tensor, exponent: Tensor) -> Tensor:
    limit = 1 << _EXPONENT_BITS
    negative = op.Less(exponent, 0)
    beyond = op.Or(negative, op.GreaterOrEqual(exponent, limit))
    rest = op.Where(beyond, op.Add(remainder(op, exponent, 2), limit - 2), exponent)
    square = op.Where(op.And(negative, op.Not(op.Equal(op.Abs(x), 1))), 0, x)
    result = op.const(1, x.dtype)
    for _ in range(_EXPONENT_BITS):
        half = op.Div(rest, 2)
        result = op.Where(op.Equal(op.Add(half, half), rest), result, op.Mul(result, square))
        rest, square = half, op.Mul(square, square)
    return result
