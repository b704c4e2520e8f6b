"""Choosing input shapes that meet a signature's ranges, equalities and conditions."""

from __future__ import annotations

import heapq
import itertools
import re
from collections.abc import Callable, Iterator, Mapping

from onnxtrt.core.signature import Shape, Signature, TensorSpec, holds

Sizes = dict[str, int]

_STEPS = 200_000
_STRIDES = (8, 32)  # what a convolutional network may need a size to move by, without its file saying so


class Space:
    """The dynamic dimensions, by symbol. `low`, `opt`, `high` and `sample` give each one a size."""

    def __init__(self, signature: Signature, shapes: Mapping[str, Shape]) -> None:
        self._signature = signature
        self.low: Sizes = {}
        self.opt: Sizes = {}
        self.high: Sizes = {}
        self.sample: Sizes = {}
        for spec in signature.inputs:
            for axis, symbol in enumerate(_symbols(spec)):
                if symbol is not None:
                    self.low[symbol] = max(spec.low[axis], self.low.get(symbol, 0))
                    self.high[symbol] = min(spec.high[axis], self.high.get(symbol, spec.high[axis]))
                    self.opt.setdefault(symbol, spec.opt[axis])
                    self.sample.setdefault(symbol, shapes[spec.name][axis])
        # Each condition is checked as soon as its last symbol has a size.
        self._due: dict[str, list[str]] = {symbol: [] for symbol in self.low}
        for condition in signature.conditions:
            words = set(re.findall(r"\w+", condition))
            if used := [symbol for symbol in self.low if symbol in words]:
                self._due[used[-1]].append(condition)

    def shapes(self, sizes: Sizes) -> dict[str, Shape]:
        return {
            spec.name: tuple(low if s is None else sizes[s] for s, low in zip(_symbols(spec), spec.low, strict=True))
            for spec in self._signature.inputs
        }

    def nearest(self, wanted: Sizes) -> Sizes | None:
        """Sizes near `wanted` that meet the conditions, or None if a bounded search finds none."""
        steps = itertools.count()
        return next(self._search({}, wanted, lambda: next(steps) < _STEPS), None)

    def ends(self, end: Sizes) -> list[Sizes]:
        """Every dimension at one end; then, for a model that refuses this, one dimension at a time."""
        return [end, *(self.sample | {symbol: size} for symbol, size in end.items())]

    def mixed(self) -> list[Sizes]:
        """Odd sizes that differ from each other and from the sample's; then sizes a multiple of a stride away."""
        odd: Sizes = {}
        for place, symbol in enumerate(self.low):
            low, sample = self.low[symbol], self.sample[symbol]
            high = min(self.high[symbol], 2 * sample + 8)  # the largest shapes are tried anyway, and are slow
            taken = {low, sample, self.high[symbol], self.opt[symbol], *odd.values()}
            middle = low + (high - low) * (2 - place % 2) // 3
            near = list(itertools.islice(_outwards(middle, low, high), 16))
            odd[symbol] = min(near, key=lambda size: (size in taken, size % 2 == 0), default=sample)
        rounded = [{symbol: self._stepped(symbol, size, stride) for symbol, size in odd.items()} for stride in _STRIDES]
        return [odd, *rounded]

    def _stepped(self, symbol: str, wanted: int, stride: int) -> int:
        sample = self.sample[symbol]
        if self.high[symbol] - self.low[symbol] < stride:
            return wanted
        sizes = range(self.low[symbol] + (sample - self.low[symbol]) % stride, self.high[symbol] + 1, stride)
        return min(sizes[:4096], key=lambda size: (size == sample, abs(size - wanted)))

    def _search(self, chosen: Sizes, wanted: Sizes, in_budget: Callable[[], bool]) -> Iterator[Sizes]:
        symbol = next((symbol for symbol in self.low if symbol not in chosen), None)
        if symbol is None:
            yield chosen
            return
        for size in _outwards(wanted[symbol], self.low[symbol], self.high[symbol]):
            if not in_budget():
                return
            sizes = chosen | {symbol: size}
            if all(holds(condition, sizes) for condition in self._due[symbol]):
                yield from self._search(sizes, wanted, in_budget)
                if not self._matters_later(symbol):
                    return

    def _matters_later(self, symbol: str) -> bool:
        """Whether another size for this symbol could help a later one to meet its conditions."""
        later = (condition for other, due in self._due.items() if other != symbol for condition in due)
        return any(symbol in re.findall(r"\w+", condition) for condition in later)


def _symbols(spec: TensorSpec) -> list[str | None]:
    return [
        symbol or (f"{spec.name}[{axis}]" if spec.low[axis] != spec.high[axis] else None)
        for axis, symbol in enumerate(spec.symbols)
    ]


def _outwards(start: int, low: int, high: int) -> Iterator[int]:
    start = min(max(start, low), high)
    return heapq.merge(range(start, high + 1), range(start - 1, low - 1, -1), key=lambda size: abs(size - start))
