"""Log1p and Expm1, which TensorRT lacks."""

import math

import numpy as np

from onnxtrt.surgery.emit import Emitter
from onnxtrt.surgery.ir import Node
from onnxtrt.surgery.passes import Kind, Replacement, rewrite

_SMALL = 0.125  # below which `_TERMS` terms of either series are right to float32's precision
_TERMS = 8


@rewrite("Log1p", "Expm1", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_log1p_and_expm1(node: Node, op: Emitter) -> Replacement:
    """Write Log1p and Expm1 with Log and Exp, and as their series near zero, where those would lose the digits."""
    x = op.cast(node.inputs[0], np.float32)
    if node.op == "Log1p":
        plain, coefficients = op.Log(op.Add(x, 1)), [(-1) ** (n + 1) / n for n in range(1, _TERMS + 1)]
    else:
        plain, coefficients = op.Sub(op.Exp(x), 1), [1 / math.factorial(n) for n in range(1, _TERMS + 1)]
    small = op.Less(op.Abs(x), _SMALL)
    x = op.Where(small, x, 0)
    series = op.Mul(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        series = op.Mul(op.Add(series, coefficient), x)
    return op.cast(op.Where(small, series, plain), op.dtype(node.inputs[0]))
