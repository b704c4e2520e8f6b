"""Tracing each way through a model's forks, and merging the traces from the last fork back to the first."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import sympy
import torch

from onnxtrt.capture.branching.forks import Question, with_checks
from onnxtrt.capture.branching.merging import Merger
from onnxtrt.capture.branching.replaying import Replay
from onnxtrt.capture.branching.sides import Side
from onnxtrt.capture.branching.terms import CannotMerge, Kind, Term, Terms, ancestors
from onnxtrt.capture.shapes.guards import Guard
from onnxtrt.runtime.calling.layout import Tensors

# Each way through the model costs a trace, so a small model may have more of them.
_FEWEST_PATHS, _MOST_PATHS, _MOST_NODES = 9, 64, 10_000


class SizeSearch(Protocol):
    def inputs_where(self, condition: sympy.Basic) -> Tensors | None:
        """Inputs whose sizes meet the condition, and that the model accepts."""

    def only_value(self, condition: sympy.Basic, size: sympy.Basic) -> int | None: ...


@dataclasses.dataclass
class SizeForks:
    """The lines whose questions about sizes have turned out to be branches."""

    lines: set[str] = dataclasses.field(default_factory=set)
    search: SizeSearch | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Path:
    """One way through the model. `program` is None if it ends in an error that the model raises.

    The program gives the model's results, then the test of each fork, then the test of each check.
    `interface` must be the same on every path.
    """

    forks: Sequence[Question]
    checks: Sequence[Question] = ()
    program: torch.export.ExportedProgram | None = None
    guards: Sequence[Guard] = ()
    interface: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Merged:
    """`checks` has each check's test. `tests` and `names` are those of any one of the paths.

    `certain` has the terms that all the paths compute. `is_on_values` says that a fork depends on the data.
    """

    results: Sequence[Term]
    checks: dict[Term, Question]
    tests: Sequence[Term]
    names: dict[sympy.Basic, sympy.Basic]
    certain: set[Term]
    is_on_values: bool = False

    def replay(self, root: str, model: torch.nn.Module, inputs: Sequence[torch.Tensor], sizes: Any) -> list[Any]:
        replay = Replay(types.SimpleNamespace(**{root: model}), inputs, sizes, self.certain, self.is_on_values)
        values = replay.run([*self.results, *self.checks], {})
        count = len(self.results)
        return with_checks(values[:count], list(zip(values[count:], self.checks.values(), strict=True)))


class Explorer:
    """`follow` traces the model on some inputs, with these answers to its first forks."""

    def __init__(self, follow: Callable[[Sequence[bool], Tensors], Path], search: SizeSearch | None) -> None:
        self.paths: list[Path] = []
        self.probes: list[Tensors] = []
        self._follow, self._search, self._terms = follow, search, Terms()
        self._assumed: list[Guard] = []
        self._count, self._nodes = 1, 0

    def explore(self, path: Path, tensors: Tensors, planned: int = 0) -> Merged | None:
        """All the ways that start as `path` does on its first `planned` forks. None if they all end in an error."""
        merged = self._read(path)
        for depth in reversed(range(planned, len(path.forks))):
            before, fork = path.forks[:depth], path.forks[depth]
            forks = [*before, dataclasses.replace(fork, answer=not fork.answer)]
            inputs: Tensors | None = tensors
            if fork.is_on_sizes:
                assert self._search is not None
                inputs = self._search.inputs_where(_sizes_on(forks))
                self.probes += [] if inputs is None else [tensors, inputs]
            if inputs is None:
                self._assumed.append(_where(before, Guard(fork.condition, fork.place, by_user=True)))
                continue
            self._count += 1
            if self._count > _MOST_PATHS or (self._count > _FEWEST_PATHS and self._nodes > _MOST_NODES):
                raise CannotMerge(f"there are more than {self._count - 1} ways through the model")
            other = self._follow(plan := [item.answer for item in forks], inputs)
            if _course(other.forks[: depth + 1]) != _course(forks) and fork.is_on_sizes and not fork.is_turn:
                # An operator before the fork has fixed a size of 1, so this side is traced at the other one's sizes.
                other = self._follow(plan, inputs := tensors)
            if _course(other.forks[: depth + 1]) != _course(forks):
                raise CannotMerge("the model does not come to it in the same way twice")
            sides = merged, self.explore(other, inputs, depth + 1)
            merged = self._join(before, fork, *(sides if fork.answer else sides[::-1]))
        return merged

    def guards(self) -> list[Guard]:
        """What a trace assumed has to hold only at the sizes for which it stands."""
        everywhere = set.intersection(*({guard.expression for guard in path.guards} for path in self.paths))
        return self._assumed + [
            guard if guard.expression in everywhere else _where(path.forks, guard)
            for path in self.paths
            for guard in path.guards
        ]

    def _read(self, path: Path) -> Merged | None:
        if path.program is None:
            return None
        self.paths.append(path)
        self._nodes += len(path.program.graph.nodes)
        if path.interface != self.paths[0].interface:
            raise CannotMerge("its sides give results of different structures")
        outputs, names = self._terms.read(path.program)
        first_check = len(outputs) - len(path.checks)
        first_fork = first_check - len(path.forks)
        checks = dict(map(self._passing, outputs[first_check:], path.checks))
        return Merged(outputs[:first_fork], checks, outputs[first_fork:first_check], names, ancestors(outputs))

    def _passing(self, test: Term, check: Question) -> tuple[Term, Question]:
        """The check with a test that is true in the calls that pass."""
        if not check.answer:
            test = self._terms.make(torch.ops.aten.logical_not.default, ([test], {}), test.kind, test.origin)
        return test, dataclasses.replace(check, answer=True)

    def _join(
        self, before: Sequence[Question], fork: Question, on_true: Merged | None, on_false: Merged | None
    ) -> Merged | None:
        if on_true is None or on_false is None:
            if (only := on_true or on_false) is None:
                return None
            if fork.is_on_sizes:
                raise CannotMerge("one side raises an error only while it is traced")
            test, check = self._passing(only.tests[len(before)], dataclasses.replace(fork, answer=only is on_true))
            return dataclasses.replace(only, checks={test: check, **only.checks})
        test = on_true.tests[len(before)]
        sides = self._side(before, fork, True, on_false), self._side(before, fork, False, on_true)
        true = self._terms.make(torch.ops.aten.scalar_tensor.default, ([1], {"dtype": torch.bool}), Kind(torch.bool))
        checks = on_true.checks | on_false.checks
        tests = [
            (item if item in on_true.checks else true, item if item in on_false.checks else true) for item in checks
        ]
        pairs = [*zip(on_true.results, on_false.results, strict=True), *tests]
        asked = fork.condition.xreplace(on_true.names) if fork.expression is not None else sympy.true
        sizes = sorted(asked.free_symbols, key=str) if fork.is_on_sizes or sides[0].knows_a_count else []
        merged = Merger(self._terms, test, sides, sizes).merge(pairs, computes_both=fork.is_turn)
        count = len(on_true.results)
        checks = dict(zip(merged[count:], checks.values(), strict=True))
        is_on_values = on_true.is_on_values or on_false.is_on_values or not fork.is_on_sizes
        certain = on_true.certain & on_false.certain
        return Merged(merged[:count], checks, on_true.tests, on_true.names, certain, is_on_values)

    def _side(self, before: Sequence[Question], fork: Question, answer: bool, other: Merged) -> Side:
        fork = dataclasses.replace(fork, answer=answer)
        sizes = _sizes_on([*before, fork])
        has_sizes = self._search is not None and sizes is not sympy.true
        side = Side(functools.cache(functools.partial(self._search.only_value, sizes)) if has_sizes else None)  # type: ignore[union-attr]
        condition = None if fork.expression is None else fork.condition.xreplace(other.names)
        side.learn_what_is_empty(other.tests[len(before)], answer, condition, other.results)
        return side


def _course(forks: Sequence[Question]) -> list[tuple[str, bool]]:
    return [(fork.place.text, fork.answer) for fork in forks]


def _sizes_on(forks: Sequence[Question]) -> sympy.Basic:
    return sympy.And(*(fork.condition for fork in forks if fork.is_on_sizes))


def _where(forks: Sequence[Question], guard: Guard) -> Guard:
    expression = sympy.Or(*(sympy.Not(fork.condition) for fork in forks if fork.is_on_sizes), guard.expression)
    return dataclasses.replace(guard, expression=expression, is_asserted=False)
