"""Powers of integers, by multiplication."""

from __future__ import annotations

import numpy as np

from onnxtrt.core.integers import power
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, constant, is_integer
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.datatypes.arithmetic import carried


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
    result = power(op, x, op.cast(exponent, np.int64))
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
