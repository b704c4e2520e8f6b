"""Operators that TensorRT has for floats, on integers and booleans."""

from __future__ import annotations

import functools
import math

import numpy as np

from onnxtrt.ir.emit import Decline, Emitter, Size
from onnxtrt.ir.graph import Node, Tensor, is_integer
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.datatypes.arithmetic import INT32

_MOST_PRODUCTS = 2**26
_BOOLEAN = ("ReduceMax", "ReduceMin", "ScatterND", "ScatterElements", "DepthToSpace", "SpaceToDepth", "Pad", "Resize")


@rewrite(*_BOOLEAN, kind=Kind.WHEN_REJECTED)
def booleans_as_integers(node: Node, op: Emitter) -> Replacement:
    """Reduces and moves booleans as int32.

    `ReduceMax(x)` becomes `ReduceMax(int32(x)) > 0`, which is right for an empty set too.
    """
    if node.inputs[0].dtype != np.bool_:
        return None
    inputs = [op.cast(tensor, INT32) if tensor.dtype == np.bool_ else tensor for tensor in node.inputs]
    return op.Greater(op.node(node.op, *inputs, **node.attrs), 0)


@rewrite("MaxPool", "Resize", kind=Kind.ALWAYS)
def select_integers_as_floats(node: Node, op: Emitter) -> Replacement:
    """Runs MaxPool and nearest Resize of integers in float32. An int32 is resized in two halves, to lose no bit.

    TensorRT has both for floats only. The largest halves of a window need not be those of its largest number, so a
    MaxPool of int32 is left to be refused and written with ReduceMax.
    """
    x, *others = node.inputs
    if not is_integer(x):
        return None
    if node.attrs.get("mode", "nearest") != "nearest" or node.attrs.get("extrapolation_value"):
        raise Decline("how interpolated values are rounded to integers is not defined")
    if x.dtype.itemsize > 2 and (x.dtype != INT32 or node.op == "MaxPool"):
        raise Decline(f"float32 does not hold every {x.dtype}")

    def select(part: Tensor, outputs: int = 1) -> Tensor:
        return op.node(node.op, op.cast(part, np.float32), *others, outputs=outputs, **node.attrs)

    if x.dtype == INT32:
        high = op.Div(x, 1 << 16)
        low = op.Sub(x, op.Mul(high, 1 << 16))
        return op.Add(op.Mul(op.cast(select(high), INT32), 1 << 16), op.cast(select(low), INT32))
    values, indices = select(x, 2) if node.output(1) is not None else (select(x), None)
    limits = np.iinfo(x.dtype)
    return [op.cast(op.Clip(values, int(limits.min), int(limits.max)), x.dtype), indices]


@rewrite("Relu", "PRelu", kind=Kind.WHEN_REJECTED)
def integer_relu(node: Node, op: Emitter) -> Replacement:
    """Writes Relu and PRelu of integers with Where."""
    x = node.inputs[0]
    if not is_integer(x):
        return None
    return op.Where(op.Less(x, 0), 0 if node.op == "Relu" else op.Mul(x, node.inputs[1]), x)


@rewrite("MatMul", kind=Kind.WHEN_REJECTED)
def integer_matmul(node: Node, op: Emitter) -> Replacement:
    """Multiplies integer matrices as a broadcast product and a sum, since float32 would round."""
    a, b = node.inputs
    if not is_integer(a):
        return None
    if op.rank(b) == 1:
        return _sum(op, op.Mul(a, b), -1, op.dim(b, 0))
    left, right = op.largest(a), op.largest(b)
    if (count := math.prod(np.broadcast_shapes(left[:-2], right[:-2]) + left[-2:]) * right[-1]) > _MOST_PRODUCTS:
        raise Decline(f"it would hold {count:,} products in memory")
    columns = b if op.rank(a) == 1 else op.Unsqueeze(b, [-3])
    return _sum(op, op.Mul(op.Unsqueeze(a, [-1]), columns), -2, op.dim(b, -2))


def _sum(op: Emitter, x: Tensor, axis: int, count: Size) -> Tensor:
    """Adds halves where the count is known, since ONNX Runtime's integer ReduceSum rounds and does not wrap round."""
    if not isinstance(count, int) or count == 0:
        return op.ReduceSum(x, [axis], keepdims=0)
    odd = []
    while count > 1:
        if count % 2:
            odd.append(op.Slice(x, [count - 1], [count], [axis]))
        count //= 2
        x = op.Add(op.Slice(x, [0], [count], [axis]), op.Slice(x, [count], [2 * count], [axis]))
    return op.Squeeze(functools.reduce(op.Add, odd, x), [axis])
