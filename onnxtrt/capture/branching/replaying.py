"""Running merged terms under the tracer, which makes one program of them.

The sides of a choice go into a `torch.cond` if they are costly, or could fail when they are not taken. Otherwise both
are computed, which TensorRT runs without waiting for the condition.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves, tree_map_only

from onnxtrt.capture.branching.terms import (
    CHOICE,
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
from onnxtrt.capture.source import made_from
from onnxtrt.fx.conditions import expression_of, size_from

_COSTLY = ("conv", "linear", "mm", "einsum", "matmul", "attention", "lstm", "gru", "rnn")
_LOOKUPS = ("embedding", "gather", "index", "one_hot", "scatter", "take", "put", "nll_loss", "cross_entropy")
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")
_LEAVES = (INPUT, WEIGHT, CONSTANT)

Values = dict[Term, Any]


class Replay:
    """`holder` has the weights under the names that they were traced with, and `sizes` has the dynamic sizes."""

    def __init__(self, holder: Any, inputs: Sequence[torch.Tensor], sizes: Mapping[str, Any]) -> None:
        self._holder, self._inputs, self._sizes = holder, inputs, sizes

    def run(self, ends: Sequence[Term], values: Values) -> list[Any]:
        """`values` has what is already computed, and gets the rest."""
        for term in in_order(_always_needed(ends, values)):
            if term not in values:
                with made_from(*term.origin):
                    values[term] = self._choose(term, values) if term.target == CHOICE else self._call(term, values)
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
        if term.target is torch.ops.aten.topk.default and args[0].dim():  # as under `if n > k`, when it is not taken
            args[1] = torch.sym_min(args[1], args[0].shape[args[2] if len(args) > 2 else -1])
        return term.target(*args, **kwargs)

    def _choose(self, choice: Term, values: Values) -> list[torch.Tensor]:
        test, *sides, formulas, is_on_sizes = choice.args
        for side in sides:
            own = _missing(side, values)
            is_counted = any(term.counts or any(map(is_from_data, term.kind.shape)) for term in own)
            if is_counted and any(map(_may_fail, own)):
                raise CannotMerge("one side has both a size that depends on data and an index that may be invalid")
            stays_inside = not is_counted and any(_may_fail(term) or _is_costly(term) for term in own)
            self.run([term for term in in_order(own) if term.target in _LEAVES] if stays_inside else side, values)
        # Both sides have a size that depends on data in the same way, and one of them has been computed.
        shapes = [
            [None if is_from_data(size) else size_from(size, self._sizes) for size in shape] for shape in formulas
        ]
        if is_on_sizes and all(term in values for side in sides for term in side):
            on_true, on_false = (map(_resized, self.run(side, values), shapes) for side in sides)
            return [torch.where(values[test], *pair) for pair in zip(on_true, on_false, strict=True)]
        return self._cond(values[test], sides, shapes, values)

    def _cond(self, test: torch.Tensor, sides: Any, shapes: Any, values: Values) -> list[torch.Tensor]:
        def is_operand(term: Term) -> bool:
            return isinstance(values.get(term), torch.Tensor | torch.SymInt)

        def operands_of(term: Term) -> list[Term]:
            return [] if is_operand(term) else term.operands

        read = in_order(filter(is_operand, ancestors([*sides[0], *sides[1]], operands_of)))
        symbols = {name: size for name, size in self._sizes.items() if not expression_of(size).is_number}
        given = [*(values[term] for term in read), *symbols.values(), *tree_leaves(shapes)]
        operands = {id(item): item for item in given if isinstance(item, torch.Tensor | torch.SymInt)}

        def body(side: Sequence[Term]) -> Any:
            def run(*inner: Any) -> tuple[torch.Tensor, ...]:
                renamed = dict(zip(operands, inner, strict=True))

                def inside(item: Any) -> Any:
                    return renamed.get(id(item), item)

                replay = Replay(self._holder, (), {name: inside(size) for name, size in self._sizes.items()})
                results = replay.run(side, {term: inside(values[term]) for term in read})
                fitted = map(_resized, results, ([inside(size) for size in shape] for shape in shapes))
                return tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in fitted)

            return run

        return list(torch.ops.higher_order.cond(test, body(sides[0]), body(sides[1]), tuple(operands.values())))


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


def _may_fail(term: Term) -> bool:
    """Whether some values make it fail: integers that are used as indices, or divided by."""
    integers = [
        item for item in term.operands[term.name != "one_hot" :] if item.kind.dtype in (torch.int32, torch.int64)
    ]
    if term.name in _DIVISIONS:
        return bool(integers) and term.kind.dtype in (torch.int32, torch.int64)
    return any(word in term.name for word in _LOOKUPS) and not all(map(_are_positions, integers))


def _are_positions(term: Term) -> bool:
    """Whether an operator such as `topk` or `nonzero` has found these indices, or the model has clamped them."""
    while term.name in ("getitem", "select", "slice", "squeeze", "unsqueeze", "reshape", "expand", "unbind", "index"):
        term = term.args[0]
    return term.name in ("argmax", "argmin", "argsort", "clamp", "nms", "nonzero", "sort", "topk")


def _resized(tensor: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor:
    """Cut or padded to a shape that it has anyway whenever its side is taken."""
    for axis, size in enumerate(shape):
        if size is not None and expression_of(size) != expression_of(tensor.shape[axis]):
            if not statically_known_true(size <= tensor.shape[axis]):
                tensor = F.pad(tensor, [0, 0] * (tensor.dim() - 1 - axis) + [0, size])
            tensor = tensor.narrow(axis, 0, size)
    return tensor
