"""ONNX Runtime's activations, most of them fused with a bias."""

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node
from onnxtrt.ir.passes import Replacement
from onnxtrt.surgery.contrib.fused import fused, microsoft, optional_add


@fused(*microsoft("Gelu", "BiasGelu", "FastGelu", "GemmFastGelu", "QuickGelu", "BiasSplitGelu"))
def expand_gelu(node: Node, op: Emitter) -> Replacement:
    """Writes ONNX Runtime's GELU variants as Add and the standard Gelu, each with the curve that it had."""
    x = node.inputs[0]
    if node.op == "QuickGelu":
        return op.Mul(x, op.Sigmoid(op.Mul(x, node.attrs.get("alpha", 1.702))))
    if node.op == "GemmFastGelu":
        x = optional_add(op, op.MatMul(x, node.inputs[1]), node.input(2))
    else:
        x = optional_add(op, x, node.input(1))
    if node.op == "BiasSplitGelu":
        value, gate = op.Split(x, axis=-1, num_outputs=2, outputs=2)
        return op.Mul(value, op.Gelu(gate))
    return op.Gelu(x, approximate="tanh" if "Fast" in node.op else None)


@fused(*microsoft("BiasAdd"))
def expand_bias_add(node: Node, op: Emitter) -> Replacement:
    """Writes BiasAdd as `x + bias + skip`."""
    return optional_add(op, *node.inputs)
