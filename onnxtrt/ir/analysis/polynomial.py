"""Sizes that are only known at run time, as polynomials in symbols that are never negative."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable

_MOST_TERMS, _HIGHEST_DEGREE = 8, 8

Term = tuple[tuple[str, ...], int]


class Bounded(str):
    """The name of a size that is known to lie from `low` to `high`."""

    low: int
    high: int

    def __new__(cls, name: str, low: int, high: int) -> Bounded:
        self = super().__new__(cls, name)
        self.low, self.high = low, high
        return self


@dataclasses.dataclass(frozen=True)
class Polynomial:
    """Sorted (symbols, coefficient) pairs, so that equal polynomials compare and print alike. Never a mere number."""

    terms: tuple[Term, ...]

    def __str__(self) -> str:
        if len(self.terms) == 1 and len(self.terms[0][0]) == 1 and self.terms[0][1] == 1:
            return self.terms[0][0][0]
        return "+".join(_product(*term) for term in reversed(self.terms))


# One element of an integer or Boolean tensor. None is unknown, and so is whatever is computed from it.
Entry = int | Polynomial | None


def symbol(name: str) -> Polynomial:
    return Polynomial((((name,), 1),))


def add(a: Entry, b: Entry) -> Entry:
    return None if a is None or b is None else _collect([*_terms(a), *_terms(b)])


def subtract(a: Entry, b: Entry) -> Entry:
    return add(a, multiply(b, -1))


def multiply(a: Entry, b: Entry) -> Entry:
    if a is None or b is None:
        return None
    return _collect((tuple(sorted(x + y)), p * q) for x, p in _terms(a) for y, q in _terms(b))


def divide(a: Entry, b: Entry) -> Entry:
    """The quotient, if there is no remainder."""
    if a is None or b is None or b == 0:
        return None
    if a == b:
        return 1
    (names, factor), *others = _terms(b)
    divisor = Counter(names)
    if others or any(count % factor or divisor - Counter(term) for term, count in _terms(a)):
        return None
    return _collect((tuple(sorted((Counter(term) - divisor).elements())), count // factor) for term, count in _terms(a))


def at_most(a: Entry, b: Entry) -> bool | None:
    """Whether a <= b, if that is the same for all sizes."""
    if _never_negative(subtract(b, a)):
        return True
    return False if _never_negative(subtract(subtract(a, b), 1)) else None


def equal(a: Entry, b: Entry) -> bool | None:
    if a is not None and a == b:
        return True
    return False if False in (at_most(a, b), at_most(b, a)) else None


def symbols_in(value: Entry) -> set[str]:
    return {name for names, _ in value.terms for name in names} if isinstance(value, Polynomial) else set()


def extremes(value: Entry) -> tuple[float, float]:
    """A lower and an upper bound for all sizes."""
    if value is None:
        return -math.inf, math.inf
    least: float = 0
    most: float = 0
    for names, count in _terms(value):
        low = count * math.prod(name.low if isinstance(name, Bounded) else 0 for name in names)
        high = count * math.prod(max(name.high, 1) if isinstance(name, Bounded) else math.inf for name in names)
        least, most = least + min(low, high), most + max(low, high)
    return least, most


def _never_negative(value: Entry) -> bool:
    return extremes(value)[0] >= 0


def _terms(value: int | Polynomial) -> tuple[Term, ...]:
    return value.terms if isinstance(value, Polynomial) else (((), int(value)),)


def _collect(terms: Iterable[Term]) -> Entry:
    total: dict[tuple[str, ...], int] = {}
    for names, count in terms:
        total[names] = total.get(names, 0) + count
    kept = sorted(term for term in total.items() if term[1])
    if not any(names for names, _ in kept):
        return total.get((), 0)
    if len(kept) > _MOST_TERMS or any(len(names) > _HIGHEST_DEGREE for names, _ in kept):
        return None
    return Polynomial(tuple(kept))


def _product(names: tuple[str, ...], count: int) -> str:
    factors = [name if name.isidentifier() else f"({name})" for name in names]
    return "*".join(factors if count == 1 and names else [str(count), *factors])
