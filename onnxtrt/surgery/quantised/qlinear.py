"""ONNX Runtime's QLinear operators, each a standard operator between DQ and Q."""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Replacement
from onnxtrt.surgery.contrib.fused import fused, microsoft
from onnxtrt.surgery.indexing.idioms import move_axis
from onnxtrt.surgery.quantised.levels import along, as_float, dequantise, quantise, saturate

_OPERANDS = {
    **dict.fromkeys(("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"), 1),
    **dict.fromkeys(("Add", "Mul", "Where"), 2),
}


@fused(*microsoft(*(f"QLinear{name}" for name in (*_OPERANDS, "Concat"))))
def expand_qlinear(node: Node, op: Emitter) -> Replacement:
    """Writes a QLinear operator as the float operator between dequantisation and quantisation."""
    name = node.op.removeprefix("QLinear")
    if name == "Concat":
        starts, result = range(2, len(node.inputs), 3), 0
    else:
        first = int(name == "Where")
        result = first + 3 * _OPERANDS[name]
        starts = range(first, result, 3)
    operands = [dequantise(op, node.inputs[start], *_parameters(node, op, start + 1)) for start in starts]
    y = _compute(node, op, name, operands)
    return _requantise(op, name, y, *_parameters(node, op, result), op.dtype(node.inputs[starts[0]]))


def _requantise(op: Emitter, name: str, y: Tensor, scale: Tensor, zero: Tensor | None, dtype: np.dtype) -> Tensor:
    """Quantise the result as ONNX Runtime's kernels do, two of which differ from QuantizeLinear."""
    if name == "Softmax":  # it counts a whole number of steps from 0 to 1
        return saturate(op, op.Mul(y, op.Floor(op.Div(1, scale))), zero, dtype)
    if name == "AveragePool" and zero is not None:  # halves are common, and go to the even level, not the even step
        return saturate(op, op.Add(op.Div(y, scale), as_float(op, zero)), None, dtype)
    return quantise(op, y, scale, zero, dtype)


def _parameters(node: Node, op: Emitter, index: int) -> tuple[Tensor, Tensor | None]:
    """A scale and a zero point, as scalars."""
    return along(op, node.inputs[index], node.inputs[0], 0), along(op, node.input(index + 1), node.inputs[0], 0)


def _compute(node: Node, op: Emitter, name: str, operands: list[Tensor]) -> Tensor:
    attrs = {key: value for key, value in node.attrs.items() if key not in ("channels_last", "opset")}
    if name == "Where":
        return op.Where(node.inputs[0], *operands)
    if name == "Softmax" and node.attrs["opset"] < 13:  # over all the axes from `axis` on
        return op.Reshape(op.Softmax(op.Flatten(operands[0], axis=attrs.get("axis", -1))), op.dims(operands[0]))
    if node.attrs.get("channels_last"):
        return move_axis(op, op.node(name, move_axis(op, operands[0], -1, 1), **attrs), 1, -1)
    return op.node(name, *operands, **attrs)
