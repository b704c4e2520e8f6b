"""What a trace assumed about dynamic sizes, and sizes at which an assumption fails."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence

import sympy

from onnxtrt.capture.source import Place, place_in
from onnxtrt.fx.origin import LIBRARIES, OURS
from onnxtrt.fx.tracer import Frames, as_python, is_about_layout, is_assertion, is_test

Sizes = dict[str, int]
Bounds = Mapping[str, tuple[int, int]]

_POINTS = 20_000


@dataclasses.dataclass(frozen=True, eq=False)
class Guard:
    """`by_user` says that the model's own Python asked, and not the shape rule of one of PyTorch's operators.

    `is_asserted` says that the operator raises where the guard fails, and has no other way to go on.
    `is_test` says that Python asked for a truth value, so that there are just two ways to go on.
    `under` has the guards that must fail for the model to come to this one.
    """

    expression: sympy.Basic
    place: Place
    by_user: bool
    is_asserted: bool = False
    is_test: bool = False
    under: tuple[Guard, ...] = ()

    def __post_init__(self) -> None:
        test, condition = as_python(self.expression, self.symbols)
        vars(self).update(_test=test, _condition=condition)

    @property
    def condition(self) -> str:
        """In the language of a Signature."""
        return vars(self)["_condition"]

    @functools.cached_property
    def symbols(self) -> list[str]:
        return sorted(map(str, self.expression.free_symbols))

    @property
    def binds(self) -> bool:
        """Whether the tracer goes on to use one side in place of the other."""
        return isinstance(self.expression, sympy.Eq) and any(side.is_Symbol for side in self.expression.args)

    @property
    def equates(self) -> bool:
        return self.binds and all(side.is_Symbol for side in self.expression.args)

    def holds(self, sizes: Mapping[str, int]) -> bool:
        try:
            return bool(vars(self)["_test"](*(sizes[symbol] for symbol in self.symbols)))
        except (ArithmeticError, ValueError):
            return False


def note_guard(into: list[Guard], expression: sympy.Basic, asking_file: str, frames: Frames) -> None:
    by_user = not asking_file.startswith(LIBRARIES) or "numpy" in asking_file
    is_asserted = (not by_user or asking_file.startswith(OURS)) and is_assertion(frames)
    by_user &= not (is_asserted or is_about_layout(frames))
    parts = expression.args if isinstance(expression, sympy.And) else [expression]
    into.extend(Guard(_as_tie(part), place_in(frames), by_user, is_asserted, is_test(frames)) for part in parts)


def _as_tie(expression: sympy.Basic) -> sympy.Basic:
    """`a == b` for an equation that says no more, such as `a + c == b + c` or `4 * a == 4 * b`."""
    if isinstance(expression, sympy.Eq) and not all(side.is_Symbol for side in expression.args):
        terms = (expression.lhs - expression.rhs).as_coefficients_dict()
        if len(terms) == 2 and all(term.is_Symbol for term in terms) and sum(terms.values()) == 0:
            return sympy.Eq(*terms)
    return expression


def grid(guard: Guard, bounds: Bounds, around: Sizes) -> tuple[Iterator[Sizes], bool]:
    """Sizes for the symbols in `bounds` at which to test a guard, and whether those are all that there are."""
    spans = [range(low, high + 1) for low, high in bounds.values()]
    complete = math.prod(map(len, spans)) <= _POINTS
    points = itertools.product(*spans) if complete else _scattered(guard, spans, [around[key] for key in bounds])
    return (dict(zip(bounds, point, strict=True)) for point in points), complete


def _scattered(guard: Guard, spans: list[range], around: list[int]) -> Iterator[Sequence[int]]:
    """Corners, lines through the ends and the traced sizes, the diagonal, and random points."""
    rng = random.Random(0)
    numbers = [abs(int(number)) + step for number in guard.expression.atoms(sympy.Integer) for step in (-1, 0, 1)]
    lines = [
        {*span[:256], *span[-64:], *span[:: len(span) // 256 + 1], *(size for size in numbers if size in span)}
        for span in spans
    ]
    yield from itertools.islice(itertools.product(*((span[0], span[-1]) for span in spans)), 256)
    for base in (around, [span[0] for span in spans], [span[-1] for span in spans]):
        for axis, line in enumerate(lines):
            yield from ([*base[:axis], size, *base[axis + 1 :]] for size in line)
    yield from ([min(max(size, span[0]), span[-1]) for span in spans] for size in lines[0])
    yield from ([rng.choice(span) for span in spans] for _ in range(1000))
