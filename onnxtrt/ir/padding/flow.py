"""One sweep over a graph, which follows one padded dimension from the inputs to the outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from onnxtrt.ir.analysis import analyse
from onnxtrt.ir.analysis.polynomial import Bounded, Entry, divide, extremes, symbol, symbols_in
from onnxtrt.ir.analysis.positions import Formula, Positions
from onnxtrt.ir.graph import Graph, Node, Tensor, producer, reads
from onnxtrt.ir.padding import intervals
from onnxtrt.ir.padding.contents import Contents, Inexact
from onnxtrt.ir.padding.intervals import ANYTHING, FINITE, Interval, interval

Span = tuple[float, float]
Rule = Callable[[Node, "Flow"], Contents]
_SIZE_AS_NUMBER = "uses that size as a number"


class Analysed:
    """What all sweeps of a graph share. The shapes of its inputs are written in the symbols `sizes`."""

    def __init__(self, graph: Graph, sizes: Sequence[Bounded]) -> None:
        self.graph, self.sizes = graph, {str(size): size for size in sizes}
        self.facts = analyse(graph, sizes)
        self.positions = Positions(graph, self.facts)
        self.from_data = {tensor.name for tensor in graph.inputs}
        for node in graph.nodes:
            if node.operator not in ("Shape", "Size") and any(t.name in self.from_data for t in reads(node)):
                self.from_data.update(tensor.name for tensor in node.outputs if tensor.name)
        self._constants: dict[str, Interval] = {}

    def constant(self, tensor: Tensor) -> Interval | None:
        if (array := self.facts.value(tensor)) is not None and tensor.name not in self._constants:
            self._constants[tensor.name] = bounds_of(array)
        return self._constants.get(tensor.name)


def bounds_of(array: np.ndarray) -> Interval:
    if not array.size or array.dtype.kind in "OSUc":
        return ANYTHING if array.size else FINITE
    low, high = float(array.min()), float(array.max())
    return interval(low, high, np.isnan(low))


@dataclasses.dataclass(frozen=True)
class Failure:
    """The node that brings the padding into a result, and how. `progress` counts the nodes that were passed."""

    node: Node
    error: Inexact
    progress: int = 0


class Flow:
    """`fill` bounds what each input's padding holds, and `first` what some of them hold at the first position.

    Real inputs are taken to be finite. The `given` tensors are taken to be right whatever they are computed from.
    After `run`, `along` has the nodes whose result at one position depends on the position or on other positions.
    """

    def __init__(
        self,
        analysed: Analysed,
        dimension: str,
        fill: Mapping[str, Span],
        first: Mapping[str, Span],
        given: Collection[str] = (),
    ) -> None:
        self.analysed, self.facts, self.positions = analysed, analysed.facts, analysed.positions
        self.dimension = analysed.sizes[dimension]
        self.size = symbol(self.dimension)
        self.contents: dict[str, Contents] = {}
        self.along: set[Node] = set()
        self._given = given
        self._failures: dict[str, Failure] = {}
        self._steady = set(analysed.sizes)  # the symbols that are the dimension itself, or do not change with it
        for tensor in analysed.graph.inputs:
            real = intervals.in_type(FINITE, tensor.dtype)
            kinds = [interval(*first[tensor.name]) if tensor.name in first else real, real]
            self.contents[tensor.name] = self._input(tensor, [*kinds, interval(*fill.get(tensor.name, (0, 0)))])

    def run(self, rules: Mapping[str, Rule]) -> Failure | None:
        graph = self.analysed.graph
        results = {tensor.name for tensor in graph.outputs}
        with np.errstate(all="ignore"):
            for progress, node in enumerate(graph.nodes):
                outputs = [tensor for tensor in node.outputs if tensor.name]
                try:
                    self._visit(node, outputs, rules)
                    if any(self._is_merged(tensor) for tensor in outputs if tensor.name in results):
                        raise Inexact("gives a result in which that axis is merged with another")
                except Inexact as error:
                    earlier = (failure for failure in self._failures.values() if failure.error is error)
                    failure = next(earlier, Failure(node, error))
                    if any(t.name in self.analysed.from_data or t.name in results for t in outputs):
                        blamed = node if str(error) == _SIZE_AS_NUMBER else failure.node
                        return Failure(blamed, error, progress)
                    self._failures.update(dict.fromkeys((tensor.name for tensor in outputs), failure))
        return None

    def __getitem__(self, tensor: Tensor) -> Contents:
        """Raises the reason, if the tensor changes with the padding."""
        if tensor.name in self._failures:
            raise self._failures[tensor.name].error
        if tensor.name not in self.contents:
            self.contents[tensor.name] = Contents.of(len(tensor.shape), {}, self.analysed.constant(tensor) or ANYTHING)
        return self.contents[tensor.name]

    def dims(self, tensor: Tensor) -> list[Entry]:
        return self.facts.dims(tensor) or []

    def grows(self, size: Entry) -> bool:
        return self.dimension in symbols_in(size)

    def growing_axes(self, tensor: Tensor) -> list[int]:
        return [axis for axis, size in enumerate(self.dims(tensor)) if self.grows(size)]

    def require_steady(self, *tensors: Tensor | None) -> None:
        """Operands such as weights and axes, which must be the same with and without padding."""
        if any(tensor is not None and tensor.name and self[tensor].axes for tensor in tensors):
            raise Inexact("works along that axis")

    def require_sizes(self, tensor: Tensor) -> None:
        """A list of sizes may name the padded one, as long as the shape that results shows where."""
        entries = self.facts.vector(tensor) or [None]
        if all(entry is not None and symbols_in(entry) <= self._steady for entry in entries):
            return
        if tensor.name in self._failures and (node := producer(tensor, "Concat", "Cast")) is not None:
            for part in node.inputs:
                self.require_sizes(part)
        else:
            self.require_steady(tensor)

    def counted(self, formula: Formula, tensor: Tensor) -> Contents:
        """The contents of a tensor of this one's shape that holds `formula`."""
        dims, axes = self.dims(tensor), self.growing_axes(tensor)
        terms = [formula.start, *formula.steps.values()]
        if any(self.grows(term) or not symbols_in(term) <= self._steady for term in terms):
            raise Inexact(_SIZE_AS_NUMBER)
        if any(not symbols_in(size) <= self._steady for size in dims):
            raise Inexact("has a shape that is not known")
        # Each bound is linear in the real size, so it is enough to look at the smallest and at the largest.
        totals = []
        for real in (self.dimension.low, self.dimension.high):
            total = interval(*extremes(formula.start))
            for axis, step in formula.steps.items():
                index = interval(0, min(extremes(dims[axis])[1], intervals.LARGE) - 1)
                if dims[axis] == self.size:
                    index = interval([0, 0, real], [0, real - 1, max(real, self.dimension.high - 1)])
                    index = index.map(lambda array, axis=axis: array.reshape(3, *[1] * -axis))  # type: ignore[misc]
                total = intervals.add(total, intervals.multiply(index, interval(*extremes(step))))
            totals.append(total)
        return Contents.of(len(dims), dict.fromkeys(axes, 1), intervals.union(*totals))

    def _input(self, tensor: Tensor, kinds: Sequence[Interval]) -> Contents:
        rank, axes = len(tensor.shape), self.growing_axes(tensor)
        if len(axes) != 1:  # with two such axes, the fill is wherever either one is padded
            padded = np.indices([3 if axis in axes else 1 for axis in range(rank)] + [1]).max(0) == 2
            return Contents.of(rank, dict.fromkeys(axes, 1), intervals.choose(padded, kinds[2], kinds[1]))
        parts = [Contents.of(rank, {}, kind).values for kind in kinds]
        return Contents.of(rank, {axes[0]: 1}, intervals.stacked(parts, axes[0]))

    def _visit(self, node: Node, outputs: Sequence[Tensor], rules: Mapping[str, Rule]) -> None:
        if all(self.facts.value(tensor) is not None for tensor in outputs):
            return
        if outputs[0].name in self._given:
            found = Contents.of(len(outputs[0].shape), {}, ANYTHING)
        elif (formula := self.positions.of(outputs[0])) is not None:
            found = self.counted(formula, outputs[0])
            self.along.add(node)
        elif (entries := self.facts.vector(outputs[0])) and None not in entries:
            if any(self.grows(entry) or not symbols_in(entry) <= self._steady for entry in entries):
                raise Inexact(_SIZE_AS_NUMBER)
            found = Contents.of(len(outputs[0].shape), {}, FINITE)
        else:
            found = self._apply(node, outputs, rules.get(node.operator))
        for tensor in outputs:
            self._record(tensor, found, node)

    def _apply(self, node: Node, outputs: Sequence[Tensor], rule: Rule | None) -> Contents:
        """An operator without a rule is harmless only if the padding does not reach it."""
        operands = reads(node)
        described = all(tensor.shape is not None and tensor.dtype is not None for tensor in (*operands, *outputs))
        if rule is not None and described:
            try:
                return rule(node, self)
            except Inexact:
                if any(tensor.name in self._failures or self[tensor].axes for tensor in operands):
                    raise
        if any([self[tensor].axes for tensor in operands]):  # noqa: C419 (every operand may raise its own reason)
            raise Inexact("is not known to keep the padding apart" if described else "has a shape that is not known")
        return Contents.of(0, {}, ANYTHING)

    def _record(self, tensor: Tensor, found: Contents, node: Node) -> None:
        """The symbolic shape must agree with the rule about which axes grow, and how."""
        dims = self.dims(tensor)
        if node.operator in ("GRU", "LSTM", "RNN"):  # the batch is the last axis but one of every output
            found = found.moved(len(dims), dict.fromkeys(found.axes, len(dims) - 2))
        if not found.axes and found.rank != len(dims):
            found = found.moved(len(dims), {})
        factors = [divide(dims[axis], self.size) for axis in self.growing_axes(tensor)]
        if sorted(found.axes) != self.growing_axes(tensor) or any(f is None or self.grows(f) for f in factors):
            raise Inexact("changes the length of that axis")
        self._steady.update(name for size in dims for name in symbols_in(size))
        if tensor.dtype is not None and tensor.dtype.kind in "biu":
            found = found.holding(intervals.in_type(found.bounds, tensor.dtype))
        self.contents[tensor.name] = found

    def _is_merged(self, tensor: Tensor) -> bool:
        return any(self.dims(tensor)[axis] != self.size for axis in self.growing_axes(tensor))
