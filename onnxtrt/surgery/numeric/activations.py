"""Activations that TensorRT gets wrong."""

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node
from onnxtrt.ir.passes import Kind, Replacement, rewrite


@rewrite("Elu", kind=Kind.ALWAYS, accuracy="rounding")
def move_alpha_out_of_elu(node: Node, op: Emitter) -> Replacement:
    """Apply Elu's alpha in a second node, because TensorRT merges Elus of equal inputs whatever their alphas.

    Elu<alpha=2>(x)  ->  LeakyRelu<alpha=2>(Elu(x))

    RTX 1.4 does so, and keeps the other activations apart. It is not known which other releases do.
    """
    alpha = node.attrs.get("alpha", 1.0)
    return None if alpha == 1 else op.LeakyRelu(op.Elu(node.inputs[0]), alpha=alpha)
