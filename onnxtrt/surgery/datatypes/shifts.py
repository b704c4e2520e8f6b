"""BitShift, which TensorRT lacks, as multiplication and division."""

from __future__ import annotations

from onnxtrt.core.integers import Shift
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, constant
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.datatypes.arithmetic import UINT64, carried


@rewrite("BitShift", kind=Kind.ALWAYS)
def shift_by_arithmetic(node: Node, op: Emitter) -> Replacement:
    """Writes BitShift as a product with, or a floor division by, a power of two.

    A negative amount, or one of the type's width or more, shifts everything out. It cannot wait to be rejected:
    before opset 28 the operator does not exist for the signed types that carry the unsigned ones.
    """
    dtype = op.dtype(node.inputs[0])
    x, amount = (carried(op, tensor) for tensor in node.inputs)
    shift = Shift(op, op.const, amount if (known := constant(amount)) is None else known, 8 * dtype.itemsize, x.dtype)
    if node.attrs["direction"] == "LEFT":
        return op.cast(shift.left(x), dtype)
    result = shift.right(x)
    if dtype == UINT64:  # take back the copies of the top bit that were shifted in
        result = op.Where(op.Less(x, 0), op.Add(result, shift.look_up(lambda n: (1 << 64 - n) % 2**64)), result)
    return op.cast(result, dtype)
