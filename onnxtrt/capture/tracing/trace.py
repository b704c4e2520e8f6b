"""One `torch.export` of a model as a pure function of flat tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from onnxtrt.capture.arguments import private
from onnxtrt.capture.branching import paths
from onnxtrt.capture.branching.forks import Question, Questions, with_checks
from onnxtrt.capture.branching.masked_loops import MaskedLoops
from onnxtrt.capture.branching.raising import is_raised_under
from onnxtrt.capture.branching.terms import CannotMerge
from onnxtrt.capture.eager import slots
from onnxtrt.capture.eager.modes import Explicit, OnCpu
from onnxtrt.capture.eager.outside import around
from onnxtrt.capture.eager.sandbox import EagerRun, Sandbox, python_random_state, seeded
from onnxtrt.capture.eager.slots import Path
from onnxtrt.capture.eager.visits import Visit
from onnxtrt.capture.formats.quantised import QuantisedAsFloats, hide_packed_weights
from onnxtrt.capture.shapes.guards import Guard, note_guard
from onnxtrt.capture.source import (
    NeedsHost,
    first_line,
    place_of_error,
    place_of_forward,
    place_of_node,
    restore_origins,
)
from onnxtrt.capture.tracing.constants import ReadsConstants
from onnxtrt.capture.tracing.escapes import Escapes
from onnxtrt.capture.tracing.opaque import intercept_opaque_calls
from onnxtrt.capture.tracing.substitutes import Substitutes
from onnxtrt.core.program import Call
from onnxtrt.core.quiet import VERBOSE_VARIABLE
from onnxtrt.core.signature import ShapeRange
from onnxtrt.fx.fakes import SYMBOLIC, is_fake
from onnxtrt.fx.indexing import IndexesByValues
from onnxtrt.fx.patches import patch_global
from onnxtrt.fx.tracer import only_this_thread_traced, sizes_may_be_one, unchecked_distributions, watching_guards
from onnxtrt.runtime.calling.layout import Describer, Tensors, as_real
from onnxtrt.runtime.calling.python import Parameters, PythonConvention

_ROOT = "model"
_MIN_RANGE = 4
_ON_VALUES = "Python code depends on the values in a tensor"
_USE_WHERE = "Write the choice with torch.where or torch.cond, or move the work under it into submodules."


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """What to trace. `state` names the tensors that are carried between calls, and gives their paths in the model.

    `scratch` has the tensors that a call changes but that can start each call from their present values.
    `first` is the call on the sample in eager PyTorch.
    """

    sandbox: Sandbox
    parameters: Parameters
    first: EagerRun
    state: Mapping[str, Path] = dataclasses.field(default_factory=dict)
    scratch: Sequence[Path] = ()
    substitutes: Substitutes = dataclasses.field(default_factory=Substitutes)
    may_resize_state: bool = False
    size_forks: paths.SizeForks = dataclasses.field(default_factory=paths.SizeForks)

    def state_in(self, sandbox: Sandbox) -> Tensors:
        return private({name: as_real(slots.read(sandbox.model, path)) for name, path in self.state.items()})

    def initial_state(self) -> Tensors:
        return self.state_in(self.sandbox)


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """`program` takes and returns flat tensors on the CPU, and changes none of them.

    `symbols` gives the symbol of each dynamic (input, axis), and `next_state` the output of each state input.
    `checks` and `forks` have the places of the model's checks and branches that are in the program, and `probes` has
    inputs for each side of a branch on sizes. `reads_weights` says that Python took the value of a weight.
    """

    program: torch.export.ExportedProgram
    input_names: list[str]
    output_names: list[str]
    calls: Mapping[str, Call]
    convention: PythonConvention
    next_state: Mapping[str, str]
    symbols: Mapping[tuple[str, int], str]
    guards: Sequence[Guard]
    checks: Sequence[str]
    forks: Sequence[str]
    probes: Sequence[Tensors]
    reads_weights: bool


def trace(subject: Subject, tensors: Tensors, ranges: Mapping[str, ShapeRange]) -> Trace:
    """Trace at the shapes of `tensors`, with the axes that `ranges` leaves open as symbols. Raises NeedsHost."""
    traces: list[Trace] = []

    def follow(plan: Sequence[bool], inputs: Tensors) -> paths.Path:
        while True:
            questions = Questions(plan, subject.size_forks.lines)
            try:
                made = _trace(subject, inputs, ranges, questions)
            except NeedsHost as problem:
                cause, frame = problem.__cause__, questions.last_fork
                if subject.substitutes.learn(problem):
                    continue
                if cause is None or frame is None or not is_raised_under(cause, frame):
                    raise
                return paths.Path(questions.forks)
            traces.append(made)
            convention = made.convention
            layout = convention.result, convention.written, convention.replaced
            interface = made.output_names, made.next_state, made.symbols, layout
            return paths.Path(questions.forks, questions.checks, made.program, made.guards, interface)

    first = follow((), tensors)
    if not first.forks:
        return traces[0]
    explorer = paths.Explorer(follow, subject.size_forks.search)
    try:
        if (merged := explorer.explore(first, tensors)) is None:
            raise CannotMerge("both sides raise an error")
        made = _trace(subject, tensors, ranges, Questions(), (merged, traces[0]))
    except (CannotMerge, NeedsHost) as error:
        why = error.__cause__ if isinstance(error.__cause__, CannotMerge) else error
        raise _unmerged(first.forks[0], why) from error
    # The merged program also runs operators at sizes that the model never gives them.
    guards = [dataclasses.replace(guard, by_user=False, is_asserted=False) for guard in made.guards]
    return dataclasses.replace(
        made,
        guards=[*guards, *explorer.guards()],
        reads_weights=any(each.reads_weights for each in traces),
        checks=[check.place.text for check in merged.checks.values()],
        forks=[fork.place.text for path in explorer.paths for fork in path.forks],
        probes=explorer.probes,
    )


def _unmerged(fork: Question, error: BaseException) -> NeedsHost:
    if isinstance(error, NeedsHost) and error.reason == _ON_VALUES:
        return NeedsHost(_ON_VALUES, error.place, _USE_WHERE)
    why = f"on one side {error}" if isinstance(error, NeedsHost) else error
    what = "Python code depends on a dynamic size" if fork.is_on_sizes else _ON_VALUES
    return NeedsHost(f"{what} ({why})", fork.place, _USE_WHERE)


def _trace(
    subject: Subject,
    tensors: Tensors,
    ranges: Mapping[str, ShapeRange],
    questions: Questions,
    replay: tuple[paths.Merged, Trace] | None = None,
) -> Trace:
    """One way through the model; or with `replay`, the merged ways, which have the interface of the given trace."""
    model = subject.sandbox.fork().model
    hide_packed_weights(model)
    inputs = tensors | subject.initial_state()
    limits = {
        (name, axis): (low, high)
        for name, (lows, _, highs) in ranges.items()
        for axis, (low, high) in enumerate(zip(lows, highs, strict=True))
        if low != high
    }
    dynamic = tuple({axis: torch.export.Dim.AUTO for key, axis in limits if key == name} for name in inputs)
    visit = Visit(model, subject.sandbox.outside)
    function = _Function(subject, model, list(inputs), limits, questions, replay)
    try:
        with (
            _without_stderr(),
            seeded(0),
            torch.no_grad(),
            sizes_may_be_one(),
            intercept_opaque_calls() as calls,
        ):
            if subject.first.is_foreign:  # shows the interceptor real arguments for the calls that it cannot trace
                subject.sandbox.fork().attempt(subject.parameters, tensors)
            with visit, subject.substitutes.applied(model), unchecked_distributions():
                program = torch.export.export(
                    _Module(model, function),
                    tuple(private(inputs).values()),
                    dynamic_shapes=(dynamic,) if limits else None,
                    strict=False,
                )
    except NeedsHost:
        raise
    except Exception as error:
        raise _explain(error, model) from error
    if questions.forks and (visit.changes or function.has_effects):
        raise _unmerged(questions.forks[0], CannotMerge("the call also changes something that a graph cannot carry"))
    restore_origins(program, _ROOT)
    _check_dense(program)
    return Trace(
        program,
        list(inputs),
        function.output_names,
        calls,
        function.convention,
        function.next_state,
        function.symbols,
        list(function.guards),
        [check.place.text for check in questions.checks],
        (),
        (),
        function.reads_weights,
    )


def _without_stderr() -> contextlib.AbstractContextManager[Any]:
    """The tracer prints the graph so far when it meets a branch."""
    return patch_global(vars(sys), "stderr", sys.stderr if os.environ.get(VERBOSE_VARIABLE) else io.StringIO())


class _Module(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, function: _Function) -> None:
        super().__init__()
        self.add_module(_ROOT, model)
        self.function = function

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.function(getattr(self, _ROOT), tensors)


class _Function:
    """The model as a pure function. Calling it, under the tracer, fills in what the trace finds out."""

    convention: PythonConvention
    output_names: list[str]
    next_state: dict[str, str]
    has_effects = reads_weights = False

    def __init__(
        self,
        subject: Subject,
        model: torch.nn.Module,
        names: list[str],
        limits: Mapping[tuple[str, int], tuple[int, int]],
        questions: Questions,
        replay: tuple[paths.Merged, Trace] | None,
    ) -> None:
        self.questions, self.replay = questions, replay
        self.subject, self.model, self.names, self.limits = subject, model, names, limits
        self.symbols: dict[tuple[str, int], str] = {}
        self.guards: list[Guard] = []
        self.weights = slots.tensors(slots.walk(model))
        self.blank = {path for path in subject.scratch if not slots.read(model, path).any()}

    def __call__(self, root: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        subject = self.subject
        given = dict(zip(self.names, tensors, strict=True))
        watching = self._declare_sizes(given)
        if self.replay is not None:
            merged, like = self.replay
            self.convention, self.output_names, self.next_state = (
                like.convention,
                like.output_names,
                {**like.next_state},
            )
            sizes = {symbol: given[name].shape[axis] for (name, axis), symbol in like.symbols.items()}
            with watching, only_this_thread_traced():
                return tuple(_distinct(merged.replay(_ROOT, root, tensors, sizes), tensors))
        inputs = given | {name: given[name].clone() for name in (*subject.first.written, *subject.state)}
        saved = {path: slots.read(self.model, path) for path in (*subject.scratch, *subject.state.values())}
        try:
            for path in subject.scratch:
                old = saved[path]
                fresh = torch.zeros(old.shape, dtype=old.dtype) if path in self.blank else old.clone()
                slots.write(self.model, path, fresh)
            for name, path in subject.state.items():
                is_complex = saved[path].is_complex()
                slots.write(self.model, path, torch.view_as_complex(inputs[name]) if is_complex else inputs[name])
            with watching, only_this_thread_traced():
                outputs = self._call(root, inputs)
                self._check_memory(given, outputs)
        finally:
            for path, value in saved.items():
                slots.write(self.model, path, value)
        self.output_names = list(outputs)
        results, forks, checks = _distinct(outputs.values(), tensors), self.questions.forks, self.questions.checks
        if forks:
            return *results, *(question.test for question in (*forks, *checks))
        return tuple(with_checks(results, [(check.test, check) for check in checks]))

    def _declare_sizes(self, given: Tensors) -> contextlib.AbstractContextManager[None]:
        """Tells the tracer the ranges. Guards that are made inside the returned context go to `guards`."""
        sizes: dict[tuple[str, int], Any] = {(name, axis): given[name].shape[axis] for name, axis in self.limits}
        self.symbols = {key: str(size.node.expr) for key, size in sizes.items()}
        for key, (low, high) in self.limits.items():
            torch._check(sizes[key] >= low)
            # In too narrow a range, a guard such as `size != 1` leaves one size, which the tracer then bakes in.
            torch._check(sizes[key] <= max(high, low + _MIN_RANGE))
        listener = functools.partial(note_guard, self.guards)
        return watching_guards(next(iter(sizes.values())), listener) if sizes else contextlib.nullcontext()

    def _check_memory(self, given: Tensors, outputs: Tensors) -> None:
        """What the call leaves on the model must be something that the graph can carry."""
        reach, observations = around(self.model)
        for key, holder in reach.holders.items():
            if key not in observations and any(map(_is_from_data, holder.read().values())):
                reason = "the model keeps a number from its input in a closure, a global or a class attribute"
                raise NeedsHost(reason, place_of_forward(self.model), "Keep it in a buffer of the model.")
        changed = [slots.label(path) for path, value in slots.walk(self.model).items() if _is_from_data(value)]
        if not self.subject.may_resize_state:
            changed += [name for name, new in self.next_state.items() if outputs[new].shape != given[name].shape]
        if changed:
            reason = f"self.{changed[0].removeprefix('state.')} changes its value or size from call to call"
            raise NeedsHost(reason, place_of_forward(self.model), "Keep it in a tensor of fixed shape.")

    def _call(self, root: torch.nn.Module, inputs: Tensors) -> Tensors:
        parameters, first = self.subject.parameters, self.subject.first
        arguments = parameters.build(inputs)
        before = {name: _identity(value) for name, value in arguments.items()}
        args, kwargs = parameters.split(arguments)
        found_before, random_before = slots.walk(self.model), python_random_state()
        held, hooks = slots.tensors(found_before), slots.hooks_of(found_before.values())
        changing = {*self.subject.scratch, *self.subject.state.values()}
        weights = ((held[path], real) for path, real in self.weights.items() if path in held and path not in changing)
        reached = (value for value in around(self.model)[0].seen.values() if isinstance(value, dict))
        escapes, caches = Escapes(self.model), [value for value in reached if not value]
        questions = self.questions.listening(caller := sys._getframe())
        loops, reads = MaskedLoops(self.model, self.questions), ReadsConstants(weights)
        quantised, indexes = QuantisedAsFloats(inputs.values()), IndexesByValues()
        with escapes.watching(caller), escapes, OnCpu(), Explicit(), questions, loops, reads, quantised, indexes:
            result = root(*args, **kwargs)
        self.reads_weights = reads.has_read
        if self.questions.forks:  # the sample's run shows the effects of one side only
            found_after = slots.walk(self.model)
            self.has_effects = (
                python_random_state() != random_before
                or hooks != slots.hooks_of(found_after.values())
                or not changing.issuperset(_changed(found_before, found_after))
            )
        for error in escapes.swallowed():
            if isinstance(error, GuardOnDataDependentSymNode) or place_of_error(error).text not in first.raised:
                raise _explain(error, self.model) from error
        escapes.check([key for cache in caches for key in cache if isinstance(key, str)])
        found = Describer(self.names, merge=True)
        layout = found.describe(result, "")
        replaced = {
            name: found.describe(value, f"{name}.new")
            for name, value in arguments.items()
            if _identity(value) != before[name]
        }
        written = {name: found.add(inputs[name], f"{name}.new") for name in self.names if name in first.written}
        self.next_state = {
            name: found.add(slots.read(self.model, path), f"{name}.next") for name, path in self.subject.state.items()
        }
        loops.check(list(found.tensors.values()))
        self.convention = PythonConvention(parameters, layout, written, replaced)
        return found.tensors


def _changed(before: Mapping[Path, Any], after: Mapping[Path, Any]) -> list[Path]:
    """The tensors that have been replaced, and the other values that differ."""

    def summary(values: Mapping[Path, Any]) -> dict[Path, Any]:
        plain = {path: value for path, value in values.items() if not isinstance(value, (torch.Tensor, *SYMBOLIC))}
        return {path: id(value) for path, value in values.items()} | slots.outline(plain)

    return slots.differences(summary(before), summary(after))


def _is_from_data(value: Any) -> bool:
    return isinstance(value, SYMBOLIC) and bool(free_unbacked_symbols(value))


def _identity(value: Any) -> Any:
    """A snapshot that compares unequal once a container in `value` holds other objects."""
    found = Describer()
    layout = found.describe(value, "")
    # The ids decide before any tensors are compared. The objects are held so that their ids are not reused.
    return layout, [(id(leaf), leaf) for leaf in found.values]


def _distinct(outputs: Collection[torch.Tensor], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A graph's output cannot be one of its inputs or weights."""

    def is_computed(tensor: torch.Tensor) -> bool:
        return is_fake(tensor) and not isinstance(tensor, torch.nn.Parameter) and all(tensor is not x for x in inputs)

    return [tensor if is_computed(tensor) else tensor.clone() for tensor in outputs]


def _explain(error: BaseException, model: torch.nn.Module) -> NeedsHost:
    place = place_of_error(error)
    place = place if place.text else place_of_forward(model)
    if isinstance(error, GuardOnDataDependentSymNode):
        return NeedsHost(_ON_VALUES, place, _USE_WHERE)
    way_out = "Move that code into a torch.autograd.Function, which runs in PyTorch, or the rest into submodules."
    return NeedsHost(f"the code cannot be traced ({first_line(error)})", place, way_out)


def _check_dense(program: torch.export.ExportedProgram) -> None:
    for node in program.graph.nodes:
        values = (item.meta.get("val") for item in node.all_input_nodes)
        if any(torch.is_tensor(value) and value.layout is not torch.strided for value in values):
            way_out = "Use a dense tensor, or `index_add` over the entries."
            raise NeedsHost("an engine cannot hold a sparse tensor", place_of_node(node), way_out)
