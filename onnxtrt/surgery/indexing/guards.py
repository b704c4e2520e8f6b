"""Making sure that an index outside its table gets no plausible answer.

TensorRT checks no index: its Gather gives zeros, wraps round, and drops the upper half of an int64. So each index that
the data decides is compared with its table inside the graph, and one that is outside voids every result of the call.
A NaN in the gathered row alone would not do, because a Relu, a Max or an ArgMax turns that into a number again.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from onnx import NodeProto, helper

from onnxtrt.core.lookups import CHECK, NO_NEGATIVE_INDICES, OUTSIDE, mark_for
from onnxtrt.core.network import Network, all_nodes, subgraphs
from onnxtrt.ir.emit import Emitter, Size
from onnxtrt.ir.graph import Constant, Graph, Node, Tensor, Variable, producer, sort
from onnxtrt.ir.passes import Context, Kind, Pass, graph_pass
from onnxtrt.ir.totals import add_up, total_of_bodies
from onnxtrt.surgery.indexing.broadcast_indices import before_broadcast
from onnxtrt.surgery.indexing.index_ranges import IndexRanges

_LOOKUPS = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "Scatter", "RoiAlign")
# With one operand that is all NaN and constants for the others, these give nothing but NaN.
_KEEPING_NAN = ("Add", "Cast", "Div", "Mul", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_ZERO = np.zeros((), np.int32)


def guard_for(original: Network, carried: Mapping[str, str]) -> Pass:
    """The pass for the repaired form of `original`. `carried` has the input that each output of state replaces."""

    @graph_pass(*_LOOKUPS, kind=Kind.ALWAYS)
    def guard_indices(context: Context) -> int:
        """Compares the indices that come from the inputs with their tables. If one is outside, the results are NaN."""
        graph = context.graph
        if any(OUTSIDE in tensor.name for node in graph.nodes for tensor in node.outputs):
            return 0
        guards = _Guards(context, original)
        if counts := guards.counts_in(graph):
            _invalidate_outputs(context, counts, original, carried)
        return guards.lookups

    return guard_indices


class _Guards:
    def __init__(self, context: Context, original: Network) -> None:
        self.lookups = 0
        self._context, self._ranges = context, IndexRanges(context.graph)
        nodes = list(all_nodes(original.nodes))
        self._strict = {n.name for n in nodes if any(entry.key == NO_NEGATIVE_INDICES for entry in n.metadata_props)}
        # The lookups with which a rewrite computes some other operator are in range by design.
        self._exempt = {node.name for node in nodes if not _may_hold_lookup(node)}

    def counts_in(self, body: Graph) -> list[Tensor]:
        """Guard the lookups of a graph or body. Returns, for each, the number of indices that are outside."""
        nodes: list[Node] = []
        counts: list[Tensor] = []
        checked: dict[Hashable, Tensor] = {}
        for node in body.nodes:
            op = Emitter(self._context, node)
            if node.operator in _LOOKUPS:
                count = self._guard(node, op, checked)
            else:
                count = total_of_bodies(node, self._context, self.counts_in, _ZERO)
            if count is not None:
                count.name = self._context.graph.names.fresh(node.name + OUTSIDE)
                counts.append(count)
            nodes += [*op.nodes, node]
        body.nodes = nodes
        return counts

    def _guard(self, node: Node, op: Emitter, checked: dict[Hashable, Tensor]) -> Tensor | None:
        """An index that is outside is replaced by 0, so that no kernel reads or writes outside the table."""
        place = 2 if node.op == "RoiAlign" else 1
        table, indices = node.inputs[0], node.inputs[place]
        source, axes = node.name.split("~")[0], _indexed_axes(node)
        wraps = source not in self._strict and node.op != "RoiAlign"
        known = [table.shape[axis] if table.shape else None for axis in axes]
        fixed = [size for size in known if isinstance(size, int)]
        size = fixed[0] if len(fixed) == len(axes) == 1 else None
        may_leave = source.startswith(CHECK) or self._ranges.may_leave(indices, size, wraps)
        if not axes or source in self._exempt or not may_leave:
            return None
        self.lookups += 1
        self._context.changed(node)
        key = indices.name, wraps, node.op.endswith("ND"), *([node.name] if None in known else known)
        if key in checked:
            node.inputs[place] = checked[key]
            return None
        indices, broadcast = before_broadcast(indices, op)
        dtype = op.dtype(indices)
        if len(fixed) == len(axes):
            sizes = np.array(fixed, dtype).squeeze()
            lowest, end = op.const(-sizes * wraps), op.const(sizes)
        else:
            end = _sizes(table, axes, op)
            end = op.cast(op.scalar(end) if len(axes) == 1 else end, dtype)
            lowest = op.Neg(end) if wraps else op.const(0, dtype)
        inside = op.And(op.GreaterOrEqual(indices, lowest), op.Less(indices, end))
        node.inputs[place] = checked[key] = broadcast(op.Where(inside, indices, 0))
        outside = op.Cast(op.Not(inside), to=_ZERO.dtype)
        return outside if indices.shape is not None and not indices.shape else op.ReduceSum(outside, keepdims=0)


def _may_hold_lookup(node: NodeProto) -> bool:
    return bool(node.domain or any(subgraphs(node))) or node.op_type in (*_LOOKUPS, "RotaryEmbedding")


def _indexed_axes(node: Node) -> Sequence[int]:
    if not node.op.endswith("ND"):
        return [node.attrs.get("axis", 0)]
    first, count = node.attrs.get("batch_dims", 0), (node.inputs[1].shape or [None])[-1]
    return range(first, first + count) if isinstance(count, int) else []


def _sizes(table: Tensor, axes: Sequence[int], op: Emitter) -> Size:
    return op.Shape(table, start=axes[0], end=axes[-1] + 1 or None)


def _invalidate_outputs(context: Context, counts: list[Tensor], original: Network, carried: Mapping[str, str]) -> None:
    """If any count is above zero, fill the results with NaN or the like, and leave the state as it was."""
    graph = context.graph
    op = Emitter(context, counts[0].inputs[0])
    is_bad = op.Greater(add_up(counts, op), 0)
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    made = [(place, t) for place, t in enumerate(graph.outputs) if t.name not in inputs and t.dtype is not None]
    marks = {tensor.name: _mark(tensor, original) for _, tensor in made if tensor.name not in carried}
    if all(mark is None for mark in marks.values()):
        marks = dict.fromkeys(marks, 0)  # the runtime raises instead, and finds the counts only if a result needs them
    for place, output in made:
        instead = inputs[carried[output.name]] if output.name in carried else marks[output.name]
        if instead is None:
            continue
        if output.name not in carried and (product := _widening_product(output, graph)):
            product.inputs[0] = op.Where(is_bad, instead, product.inputs[0])
            continue
        result = graph.outputs[place] = Variable(output.name, output.dtype, output.shape)
        output.name = graph.names.fresh(f"{output.name}~unchecked")
        op.assign(result, _select(is_bad, instead, output, op))
    graph.nodes += op.nodes
    sort(graph)


def _mark(output: Tensor, original: Network) -> float | None:
    """The value that marks an invalid result. It follows the original type, which surgery may have widened."""
    code = next(value.type.tensor_type.elem_type for value in original.model.graph.output if value.name == output.name)
    return mark_for((helper.tensor_dtype_to_np_dtype(code) if code else output.dtype).name)


def _select(condition: Tensor, chosen: Tensor | float, other: Tensor, op: Emitter) -> Tensor:
    """Where does not take the types of one byte everywhere, so those go through float32."""
    dtype = np.dtype(np.float32) if other.dtype.itemsize == 1 else other.dtype
    chosen = op.cast(chosen, dtype) if isinstance(chosen, Tensor) else chosen
    return op.cast(op.Where(condition, chosen, op.cast(other, dtype)), other.dtype)


def _widening_product(output: Tensor, graph: Graph) -> Node | None:
    """The last layer, if it has more outputs than inputs. Marking its operand saves a pass over the logits."""
    tensor, results = output, [other.name for other in graph.outputs]
    while (node := producer(tensor, "MatMul", "Gemm", *_KEEPING_NAN)) is not None:
        uses = len(tensor.outputs) + results.count(tensor.name)
        if uses != 1 or tensor.dtype is None or tensor.dtype.kind in "biu":
            return None
        if node.op in ("MatMul", "Gemm"):
            x = node.inputs[0]
            widths = [(item.shape or [None])[-1] for item in (x, tensor)]
            widens = all(isinstance(width, int) for width in widths) and 0 < widths[0] < widths[1]
            return node if widens and not node.attrs.get("transA") and not producer(x, "DequantizeLinear") else None
        tensor = node.inputs[node.op in ("Add", "Mul") and isinstance(node.inputs[0], Constant)]
    return None
