"""Integer tensors that only count positions, such as `arange(rows)[:, None] * length + arange(length)`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from onnxtrt.ir.analysis.facts import Facts
from onnxtrt.ir.analysis.polynomial import Entry, add, at_most, multiply, subtract
from onnxtrt.ir.graph import Graph, Node, Tensor, producer

RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@dataclasses.dataclass(frozen=True)
class Formula:
    """The element at an index is `start` plus, for each axis, its step times the index on that axis.

    Axes are counted from the end, as negative numbers, so that broadcasting does not change them.
    """

    start: Entry
    steps: Mapping[int, Entry] = dataclasses.field(default_factory=dict)

    def plus(self, other: Formula, sign: int = 1) -> Formula:
        other = other.times(sign)
        steps = {axis: add(self.steps.get(axis, 0), other.steps.get(axis, 0)) for axis in {*self.steps, *other.steps}}
        return Formula(add(self.start, other.start), {axis: step for axis, step in steps.items() if step != 0})

    def times(self, factor: Entry) -> Formula:
        steps = {axis: multiply(step, factor) for axis, step in self.steps.items()}
        return Formula(multiply(self.start, factor), {} if factor == 0 else steps)

    def at(self, axis: int, index: Entry) -> Formula:
        """The formula of a slice that begins at this index."""
        return Formula(add(self.start, multiply(self.steps.get(axis, 0), index)), self.steps)

    def without(self, axis: int) -> Formula:
        return Formula(self.start, {other: step for other, step in self.steps.items() if other != axis})

    def ends(self, dims: list[Entry]) -> tuple[Entry, Entry]:
        """The least and the greatest element of a tensor of this shape that is not empty."""
        least = most = self.start
        for axis, step in self.steps.items():
            reach = multiply(step, subtract(dims[axis], 1))
            if at_most(0, step):
                most = add(most, reach)
            elif at_most(step, 0):
                least = add(least, reach)
            else:
                return None, None
        return least, most


class Positions:
    """The formulas of an analysed graph's tensors. A Boolean has one only if it is the same everywhere."""

    def __init__(self, graph: Graph, facts: Facts) -> None:
        self._facts = facts
        self._formulas: dict[str, Formula] = {}
        for node in graph.nodes:
            tensors = [tensor for tensor in (*node.inputs, *node.outputs) if tensor.name]
            if node.domain or len(node.outputs) != 1 or any(t.shape is None or t.dtype is None for t in tensors):
                continue
            output = node.outputs[0]
            if output.dtype in (np.int64, np.int32, np.bool_) and (formula := self._compute(node)) is not None:
                for axis in [axis for axis in formula.steps if output.shape[axis] == 1]:
                    formula = formula.without(axis)
                if None not in (formula.start, *formula.steps.values()):
                    self._formulas[output.name] = formula

    def of(self, tensor: Tensor) -> Formula | None:
        entries = self._facts.vector(tensor)
        if entries and len(entries) == 1 and entries[0] is not None:
            return Formula(add(entries[0], 0))
        return self._formulas.get(tensor.name)

    def _compute(self, node: Node) -> Formula | None:
        formulas = [self.of(tensor) for tensor in node.inputs]
        if node.op == "Where" and formulas[0] is not None:
            return formulas[1] if formulas[0].start else formulas[2]
        if node.op == "Mul" and Formula(0) in formulas:  # which is how an export broadcasts several indices
            return Formula(0)
        if not formulas or (first := formulas[0]) is None:
            return None
        if node.op == "Expand" or (node.op == "Cast" and node.outputs[0].dtype != bool):
            return first
        if node.op in RESHAPES:
            return self._reshaped(node, first)
        if node.op == "Slice":
            return self._sliced(node, first)
        if node.op == "GatherND":
            return self._gathered(node, first)
        known = [formula for formula in formulas if formula is not None]
        return self._combined(node, known) if len(known) == len(formulas) else None

    def _combined(self, node: Node, formulas: list[Formula]) -> Formula | None:
        a, b = formulas[0], formulas[-1]
        if node.op == "Range":
            return Formula(a.start, {-1: b.start})
        if node.op in ("Add", "Sub"):
            return a.plus(b, 1 if node.op == "Add" else -1)
        if node.op == "Neg":
            return a.times(-1)
        if node.op == "Mul" and not (a.steps and b.steps):
            return b.times(a.start) if b.steps else a.times(b.start)
        if node.op == "Concat":
            return self._joined(node, formulas)
        if node.op == "Less":  # the test with which an export wraps negative indices
            least, _ = a.plus(b, -1).ends(self._facts.dims(node.outputs[0]) or [])
            return Formula(0) if at_most(0, least) else None
        return None

    def _reshaped(self, node: Node, formula: Formula) -> Formula | None:
        """Only axes of size 1 may come and go."""
        before, after = (
            [(axis - len(tensor.shape), size) for axis, size in enumerate(tensor.shape) if size != 1]
            for tensor in (node.inputs[0], node.outputs[0])
        )
        if formula.steps and [size for _, size in before] != [size for _, size in after]:
            return None
        moved = {old: new for (old, _), (new, _) in zip(before, after, strict=False)}
        return Formula(formula.start, {moved[axis]: step for axis, step in formula.steps.items()})

    def _sliced(self, node: Node, formula: Formula) -> Formula | None:
        starts, axes, steps = (self._facts.vector(node.input(index)) for index in (1, 3, 4))
        if not starts or not axes or (node.input(4) is not None and set(steps or [None]) != {1}):
            return None
        for start, axis in zip(starts, axes, strict=True):
            if not isinstance(axis, int) or not at_most(0, start):
                return None
            formula = formula.at(axis - len(node.inputs[0].shape) if axis >= 0 else axis, start)
        return formula

    def _gathered(self, node: Node, formula: Formula) -> Formula | None:
        """Single elements, at indices that have formulas themselves."""
        rank, joined = len(node.inputs[0].shape), producer(node.inputs[1], "Concat")
        if joined is None or node.attrs.get("batch_dims") or [part.shape[-1] for part in joined.inputs] != [1] * rank:
            return None
        result = Formula(formula.start)
        for axis, step in formula.steps.items():
            part = joined.inputs[axis]
            if (index := self.of(part)) is None or not at_most(0, index.ends(self._facts.dims(part) or [])[0]):
                return None
            result = result.plus(Formula(index.start, {a + 1: s for a, s in index.steps.items()}).times(step))
        return result if node.inputs[1].shape[-1] == rank else None

    def _joined(self, node: Node, formulas: list[Formula]) -> Formula | None:
        """Parts that continue each other, as in `cat([positions[:, :1] - 1, positions], 1)`."""
        rank = len(node.outputs[0].shape)
        axis = node.attrs["axis"] % rank - rank
        step = next((formula.steps[axis] for formula in formulas if axis in formula.steps), None)
        whole = Formula(formulas[0].start, {**formulas[0].steps, **({} if step is None else {axis: step})})
        offset: Entry = 0
        for tensor, formula in zip(node.inputs, formulas, strict=True):
            size, expected = (self._facts.dims(tensor) or [])[axis], whole.at(axis, offset)
            if formula != (expected.without(axis) if size == 1 else expected):
                return None
            offset = add(offset, size)
        return whole
