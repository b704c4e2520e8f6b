"""Bit operators, which TensorRT lacks, as arithmetic."""

from __future__ import annotations

import functools
import re

import numpy as np

from onnxtrt.core.integers import floor_divide, remainder
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, constant
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.datatypes.arithmetic import carried

_FUNCTIONS = {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}
_MOST_RUNS = 4  # a mask with more runs of ones takes more nodes than the table does


@rewrite("BitwiseNot", kind=Kind.WHEN_REJECTED)
def bitwise_not(node: Node, op: Emitter) -> Replacement:
    """Writes BitwiseNot as `-1 - x`."""
    return op.cast(op.Sub(-1, carried(op, node.inputs[0])), op.dtype(node.inputs[0]))


@rewrite(*_FUNCTIONS, kind=Kind.WHEN_REJECTED)
def bitwise_with_mask(node: Node, op: Emitter) -> Replacement:
    """Writes And, Or and Xor with a simple constant mask as remainders by powers of two.

    `x & 0xF0` becomes `x mod 256 - x mod 16`. Or and Xor follow from the bits that And finds in common.
    """
    for x, other in (node.inputs, node.inputs[::-1]):
        mask = constant(other)
        if mask is None or mask.size != 1 or (mask.ndim and mask.ndim > len(x.shape or ())):
            continue
        dtype, x, other = op.dtype(x), carried(op, x), carried(op, other)
        digits = np.binary_repr(other.values.item(), 8 * x.dtype.itemsize)[::-1]
        if len(runs := [match.span() for match in re.finditer("1+", digits)]) > _MOST_RUNS:
            return None
        fields = [
            op.Sub(_low_bits(op, x, end), _low_bits(op, x, start)) if start else _low_bits(op, x, end)
            for start, end in runs
        ]
        common = functools.reduce(op.Add, fields) if fields else op.Mul(x, 0)
        if node.op == "BitwiseAnd":
            return op.cast(common, dtype)
        return op.cast(op.Add(op.Sub(x, common), other if node.op == "BitwiseOr" else op.Sub(other, common)), dtype)
    return None


@rewrite(*_FUNCTIONS, kind=Kind.WHEN_REJECTED)
def bitwise_by_table(node: Node, op: Emitter) -> Replacement:
    """Computes And, Or and Xor a byte at a time, from a table of every pair of bytes."""
    dtype = op.dtype(node.inputs[0])
    a, b = (carried(op, tensor) for tensor in node.inputs)
    table = op.const(_table(node.op))
    digits = [
        op.cast(op.Gather(table, op.Add(op.Mul(left, 256), right)), a.dtype)
        for left, right in zip(_bytes(op, a), _bytes(op, b), strict=True)
    ]
    top = digits.pop()
    result = op.Where(op.Less(top, 128), top, op.Sub(top, 256))
    for digit in reversed(digits):
        result = op.Add(op.Mul(result, 256), digit)
    return op.cast(result, dtype)


def _low_bits(op: Emitter, x: Tensor, count: int) -> Tensor:
    bits = 8 * x.dtype.itemsize
    if count == bits - 1:  # the divisor would not fit
        return op.Where(op.Less(x, 0), op.Sub(x, -(1 << count)), x)
    return x if count == bits else remainder(op, x, 1 << count)


def _bytes(op: Emitter, x: Tensor) -> list[Tensor]:
    """The two's complement, lowest byte first, each from 0 to 255."""
    digits = []
    for _ in range(x.dtype.itemsize):
        above = floor_divide(op, x, 256)
        digits.append(op.Sub(x, op.Mul(above, 256)))
        x = above
    return digits


@functools.cache
def _table(operator: str) -> np.ndarray:
    values = np.arange(256, dtype=np.int32)
    return _FUNCTIONS[operator].outer(values, values).ravel()
