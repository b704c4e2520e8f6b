"""What is known on one side of a fork: which sizes are equal there, and which operators then change nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy

from onnxtrt.capture.branching.terms import Term, ancestors, in_order, is_from_data

# The value of a formula in the inputs' sizes, if it has the same one wherever the side is taken.
OnlyValue = Callable[[sympy.Basic], int | None]

_PIECEWISE_LINEAR = ("Add", "Mul", "Min", "Max")
# These give their first argument back if they keep its shape.
_RESIZING = {"adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "expand", "narrow", "repeat", "slice"}
_RESIZING |= {"alias", "clone", "contiguous", "detach", "reshape"}
# These find nothing in an empty tensor.
_FINDING = {
    "index",
    "masked_select",
    "nms",
    "nonzero",
    "_unique2",
    "unique_consecutive",
    "unique_dim",
    "slice",
    "where",
}


class Side:
    def __init__(self, only_value: OnlyValue | None = None) -> None:
        self._only_value = only_value
        self._zeros: dict[sympy.Basic, int] = {}
        self._on_count: sympy.Basic | None = None  # what holds here for one size that depends on data

    @property
    def knows_a_count(self) -> bool:
        return self._on_count is not None

    def learn_what_is_empty(
        self, test: Term, answer: bool, condition: sympy.Basic | None, ends: Sequence[Term]
    ) -> None:
        """If this side is the one for no rows, find the sizes behind `ends`, the other side's, that are then 0."""
        while test.name in ("clone", "reshape", "to", "logical_not", "bitwise_not") and test.args[0].kind.dtype:
            if test.kind.dtype != test.args[0].kind.dtype:
                break
            test, answer = test.args[0], answer != test.name.endswith("_not")
        blank = test.args[0] if test.name == "any" and len(test.args) == 1 and not answer else None
        if condition is not None and is_from_data(condition) and len(symbols := condition.free_symbols) == 1:
            count = sympy.Symbol("count", integer=True, positive=True)
            (symbol,) = symbols
            counted = any(symbol in term.counts and term.kind.dtype for term in ancestors([test]))
            is_linear = condition.is_Relational and (condition.lhs - condition.rhs).is_polynomial(symbol)
            if counted and is_linear and sympy.degree(condition.lhs - condition.rhs, symbol) == 1:
                self._on_count = condition
            if counted and condition.xreplace({symbol: count}) == sympy.false:
                self._zeros[symbol] = 0
        for term in in_order(ancestors(ends)) if blank or self._zeros else ():
            if term.counts and term.name in _FINDING:
                pickers = term.operands[1:] if term.name in ("index", "masked_select") else term.operands[:1]
                if len(pickers) == 1 and (pickers[0] is blank or self.is_empty(pickers[0])):
                    self._zeros |= dict.fromkeys(term.counts, 0)

    def equal(self, first: Any, second: Any) -> bool:
        first, second = (sympy.sympify(sympy.sympify(item).xreplace(self._zeros)) for item in (first, second))
        return first == second or self.fixed(first - second) == 0

    def fixed(self, size: sympy.Basic) -> sympy.Basic:
        """As a plain number, if it has only one value on this side."""
        if is_from_data(size):
            value = None if self._on_count is None else _only_value_where(self._on_count, size)
        else:
            value = self._only_value(size) if size.free_symbols and self._only_value else None
        return size if value is None else sympy.Integer(value)

    def is_empty(self, term: Term) -> bool:
        return any(self.equal(size, 0) for size in term.kind.shape)

    def agree(self, own: Term, other: Term) -> bool:
        """Whether the other side's tensor is, on this side, sure to equal this side's."""
        if own.kind.dtype != other.kind.dtype or not self._same_shape(own, other):
            return False
        return self.is_empty(own) or self._source(own) is self._source(other)

    def _source(self, term: Term) -> Term:
        """The tensor behind the operators that change nothing here."""
        while (before := self._unchanged_operand(term)) is not None:
            term = before
        return term

    def _unchanged_operand(self, term: Term) -> Term | None:
        name, args = term.name, term.args
        if name == "cat":
            args = [piece for piece in args[0] if not self.is_empty(piece)]
            is_idle = len(args) == 1
        elif name in ("pad", "constant_pad_nd"):
            is_idle = all(self.equal(number(amount), 0) for amount in args[1])
        elif "upsample" in name:  # a factor such as 1.01 may keep the size, and still moves the samples
            is_idle = term.target._overloadname == "vec" and args[1] is not None
        else:
            is_idle = name in _RESIZING
        return (
            args[0] if is_idle and args[0].kind.dtype == term.kind.dtype and self._same_shape(args[0], term) else None
        )

    def _same_shape(self, first: Term, second: Term) -> bool:
        shapes = first.kind.shape, second.kind.shape
        return len(shapes[0]) == len(shapes[1]) and all(map(self.equal, *shapes))


@functools.lru_cache(maxsize=256)
def _only_value_where(condition: sympy.Basic, size: sympy.Basic) -> int | None:
    """For formulas in one count that bend only at the numbers in them, as those with `min` and `max` do."""
    (count,) = condition.free_symbols
    parts = sympy.preorder_traversal(size)
    if size.free_symbols != {count} or not all(p.is_Atom or type(p).__name__ in _PIECEWISE_LINEAR for p in parts):
        return None
    numbers = *size.atoms(sympy.Integer), *sympy.solve(condition.lhs - condition.rhs)
    bends = {0, 2**20, *(abs(int(number)) for number in numbers)}
    points = [{count: sympy.Integer(n)} for bend in bends for n in range(max(bend - 2, 0), bend + 3)]
    values = {size.xreplace(point) for point in points if condition.xreplace(point)}
    return int(values.pop()) if len(values) == 1 else None


def number(leaf: Any) -> Any:
    """An argument as a whole number or a formula for one. None if it is anything else."""
    if isinstance(leaf, Term):
        return leaf.kind.expression if getattr(leaf.kind.expression, "is_integer", False) else None
    return sympy.Integer(leaf) if type(leaf) is int else None
