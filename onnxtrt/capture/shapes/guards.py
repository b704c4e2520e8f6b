"""What a trace assumed about dynamic sizes, and sizes at which an assumption fails."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import random
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from onnxtrt.capture.source import LIBRARIES, Place, place_in

Sizes = dict[str, int]
Bounds = Mapping[str, tuple[int, int]]

_POINTS = 20_000
# The frames between Python's `if` and the shape environment.
_MACHINERY = re.compile(r"torch.(__init__|fx.experimental.(symbolic_shapes|sym_node|recording)|_dynamo.utils)\.py$")
_SPELLINGS = {"math.trunc": "int", "torch.sym_float": "float", "torch._sym_sqrt": "sqrt", "math.": "", "torch.sym_": ""}


@dataclasses.dataclass(frozen=True, eq=False)
class Guard:
    """`by_user` says that the model's own Python asked, and not the shape rule of one of PyTorch's operators."""

    expression: sympy.Basic
    place: Place
    by_user: bool

    def __post_init__(self) -> None:
        python = PythonPrinter().doprint(self.expression)
        # PyTorch's own printing of its own expression, compiled because a search evaluates it thousands of times.
        test = eval(f"lambda {', '.join(self.symbols)}: {python}", {**SYMPY_INTERP, "math": math, "torch": torch})
        for spelling, plain in _SPELLINGS.items():
            python = python.replace(spelling, plain)
        vars(self).update(_test=test, _condition=python)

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


class _Log(list):
    def __init__(self, earlier: Sequence[Any], listener: Callable[[Any], None]) -> None:
        super().__init__(earlier)
        self._listener = listener

    def append(self, item: Any) -> None:
        super().append(item)
        self._listener(item)

    def __deepcopy__(self, memo: Any) -> list[Any]:
        return list(self)


def watch_guards(shape_env: Any, into: list[Guard]) -> None:
    """Note each guard as it is made, which is the only time that the code that asked for it can be seen."""

    def note(made: Any) -> None:
        frames = list(traceback.walk_stack(sys._getframe(2)))
        files = (frame.f_code.co_filename for frame, _ in frames)
        asker = next(file for file in files if not _MACHINERY.search(file))
        by_user = not asker.startswith(LIBRARIES) or "numpy" in asker
        parts = made.expr.args if isinstance(made.expr, sympy.And) else [made.expr]
        into.extend(Guard(part, place_in(frames), by_user) for part in parts)

    shape_env.guards = _Log(shape_env.guards, note)


def stop_watching(shape_env: Any) -> None:
    shape_env.guards = list(shape_env.guards)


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
