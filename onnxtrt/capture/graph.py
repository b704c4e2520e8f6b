"""A module and its calls -> one graph, with its signature, state and trials."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence

from onnxtrt.capture.eager import slots
from onnxtrt.capture.eager.outside import generator_states
from onnxtrt.capture.eager.sandbox import EagerRun, Sandbox
from onnxtrt.capture.shapes.branches import AcceptedSizes, Branch, GuardChecker, SpecialCase, with_small_sizes_fixed
from onnxtrt.capture.source import NeedsHost, place_of_forward
from onnxtrt.capture.state.carrying import check_outside, with_state
from onnxtrt.capture.tracing.aliases import may_recognise_inputs, must_differ
from onnxtrt.capture.tracing.trace import Subject, Trace, trace
from onnxtrt.capture.trials import TrialMaker, failure, feeds_at
from onnxtrt.core.names import listed
from onnxtrt.core.program import State, Trial
from onnxtrt.core.signature import ShapeRange, Signature, TensorSpec
from onnxtrt.core.tensors import dtype_name
from onnxtrt.errors import InputError
from onnxtrt.runtime.calling.layout import Tensors
from onnxtrt.runtime.calling.python import Parameters
from onnxtrt.samples.choosing import MakeTrial

_MAX_RETRACES = 3  # enough to leave a special case along each axis of a volume
_CALLS_IN_A_ROW = 4  # the fewest on which a model with state is checked
_RANDOM = "The model uses random numbers, so the outputs that depend on them are not compared with PyTorch's."


@dataclasses.dataclass(frozen=True, eq=False)
class Captured(Trace):
    """A trace with what a `Part` needs besides its network. `attempt` makes trials; `first` is the sample's run."""

    name: str
    signature: Signature
    trials: Sequence[Trial]
    state: Sequence[State]
    notes: Sequence[str]
    attempt: MakeTrial
    first: EagerRun
    leave_gpu: Callable[[], None]  # frees the copy that makes the trials


@dataclasses.dataclass(frozen=True, eq=False)
class CaptureRequest:
    """A module before any call, with the calls that it is known to get, the sample first.

    The first `given` calls come from the user's own data.
    """

    name: str
    start: Sandbox
    parameters: Parameters
    calls: Sequence[Tensors]
    given: int
    ranges: Mapping[str, ShapeRange]


def capture_graph(request: CaptureRequest) -> Captured:
    """Raises NeedsHost if the module cannot be one graph."""
    sample, warm = request.calls[0], request.start.fork()
    generators = generator_states(request.start.model)
    if not generators:  # a call that the GPU gives up is made again, and these cannot be wound back
        warm.use_gpu(sample)
    try:
        first = warm.run(request.parameters, sample)
    except Exception as error:
        raise failure(error, "the sample") from error
    if generator_states(request.start.model) != generators:
        raise InputError(
            "the model takes values from a Python generator, which cannot be copied or wound back, and the call on the "
            "sample has advanced it. Keep the position in a number, or use an iterator such as `itertools.cycle`."
        )
    is_random = _is_random(request, first)
    if request.name and (first.has_memory or first.outside):
        # The Python around a part must be able to read what the part leaves behind, such as a hook's result.
        raise NeedsHost("the submodule keeps something of its calls", place_of_forward(warm.model), "")
    if may_recognise_inputs(first, warm):
        reason = "the model keeps an input, and tests whether tensors are the same object"
        raise NeedsHost(reason, place_of_forward(warm.model), "Keep a clone of the input, and compare the values.")
    distinct = must_differ(request.start, request.parameters, sample, request.ranges, first)
    parameters = dataclasses.replace(request.parameters, distinct=distinct)
    subject = Subject(request.start, parameters, first)
    if first.outside:
        check_outside(subject, sample, warm)
    if first.has_memory:
        subject = with_state(subject, sample, warm, request.ranges)
    made, accepted = _checked_trace(request, subject)
    if not made.output_names:
        raise NeedsHost("the result holds no tensor", place_of_forward(warm.model), "Return the tensors.")
    maker = TrialMaker(request.start, subject, made, is_random)
    maker.keep("sample", sample, first, warm, given=request.given > 0)
    for number, tensors in enumerate(request.calls[1:], 1):
        maker.add(f"call {number + 1}" if request.name else f"inputs[{number - 1}]", tensors, number < request.given)
    maker.vary(accepted.signature, sample, accepted.probes, made.probes)
    for number in range(len(maker.trials), _CALLS_IN_A_ROW) if subject.state else ():
        maker.offer(f"sample again, as call {number + 1}", sample)
    initial = subject.initial_state()
    carried = [TensorSpec.fixed(name, dtype_name(value.dtype), value.shape) for name, value in initial.items()]
    notes = [*accepted.notes, *maker.chooser.notes, *([_RANDOM] if is_random else []), *_lost_effects(request, first)]
    notes += _kept_checks(made)
    return Captured(
        **vars(made),
        name=request.name,
        signature=Signature((*accepted.signature.inputs, *carried), accepted.signature.conditions),
        trials=list(maker.trials),
        state=[State(name, made.next_state[name], value) for name, value in initial.items()],
        notes=notes,
        attempt=maker.attempt,
        first=first,
        leave_gpu=warm.leave_gpu,
    )


def _kept_checks(made: Trace) -> list[str]:
    places = [f"`{os.path.basename(place.partition(': ')[0])}`" for place in made.checks]
    note = (
        f"The model's own checks at {listed(list(dict.fromkeys(places)), 3)} are in the graph. A call that fails one "
        "raises InputError if its inputs are on the CPU, and otherwise gets results that are all NaN."
    )
    return [note] if places else []


def _lost_effects(request: CaptureRequest, first: EagerRun) -> list[str]:
    """Notes on the Python that ran in each call of the model, and that no engine runs."""
    modules = request.start.model.named_modules(prefix=request.name)
    hooked = [f"'{name}'" if name else "the model" for name, item in modules if slots.hooks_of([item])]
    changed = [f"`{label}`" for label in dict.fromkeys(change.label for change in first.outside)]
    notes = []
    if hooked:
        notes.append(
            f"The forward hooks on {listed(hooked, 3)} no longer run. What they do to the result is in the engine; "
            "whatever else they do, such as logging or keeping a tensor, does not happen."
        )
    if changed:
        notes.append(
            f"Calls no longer update {listed(changed, 3)}, outside the model. The result does not depend on it."
        )
    return notes


def _is_random(request: CaptureRequest, first: EagerRun) -> bool:
    """Whether the call on the sample depends on the random numbers that it used."""
    reruns = (request.start.fork().run(request.parameters, request.calls[0], seed) for seed in (1, 2, 3))
    is_random = bool(first.generators_used) and not all(run.agrees_with(first) for run in reruns)
    if is_random and "python" in first.generators_used:
        reason = "the model takes random numbers from Python or NumPy, which a graph would repeat"
        raise NeedsHost(reason, place_of_forward(request.start.model, "random"), "Generate them with torch.")
    return is_random


def _checked_trace(request: CaptureRequest, subject: Subject) -> tuple[Trace, AcceptedSizes]:
    sample, general = request.calls[0], _general(request)
    retraces, forks = 0, subject.size_forks
    branch: NeedsHost | None = None  # the first one that was to stay in the graph
    while True:
        try:
            made, traced, ranges = _first_trace(request, subject, general)
        except NeedsHost as problem:
            if branch is None:
                raise
            raise branch from problem
        checker = GuardChecker(request.start, subject, made, sample, ranges)
        try:
            accepted = checker.decide(traced)
        except NeedsHost as problem:
            if isinstance(problem, SpecialCase) and retraces < _MAX_RETRACES:
                general, retraces = problem.probes[-1], retraces + 1
            elif isinstance(problem, Branch) and not problem.lines <= forks.lines:
                if problem.is_test or not subject.substitutes.learn(problem):
                    forks.lines |= problem.lines
                    forks.search, branch = checker, branch or problem
            elif not subject.substitutes.learn(problem):
                if branch is None:
                    raise
                raise branch from problem
        else:
            narrowed = [name for name in ranges if ranges[name] != request.ranges[name]]
            accepted.notes.extend(f"'{name}' keeps its sizes of 1, where the model fails on 2." for name in narrowed)
            return made, accepted


def _first_trace(
    request: CaptureRequest, subject: Subject, general: Tensors
) -> tuple[Trace, Tensors, Mapping[str, ShapeRange]]:
    """The trace, and the inputs and ranges that it was made for."""
    sample = request.calls[0]
    try:
        return trace(subject, general, request.ranges), general, request.ranges
    except NeedsHost:
        if general is sample or request.start.fork().attempt(request.parameters, general):
            raise
    with contextlib.suppress(NeedsHost):
        return trace(subject, sample, request.ranges), sample, request.ranges
    ranges = with_small_sizes_fixed(request.ranges, sample)
    return trace(subject, sample, ranges), sample, ranges


def _general(request: CaptureRequest) -> Tensors:
    """The sample with no dynamic size below 2: a size of 1 broadcasts, and hides which dimensions must be equal."""
    sample = request.calls[0]
    shapes = {
        name: tuple(min(max(size, 2), high) for size, high in zip(tensor.shape, request.ranges[name][2], strict=True))
        for name, tensor in sample.items()
    }
    if all(tensor.shape == shapes[name] for name, tensor in sample.items()):
        return sample
    return next(feeds_at(sample, shapes), sample)
