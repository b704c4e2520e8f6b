"""If nodes that TensorRT refuses, or need not see."""

from __future__ import annotations

from onnxtrt.surgery.emit import Emitter
from onnxtrt.surgery.ir import Node, Tensor, constant
from onnxtrt.surgery.passes import Kind, Replacement, rewrite


@rewrite("If", kind=Kind.ALWAYS)
def inline_constant_if(node: Node, op: Emitter) -> Replacement:
    """Replaces an If whose condition is constant by the branch that it takes."""
    condition = constant(node.inputs[0])
    return None if condition is None else _take(node, op, bool(condition.all()))


def _take(node: Node, op: Emitter, condition: bool) -> list[Tensor]:
    branch = node.attrs.pop("then_branch" if condition else "else_branch")
    op.nodes += branch.nodes
    return branch.outputs
