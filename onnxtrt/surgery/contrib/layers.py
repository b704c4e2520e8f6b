"""ONNX Runtime's convolutions and matrix products, with an activation or a transposition folded in."""

from collections.abc import Sequence
from typing import Any

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Replacement
from onnxtrt.surgery.contrib.fused import fused, microsoft, optional_add
from onnxtrt.surgery.indexing.idioms import move_axis

# The attributes that each activation's parameters stand for.
_PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


@fused(*microsoft("FusedConv", "NhwcConv"))
def expand_fused_conv(node: Node, op: Emitter) -> Replacement:
    """Writes FusedConv as Conv, Add and its activation, and NhwcConv as Conv between Transposes."""
    x, weights = node.inputs[:2]
    attrs = {name: value for name, value in node.attrs.items() if not name.startswith("activation")}
    if node.op == "NhwcConv":
        y = op.Conv(move_axis(op, x, -1, 1), move_axis(op, weights, -1, 1), node.input(2), **attrs)
        return move_axis(op, y, 1, -1)
    y = optional_add(op, op.Conv(x, weights, node.input(2), **attrs), node.input(3))
    name, values = node.attrs.get("activation"), node.attrs.get("activation_params", ())
    if name == "Clip":
        return op.Clip(y, *values)
    return _activate(op, y, name, dict(zip(_PARAMETERS.get(name, ()), values, strict=False)))


@fused(*microsoft("FusedGemm"))
def expand_fused_gemm(node: Node, op: Emitter) -> Replacement:
    """Writes FusedGemm as Gemm and its activation."""
    attrs = {name: value for name, value in node.attrs.items() if not name.startswith("activation")}
    name = node.attrs.get("activation")
    parameters = {key: node.attrs.get(f"activation_{key}") for key in _PARAMETERS.get(name, ())}
    return _activate(op, op.Gemm(*node.inputs[:2], node.input(2), **attrs), name, parameters)


@fused(*microsoft("FusedMatMul", "TransposeMatMul"))
def expand_fused_matmul(node: Node, op: Emitter) -> Replacement:
    """Writes FusedMatMul as Transposes, MatMul and a scale."""
    a, b = (_operand(node, op, tensor, letter) for tensor, letter in zip(node.inputs, "AB", strict=True))
    alpha = node.attrs.get("alpha", 1)
    return op.MatMul(a, b) if alpha == 1 else op.Mul(op.MatMul(a, b), alpha)


def _operand(node: Node, op: Emitter, x: Tensor, letter: str) -> Tensor:
    batch, matrix = node.attrs.get(f"transBatch{letter}"), node.attrs.get(f"trans{letter}")
    if not (batch or matrix) or op.rank(x) == 1:
        return x
    axes: Sequence[int] = range(op.rank(x))
    if batch:
        axes = [*axes[1:-1], axes[0], axes[-1]]
    return op.Transpose(x, perm=[*axes[:-2], axes[-1], axes[-2]] if matrix else axes)


def _activate(op: Emitter, x: Tensor, name: str | None, parameters: dict[str, Any]) -> Tensor:
    if name and name not in _PARAMETERS:
        raise Decline(f"its activation {name} has no rewrite")
    return op.node(name, x, **parameters) if name else x
