"""The integer types that TensorRT lacks or only half supports, carried in int32 and int64."""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, is_integer
from onnxtrt.ir.passes import Context, Kind, graph_pass
from onnxtrt.surgery.datatypes.arithmetic import CARRIERS, INT64, UINT64, carried, is_clipped_to, wrap
from onnxtrt.surgery.datatypes.images import keep_uint8_ends
from onnxtrt.surgery.datatypes.retype import is_opaque, isolate, retype, tensors

_OVERFLOWING = {
    *("Abs", "Add", "BitwiseNot", "Col2Im", "CumProd", "CumSum", "Div", "Einsum", "Gemm", "MatMul", "Mul", "Neg"),
    *("Pow", "PRelu", "ReduceL1", "ReduceL2", "ReduceProd", "ReduceSum", "ReduceSumSquare", "Shrink", "Sub", "Sum"),
}
# What these compute depends on the type itself, and not only on the values.
_TYPED = {
    *("BitShift", "ConvInteger", "DequantizeLinear", "DynamicQuantizeLinear", "ImageDecoder", "MatMulInteger"),
    *("QLinearConv", "QLinearMatMul", "QuantizeLinear", "Resize"),
}
# These would take the top bit of a uint64 for a sign, and have no rewrite.
_SIGNED = {"ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "PRelu", "Shrink", "Unique"}


@graph_pass(kind=Kind.ALWAYS)
def carry_integers(context: Context) -> int:
    """Carries int8, uint8, int16 and uint16 in int32, and uint32 and uint64 in int64, wrapping round as they would.

    `Add(a, b)` on uint8 becomes `(a + b) mod 256` on int32. TensorRT has int8 only between Q and DQ, uint8 only as
    an input or output next to a Cast, and the others not at all.
    """
    if not any(tensor.dtype in CARRIERS for tensor in tensors(context.graph)):
        return 0
    kept = isolate(context, CARRIERS, _keeps_types)
    count = keep_uint8_ends(context, kept)
    context.apply_rule(_widen, lambda node: _overflows(node) and not _keeps_types(node))
    count += context.apply_rule(
        lambda node, op: _convert(node, op, node.outputs[0].name in kept),
        lambda node: node.operator in ("Cast", "CastLike") and not _keeps_types(node),
    )
    return count + retype(context, CARRIERS, kept, lambda name, values: values.astype(CARRIERS[values.dtype]))


def _keeps_types(node: Node) -> bool:
    types = [tensor.dtype for tensor in (*node.inputs, *node.outputs) if tensor.dtype is not None]
    signed = node.op in _SIGNED or node.attrs.get("reduction") in ("max", "min")
    text = node.op in ("Cast", "CastLike") and np.dtype(object) in types
    return is_opaque(node) or node.op in _TYPED or text or (signed and UINT64 in types)


def _overflows(node: Node) -> bool:
    """Results in uint64 need no help: int64 wraps round at the same place."""
    if not (node.op in _OVERFLOWING or node.attrs.get("reduction") in ("add", "mul")):
        return False
    dtype = node.outputs[0].dtype
    return dtype in CARRIERS and dtype != UINT64 and not (node.op in ("Abs", "Div") and dtype.kind == "u")


def _widen(node: Node, op: Emitter) -> Tensor:
    inputs = [carried(op, tensor) if tensor.name else None for tensor in node.inputs]
    return op.Cast(op.node(node.op, *inputs, **node.attrs), to=node.outputs[0].dtype)


def _convert(node: Node, op: Emitter, kept: bool) -> Tensor | None:
    """The arithmetic that a Cast needs once its result is in the carrier type. A `kept` result stays narrow."""
    x, target = node.inputs[0], node.outputs[0].dtype
    if target is None:
        return None
    if x.dtype == UINT64 and target.kind not in "iub":
        value = op.Cast(op.Cast(x, to=INT64), to=np.dtype(np.float32))
        return op.cast(op.Where(op.Less(value, 0), op.Add(value, 2.0**64), value), target)
    if target not in CARRIERS or kept or np.can_cast(x.dtype, target) or is_clipped_to(x, target):
        return None
    if target == UINT64:
        if is_integer(x):
            return None
        x = op.cast(x, np.float32)
        return op.Cast(op.Where(op.Less(x, 2.0**63), x, op.Sub(x, 2.0**64)), to=INT64)
    wide = INT64 if is_integer(x) and CARRIERS.get(x.dtype, x.dtype) == INT64 else CARRIERS[target]
    return op.cast(wrap(op, op.cast(x, wide), target), CARRIERS[target])
