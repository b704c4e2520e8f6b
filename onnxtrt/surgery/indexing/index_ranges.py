"""Which indices the data can put outside their table."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np

from onnxtrt.ir.graph import Graph, Node, Tensor, constant, is_integer, producer, reads

_ANY = -math.inf, math.inf
# The result holds values of the first input.
_SELECTING = {
    *("Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
# The first output that holds positions which the operator has found for itself. All later ones do too.
_POSITIONS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Multinomial", "NonMaxSuppression", "NonZero"), 0),
    **dict.fromkeys(("MaxPool", "TopK", "Unique"), 1),
}
_COMBINE: dict[str, Callable[[Iterable[float]], float]] = {"Add": sum, "Max": max, "Min": min}


class IndexRanges:
    """Tracks which tensors depend on the inputs, and which of those nothing bounds. The graph's types must be known."""

    def __init__(self, graph: Graph) -> None:
        self._from_data = {tensor.name for tensor in graph.inputs}
        self._unbounded = set(self._from_data)
        self._visit(graph)

    def may_leave(self, indices: Tensor, size: int | None, wraps: bool) -> bool:
        """Whether some values of the inputs may put these indices outside an axis of `size`, if that is fixed."""
        if indices.name not in self._from_data:
            return False
        least, most = _extremes(indices)
        if size is not None and math.isfinite(most - least):
            return least < -size * wraps or most >= size
        return indices.name in self._unbounded

    def _visit(self, body: Graph) -> None:
        for node in body.nodes:
            if node.bodies:  # what a loop carries may come from anything that it reads; its counter does not
                carried = [tensor for inner in node.bodies for tensor in inner.inputs[node.op == "Loop" :]]
                self._follow(reads(node), carried, carried)
                for inner in node.bodies:
                    self._visit(inner)
            if node.operator not in ("Shape", "Size", "ConstantOfShape"):
                self._follow(reads(node), node.outputs, self._left_unbounded(node))

    def _follow(self, sources: list[Tensor], results: list[Tensor], unbounded: list[Tensor]) -> None:
        for known, tensors in ((self._from_data, results), (self._unbounded, unbounded)):
            if any(tensor.name in known for tensor in sources):
                known.update(tensor.name for tensor in tensors if tensor.name)

    def _left_unbounded(self, node: Node) -> list[Tensor]:
        """The outputs that are unbounded if an input of the node is."""
        free = [tensor.name in self._unbounded for tensor in node.inputs]
        if node.domain and not any(is_free and is_integer(t) for is_free, t in zip(free, node.inputs, strict=True)):
            return [tensor for tensor in node.outputs if not is_integer(tensor)]  # positions, as those of an NMS
        if node.operator in _SELECTING and not node.op.startswith("Gather") and not free[0]:
            return []
        if self._is_clamp(node):
            return []
        return node.outputs[: _POSITIONS.get(node.operator)]

    def _is_clamp(self, node: Node) -> bool:
        """Whether the model bounds a value at both ends, by a size. Constant bounds can be compared with the table."""
        bounds = list(node.inputs[1:])
        if node.operator in ("Max", "Min") and (other := producer(node.inputs[0], *{"Max", "Min"} - {node.op})):
            bounds += other.inputs[1:]
        elif node.operator != "Clip":
            return False
        holds = len(bounds) == 2 and all(tensor.name and tensor.name not in self._unbounded for tensor in bounds)
        return holds and any(constant(tensor) is None for tensor in bounds)


def _extremes(tensor: Tensor | None, depth: int = 6) -> tuple[float, float]:
    """The least and the greatest value, as far as the few nodes that make a tensor show them."""
    while (node := producer(tensor, *_SELECTING)) is not None:
        tensor = node.inputs[0]
    if tensor is None or not depth:
        return _ANY
    if (values := constant(tensor)) is not None:
        return (float(values.min()), float(values.max())) if values.size else _ANY
    if tensor.dtype in (np.bool_, np.uint8):
        return 0, 1 if tensor.dtype == np.bool_ else 255
    if (node := producer(tensor)) is None:
        return _ANY
    match node.operator:
        case "Cast":
            return _extremes(node.inputs[0], depth - 1)
        case "ArgMax" | "ArgMin" | "TopK" if tensor is node.outputs[-1] and (shape := node.inputs[0].shape):
            size = shape[node.attrs.get("axis", -(node.op == "TopK"))]
            return (0, size - 1) if isinstance(size, int) else _ANY
        case "Clip":
            return _extremes(node.input(1), depth - 1)[0], _extremes(node.input(2), depth - 1)[1]
        case "Add" | "Max" | "Min":
            lows, highs = zip(*(_extremes(operand, depth - 1) for operand in node.inputs), strict=True)
            return _COMBINE[node.op](lows), _COMBINE[node.op](highs)
    return _ANY
