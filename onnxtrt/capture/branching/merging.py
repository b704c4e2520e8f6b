"""Merging the results of the two sides of a fork.

The traces share what came before the fork, and mostly run the same code again after it. So they are compared backwards
from their results. Where they run the same line on different tensors, that line runs once, on the merged tensors. Where
they part, a side is dropped if it is sure to agree with the other; otherwise both stay, under a choice.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

import sympy
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from onnxtrt.capture.branching.sides import Side, number
from onnxtrt.capture.branching.terms import (
    CHOICE,
    CHOICE_OF_ROWS,
    RESIZED,
    WEIGHT,
    CannotMerge,
    Kind,
    Shape,
    Term,
    Terms,
    ancestors,
    in_order,
    is_from_data,
)

Pair = tuple[Term, Term]


class Merger:
    """In each pair, the first is from the side on which `test` is true."""

    def __init__(self, terms: Terms, test: Term, sides: tuple[Side, Side], sizes: Collection[sympy.Basic]) -> None:
        """`sizes` has the symbols that the test asks about: sizes of the inputs, or one count of rows, or none."""
        self._terms, self._test, self._sides, self._sizes, self._is_on_sizes = terms, test, sides, sizes, bool(sizes)
        self._common: set[Term] = set()

    def merge(self, results: Sequence[Pair], computes_both: bool) -> list[Term]:
        self._common = ancestors(first for first, _ in results) & ancestors(second for _, second in results)
        merged: dict[Pair, Term] = {}
        shared: dict[Pair, list[Any]] = {}
        parted: dict[Pair, Shape] = {}
        waiting = list(results)
        while waiting:
            pair = waiting.pop()
            if pair in merged or pair in shared or pair in parted:
                continue
            if (term := self._either(pair)) is not None:
                merged[pair] = term
            elif (leaves := self._shared_arguments(pair)) is not None:
                shared[pair] = leaves
                waiting += [leaf for leaf in leaves if isinstance(leaf, tuple)]
            elif (shape := self._shape(pair)) is not None:
                parted[pair] = shape
            else:
                merged[pair] = self._choose_rows(pair)
        merged |= self._choose(parted, computes_both)
        for pair in sorted(shared, key=lambda pair: pair[0].serial):
            first = pair[0]
            leaves = [merged[leaf] if isinstance(leaf, tuple) else leaf for leaf in shared[pair]]
            arguments = tree_unflatten(leaves, tree_flatten(first.arguments)[1])
            kind = Kind(first.kind.dtype, self._shape(pair) or first.kind.shape, first.kind.expression)
            merged[pair] = self._terms.make(first.target, arguments, kind, first.origin, first.counts)
        return [merged[pair] for pair in results]

    def _choose(self, parted: dict[Pair, Shape], computes_both: bool) -> dict[Pair, Term]:
        """One choice for all the tensors, since the work for one of them often serves another."""
        if not parted:
            return {}
        sides = [[pair[side] for pair in parted] for side in (0, 1)]
        if self._is_on_sizes and not any(map(is_from_data, self._sizes)):
            common = ancestors(sides[0]) & ancestors(sides[1])
            sides = [self._at_own_sizes(sides[n], common, self._sides[n], self._sides[1 - n]) for n in (0, 1)]
        arguments: Any = [self._test, *sides, list(map(list, parted.values())), self._is_on_sizes, computes_both], {}
        origin = self._test.origin
        choice = self._terms.make(CHOICE, arguments, Kind(), origin)
        return {
            pair: self._terms.make(operator.getitem, ([choice, place], {}), Kind(pair[0].kind.dtype, shape), origin)
            for place, (pair, shape) in enumerate(parted.items())
        }

    def _choose_rows(self, pair: Pair) -> Term:
        """For tensors that differ in one size, which the data decides anyway."""
        first, second = (term.kind for term in pair)
        sizes = list(map(self._size, first.shape, second.shape))
        is_alike = first.dtype == second.dtype and len(first.shape) == len(second.shape) and sizes.count(None) == 1
        if not is_alike or not is_from_data(first.shape[axis := sizes.index(None)] + second.shape[axis]):
            raise CannotMerge("its sides give results of different shapes or types")
        sizes[axis] = count = sympy.Symbol(f"u{self._test.serial}_{pair[0].serial}_{pair[1].serial}", integer=True)
        arguments: Any = [self._test, *pair, axis], {}
        return self._terms.make(CHOICE_OF_ROWS, arguments, Kind(first.dtype, tuple(sizes)), self._test.origin, [count])

    def _at_own_sizes(self, ends: list[Term], common: set[Term], side: Side, other: Side) -> list[Term]:
        """A side that is taken at one size only gets its operands at that size, so that it is valid in every call."""

        def fixed(size: sympy.Basic) -> sympy.Basic:
            return side.fixed(size) if other.fixed(size) == size else size

        def given(term: Term) -> Any:
            if term in made:
                return made[term]
            if (size := number(term)) is not None and fixed(size).is_Integer:
                return int(fixed(size))
            shape = tuple(map(fixed, term.kind.shape))
            if shape == term.kind.shape or 0 in shape:
                return term
            return self._terms.make(RESIZED, ([term, list(shape)], {}), Kind(term.kind.dtype, shape), term.origin)

        made: dict[Term, Term] = {}
        for term in in_order(ancestors(ends) - common):
            if term.kind.expression is None and term.operands:
                arguments = tree_map_only(Term, given, term.arguments)
                made[term] = self._terms.make(term.target, arguments, term.kind, term.origin, term.counts)
        return [made.get(term, term) for term in ends]

    def _either(self, pair: Pair) -> Term | None:
        """The one that is right on both sides, if there is one."""
        first, second = pair
        if first is second:
            return first
        if first.kind.dtype is None:
            return None
        return first if self._sides[1].agree(second, first) else second if self._sides[0].agree(first, second) else None

    def _shared_arguments(self, pair: Pair) -> list[Any] | None:
        """If both ran the same operator on the same line: its arguments, with a pair where two are to be merged."""
        first, second = pair
        (ones, structure), (others, other_structure) = (tree_flatten(term.arguments) for term in pair)
        is_same_call = first.target == second.target and first.origin == second.origin and structure == other_structure
        if not is_same_call or isinstance(first.target, str) or (first.kind.dtype and self._shape(pair) is None):
            return None
        if not self._common.isdisjoint(pair):  # two turns of a loop, of which one runs on both sides
            return None
        leaves = []
        for one, other in zip(ones, others, strict=True):
            numbers = number(one), number(other)
            if one is other or (not isinstance(one, Term) and type(one) is type(other) and one == other):
                leaves.append(one)
            elif None not in numbers and not any(map(is_from_data, numbers)):
                if (general := self._general(*numbers)) is None:
                    return None
                leaves.append(one if general is numbers[0] else other)
            elif isinstance(one, Term) and isinstance(other, Term) and self._can_merge((one, other)):
                leaves.append((one, other))
            else:
                return None
        return leaves

    def _can_merge(self, pair: Pair) -> bool:
        if pair[0].kind.dtype is None:
            return self._shared_arguments(pair) is not None
        # A layer whose weights are chosen at run time loses its fast kernels.
        are_weights = all(term.target == WEIGHT for term in pair)
        return not are_weights and self._shape(pair) is not None

    def _general(self, first: sympy.Basic, second: sympy.Basic) -> sympy.Basic | None:
        """The size that is right on both sides, if one is."""
        options = [(first, self._sides[1]), (second, self._sides[0])]
        options.sort(key=lambda option: -len(option[0].free_symbols))
        return next((size for size, other_side in options if other_side.equal(first, second)), None)

    def _shape(self, pair: Pair) -> Shape | None:
        first, second = (term.kind for term in pair)
        if first.dtype is None or first.dtype != second.dtype or len(first.shape) != len(second.shape):
            return None
        shape = tuple(map(self._size, first.shape, second.shape))
        return None if None in shape else shape

    def _size(self, first: sympy.Basic, second: sympy.Basic) -> Any:
        if first == second:
            return first
        if any(map(is_from_data, (first.free_symbols | second.free_symbols).difference(self._sizes))):
            return None  # it is counted on one side only
        if (general := self._general(first, second)) is not None:
            return general
        on_true, on_false = self._sides
        options = [sympy.Min(first, second), sympy.Max(first, second)] if self._is_on_sizes else []
        # What a loop collects has the same number of rows for each turn.
        options += [rows * n for n in self._sizes if (rows := first / on_true.fixed(n)).is_Integer]
        return next((size for size in options if on_true.equal(size, first) and on_false.equal(size, second)), None)
