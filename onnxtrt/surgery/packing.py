"""Rewriting a graph so that its layers work on packed rows, each of which holds several texts without their padding.

The graph gains an input `slots` of shape [packed rows, width]. A slot holds `row * stride + position` for its token,
or -1. The tokens of a text lie side by side and in order. All other inputs and all outputs stay as they are.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from onnxtrt.core.network import Network
from onnxtrt.ir.analysis import analyse
from onnxtrt.ir.analysis.polynomial import Polynomial
from onnxtrt.ir.emit import Emitter, Size
from onnxtrt.ir.graph import Node, Tensor, Variable, prune, sort
from onnxtrt.ir.padding.packing import Body, frame, is_size, padding_value
from onnxtrt.ir.passes import Context
from onnxtrt.ir.serde import to_network

ROWS, WIDTH = "packed rows", "packed width"
_INDEX = np.dtype(np.int32)


def pack(body: Body, stride: int) -> tuple[Network, str]:
    """The new graph, and the name of its new input. This uses up the analysed graph that `body` belongs to."""
    known = body.rows.analysed
    graph, members = known.graph, set(body.nodes)
    inside = {tensor.name for node in body.nodes for tensor in node.outputs if tensor.name}
    layout = _Layout(body, stride, Emitter(Context(graph), body.nodes[0]))
    changes: list[tuple[Node, int, Tensor]] = []
    for node in (node for node in graph.nodes if not is_size(node.outputs[0], known)):
        for place, tensor in enumerate(node.inputs):
            if not tensor.name:
                continue
            if is_size(tensor, known):
                changes.append((node, place, layout.sizes(tensor, packed=node in members)))
            elif node not in members and tensor.name in inside:
                changes.append((node, place, layout.unpacked(tensor)))
            elif node in members and tensor.name not in inside and _grows(tensor, body):
                hiding = body.hiding.get(node)
                value = hiding[1] if hiding and hiding[0] == place else None
                changes.append((node, place, layout.packed(tensor, node, value)))
    for node, place, tensor in changes:
        node.inputs[place] = tensor
    graph.nodes += layout.op.nodes
    graph.inputs.append(layout.slots)
    sort(graph)
    prune(graph)
    analyse(graph)
    return to_network(graph), layout.slots.name


def _grows(tensor: Tensor, body: Body) -> bool:
    return bool(body.rows.growing_axes(tensor) or body.tokens.growing_axes(tensor))


class _Layout:
    """Moves tensors between the two layouts. Each is moved only once."""

    def __init__(self, body: Body, stride: int, op: Emitter) -> None:
        self._body, self._stride, self.op = body, stride, op
        graph = op.context.graph
        mask = next(tensor for tensor in graph.inputs if tensor.name == body.mask)
        self.slots = Variable(graph.names.fresh("slots"), _INDEX, [ROWS, WIDTH])
        self._names = body.rows.dimension, body.tokens.dimension
        self._sizes = {False: op.dims(mask), True: op.dims(self.slots)}
        self._length = op.cast(op.scalar(self._sizes[False][1]), _INDEX)
        taken = op.Max(self.slots, 0)  # an empty slot computes on the first token, apart from all texts
        self._row = op.Div(taken, stride)
        self._position = op.Sub(taken, op.Mul(self._row, stride))
        self._done: dict[object, Tensor] = {}

    def sizes(self, tensor: Tensor, packed: bool) -> Tensor:
        """Computed from the shapes of the inputs, so that nothing in one layout depends on a tensor in the other."""
        op, values = self.op, dict(zip(self._names, self._sizes[packed], strict=True))

        def size(entry: object) -> Size:
            if not isinstance(entry, Polynomial):
                return int(entry)  # type: ignore[call-overload]
            terms = (
                [values[name] for name in names] + [count] * (count != 1 or not names) for names, count in entry.terms
            )
            return op.size("Add", *(op.size("Mul", *factors) for factors in terms))

        entries = self._body.rows.facts.vector(tensor) or []
        if (key := (packed, tuple(entries), tuple(tensor.shape), tensor.dtype)) not in self._done:
            vector = op.vector([size(entry) for entry in entries])
            shaped = vector if len(tensor.shape) == 1 else op.Reshape(vector, list(tensor.shape))
            self._done[key] = op.cast(shaped, tensor.dtype)
        return self._done[key]

    def packed(self, tensor: Tensor, reader: Node, hidden: float | None) -> Tensor:
        """With `hidden`, the tensor is a mask, and gets that value for the keys of other texts."""
        scores, axes = reader.outputs[0], frame(tensor, reader, self._body.rows, self._body.tokens)
        assert axes is not None
        row_axis = self._body.rows.growing_axes(scores)[0] - len(scores.shape)
        key = tensor.name, axes[0], *axes[1], *([] if hidden is None else [hidden, row_axis])
        if key not in self._done:
            result = self._gathered(tensor, *axes)
            self._done[key] = result if hidden is None else self._apart(result, hidden, row_axis)
        return self._done[key]

    def unpacked(self, tensor: Tensor) -> Tensor:
        if tensor.name not in self._done:
            op, body = self.op, self._body
            axes = [*body.rows.growing_axes(tensor), *body.tokens.growing_axes(tensor)]
            places, is_real = self._places
            result, order = self._looked_up(tensor, axes, places)
            is_real = op.Unsqueeze(is_real, list(range(2, len(order)))) if len(order) > 2 else is_real
            result = op.Where(is_real, result, op.const(padding_value(tensor, body.rows, body.tokens), tensor.dtype))
            self._done[tensor.name] = self._transposed(result, np.argsort(order).tolist())
        return self._done[tensor.name]

    def _gathered(self, tensor: Tensor, row_axis: int, token_axes: Sequence[int]) -> Tensor:
        op, body = self.op, self._body
        has_rows, has_tokens = bool(body.rows.growing_axes(tensor)), bool(body.tokens.growing_axes(tensor))
        index = self._position if has_tokens else self._row
        if has_rows and has_tokens:
            index = op.Add(op.Mul(self._row, self._length), index)
        if len(token_axes) == 2:
            index = op.Add(op.Unsqueeze(op.Mul(index, self._length), [2]), op.Unsqueeze(self._position, [1]))
        if (missing := -min(row_axis, *token_axes) - len(tensor.shape)) > 0:
            tensor = op.Unsqueeze(tensor, list(range(missing)))
        result, order = self._looked_up(tensor, [axis % len(tensor.shape) for axis in (row_axis, *token_axes)], index)
        return self._transposed(result, np.argsort(order).tolist())

    def _looked_up(self, tensor: Tensor, axes: Sequence[int], index: Tensor) -> tuple[Tensor, list[int]]:
        """The elements at a flat index into these axes, which come first in the result; and the order of its axes."""
        rest = [axis for axis in range(len(tensor.shape)) if axis not in axes]
        flat = self.op.Reshape(self._transposed(tensor, [*axes, *rest]), [-1, *(tensor.shape[axis] for axis in rest)])
        return self.op.Gather(flat, index, axis=0), [*axes, *rest]

    def _transposed(self, tensor: Tensor, order: list[int]) -> Tensor:
        return tensor if order == sorted(order) else self.op.Transpose(tensor, perm=order)

    def _apart(self, mask: Tensor, hidden: float, row_axis: int) -> Tensor:
        op = self.op
        text = op.Where(op.Less(self.slots, 0), -1, self._row)
        between = list(range(1, -row_axis - 2))
        same = op.Equal(op.Unsqueeze(text, [*between, -1]), op.Unsqueeze(text, [*between, -2]))
        if mask.dtype == bool:
            return op.Or(mask, op.Not(same)) if hidden else op.And(mask, same)
        return op.Where(same, mask, op.const(hidden, mask.dtype))

    @functools.cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        """For each token of the inputs, its slot, and whether it has one."""
        op = self.op
        rows, length = self._sizes[False]
        count = op.size("Mul", *self._sizes[True])

        def counting(size: Size) -> Tensor:
            return op.cast(op.Range(op.scalar(0), op.scalar(size), op.scalar(1)), _INDEX)

        slots, firsts = op.Reshape(self.slots, [-1]), op.Unsqueeze(op.Mul(counting(rows), self._stride), [1])
        starts = op.ReduceMax(op.Where(op.Equal(slots, firsts), counting(count), 0), [1], keepdims=1)
        places = op.Min(op.Add(starts, counting(length)), op.Sub(op.cast(op.scalar(count), _INDEX), 1))
        return places, op.Equal(op.Gather(slots, places, axis=0), op.Add(firsts, counting(length)))
