"""Reductions that TensorRT computes in a way that differs from ONNX."""

import numpy as np

from onnxtrt.core.dtypes import is_float
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, static_shape
from onnxtrt.ir.passes import Kind, Replacement, rewrite


@rewrite("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp", kind=Kind.ALWAYS)
def expand_reduction_over_nothing(node: Node, op: Emitter) -> Replacement:
    """Keep the element-wise part of a reduction over no axes, which TensorRT takes for an identity.

    ReduceL1<noop_with_empty_axes=1>(x)  ->  Abs(x)
    The fault is known from the layers that the RTX 1.4 parser makes, and was not seen in an engine.
    """
    x, axes = node.inputs[0], node.input(1)
    if not node.attrs.get("noop_with_empty_axes") or (axes is not None and static_shape(axes) != (0,)):
        return None
    if node.op == "ReduceSumSquare":
        return op.Mul(x, x)
    return op.node({"ReduceLogSum": "Log", "ReduceLogSumExp": "Identity"}.get(node.op, "Abs"), x)


@rewrite("ReduceLogSumExp", kind=Kind.ALWAYS, accuracy="rounding")
def stabilise_log_sum_exp(node: Node, op: Emitter) -> Replacement:
    """Take the maximum out of ReduceLogSumExp, which in TensorRT overflows from 89 upwards.

    ReduceLogSumExp(x)  ->  Log(ReduceSum(Exp(x - top))) + top, where top is ReduceMax(x), or 0 if that is infinite

    RTX 1.4 exponentiates the input as it is, so in fp16 the limit is 11.
    The fault is known from the layers that the RTX 1.4 parser makes, and was not seen in an engine.
    """
    x, axes = node.inputs[0], node.input(1)
    if not is_float(op.dtype(x)):
        return None
    over = {"noop_with_empty_axes": node.attrs.get("noop_with_empty_axes")}
    wide = op.cast(x, np.float32) if x.dtype.itemsize < 4 else x
    top = op.ReduceMax(wide, axes, **over)
    top = op.Where(op.IsInf(top), 0, top)
    result = op.Add(op.Log(op.ReduceSum(op.Exp(op.Sub(wide, top)), axes, **over)), top)
    if not node.attrs.get("keepdims", 1):
        result = op.ReduceSum(result, axes, keepdims=0, **over)  # over axes of length 1, whichever they are
    return op.cast(result, x.dtype)


@rewrite("LogSoftmax", kind=Kind.ALWAYS, accuracy="rounding")
def stabilise_log_softmax(node: Node, op: Emitter) -> Replacement:
    """Write LogSoftmax as a difference. TensorRT takes the logarithm of a Softmax, which underflows below -87.

    LogSoftmax(x)  ->  shifted - Log(ReduceSum(Exp(shifted))), where shifted is x - ReduceMax(x)
    """
    x, axes = node.inputs[0], [node.attrs.get("axis", -1)]
    wide = op.cast(x, np.float32) if op.dtype(x).itemsize < 4 else x
    shifted = op.Sub(wide, op.ReduceMax(wide, axes))
    return op.cast(op.Sub(shifted, op.Log(op.ReduceSum(op.Exp(shifted), axes))), x.dtype)
