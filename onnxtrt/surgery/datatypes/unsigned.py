"""The operators that would take the top bit of an unsigned integer for a sign once it is carried in int64."""

from __future__ import annotations

import numpy as np

from onnxtrt.core.integers import floor_divide
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.datatypes.arithmetic import INT32, INT64, UINT32, UINT64, carried

_HIGHEST = int(np.iinfo(np.int64).max)
_COMPARING = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "ArgMax", "ArgMin")
_CHOOSING = ("ReduceMax", "ReduceMin", "TopK")


@rewrite("Max", "Min", "Clip", "Abs", "Sign", kind=Kind.ALWAYS)
def choose_unsigned(node: Node, op: Emitter) -> Replacement:
    """Writes Max, Min, Clip, Abs and Sign of uint32 and uint64 with comparisons.

    In the int64 that carries them, ONNX Runtime's kernels, which check the result, take bit 31 for a sign.
    """
    result, *others = node.inputs
    if result.dtype not in (UINT32, UINT64):
        return None
    if node.op == "Sign":
        return op.cast(op.Not(op.Equal(result, 0)), result.dtype)
    for index, other in enumerate(others):
        if other.name:
            larger = node.op == "Max" or (node.op == "Clip" and index == 0)
            result = op.Where(op.Less(result, other) if larger else op.Less(other, result), other, result)
    return result


@rewrite(*_COMPARING, *_CHOOSING, kind=Kind.ALWAYS)
def order_unsigned(node: Node, op: Emitter) -> Replacement:
    """Compares uint32 and uint64 as int32 and int64 with the top bit flipped, which keeps their order.

    `ReduceMax(x)` becomes `flip(ReduceMax(flip(x)))`.
    """
    dtype = node.inputs[0].dtype
    if dtype != UINT64 and not (dtype == UINT32 and node.op in _CHOOSING):
        return None

    def signed(x: Tensor) -> Tensor:
        return _flip(op, carried(op, x)) if dtype == UINT64 else op.cast(op.Sub(carried(op, x), 2**31), INT32)

    def unsigned(x: Tensor) -> Tensor:
        return op.cast(_flip(op, x) if dtype == UINT64 else op.Add(op.cast(x, INT64), 2**31), dtype)

    inputs = [signed(tensor) if tensor.dtype == dtype else tensor for tensor in node.inputs]
    results = op.node(node.op, *inputs, outputs=len(node.outputs), **node.attrs)
    first, *others = results if isinstance(results, list) else [results]
    return [unsigned(first) if node.op in _CHOOSING else first, *others]


@rewrite("Div", "Mod", kind=Kind.ALWAYS)
def divide_uint64(node: Node, op: Emitter) -> Replacement:
    """Writes Div and Mod of uint64 with signed operators.

    Half the dividend is never negative, so `a / b` is `2 * (half / b)`, or one more. No value that is used
    overflows on the way, because TensorRT's compiler assumes that none does.
    """
    if node.inputs[0].dtype != UINT64:
        return None
    a, b = (carried(op, tensor) for tensor in node.inputs)
    half = floor_divide(op, a, 2)
    odd = op.Sub(a, op.Mul(half, 2))
    half = op.Where(op.Less(a, 0), _flip(op, half), half)
    huge = op.Less(b, 0)  # it goes into `a` once at most
    divisor = op.Where(huge, 2, b)
    quotient = op.Div(half, divisor)
    rest = op.Sub(half, op.Mul(quotient, divisor))
    excess = op.Sub(op.Add(rest, odd), op.Sub(divisor, rest))
    more, once = op.GreaterOrEqual(excess, 0), op.And(op.Less(a, 0), op.GreaterOrEqual(a, b))
    if node.op == "Div":
        usual = op.Where(op.Equal(b, 1), a, op.Add(op.Mul(quotient, 2), op.cast(more, a.dtype)))
        result = op.Where(huge, op.cast(once, a.dtype), usual)
    else:
        result = op.Where(huge, op.Where(once, op.Sub(a, b), a), op.Where(more, excess, op.Add(excess, divisor)))
    return op.cast(result, UINT64)


def _flip(op: Emitter, x: Tensor) -> Tensor:
    """Flips the top bit, with no overflow and no use of the lowest int64, which TensorRT subtracts wrongly."""
    return op.Where(op.Less(x, 0), op.Add(op.Add(x, _HIGHEST), 1), op.Sub(op.Sub(x, _HIGHEST), 1))
