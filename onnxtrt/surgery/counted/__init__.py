"""A detector's filtering, sorting and suppression, as tensors of fixed sizes and counts.

No size then depends on the data, so any TensorRT takes the whole model, and a CUDA graph can replay it. The graph gains
the outputs that `core/counts.py` describes. It is changed only if every node on the way has a rule.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from onnxtrt.core.counts import INCOMPLETE, SHAPE_SUFFIX
from onnxtrt.core.flops import MATRIX_OPERATORS
from onnxtrt.ir.analysis import analyse
from onnxtrt.ir.analysis.entries import product
from onnxtrt.ir.analysis.facts import is_tracked
from onnxtrt.ir.analysis.polynomial import Entry, Polynomial
from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, Tensor, Variable, constant, reads, sort, static_shape
from onnxtrt.ir.passes import Context, Kind, Pass, graph_pass, output_names
from onnxtrt.ir.serde import merged
from onnxtrt.surgery.counted.arithmetic import computed
from onnxtrt.surgery.counted.rules import RULES, Step, dims_of, elementwise
from onnxtrt.surgery.counted.sizes import COUNT, Counted, Counts, capacity
from onnxtrt.surgery.counted.suppression import rows_used, suppress
from onnxtrt.surgery.indexing.idioms import treats_elements_alone

SUPPRESSION = "NonMaxSuppression"
_MAKERS = ("ConstantOfShape", "Range")  # their first input holds sizes
_SIZED = (*_MAKERS, "Expand", "Pad", "Reshape", "Slice", "TopK")
# Elements to write that take about as long as leaving the engine, waiting for a count and coming back.
_FREE_WORK = 2**25
_PRODUCTS_FOR_AN_ELEMENT = 128


def with_counts(rounds: int) -> Pass:
    """The pass, with this many rounds of suppression: the longest chain of overlapping boxes that it resolves."""

    @graph_pass(SUPPRESSION, "NonZero", kind=Kind.ALWAYS)
    def fix_detection_sizes(context: Context) -> int:
        """Writes NonMaxSuppression, and the filters around it, with tensors of fixed sizes and counts of their rows."""
        return _rewrite(context, SUPPRESSION, rounds, math.inf)

    return fix_detection_sizes


@graph_pass("NonZero", kind=Kind.ALWAYS)
def fix_filtered_sizes(context: Context) -> int:
    """Writes the rows that a mask picks as a tensor of a fixed size and a count, where the padding costs little."""
    return _rewrite(context, "NonZero", 0, _FREE_WORK)


def _rewrite(context: Context, operator: str, rounds: int, most_work: float) -> int:
    sources = [node for node in context.graph.nodes if node.operator == operator]
    if not sources:
        return 0
    analyse(context.graph)
    if (refusal := _Rewriter(context, rounds, most_work).run()) is not None:
        context.declined |= {node.name: refusal for node in sources}
        return 0
    for node in sources:
        context.changed(node)
    return len(sources)


def _work(node: Node, result: Counted) -> float:
    """In elements written. A size that follows the inputs' shapes counts as 1, since it is not padded."""
    elements = math.prod(capacity(size) for size in result.dims if size is not None)
    if node.op not in MATRIX_OPERATORS:
        return elements
    columns = result.dims[1 if "Conv" in node.op else -1] or 1
    terms = math.prod(static_shape(node.inputs[1]) or [_FREE_WORK]) / capacity(columns)
    return elements * (1 + terms / _PRODUCTS_FOR_AN_ELEMENT)


class _Rewriter:
    """New nodes are made beside the old ones, which stay as they are until all have been followed."""

    def __init__(self, context: Context, rounds: int, most_work: float) -> None:
        self._work_left = most_work
        self._context, self._graph, self._counts, self._rounds = context, context.graph, Counts(), rounds
        results = output_names(self._graph)
        self._used = {n: rows_used(n.outputs[0], results) for n in self._graph.nodes if n.operator == SUPPRESSION}
        self._nodes: list[Node] = []
        self._tensors: dict[str, Counted] = {}
        self._entries: dict[str, np.ndarray] = {}
        self._replaced: list[Tensor] = []

    def run(self) -> str | None:
        """Returns the reason if the graph is left as it is."""
        taken = {tensor.name for node in self._graph.nodes for tensor in node.outputs}
        if INCOMPLETE in taken or any(tensor.name + SHAPE_SUFFIX in taken for tensor in self._graph.outputs):
            return "the graph already uses the names of the outputs that it would gain"
        try:
            for node in self._graph.nodes:
                self._follow(node, self._emitter(node))
            self._finish(self._emitter(node))
        except Decline as reason:
            for new in self._nodes:
                new.detach()
            return f"{node.op} '{node.name}'{node.origin.place} has no form with fixed sizes: {reason}"
        return None

    def _emitter(self, node: Node) -> Emitter:
        op = Emitter(self._context, node)
        op.nodes = self._nodes
        return op

    def _is_counted(self, tensor: Tensor) -> bool:
        return tensor.name in self._tensors and bool(self._tensors[tensor.name].axes)

    def _follow(self, node: Node, op: Emitter) -> None:
        has_rows = any(map(self._is_counted, reads(node)))
        has_sizes = any(tensor.name in self._entries for tensor in reads(node))
        if has_rows and node.operator in ("Shape", "Size"):
            dims = list(self._tensors[node.inputs[0].name].dims)
            sizes = product(dims) if node.op == "Size" else dims[node.attrs.get("start", 0) : node.attrs.get("end")]
            self._entries[node.outputs[0].name] = np.array(sizes, object)
            return
        if has_sizes and (entries := computed(node, op, self._counts, self._entries_of)) is not None:
            self._entries[node.outputs[0].name] = entries
            return
        step = Step(node, op, self._counts, lambda i: self._operand(op, node.inputs[i]), lambda i: self._sizes(node, i))
        given = [self._entries.get(tensor.name, ()) for tensor in node.inputs[node.op not in _MAKERS :]]
        has_size_operand = any(isinstance(size, Polynomial) for each in given for size in np.ravel(each))
        if node.operator == SUPPRESSION:
            operands = [step.operand(index if node.input(index) else 0) for index in range(len(node.inputs))]
            results: Counted | list[Counted] = suppress(
                node, op, self._counts, operands, self._used[node], self._rounds
            )
        elif has_rows or node.operator == "NonZero" or (has_size_operand and node.operator in _SIZED):
            if (rule := elementwise if treats_elements_alone(node) else RULES.get(node.operator)) is None:
                raise Decline("onnxtrt has no rule for this operator on rows whose number depends on the data")
            results = rule(step)
            self._work_left -= _work(node, results[0] if isinstance(results, list) else results)
            if self._work_left < 0:
                raise Decline("computing on the padding too would be slower than waiting for the count")
        else:
            self._keep(node, op, step)
            return
        self._record(node, results if isinstance(results, list) else [results])

    def _keep(self, node: Node, op: Emitter, step: Step) -> None:
        """A node that meets no padding. It is made again if its sizes may have become known."""
        changed = [tensor for tensor in reads(node) if tensor.name in self._tensors or tensor.name in self._entries]
        for tensor in changed:
            self._operand(op, tensor)
        if changed and not (node.bodies or node.domain) and any(static_shape(t) is None for t in node.outputs):
            results = step.again()
            if all(tensor.shape is not None and tensor.dtype is not None for tensor in results):
                self._record(node, [Counted(tensor, dims_of(op, tensor)) for tensor in results])

    def _record(self, node: Node, results: list[Counted]) -> None:
        for old, new in zip(node.outputs, results, strict=True):
            if old.name:
                self._tensors[old.name] = new
                self._replaced.append(old)

    def _entries_of(self, tensor: Tensor) -> np.ndarray | None:
        if tensor.name in self._entries:
            return self._entries[tensor.name]
        values = constant(tensor)
        return values.astype(object) if values is not None and is_tracked(tensor) else None

    def _sizes(self, node: Node, index: int) -> list[Entry]:
        if (entries := self._entries_of(node.inputs[index])) is None or None in (sizes := entries.ravel().tolist()):
            raise Decline(f"its sizes ('{node.inputs[index].name}') do not follow from the counts")
        return sizes

    def _operand(self, op: Emitter, tensor: Tensor) -> Counted:
        if tensor.name in self._entries and tensor.name not in self._tensors:
            entries = self._entries[tensor.name]
            if all(isinstance(entry, int) for entry in entries.flat):
                value = op.const(entries.astype(tensor.dtype))
            else:
                joined = op.Concat(*(self._counts.value(op, entry) for entry in entries.flat), axis=0)
                value = op.cast(op.Reshape(joined, list(entries.shape)), tensor.dtype)
            self._tensors[tensor.name] = Counted(value, list(entries.shape))
            self._replaced.append(tensor)
        return self._tensors.get(tensor.name) or Counted(tensor, dims_of(op, tensor))

    def _finish(self, op: Emitter) -> None:
        graph, counts = self._graph, self._counts
        results, added = {}, {}
        for output in graph.outputs:
            if output.name in self._tensors or output.name in self._entries:
                x = self._operand(op, output)
                results[output.name] = counts.filled(op, x, 0)
                if x.axes:
                    sizes = [
                        counts.value(op, n) if isinstance(n, Polynomial) else op.dim(x.tensor, i)
                        for i, n in enumerate(x.dims)
                    ]
                    added[output.name + SHAPE_SUFFIX] = op.vector(sizes)
        if counts.failures:
            added[INCOMPLETE] = functools.reduce(op.Or, counts.failures)

        # Nothing declines from here on. Tensors that mean what they did keep their names, and their readers.
        for old in self._replaced:
            new = results.get(old.name, self._tensors[old.name].tensor)
            if old.name in results or not self._is_counted(old):
                maker = self._emitter(old.inputs[0])
                old.inputs[0].outputs[old.inputs[0].outputs.index(old)] = Variable(graph.names.fresh(old.name))
                old.shape = list(new.shape) if self._is_counted(old) else merged(old.shape, new.shape)
                maker.assign(old, maker.Identity(new))
        for name, value in added.items():
            result = op.Cast(value, to=COUNT)
            graph.outputs.append(op.assign(Variable(name, COUNT, result.shape), result))
        graph.nodes += self._nodes
        sort(graph)
