"""Matrix products of quantised integers. TensorRT multiplies floats only.

The integers are multiplied before they are scaled, so the sums are exact up to 2^24 and right to float32 beyond.
"""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Replacement
from onnxtrt.surgery.contrib.attention import ATTRIBUTES, attend_projected
from onnxtrt.surgery.contrib.fused import decline_others, fused, microsoft, optional_add
from onnxtrt.surgery.quantised.levels import along, as_float, centred, quantise_dynamically, saturate


@fused("MatMulInteger", "QLinearMatMul")
def expand_integer_matmul(node: Node, op: Emitter) -> Replacement:
    """Writes MatMulInteger and QLinearMatMul as a float MatMul of the integers less their zero points."""
    if node.op == "MatMulInteger":
        a, b, a_zero, b_zero = map(node.input, range(4))
        return op.cast(_product(op, a, a_zero, b, b_zero), np.int32)
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = node.inputs
    scale = op.Div(_scale(op, a, a_scale, b_scale), as_float(op, _per_row(op, y_scale, a)))
    steps = op.Mul(_product(op, a, a_zero, b, b_zero), scale)
    return saturate(op, steps, _per_row(op, y_zero, a), op.dtype(y_zero))


@fused(*microsoft("MatMulIntegerToFloat", "DynamicQuantizeMatMul"))
def expand_scaled_matmul(node: Node, op: Emitter) -> Replacement:
    """Writes MatMulIntegerToFloat and DynamicQuantizeMatMul as a float MatMul of the integers, a scale and a bias."""
    if node.op == "DynamicQuantizeMatMul":
        x, b, b_scale, b_zero, bias = map(node.input, range(5))
        a, a_scale, a_zero = quantise_dynamically(op, x)
    else:
        a, b, a_scale, b_scale, a_zero, b_zero, bias = map(node.input, range(7))
    y = op.Mul(_product(op, a, a_zero, b, b_zero), _scale(op, a, a_scale, b_scale))
    return optional_add(op, op.cast(y, op.dtype(b_scale)), bias)


@fused(*microsoft("QGemm"))
def expand_quantised_gemm(node: Node, op: Emitter) -> Replacement:
    """Writes QGemm as a float Gemm of the integers and the bias, a scale, and rounding if its output is quantised."""
    a, a_scale, a_zero, b, b_scale, b_zero, bias, y_scale, y_zero = map(node.input, range(9))
    flips = {name: node.attrs.get(name, 0) for name in ("transA", "transB")}
    weights = centred(op, b, along(op, b_zero, b, 0 if flips["transB"] else 1))
    total = op.Gemm(centred(op, a, a_zero), weights, None if bias is None else as_float(op, bias), **flips)
    scale = op.Mul(op.Mul(a_scale, node.attrs.get("alpha", 1.0)), b_scale)
    if y_scale is None:
        return op.Mul(total, scale)
    return saturate(op, op.Mul(total, op.Div(scale, y_scale)), y_zero, op.dtype(a if y_zero is None else y_zero))


@fused(*microsoft("QAttention"))
def expand_quantised_attention(node: Node, op: Emitter) -> Replacement:
    """Writes QAttention as a float MatMul of the integers, a scale, and attention in floats."""
    decline_others(node, ATTRIBUTES, inputs=9)
    x, weights, bias, x_scale, weight_scale, mask, x_zero, weight_zero, past = map(node.input, range(9))
    projected = op.Mul(_product(op, x, x_zero, weights, weight_zero), _scale(op, x, x_scale, weight_scale))
    return attend_projected(node, op, op.Add(op.cast(projected, op.dtype(bias)), bias), mask, past)


def _product(op: Emitter, a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    return op.MatMul(centred(op, a, _per_row(op, a_zero, a)), centred(op, b, b_zero))


def _scale(op: Emitter, a: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    return op.Mul(as_float(op, _per_row(op, a_scale, a)), as_float(op, b_scale))


def _per_row(op: Emitter, parameter: Tensor | None, a: Tensor) -> Tensor | None:
    return along(op, parameter, a, -2) if parameter is not None and op.rank(parameter) == 1 else parameter
