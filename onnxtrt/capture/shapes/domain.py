"""The input sizes that a graph accepts: the user's ranges, narrowed by what the model turns out to need."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import sympy

from onnxtrt.capture.shapes.guards import Guard, Sizes, grid
from onnxtrt.core.signature import Shape, ShapeRange, Signature, TensorSpec
from onnxtrt.core.size_words import in_words
from onnxtrt.core.tensors import dtype_name
from onnxtrt.runtime.calling.layout import Tensors
from onnxtrt.samples.sizes import Space

_RANKED = 400
_SPELLED = 2**17  # the most sizes that are tried for the sake of a message


class Domain:
    """Sizes are keyed by the trace's symbols, one for each dynamic axis. Axes that must be equal have one leader."""

    def __init__(
        self, sample: Tensors, ranges: Mapping[str, ShapeRange], symbols: Mapping[tuple[str, int], str]
    ) -> None:
        self._sample, self._ranges, self._symbols = sample, ranges, symbols
        self._axes = {symbol: key for key, symbol in symbols.items()}
        self._leaders = {symbol: symbol for symbol in self._axes}
        self._bounds = {s: (ranges[name][0][axis], ranges[name][2][axis]) for s, (name, axis) in self._axes.items()}
        self._conditions: list[Guard] = []

    def sizes(self, tensors: Tensors) -> Sizes:
        return {symbol: tensors[name].shape[axis] for symbol, (name, axis) in self._axes.items()}

    def shapes(self, sizes: Sizes) -> dict[str, Shape]:
        return {
            name: tuple(sizes.get(self._symbols.get((name, axis), ""), size) for axis, size in enumerate(tensor.shape))
            for name, tensor in self._sample.items()
        }

    def spell(self, guard: Guard) -> str:
        """The guard in terms of the inputs' shapes, and in words if it is about one size."""
        places = {symbol: f"{name}.shape[{axis}]" for symbol, (name, axis) in self._axes.items()}
        if len(leaders := {self._leaders[symbol] for symbol in guard.symbols}) == 1:
            low, high = self._bounds[leaders.pop()]
            sizes = range(low, high + 1) if high - low < _SPELLED else ()
            valid = [size for size in sizes if guard.holds(dict.fromkeys(guard.symbols, size))]
            if words := in_words(valid, low, high):
                return f"{places[guard.symbols[0]]} is {words}"
        return _rename(guard.condition, places)

    def require(self, guard: Guard) -> None:
        if guard.equates:
            self.equate(*guard.symbols)
        else:
            self._conditions.append(guard)

    def simplified(self, guard: Guard) -> Guard:
        """Without the sizes that multiply both sides of an equation, as a batch size does in a reshape."""
        if not isinstance(guard.expression, sympy.Eq) or guard.binds:
            return guard
        factors = sympy.Mul.make_args(sympy.factor_terms(guard.expression.lhs - guard.expression.rhs))
        rest = [item for item in factors if not (item.is_Symbol and self._bounds[self._leaders[str(item)]][0] > 0)]
        difference = sympy.Mul(*(item for item in rest if not item.is_number))
        negative = sympy.Add(*(term for term in sympy.Add.make_args(difference) if term.could_extract_minus_sign()))
        expression = sympy.Eq(difference - negative, -negative)
        is_simpler = difference != sympy.Mul(*factors) and expression.free_symbols
        return dataclasses.replace(guard, expression=expression) if is_simpler else guard

    def equate(self, first: str, second: str) -> None:
        keep, drop = self._leaders[first], self._leaders[second]
        lows, highs = zip(self._bounds[keep], self._bounds[drop], strict=True)
        self._bounds[keep] = max(lows), min(highs)
        self._leaders = {symbol: keep if leader == drop else leader for symbol, leader in self._leaders.items()}

    def paired_axes(self) -> Iterator[list[tuple[str, str]]]:
        """The matching dynamic axes of each two inputs that are alike, as token ids and their mask are."""
        for (one, a), (other, b) in itertools.combinations(self._sample.items(), 2):
            are_data = a.is_floating_point() and b.is_floating_point()
            if not are_data and a.shape == b.shape and self._ranges[one] == self._ranges[other]:
                yield [(s, self._symbols[other, axis]) for (name, axis), s in self._symbols.items() if name == one]

    def tie(self, guard: Guard, around: Sizes) -> bool:
        """Make paired axes equal, if the guard then always holds."""
        for pairs in self.paired_axes():
            before = self._leaders, dict(self._bounds)
            for pair in pairs:
                if not set(pair).isdisjoint(guard.symbols):
                    self.equate(*pair)
            if self._leaders != before[0] and not self.violations(guard, (), around)[0]:
                return True
            self._leaders, self._bounds = before
        return False

    def unequal_sizes(self, first: str, second: str, around: Sizes) -> list[Sizes]:
        """Accepted sizes at which one of two axes is the smaller, and at which the other is."""
        one, other = self._leaders[first], self._leaders[second]
        low, high = self._bounds[one]
        small = min(max(low, 2), high - 1)  # 1 may broadcast
        found = [self._with_followers(around | {a: small, b: small + 1}) for a, b in ((one, other), (other, one))]
        return [sizes for sizes in found if one != other and small >= low and self._accepts(sizes)]

    def violations(self, guard: Guard, others: Sequence[Guard], around: Sizes) -> tuple[list[Sizes], bool]:
        """Up to three accepted sizes that fail the guard, and whether every size was tried.

        They fail as few of the other guards as can be, so that this one explains what happens there.
        """
        leaders = dict.fromkeys(self._leaders[symbol] for symbol in guard.symbols)
        points, complete = grid(guard, {leader: self._bounds[leader] for leader in leaders}, around)
        failing = [sizes for point in points if not guard.holds(sizes := self._with_followers(around | point))]
        failing.sort(key=lambda sizes: math.prod(sizes.values()))
        related = [other for other in others if not leaders.keys().isdisjoint(map(self._leaders.get, other.symbols))]
        if accepted := [sizes for sizes in failing if self._accepts(sizes)]:
            stride = len(accepted) // _RANKED + 1
            ranked = accepted[:_RANKED] + accepted[_RANKED::stride]
            faults = [sum(not other.holds(sizes) for other in related) for sizes in ranked]
            failing = [sizes for sizes, count in zip(ranked, faults, strict=True) if count == min(faults)]
        picks = [failing[place] for place in sorted({0, len(failing) // 2, len(failing) - 1})] if failing else []
        if picks and not accepted:
            picks, complete = self._meeting_conditions(guard, picks), False
        return picks, complete

    def where(self, guard: Guard, around: Sizes, also: Sequence[str] = ()) -> list[Sizes]:
        """Accepted sizes that meet the guard, the smallest first. Its symbols vary, and so do those in `also`."""
        leaders = dict.fromkeys(self._leaders[symbol] for symbol in (*guard.symbols, *also))
        points, _ = grid(guard, {leader: self._bounds[leader] for leader in leaders}, around)
        found = (self._with_followers(around | point) for point in points)
        meeting = [sizes for sizes in found if guard.holds(sizes) and self._accepts(sizes)]
        return sorted(meeting, key=lambda sizes: math.prod(sizes.values()))

    def signature(self) -> Signature:
        """With each end moved inwards, and the optimum moved, to sizes that meet the conditions."""
        space = Space(self._signature(), {name: tuple(tensor.shape) for name, tensor in self._sample.items()})
        alone = [guard for guard in self._conditions if len({self._leaders[s] for s in guard.symbols}) == 1]
        for leader in space.low:
            mine = [guard for guard in alone if self._leaders[guard.symbols[0]] == leader]
            span = range(space.low[leader], space.high[leader] + 1)
            low, high = (
                next(size for size in sizes if all(guard.holds(dict.fromkeys(guard.symbols, size)) for guard in mine))
                for sizes in (span, reversed(span))
            )
            self._bounds[leader] = low, high
        return self._signature(space.nearest(space.opt) or space.sample)

    def _signature(self, optimum: Sizes | None = None, extra: Sequence[str] = ()) -> Signature:
        specs = []
        for name, tensor in self._sample.items():
            axes = [self._axis(name, axis, optimum or {}) for axis in range(tensor.dim())]
            low, opt, high, symbols = (tuple(axis[column] for axis in axes) for column in range(4))
            specs.append(TensorSpec(name, dtype_name(tensor.dtype), low, opt, high, symbols))
        conditions = [*(guard.condition for guard in self._conditions), *extra]
        return Signature(tuple(specs), tuple(dict.fromkeys(_rename(text, self._leaders) for text in conditions)))

    def _axis(self, name: str, axis: int, optimum: Sizes) -> tuple:
        wanted = self._ranges[name][1][axis]
        if (name, axis) not in self._symbols:
            return wanted, wanted, wanted, None
        leader = self._leaders[self._symbols[name, axis]]
        low, high = self._bounds[leader]
        return low, min(max(optimum.get(leader, wanted), low), high), high, leader

    def _with_followers(self, sizes: Sizes) -> Sizes:
        return {symbol: sizes[leader] for symbol, leader in self._leaders.items()}

    def _accepts(self, sizes: Sizes) -> bool:
        return all(condition.holds(sizes) for condition in self._conditions)

    def _meeting_conditions(self, guard: Guard, picks: list[Sizes]) -> list[Sizes]:
        """Sizes that fail the guard but meet the conditions, found by also changing the sizes that those mention."""
        tied = {self._leaders[symbol] for condition in self._conditions for symbol in condition.symbols}
        if tied <= {self._leaders[symbol] for symbol in guard.symbols}:
            return []
        shapes = {name: tuple(tensor.shape) for name, tensor in self._sample.items()}
        found = Space(self._signature(extra=[f"not ({guard.condition})"]), shapes).nearest(picks[0])
        return [self._with_followers(found)] if found else []


def _rename(condition: str, names: Mapping[str, str]) -> str:
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), condition)
