"""Interval arithmetic on arrays, which also says where a NaN can appear.

An infinite bound means that the value may be infinite. Sums and products of finite values are taken not to overflow.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

LARGE = 1e100  # the bound of a finite value of which nothing else is known
Array = np.ndarray


@dataclasses.dataclass(frozen=True)
class Interval:
    """Three arrays of one shape. A Boolean is 0 or 1."""

    low: Array
    high: Array
    nan: Array

    def map(self, move: Callable[[Array], Any]) -> Interval:
        """The same rearrangement of all three arrays."""
        return Interval(move(self.low), move(self.high), move(self.nan))

    def take(self, axis: int, *indices: int) -> Interval:
        return self.map(lambda array: np.take(array, indices, axis))

    def hull(self, *axes: int) -> Interval:
        """One interval that holds all of those along these axes."""
        low, high = self.low.min(axes, keepdims=True), self.high.max(axes, keepdims=True)
        return Interval(low, high, np.asarray(self.nan.any(axes, keepdims=True)))

    @property
    def is_finite(self) -> Array:
        return np.isfinite(self.low) & np.isfinite(self.high) & ~self.nan

    @property
    def may_be_zero(self) -> Array:
        return (self.low <= 0) & (self.high >= 0)

    def equals(self, value: float) -> Array:
        return (self.low == value) & (self.high == value) & ~self.nan


def interval(low: Any, high: Any, nan: Any = False) -> Interval:
    """A bound that is NaN stands for none."""
    low, high, nan = np.broadcast_arrays(np.asarray(low, float), np.asarray(high, float), nan)
    low = np.where(np.isfinite(low), np.clip(low, -LARGE, LARGE), np.fmax(low, -np.inf))
    high = np.where(np.isfinite(high), np.clip(high, -LARGE, LARGE), np.fmin(high, np.inf))
    return Interval(low, high, nan)


ZERO, FINITE, ANYTHING = interval(0, 0), interval(-LARGE, LARGE), interval(-np.inf, np.inf, True)


def choose(condition: Array, a: Interval, b: Interval) -> Interval:
    return Interval(*(np.where(condition, x, y) for x, y in ((a.low, b.low), (a.high, b.high), (a.nan, b.nan))))


def stacked(parts: Sequence[Interval], axis: int) -> Interval:
    """Parts that have size 1 on this axis, one after another."""
    fields = zip(*((part.low, part.high, part.nan) for part in parts), strict=True)
    return Interval(*(np.concatenate(np.broadcast_arrays(*arrays), axis) for arrays in fields))


def union(a: Interval, b: Interval) -> Interval:
    return Interval(np.minimum(a.low, b.low), np.maximum(a.high, b.high), a.nan | b.nan)


def where(condition: Interval, a: Interval, b: Interval) -> Interval:
    return choose(condition.low > 0, a, choose(condition.high == 0, b, union(a, b)))


def finite_if(*operands: Interval) -> Interval:
    """Any finite value where all operands are finite, and anything elsewhere."""
    return choose(functools.reduce(np.logical_and, (x.is_finite for x in operands)), FINITE, ANYTHING)


def add(a: Interval, b: Interval) -> Interval:
    opposed = (a.high == np.inf) & (b.low == -np.inf) | (a.low == -np.inf) & (b.high == np.inf)
    return interval(a.low + b.low, a.high + b.high, a.nan | b.nan | opposed)


def negate(a: Interval) -> Interval:
    return Interval(-a.high, -a.low, a.nan)


def subtract(a: Interval, b: Interval) -> Interval:
    return add(a, negate(b))


def multiply(a: Interval, b: Interval) -> Interval:
    corners = np.array([x * y for x in (a.low, a.high) for y in (b.low, b.high)])
    corners[np.isnan(corners)] = 0
    nan = a.nan | b.nan | a.may_be_zero & ~b.is_finite | b.may_be_zero & ~a.is_finite
    return interval(corners.min(0), corners.max(0), nan)


def reciprocal(a: Interval) -> Interval:
    return choose(a.may_be_zero, interval(-np.inf, np.inf, a.nan), interval(1 / a.high, 1 / a.low, a.nan))


def absolute(a: Interval) -> Interval:
    return Interval(np.maximum(np.maximum(a.low, -a.high), 0), np.maximum(a.high, -a.low), a.nan)


def maximum(a: Interval, b: Interval) -> Interval:
    return Interval(np.maximum(a.low, b.low), np.maximum(a.high, b.high), a.nan | b.nan)


def minimum(a: Interval, b: Interval) -> Interval:
    return negate(maximum(negate(a), negate(b)))


def rising(function: Callable[[Array], Array], a: Interval) -> Interval:
    """A function that never falls, and gives NaN below its domain."""
    low = function(a.low)
    return interval(low, function(a.high), a.nan | np.isnan(low))


def truth(always: Array, never: Array) -> Interval:
    return interval(always, ~never)


def less(a: Interval, b: Interval, or_equal: bool = False) -> Interval:
    always, never = (a.high <= b.low, a.low > b.high) if or_equal else (a.high < b.low, a.low >= b.high)
    return truth(always & ~a.nan & ~b.nan, never)


def equal(a: Interval, b: Interval) -> Interval:
    return minimum(less(a, b, or_equal=True), less(b, a, or_equal=True))


def invert(a: Interval) -> Interval:
    return Interval(1 - a.high, 1 - a.low, a.nan)


def in_type(a: Interval, dtype: np.dtype) -> Interval:
    """What a cast to this type leaves. Integers that do not fit become any integer."""
    if dtype.kind == "b":
        return invert(equal(a, ZERO))
    if dtype.kind not in "iu":
        return a
    limits = np.iinfo(dtype)
    fits = (a.low >= limits.min) & (a.high <= limits.max) & ~a.nan
    return choose(fits, rising(np.trunc, a), interval(limits.min, limits.max))
