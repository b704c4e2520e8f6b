"""Attention masks that work in a half type once their huge negative value is clipped to its range.

    Softmax(Where(visible, scores, huge))              the constant is saturated
    Softmax(scores + Where(visible, 0, huge))          becomes the form above
    Softmax(scores + constant)                         saturated, if every row has a visible position

In fp32 a huge value absorbs the score that it is added to, so a fully masked row comes out uniform. A saturated one
would not, hence the selection in place of the sum. Any other mask is added in fp32.
"""

import numpy as np

from onnxtrt.ir.graph import Graph, Node, Tensor, constant, number, producer, walk
from onnxtrt.precision.kinds import consumers, interface, is_free

_ABSORBING_LEVEL = -1e9  # adding a usual score to this or less changes nothing in fp32
MASK_LEVEL = -1e3  # at or below this, a value is there to hide a position


def saturable(graph: Graph) -> dict[Node, Tensor]:
    """The nodes that apply a mask in one of the forms above, each with its scores."""
    outputs = interface(graph)
    found = {node: _scores(node) for node in walk(graph) if is_free(node) and node.outputs[0].name not in outputs}
    return {node: scores for node, scores in found.items() if scores is not None}


def _scores(node: Node) -> Tensor | None:
    users = consumers(node)
    if node.operator not in ("Add", "Where") or [user.operator for user in users] != ["Softmax"]:
        return None
    if node.inputs[-1] is node.inputs[-2]:
        return None
    if node.op == "Where":
        _, first, second = node.inputs
        return second if _hides(first, MASK_LEVEL) else first if _hides(second, MASK_LEVEL) else None
    for scores, mask in (node.inputs, node.inputs[::-1]):
        if _selection(mask) is not None or _leaves_every_row(mask, scores, users[0].attrs.get("axis", -1)):
            return scores
    return None


def saturate(node: Node, scores: Tensor, graph: Graph) -> None:
    """Rewrite a saturable node. Converting its constants then does the rest."""
    if node.op == "Add" and (where := _selection(next(t for t in node.inputs if t is not scores))) is not None:
        choices = [tensor if _hides(tensor, _ABSORBING_LEVEL) else scores for tensor in where.inputs[1:]]
        node.op, node.inputs = "Where", [where.inputs[0], *choices]
    # Its values are no longer the original's, so it must not be compared with that by name.
    node.outputs[0].name = graph.names.fresh(f"{node.outputs[0].name}~saturated")


def _hides(tensor: Tensor, level: float) -> bool:
    return (number(tensor) or 0) <= level


def _selection(mask: Tensor) -> Node | None:
    if (where := producer(mask, "Where")) is None:
        return None
    for shown, hidden in (where.inputs[1:], where.inputs[:0:-1]):
        values = constant(shown)
        if values is not None and values.size == 1 and values.ndim <= 1 and not values.any():
            return where if _hides(hidden, _ABSORBING_LEVEL) else None
    return None


def _leaves_every_row(mask: Tensor, scores: Tensor, axis: int) -> bool:
    values = constant(mask)
    if values is None or scores.shape is None or not 0 < values.ndim <= len(scores.shape) or not values.size:
        return False
    axis = axis - len(scores.shape) if axis >= 0 else axis
    if -axis > values.ndim:
        return False
    values = values.astype(np.float32, copy=False)
    return bool(values.min() <= MASK_LEVEL and np.abs(values.max(axis)).max() < -MASK_LEVEL)
