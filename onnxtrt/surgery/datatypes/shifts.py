"""BitShift, which TensorRT lacks, as multiplication and division."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, constant
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.datatypes.arithmetic import UINT64, carried, floor_divide


@rewrite("BitShift", kind=Kind.ALWAYS)
def shift_by_arithmetic(node: Node, op: Emitter) -> Replacement:
    """Writes BitShift as a product with, or a floor division by, a power of two.

    A negative amount, or one of the type's width or more, shifts everything out. It cannot wait to be rejected:
    before opset 28 the operator does not exist for the signed types that carry the unsigned ones.
    """
    dtype = op.dtype(node.inputs[0])
    bits, x = 8 * dtype.itemsize, carried(op, node.inputs[0])
    by_amount = _chooser(op, carried(op, node.inputs[1]), bits)
    powers = [1 << amount for amount in range(bits)] + [0]
    if node.attrs["direction"] == "LEFT":
        return op.cast(op.Mul(x, by_amount(powers)), dtype)
    # The largest powers do not fit the carrier, so they divide in two steps.
    most = 8 * x.dtype.itemsize - 2
    amounts = constant(node.inputs[1])
    result = floor_divide(op, x, by_amount([1 << min(amount, most) for amount in range(bits + 1)]))
    if bits > most and (amounts is None or ((amounts < 0) | (amounts > most)).any()):
        result = floor_divide(op, result, by_amount([1 << max(amount - most, 0) for amount in range(bits + 1)]))
    if dtype == UINT64:  # take back the copies of the top bit that were shifted in
        result = op.Where(op.Less(x, 0), op.Add(result, by_amount(powers[::-1])), result)
    return op.cast(result, dtype)


def _chooser(op: Emitter, amount: Tensor, bits: int) -> Callable[[Sequence[int]], Tensor]:
    """Picks, for each amount, from a list that has an entry for each from 0 to `bits`."""

    def table(entries: Sequence[int]) -> np.ndarray:
        return np.array(entries, np.uint64).astype(amount.dtype)

    if (known := constant(amount)) is not None:
        return lambda entries: op.const(table(entries)[np.where((known < 0) | (known > bits), bits, known)])
    index = op.Where(op.Or(op.Less(amount, 0), op.Greater(amount, bits)), bits, amount)
    return lambda entries: op.Gather(table(entries), index)
