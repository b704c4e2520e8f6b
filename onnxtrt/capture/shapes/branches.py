"""Deciding what each guard of a trace means, by running the model where the guard fails.

1. The model raises there: the guard is a condition on the inputs, to be checked in each call.
2. The model works, and the graph gives the same result: the guard is harmless, and those sizes become a trial.
   If the model's own Python asked, a trace at those sizes must also have the same operators.
3. Otherwise it is a branch. If it has few sides, the model is traced again to keep all; else it cannot be one graph.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from onnxtrt.capture.cost import capacity_of
from onnxtrt.capture.eager.sandbox import EagerRun, Sandbox, seeded
from onnxtrt.capture.shapes.domain import Domain
from onnxtrt.capture.shapes.guards import Guard, Sizes
from onnxtrt.capture.shapes.operators import operators_at
from onnxtrt.capture.source import NeedsHost, Place
from onnxtrt.capture.tracing.trace import Subject, Trace, trace
from onnxtrt.capture.trials import as_feed, feeds_at, outputs_of, plain_signature
from onnxtrt.core.signature import Shape, ShapeRange, Signature, evaluate
from onnxtrt.core.tolerances import is_close
from onnxtrt.errors import InputError
from onnxtrt.fx.tracer import as_python
from onnxtrt.runtime.calling.layout import Tensors

_NEAR = 2000  # how many of the smallest sizes are compared with the traced ones


class SpecialCase(NeedsHost):
    """One of PyTorch's operators, not the model, made the choice, so a trace at one of the probes may be general."""


class Branch(NeedsHost):
    """The model's own Python chose between sides that one graph may be able to hold. `lines` lead there.

    It asked either for a truth value, or for a size as a plain number.
    """

    lines: frozenset[str]
    is_test: bool


@dataclasses.dataclass(frozen=True, eq=False)
class AcceptedSizes:
    signature: Signature
    probes: list[Tensors]
    notes: list[str]


@dataclasses.dataclass(frozen=True, eq=False)
class _SizedRun:
    tensors: Tensors
    run: EagerRun
    sandbox: Sandbox


class GuardChecker:
    """`start` is the user's model before any call."""

    def __init__(
        self, start: Sandbox, subject: Subject, made: Trace, sample: Tensors, ranges: Mapping[str, ShapeRange]
    ) -> None:
        self._start, self._subject, self._made, self._sample, self._ranges = start, subject, made, sample, ranges
        self._domain = Domain(sample, ranges, made.symbols)
        self._guards = list({guard.expression: guard for guard in made.guards}.values())
        self._guards += _baked_sizes(made)
        self._probes: dict[tuple[int, ...], _SizedRun | None] = {}
        self._passed: dict[tuple[_SizedRun, bool], bool] = {}
        self._notes: list[str] = []
        self._regions: dict[Any, list[Sizes]] = {}
        self._seen: list[Sizes] = []
        self._capacity = capacity_of(start, subject.parameters, as_feed(sample))

    def decide(self, traced: Tensors) -> AcceptedSizes:
        """`traced` has the inputs that the trace was made on. Raises NeedsHost for a branch."""
        around = self._domain.sizes(traced)
        self._seen.append(around)
        # Equalities come first, so that the other guards are tried at sizes that the model can accept.
        # So does a number that Python took, since it may be why an operator after it needs one size.
        self._guards.sort(key=lambda it: (not it.equates, not (it.binds or (it.by_user and not it.is_test))))
        for guard in self._guards:  # which grows by the guards of further traces
            self._check_guard(guard, around)
        # Token ids and their mask may need equal sizes with no guard saying so, as when one indexes the other.
        for first, second in (pairs[0] for pairs in self._domain.paired_axes() if pairs):
            uneven = map(self._probe, self._domain.unequal_sizes(first, second, around))
            if not all(probe and self._agrees(probe) for probe in uneven):
                self._domain.equate(first, second)
        probes = list(dict.fromkeys(probe for (probe, _), passed in self._passed.items() if passed))
        signature = self._domain.signature()
        accepted = [p.tensors for p in probes if not signature.problem({k: v.shape for k, v in p.tensors.items()})]
        return AcceptedSizes(signature, accepted, self._notes)

    def inputs_where(self, condition: sympy.Basic) -> Tensors | None:
        """Inputs that meet the condition and that the model accepts, with as few special sizes as can be."""
        points = self._region(condition, ())
        points = sorted(points, key=lambda sizes: (sum(size < 2 for size in sizes.values()), -len(set(sizes.values()))))
        nearest = sorted(points[:_NEAR], key=lambda sizes: sum(abs(sizes[s] - self._seen[0][s]) for s in sizes))
        for sizes in (*nearest[:2], *points[len(points) // 2 :][:1], *points[-1:]):
            if probe := self._probe(sizes):
                self._seen.append(sizes)
                return probe.tensors
        return None

    def only_value(self, condition: sympy.Basic, size: sympy.Basic) -> int | None:
        """The value of a formula, if a search of the ranges finds the same one wherever the condition holds."""
        symbols = tuple(sorted(map(str, size.free_symbols)))
        compute, points = as_python(size, symbols)[0], self._region(condition, symbols)
        values = (compute(*(sizes[symbol] for symbol in symbols)) for sizes in points)
        with contextlib.suppress(ArithmeticError, ValueError):
            first = next(values, None)
            return first if all(value == first for value in values) else None
        return None

    def _region(self, condition: sympy.Basic, also: tuple[str, ...]) -> list[Sizes]:
        if (condition, also) not in self._regions:
            guard = Guard(condition, Place(), by_user=False)
            start = next(filter(guard.holds, self._seen), self._seen[0])
            self._regions[condition, also] = self._domain.where(guard, start, also)
        return self._regions[condition, also]

    def _check_guard(self, guard: Guard, around: Sizes) -> None:
        domain = self._domain
        if guard.equates and guard.is_asserted:  # a decoder has one for each tensor of its cache, too many to try
            if not domain.tie(guard, around):
                domain.require(guard)
            return
        points, complete = domain.violations(guard, self._guards, around)
        if not guard.holds(sample := domain.sizes(self._sample)):
            points = [sample, *points[1:]]
        if not points:
            if not complete:
                self._require(guard, around)
            return
        signature = plain_signature(self._sample, self._ranges)
        points[1:] = [sizes for sizes in points[1:] if self._capacity.fits(signature, domain.shapes(sizes))]
        probes = [self._probe(sizes) for sizes in points]
        if guard.equates and not guard.by_user and all(probes) and all(1 in sizes.values() for sizes in points):
            first, second = guard.symbols
            probes += map(self._probe, domain.unequal_sizes(first, second, around))
        if guard.by_user and not any(probes):  # the model may take few sizes, such as squares, but the user knows two
            ends = (sizes for sizes in self._ends() if not guard.holds(sizes))
            probes += [self._probe(sizes) for sizes in ends if self._capacity.fits(signature, domain.shapes(sizes))]
        working = [probe for probe in probes if probe]
        # An operator that raises at some of the sizes may merely broadcast at the others.
        is_needed = guard.holds(sample) and (not working or (len(working) < len(probes) and not guard.by_user))
        if not is_needed and not guard.binds and all(self._is_harmless(probe, guard.by_user) for probe in working):
            return
        if guard.holds(sample) and domain.tie(guard, around):
            return
        if not is_needed:
            raise self._branch(guard, working)
        self._require(guard := domain.simplified(guard), around)
        if not guard.equates:
            self._notes.append(f"The model only runs where {domain.spell(guard)}. Each call checks this.")

    def _ends(self) -> list[Sizes]:
        axes = self._made.symbols.items()
        return [{symbol: self._ranges[name][end][axis] for (name, axis), symbol in axes} for end in (0, 2)]

    def _require(self, guard: Guard, around: Sizes) -> None:
        try:
            evaluate(guard.condition, around)
        except (SyntaxError, ValueError):
            raise self._branch(guard, []) from None
        self._domain.require(guard)

    def _branch(self, guard: Guard, probes: list[_SizedRun]) -> NeedsHost:
        is_special = probes and not guard.by_user and not self._made.forks
        problem = (SpecialCase if is_special else Branch if guard.by_user else NeedsHost)(
            f"Python code depends on a dynamic size, and tracing holds only where {self._domain.spell(guard)}",
            guard.place,
            "Narrow `shapes` to such sizes, or write that line with tensor operations that suit every size.",
            [probe.tensors for probe in probes],
        )
        if isinstance(problem, Branch):
            problem.is_test = guard.is_test
            problem.lines = frozenset(item.place.text for item in (guard, *guard.under))
        return problem

    def _probe(self, sizes: Sizes) -> _SizedRun | None:
        key = tuple(sizes.values())
        if key not in self._probes:
            self._probes[key] = None
            for tensors in feeds_at(self._sample, self._domain.shapes(sizes)):
                sandbox = self._start.fork()
                if run := sandbox.attempt(self._subject.parameters, tensors):
                    self._probes[key] = _SizedRun(tensors, run, sandbox)
                    break
        return self._probes[key]

    def _is_harmless(self, probe: _SizedRun, retrace: bool) -> bool:
        if (probe, retrace) not in self._passed:
            passed = self._is_harmless(probe, False) and self._traces_alike(probe) if retrace else self._agrees(probe)
            self._passed[probe, retrace] = passed
        return self._passed[probe, retrace]

    def _agrees(self, probe: _SizedRun) -> bool:
        try:
            expected = outputs_of(probe.run, probe.sandbox, self._subject, self._made)
        except InputError:
            return False
        try:
            got = _run_graph(self._made.program, probe.tensors | self._subject.initial_state())
        except Exception:
            return False
        return all(is_close(value, expected[name]) for name, value in zip(self._made.output_names, got, strict=True))

    def _traces_alike(self, probe: _SizedRun) -> bool:
        if self._made.forks:
            return False
        # Sizes of 1 are traced as fixed: code that tests for 1 often passes the answer on to what needs a plain bool.
        try:
            other = trace(self._subject, probe.tensors, with_small_sizes_fixed(self._ranges, probe.tensors))
        except NeedsHost:
            return False
        if other.forks or other.symbols.items() - self._made.symbols.items():
            return False
        sizes = self._domain.sizes(probe.tensors)
        if operators_at(other, sizes) != operators_at(self._made, sizes):
            return False
        self._add_nested(other, sizes)
        return True

    def _add_nested(self, other: Trace, sizes: Sizes) -> None:
        """A second branch may lie under the first, as in `if h == 14 and w == 14`. It shows only where both fail."""
        under = tuple(guard for guard in self._made.guards if guard.by_user and not guard.holds(sizes))
        known = {guard.expression for guard in self._guards} | {sympy.Not(guard.expression) for guard in under}
        for guard in other.guards:
            expression = sympy.Or(*(outer.expression for outer in under), guard.expression)
            if guard.by_user and known.isdisjoint([expression, guard.expression]):
                known.add(expression)
                self._guards.append(dataclasses.replace(guard, expression=expression, under=under))


class _Unchecked(torch.fx.Interpreter):
    """Runs a graph as an engine would, without the assertions that the tracer adds."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return None if "_assert" in str(target) else super().call_function(target, args, kwargs)


def with_small_sizes_fixed(ranges: Mapping[str, ShapeRange], tensors: Tensors) -> dict[str, ShapeRange]:
    def fixed(name: str, ends: Shape) -> Shape:
        return tuple(size if size < 2 else end for size, end in zip(tensors[name].shape, ends, strict=True))

    return {name: (fixed(name, low), fixed(name, opt), fixed(name, high)) for name, (low, opt, high) in ranges.items()}


def _run_graph(program: torch.export.ExportedProgram, tensors: Tensors) -> list[torch.Tensor]:
    held = {**program.state_dict, **program.constants}
    inputs = iter(tensors.values())
    values = [
        next(inputs) if spec.target is None else held[spec.target] for spec in program.graph_signature.input_specs
    ]
    with seeded(0), torch.no_grad():
        return _Unchecked(program.graph_module).run(*values)


def _baked_sizes(made: Trace) -> list[Guard]:
    """Guards can add up to one size without any of them saying so, and the tracer then uses that number."""
    user_inputs = made.program.graph_signature.user_inputs
    nodes = (node for node in made.program.graph.nodes if node.name in user_inputs)
    shapes = {name: node.meta["val"].shape for name, node in zip(made.input_names, nodes, strict=True)}
    sizes = {symbol: sympy.sympify(shapes[name][axis]) for (name, axis), symbol in made.symbols.items()}
    stated = {guard.symbols[0] for guard in made.guards if guard.binds and len(guard.symbols) == 1}
    return [
        Guard(sympy.Eq(sympy.Symbol(symbol, integer=True), size), Place(), by_user=False)
        for symbol, size in sizes.items()
        if size.is_Integer and symbol not in stated
    ]
