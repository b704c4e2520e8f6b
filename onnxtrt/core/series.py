"""log1p and expm1 of float32 in standard ONNX operators. `op` makes the nodes, for the exporter or for a rewrite."""

import math
from collections.abc import Sequence
from typing import Any

_SMALL = 0.125  # below which eight terms of either series are right to float32's precision
_POWERS = range(1, 9)


def log1p(op: Any, x: Any) -> Any:
    return _series_near_zero(op, x, op.Log(op.Add(x, 1.0)), [(-1) ** (n + 1) / n for n in _POWERS])


def expm1(op: Any, x: Any) -> Any:
    return _series_near_zero(op, x, op.Sub(op.Exp(x), 1.0), [1 / math.factorial(n) for n in _POWERS])


def polynomial(op: Any, x: Any, coefficients: Sequence[float]) -> Any:
    """The coefficients are those of x, x**2 and so on."""
    total = op.Mul(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = op.Mul(op.Add(total, coefficient), x)
    return total


def _series_near_zero(op: Any, x: Any, elsewhere: Any, coefficients: Sequence[float]) -> Any:
    small = op.Less(op.Abs(x), _SMALL)
    return op.Where(small, polynomial(op, op.Where(small, x, 0.0), coefficients), elsewhere)
