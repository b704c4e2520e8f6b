"""Convolutions of quantised integers. TensorRT convolves floats only."""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Replacement
from onnxtrt.surgery.contrib.fused import fused, microsoft
from onnxtrt.surgery.indexing.idioms import move_axis
from onnxtrt.surgery.quantised.levels import along, as_float, centred, saturate


@fused("ConvInteger", "QLinearConv", *microsoft("QLinearConv"))
def expand_integer_conv(node: Node, op: Emitter) -> Replacement:
    """Writes ConvInteger and QLinearConv as a float Conv of the integers less their zero points.

    The sums are exact up to 2^24, and right to float32 beyond.
    """
    if node.op == "ConvInteger":
        x, weights, x_zero, weight_zero = map(node.input, range(4))
        return op.cast(_convolve(node, op, centred(op, x, x_zero), weights, weight_zero, None), np.int32)
    x, x_scale, x_zero, weights, weight_scale, weight_zero, y_scale, y_zero, bias = map(node.input, range(9))
    last, levels = node.attrs.get("channels_last"), centred(op, x, x_zero)
    total = _convolve(node, op, move_axis(op, levels, -1, 1) if last else levels, weights, weight_zero, bias)
    steps = op.Mul(total, op.Div(op.Mul(x_scale, along(op, weight_scale, weights, 1)), y_scale))
    return saturate(op, move_axis(op, steps, 1, -1) if last else steps, y_zero, op.dtype(y_zero))


def _convolve(node: Node, op: Emitter, x: Tensor, weights: Tensor, zero: Tensor | None, bias: Tensor | None) -> Tensor:
    attrs = {name: value for name, value in node.attrs.items() if name != "channels_last"}
    kernel = centred(op, weights, along(op, zero, weights, 0))
    # The GPU may convolve by a transform, which leaves the sums slightly off whole numbers.
    return op.Round(op.Conv(x, kernel, None if bias is None else as_float(op, bias), **attrs))
