"""Rows that are filtered only to be scattered, as a graph network does with its self-loops, without NonZero."""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Graph, Node, Tensor, reads
from onnxtrt.ir.passes import Context, Kind, Replacement, graph_pass
from onnxtrt.surgery.indexing.idioms import from_front, full, iota, narrow, place, treats_elements_alone

_SIZE_ARITHMETIC = ("Add", "Cast", "Concat", "Gather", "Reshape", "Slice", "Squeeze", "Sub", "Unsqueeze")
_SHAPE_OPERAND = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1}
_REDUCTIONS = ("ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")

# A group of rows: None for those of the mask, or a tensor that was joined on and the axis along which it was.
RowGroup = tuple[Tensor, int] | None


@graph_pass("NonZero", kind=Kind.ALWAYS)
def keep_filtered_rows(context: Context) -> int:
    """Keep the rows that a mask filters out, where all that is made of the rest ends in scatters.

    Scatter(x, f(edges[:, NonZero(mask)]))  ->  Scatter(x with a spare row, f(edges)), without the spare row

    The unwanted rows go through the same operators and are scattered into the spare row. No size then depends on the
    data, so TensorRT can take it all. Nothing changes unless every operator on the way treats each row by itself.
    """
    count = 0
    for source in context.find("NonZero"):
        if (region := _Region(source)).trace(context.graph):
            count += context.apply_rule(region.rewrite, region.affected.__contains__)
    return count


class _Region:
    """What depends on one NonZero. The axis that holds the filtered rows is known by the symbol of its size."""

    def __init__(self, source: Node) -> None:
        self.source, self.mask = source, source.inputs[0]
        self.affected = {source}
        self._groups: dict[str, list[RowGroup]] = {}
        self._axes: dict[str, int] = {}
        self._symbols: dict[str, str] = {}
        self._sizes: set[str] = set()
        self._free: set[object] = set()

    def trace(self, graph: Graph) -> bool:
        """Whether the rows all end in scatters of the main graph."""
        shape = self.source.outputs[0].shape
        if shape is None or shape[0] != 1 or not isinstance(shape[1], str):
            return False
        self._groups[shape[1]] = [None]
        self._record(self.source.outputs[0], 1)
        self._free.update(size for tensor in graph.inputs for size in tensor.shape or ())
        for node in graph.nodes:
            if any(map(self._depends, reads(node))):
                if not self._follow(node):
                    return False
            elif node is not self.source:
                self._free.update(size for tensor in node.outputs for size in tensor.shape or ())
        return self.source in graph.nodes and not any(map(self._depends, graph.outputs))

    def rewrite(self, node: Node, op: Emitter) -> Replacement:
        if node is self.source:
            return iota(op, op.dim(self.mask, 0), 1, 2)
        data, indices = node.inputs[:2]
        wanted = self._wanted(op, indices)
        if node.op.startswith("Gather"):  # the mask may be there to keep out indices that are not valid
            return op.node(node.op, data, op.Where(wanted, indices, 0), **node.attrs)
        axis = node.attrs.get("axis", 0)
        size = op.dim(data, axis)
        indices = op.Where(wanted, from_front(op, indices, size), size)
        scattered = op.node(node.op, op.Pad(data, [0, 1], None, [axis]), indices, node.inputs[2], **node.attrs)
        return narrow(op, scattered, axis, 0, size)

    def _wanted(self, op: Emitter, tensor: Tensor) -> Tensor:
        axis, flag = self._axes[tensor.name], np.dtype(bool)
        groups = self._groups[self._symbols[tensor.name]]
        parts = [
            op.cast(self.mask, flag) if group is None else full(op, [op.dim(*group)], True, flag) for group in groups
        ]
        return place(op, op.Concat(*parts, axis=0), axis, op.rank(tensor))

    def _depends(self, tensor: Tensor) -> bool:
        return tensor.name in self._axes or tensor.name in self._sizes

    def _follow(self, node: Node) -> bool:
        """Record what the node makes, or return False if it would notice more rows."""
        if node.bodies or len(node.outputs) != 1 or any(t.name and t.shape is None for t in node.inputs):
            return False
        result, rows = node.outputs[0], [tensor for tensor in node.inputs if tensor.name in self._axes]
        sized = {index for index, tensor in enumerate(node.inputs) if tensor.name in self._sizes}
        if sized - {_SHAPE_OPERAND.get(node.operator)} or node.operator == "Shape":
            self._sizes.add(result.name)
            return node.operator == "Shape" or (node.operator in _SIZE_ARITHMETIC and not rows)
        if node.operator in ("ScatterElements", "ScatterND"):
            self.affected.add(node)
            return self._scatters_rows(node)
        if result.shape is None or (node.operator == "Concat" and not self._join(node)):
            return False
        axes = [axis for axis, size in enumerate(result.shape) if not self._is_free(size)]
        if len(axes) != 1 or result.shape[axes[0]] not in self._groups:
            return False
        self._record(result, axes[0])
        return node.operator == "Concat" or self._keeps_rows_apart(node, rows, axes[0])

    def _record(self, tensor: Tensor, axis: int) -> None:
        self._axes[tensor.name], self._symbols[tensor.name] = axis, tensor.shape[axis]

    def _is_free(self, size: object) -> bool:
        return isinstance(size, int) or (size is not None and size in self._free and size not in self._groups)

    def _scatters_rows(self, node: Node) -> bool:
        data, indices, updates = node.inputs
        axis = node.attrs.get("axis", 0) % len(data.shape)
        along = self._axes.get(indices.name) == self._axes.get(updates.name) == axis
        whole_rows = node.op == "ScatterElements" or list(indices.shape[1:]) == [1]
        return (
            along
            and whole_rows
            and not self._depends(data)
            and self._symbols[indices.name] == self._symbols[updates.name]
        )

    def _join(self, node: Node) -> bool:
        """Record the rows of a Concat. Refuses two in a different order, as their equal sizes would be confused."""
        axis = node.attrs["axis"] % len(node.outputs[0].shape)
        along = {self._axes.get(tensor.name) for tensor in node.inputs}
        if axis not in along:
            return len(along) == 1 and len({self._symbols[tensor.name] for tensor in node.inputs}) == 1
        groups: list[RowGroup] = []
        for tensor in node.inputs:
            groups += self._groups[self._symbols[tensor.name]] if tensor.name in self._axes else [(tensor, axis)]
        if not isinstance(symbol := node.outputs[0].shape[axis], str) or along - {axis, None}:
            return False
        return list(map(_extent, self._groups.setdefault(symbol, groups))) == list(map(_extent, groups))

    def _keeps_rows_apart(self, node: Node, rows: list[Tensor], axis: int) -> bool:
        first, shape = node.inputs[0], node.outputs[0].shape
        if any(self._symbols[tensor.name] != shape[axis] for tensor in rows):
            return False
        own = self._axes.get(first.name)
        if treats_elements_alone(node) or node.operator in ("Expand", "ConstantOfShape"):
            back = axis - len(shape)
            data = node.inputs[: _SHAPE_OPERAND.get(node.operator)]
            return all(t.name in self._axes or len(t.shape or ()) < -back or t.shape[back] == 1 for t in data)
        if node.operator in ("Gather", "GatherND") and own is None:
            self.affected.add(node)
            return node.op == "Gather" or (axis < len(rows[0].shape) - 1 and not node.attrs.get("batch_dims"))
        if own is None or len(rows) > 1:
            return False
        if node.operator in ("Reshape", "Squeeze", "Unsqueeze"):
            return [size for size in first.shape[:own] if size != 1] == [size for size in shape[:axis] if size != 1]
        if node.operator == "Gather":
            return node.attrs.get("axis", 0) % len(first.shape) != own
        if node.operator in ("MatMul", "Gemm"):
            return own < len(first.shape) - 1 and all(len(other.shape or ()) <= 2 for other in node.inputs[1:])
        return node.operator in ("Transpose", *_REDUCTIONS)


def _extent(group: RowGroup) -> object:
    return None if group is None else group[0].shape[group[1]] or group[0].name
