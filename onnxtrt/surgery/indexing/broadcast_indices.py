"""Indices that repeat along the features, as a graph network's do. Work on them is needed only once for each row."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, constant, fill_value, producer
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import full, place, same_size
from onnxtrt.surgery.indexing.scatter import scatter_with_room


def before_broadcast(indices: Tensor, op: Emitter) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The indices before an Expand that keeps them all, and the function that expands a tensor in the same way."""
    expand = producer(indices, "Expand")
    if expand is None or not _keeps_all(expand.inputs[0], indices):
        return indices, lambda tensor: tensor

    def broadcast(tensor: Tensor) -> Tensor:
        # The Expand's own shape may come from measuring a large tensor, which an engine would have to hand over.
        result = op.Expand(tensor, [size if isinstance(size, int) else 1 for size in indices.shape])
        result.shape = indices.shape
        return result

    return expand.inputs[0], broadcast


def _keeps_all(source: Tensor, expanded: Tensor) -> bool:
    """An axis of size 1 may also be expanded to size 0."""
    if source.shape is None or expanded.shape is None or len(source.shape) != len(expanded.shape):
        return False
    sizes = enumerate(expanded.shape)
    return all(same_size(source, expanded, axis) or (isinstance(size, int) and size > 0) for axis, size in sizes)


@rewrite("ScatterElements", kind=Kind.ALWAYS)
def fill_scattered_rows(node: Node, op: Emitter) -> Replacement:
    """Write a scatter of one number into whole rows as a Where on the rows that it reaches.

    ScatterElements(x, Expand(i), Expand(c))  ->  Where(ScatterND(zeros, i, ones) > 0, c, x)

    PyTorch's `include_self=False` begins with such a scatter, which would cost as much as the reduction after it.
    """
    data, indices, updates = node.inputs
    number, rows = _repeated_number(updates), before_broadcast(indices, op)[0]
    if node.attrs.get("reduction", "none") != "none" or number is None or rows is indices or data.shape is None:
        return None
    rank = op.rank(data)
    axis = node.attrs.get("axis", 0) % rank
    others = [other for other in range(rank) if other != axis]
    if not others or not all(rows.shape[other] == 1 and same_size(data, indices, other) for other in others):
        return None
    tuples = op.Unsqueeze(op.Squeeze(op.cast(rows, np.int64), others), [1])
    zeros, ones = (full(op, [op.dim(x, axis)], value, np.dtype(np.float32)) for value, x in enumerate((data, rows)))
    reached = op.Greater(scatter_with_room(op, zeros, tuples, ones, depth=1), 0.0)
    return op.Where(place(op, reached, axis, rank), op.const(number), data)


@rewrite("Shape", kind=Kind.ALWAYS)
def measure_inputs(node: Node, op: Emitter) -> Replacement:
    """In a graph that has a scatter with a reduction, read a size from the input that has it too.

    Such a scatter may cut the graph into segments. An index is then wrapped and checked once, in the first of them,
    and no tensor is handed to a later one only to be measured.
    """
    (tensor,), inputs = node.inputs, op.context.graph.inputs
    scatters = op.context.find("ScatterElements", "ScatterND")
    if all(scatter.attrs.get("reduction", "none") == "none" for scatter in scatters):
        return None
    if tensor.shape is None or not producer(tensor):
        return None
    places = {size: (x, axis) for x in inputs for axis, size in enumerate(x.shape or ()) if isinstance(size, str)}
    sizes = tensor.shape[node.attrs.get("start", 0) : node.attrs.get("end")]
    if not all(isinstance(size, int) or size in places for size in sizes):
        return None
    return op.vector([size if isinstance(size, int) else op.dim(*places[size]) for size in sizes])


def _repeated_number(tensor: Tensor) -> np.ndarray | None:
    if node := producer(tensor, "ConstantOfShape"):
        return fill_value(node)
    values = constant(node.inputs[0] if (node := producer(tensor, "Expand")) else tensor)
    if values is None or not values.size:
        return None
    first = np.asarray(values.flat[0])
    return first if values.tobytes() == first.tobytes() * values.size else None
