"""Mod, for integers and for floats, with the sign of either operand."""

from __future__ import annotations

import numpy as np

from onnxtrt.core.integers import remainder, truncated_remainder
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, constant, is_integer
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.datatypes.arithmetic import UINT64, carried

_HALF_BITS = 12  # the product of two numbers of this many significant bits is exact in float32
_LARGEST_QUOTIENT = 2.0**22  # that one step of reduction handles exactly


@rewrite("Mod", kind=Kind.ALWAYS)
def integer_mod(node: Node, op: Emitter) -> Replacement:
    """Writes integer Mod as `a - a / b * b`, moved to the divisor's side of zero where the signs differ.

    TensorRT's own goes through a floor division that is not documented to be exact for large integers.
    """
    dtype = node.inputs[0].dtype
    if not is_integer(node.inputs[0]) or dtype == UINT64 or node.attrs.get("fmod"):
        return None
    a, b = (carried(op, tensor) for tensor in node.inputs)
    if (divisor := constant(b)) is not None and (divisor > 0).all():
        return op.cast(remainder(op, a, b), dtype)
    safe = op.Where(op.Equal(b, -1), 1, b)  # the lowest integer divided by -1 overflows
    return op.cast(_with_sign_of(op, truncated_remainder(op, a, safe), b), dtype)


@rewrite("Mod", kind=Kind.ALWAYS, accuracy="rounding")
def float_mod(node: Node, op: Emitter) -> Replacement:
    """Computes float Mod in float32 without rounding the product, which is exact for quotients below 2^44.

    TensorRT refuses `fmod=0` on floats. For `fmod=1` it takes `a - trunc(a / b) * b`, which is off by a whole divisor
    when the quotient rounds up to an integer, as in `fmod(1, 0.1)`, and NaN for an infinite divisor. A larger
    quotient gives NaN.
    """
    dtype = op.dtype(node.inputs[0])
    if is_integer(node.inputs[0]):
        return None
    a, b = (op.cast(tensor, np.float32) for tensor in node.inputs)
    size, step = op.Abs(a), op.Abs(b)
    coarse_step = op.Mul(step, _LARGEST_QUOTIENT)
    rest = _reduced(op, _reduced(op, size, coarse_step), step)
    rest = op.Where(op.Less(op.Div(size, coarse_step), _LARGEST_QUOTIENT), rest, np.nan)
    rest = op.Where(op.Less(size, step), a, op.Where(op.Less(a, 0), op.Neg(rest), rest))
    return op.cast(rest if node.attrs.get("fmod") else _with_sign_of(op, rest, b), dtype)


def _reduced(op: Emitter, size: Tensor, step: Tensor) -> Tensor:
    """The remainder of two positive numbers."""
    quotient = op.Floor(op.Div(size, step))
    coarse = op.Mul(op.Floor(op.Mul(quotient, 2.0**-_HALF_BITS)), 2.0**_HALF_BITS)
    rest, halves = size, _halves(op, step)
    for factor in (coarse, op.Sub(quotient, coarse)):
        for half in halves:
            rest = op.Sub(rest, op.Mul(factor, half))
    rest = op.Where(op.Less(rest, 0), op.Add(rest, step), op.Where(op.Less(rest, step), rest, op.Sub(rest, step)))
    return op.Where(op.Less(size, step), size, rest)


def _with_sign_of(op: Emitter, rest: Tensor, divisor: Tensor) -> Tensor:
    opposed = op.And(op.Xor(op.Less(rest, 0), op.Less(divisor, 0)), op.Not(op.Equal(rest, 0)))
    return op.Where(opposed, op.Add(rest, divisor), rest)


def _halves(op: Emitter, x: Tensor) -> tuple[Tensor, Tensor]:
    """A positive number's upper significant bits, and the others. A compiler would undo the usual `c - (c - x)`."""
    exponent = op.Floor(op.Mul(op.Log(x), float(1 / np.log(2))))
    index = op.cast(op.Where(op.Greater(exponent, -114), op.Min(exponent, 127), -114), np.int32)
    units = np.exp2(np.arange(-114, 128) + 1 - _HALF_BITS).astype(np.float32)
    unit = op.Gather(units, op.Add(index, 114))
    upper = op.Mul(op.Round(op.Div(x, unit)), unit)
    return upper, op.Sub(x, upper)
