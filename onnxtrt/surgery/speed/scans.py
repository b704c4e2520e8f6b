"""Running sums over long axes, which TensorRT walks from one end to the other."""

import math

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, constant, static_shape
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import narrow

_LEAST_LENGTH = 8192
_MOST_ROWS = 64  # more keep a card busy as they are


@rewrite("CumSum", kind=Kind.FOR_SPEED)
def sum_in_blocks(node: Node, op: Emitter) -> Replacement:
    """Splits a long running sum of integers into blocks that run side by side, and adds the totals before each."""
    x, axis, shape = node.inputs[0], constant(node.inputs[1]), static_shape(node.inputs[0])
    if not shape or axis is None or op.dtype(x).kind != "i" or axis.item() % len(shape) != len(shape) - 1:
        return None
    *outer, length = shape
    if length < _LEAST_LENGTH or not 0 < math.prod(outer) <= _MOST_ROWS:
        return None
    width = 1 << math.isqrt(length).bit_length()
    count = math.ceil(length / width)
    filled = op.Pad(x, [0, count * width - length], None, [len(outer)]) if length % width else x
    blocks = op.Reshape(filled, [-1, count, width])
    before = op.CumSum(op.ReduceSum(blocks, [2]), 1, exclusive=1, reverse=node.attrs.get("reverse", 0))
    sums = op.Reshape(op.Add(op.CumSum(blocks, 2, **node.attrs), before), [*outer, count * width])
    return narrow(op, sums, -1, 0, length) if length % width else sums
