"""Running merged terms under the tracer, which makes one program of them.

The sides of a choice go into a `torch.cond` if they are costly, or could fail when they are not taken. Otherwise both
are computed, which TensorRT runs without waiting for the condition.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves, tree_map_only

from onnxtrt.capture.branching.terms import (
    CHOICE,
    CHOICE_OF_ROWS,
    CONSTANT,
    INPUT,
    RESIZED,
    WEIGHT,
    CannotMerge,
    Term,
    ancestors,
    in_order,
    is_from_data,
)
from onnxtrt.capture.branching.untaken import harmless_arguments, may_fail, relying_on_no_count
from onnxtrt.capture.source import made_from
from onnxtrt.fx.conditions import expression_of, size_from

_COSTLY = ("conv", "linear", "mm", "einsum", "matmul", "attention", "lstm", "gru", "rnn")
_LEAVES = (INPUT, WEIGHT, CONSTANT)
_COUNTED_LOOKUP = "one side has both a size that depends on data and an index that may be invalid"

Values = dict[Term, Any]


class Replay:
    """`holder` has the weights under the names that they were traced with, and `sizes` has the dynamic sizes.

    `certain` has the terms that the model computes on every way through it. `is_on_values` says that the data has
    a say in the way.
    """

    def __init__(
        self,
        holder: Any,
        inputs: Sequence[torch.Tensor],
        sizes: Mapping[str, Any],
        certain: Container[Term],
        is_on_values: bool,
    ) -> None:
        self._is_on_values = is_on_values
        self._holder, self._inputs, self._sizes, self._certain = holder, inputs, dict(sizes), certain
        self._counts: dict[str, Any] = {}

    def run(self, ends: Sequence[Term], values: Values) -> list[Any]:
        """`values` has what is already computed, and gets the rest."""
        for term in in_order(_always_needed(ends, values)):
            if term not in values:
                with made_from(*term.origin):
                    values[term] = self._choose(term, values) if term.target == CHOICE else self._call(term, values)
                for formula, size in zip(term.kind.shape, getattr(values[term], "shape", ()), strict=False):
                    if formula.is_Symbol and is_from_data(formula):
                        self._counts.setdefault(str(formula), size)
        return [values[term] for term in ends]

    def _call(self, term: Term, values: Values) -> Any:
        args, kwargs = tree_map_only(Term, values.__getitem__, term.arguments)
        if term.target == INPUT:
            return self._inputs[args[0]]
        if term.target == WEIGHT:
            return operator.attrgetter(args[0])(self._holder)
        if term.target == CONSTANT:
            return args[0].clone()
        if term.target == RESIZED:
            return _resized(args[0], [int(size) if size.is_Integer else None for size in args[1]])
        if term.target == CHOICE_OF_ROWS:
            if any(map(may_fail, ancestors(term.args[1:2]) ^ ancestors(term.args[2:3]))):
                raise CannotMerge(_COUNTED_LOOKUP)
            return _rows_of_one(*args)
        if term in self._certain:
            return term.target(*args, **kwargs)
        args = harmless_arguments(term, args, kwargs)
        with relying_on_no_count() if self._is_on_values and not term.counts else contextlib.nullcontext():
            return term.target(*args, **kwargs)

    def _choose(self, choice: Term, values: Values) -> list[torch.Tensor]:
        test, *sides, formulas, is_on_sizes, computes_both = choice.args
        for side in sides:
            own = _missing(side, values)
            met = (item for term in own for item in (term, *term.operands))
            is_counted = any(term.counts or any(map(is_from_data, term.kind.shape)) for term in met)
            is_risky = any(map(may_fail, own))
            if is_counted and is_risky:
                raise CannotMerge(_COUNTED_LOOKUP)
            is_costly = not computes_both and any(map(_is_costly, own))
            stays_inside = not is_counted and (is_costly or is_risky)
            outside = _LEAVES if is_risky else (*_LEAVES, CHOICE)  # TensorRT-RTX builds no If within an If
            # The results of a choice are items of it.
            first = [t for t in own if t.target in outside or (t.name == "getitem" and t.args[0].target in outside)]
            self.run(in_order(first) if stays_inside else side, values)
        shapes = [[self._size(size) for size in shape] for shape in formulas]
        if is_on_sizes and all(term in values for side in sides for term in side):
            on_true, on_false = (map(_resized, self.run(side, values), shapes) for side in sides)
            return [torch.where(values[test], *pair) for pair in zip(on_true, on_false, strict=True)]
        return self._cond(values[test], sides, shapes, values)

    def _size(self, formula: Any) -> Any:
        """None for a size that both sides take from the data in the same way."""
        sizes = self._sizes | self._counts
        if is_from_data(formula) and (formula.is_Symbol or not {*map(str, formula.free_symbols)} <= sizes.keys()):
            return None
        return size_from(formula, sizes)

    def _cond(self, test: torch.Tensor, sides: Any, shapes: Any, values: Values) -> list[torch.Tensor]:
        def is_operand(term: Term) -> bool:
            return isinstance(values.get(term), torch.Tensor | torch.SymInt)

        def operands_of(term: Term) -> list[Term]:
            return [] if is_operand(term) else term.operands

        read = in_order(filter(is_operand, ancestors([*sides[0], *sides[1]], operands_of)))
        symbols = {name: size for name, size in self._sizes.items() if not expression_of(size).is_number}
        given = [*(values[term] for term in read), *symbols.values(), *tree_leaves(shapes)]
        operands = {_identity(item): item for item in given if isinstance(item, torch.Tensor | torch.SymInt)}

        def body(side: Sequence[Term]) -> Any:
            def run(*inner: Any) -> tuple[torch.Tensor, ...]:
                renamed = dict(zip(operands, inner, strict=True))

                def inside(item: Any) -> Any:
                    return renamed.get(_identity(item), item)

                sizes = {name: inside(size) for name, size in self._sizes.items()}
                replay = Replay(self._holder, (), sizes, self._certain, False)
                results = replay.run(side, {term: inside(values[term]) for term in read})
                fitted = map(_resized, results, ([inside(size) for size in shape] for shape in shapes))
                return tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in fitted)

            return run

        return list(torch.ops.higher_order.cond(test, body(sides[0]), body(sides[1]), tuple(operands.values())))


def _identity(item: Any) -> Any:
    """A torch.cond takes no operand twice, and one size may be several objects."""
    return expression_of(item) if isinstance(item, torch.SymInt) else f"object {id(item)}"


def _always_needed(ends: Sequence[Term], values: Values) -> set[Term]:
    """Of a choice, that is its test and what both of its sides need."""

    def operands_of(term: Term) -> Any:
        if term in values:
            return ()
        if term.target != CHOICE:
            return term.operands
        return {term.args[0]} | (_always_needed(term.args[1], values) & _always_needed(term.args[2], values))

    return ancestors(ends, operands_of)


def _missing(ends: Sequence[Term], values: Values) -> set[Term]:
    return ancestors(ends, lambda term: () if term in values else term.operands) - values.keys()


def _is_costly(term: Term) -> bool:
    return any(word in term.name.replace("bilinear", "") for word in _COSTLY) and "upsample" not in term.name


def _rows_of_one(test: torch.Tensor, on_true: torch.Tensor, on_false: torch.Tensor, axis: int) -> torch.Tensor:
    wanted = torch.cat([test.expand(on_true.shape[axis]), ~test.expand(on_false.shape[axis])])
    return torch.cat([on_true, on_false], axis).index_select(axis, wanted.nonzero()[:, 0])


def _resized(tensor: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor:
    """Cut or padded to a shape that it has anyway whenever its side is taken."""
    for axis, size in enumerate(shape):
        if size is not None and expression_of(size) != expression_of(tensor.shape[axis]):
            if not statically_known_true(size <= tensor.shape[axis]):
                tensor = F.pad(tensor, [0, 0] * (tensor.dim() - 1 - axis) + [0, size])
            tensor = tensor.narrow(axis, 0, size)
    return tensor
