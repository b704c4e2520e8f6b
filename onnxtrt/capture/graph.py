"""A module and its calls -> one graph, with its signature, state and trials."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

import torch

from onnxtrt.capture.eager import slots
from onnxtrt.capture.eager.outside import generator_states
from onnxtrt.capture.eager.sandbox import Run, Sandbox
from onnxtrt.capture.shapes.branches import Judge, SpecialCase, Verdict, with_small_sizes_fixed
from onnxtrt.capture.source import NeedsHost, place_of_forward
from onnxtrt.capture.state.carrying import check_outside, with_state
from onnxtrt.capture.tracing.aliases import may_recognise_inputs, must_differ
from onnxtrt.capture.tracing.trace import Subject, Trace, trace
from onnxtrt.capture.trials import Rehearsal, failure, feeds_at
from onnxtrt.core.program import Call, State, Trial
from onnxtrt.core.signature import ShapeRange, Signature, TensorSpec
from onnxtrt.core.tensors import dtype_name
from onnxtrt.errors import InputError
from onnxtrt.runtime.calling.layout import Tensors
from onnxtrt.runtime.calling.python import Parameters, PythonConvention
from onnxtrt.samples.choosing import MakeTrial

_MOVES = 3  # enough to leave a special case along each axis of a volume
_CALLS_IN_A_ROW = 4  # the fewest on which a model with state is checked
_RANDOM = "The model draws random numbers, so the outputs that depend on them are not compared with PyTorch's."


@dataclasses.dataclass(frozen=True, eq=False)
class Captured:
    """A `Part` before export. `program` takes and returns flat tensors on the CPU, and changes none of them."""

    name: str
    program: torch.export.ExportedProgram
    input_names: list[str]
    output_names: list[str]
    calls: Mapping[str, Call]
    signature: Signature
    convention: PythonConvention
    trials: Sequence[Trial]
    state: Sequence[State]
    notes: Sequence[str]
    attempt: MakeTrial


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """A module before any call, with the calls that it is known to get, the sample first.

    The first `given` calls come from the user's own data.
    """

    name: str
    start: Sandbox
    parameters: Parameters
    calls: Sequence[Tensors]
    given: int
    ranges: Mapping[str, ShapeRange]


def capture_graph(job: Job) -> Captured:
    """Raises NeedsHost if the module cannot be one graph."""
    sample, warm = job.calls[0], job.start.fork()
    generators = generator_states(job.start.model)
    try:
        first = warm.run(job.parameters, sample)
    except Exception as error:
        raise failure(error, "the sample") from error
    if generator_states(job.start.model) != generators:
        raise InputError(
            "the model takes values from a Python generator, which cannot be copied or wound back, and the call on the "
            "sample has advanced it. Keep the position in a number, or use an iterator such as `itertools.cycle`."
        )
    is_random = _is_random(job, first)
    if job.name and (first.reshaped or first.moved or first.outside):
        # The Python around a part must be able to read what the part leaves behind, such as a hook's result.
        raise NeedsHost("the submodule keeps something of its calls", place_of_forward(warm.model), "")
    if may_recognise_inputs(first, warm):
        reason = "the model keeps an input, and tests whether tensors are the same object"
        raise NeedsHost(reason, place_of_forward(warm.model), "Keep a clone of the input, and compare the values.")
    distinct = must_differ(job.start, job.parameters, sample, job.ranges, first)
    parameters = dataclasses.replace(job.parameters, distinct=distinct)
    subject = Subject(job.start, parameters, first.written, first.is_foreign, first.raised)
    if first.outside:
        check_outside(subject, sample, warm)
    if has_memory := bool(first.reshaped or first.moved):
        subject = with_state(subject, sample, first, warm, job.ranges)
    made, verdict = _trace_honestly(job, subject)
    if not made.output_names:
        raise NeedsHost("the result holds no tensor", place_of_forward(warm.model), "Return the tensors.")
    rehearsal = Rehearsal(job.start, subject, made, has_memory, is_random)
    rehearsal.open(sample, first, warm, job.given > 0)
    for number, tensors in enumerate(job.calls[1:], 1):
        rehearsal.add(f"call {number + 1}" if job.name else f"inputs[{number - 1}]", tensors, number < job.given)
    rehearsal.vary(verdict.signature, sample, verdict.probes)
    for number in range(len(rehearsal.trials), _CALLS_IN_A_ROW) if subject.state else ():
        rehearsal.repeat(f"sample again, as call {number + 1}", sample)
    initial = subject.initial_state()
    carried = [TensorSpec.fixed(name, dtype_name(value.dtype), value.shape) for name, value in initial.items()]
    return Captured(
        job.name,
        made.program,
        made.input_names,
        made.output_names,
        made.calls,
        Signature((*verdict.signature.inputs, *carried), verdict.signature.conditions),
        made.convention,
        list(rehearsal.trials),
        [State(name, made.next_state[name], value) for name, value in initial.items()],
        [*verdict.notes, *rehearsal.notes, *([_RANDOM] if is_random else []), *_lost_effects(job, first)],
        rehearsal.attempt,
    )


def _lost_effects(job: Job, first: Run) -> list[str]:
    """Notes on the Python that ran in each call of the model, and that no engine runs."""
    modules = job.start.model.named_modules(prefix=job.name)
    hooked = [f"'{name}'" if name else "the model" for name, item in modules if slots.hooks_of([item])]
    changed = [f"`{label}`" for label in dict.fromkeys(change.label for change in first.outside)]
    notes = []
    if hooked:
        notes.append(
            f"The forward hooks on {_listed(hooked)} no longer run. What they do to the result is in the engine; "
            "whatever else they do, such as logging or keeping a tensor, does not happen."
        )
    if changed:
        notes.append(f"Calls no longer update {_listed(changed)}, outside the model. The result does not depend on it.")
    return notes


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _is_random(job: Job, first: Run) -> bool:
    is_random = job.start.is_random(job.parameters, job.calls[0], first)
    if is_random and "python" in first.drew:
        reason = "the model draws random numbers from Python or NumPy, which a graph would repeat"
        raise NeedsHost(reason, place_of_forward(job.start.model, "random"), "Draw them with torch.")
    return is_random


def _trace_honestly(job: Job, subject: Subject) -> tuple[Trace, Verdict]:
    sample, general = job.calls[0], _general(job)
    moves = 0
    while True:
        made, traced, ranges = _first_trace(job, subject, general)
        try:
            verdict = Judge(job.start, subject, made, sample, ranges).decide(traced)
        except NeedsHost as problem:
            if isinstance(problem, SpecialCase) and moves < _MOVES:
                general, moves = problem.probes[-1], moves + 1
            elif not subject.substitutes.learn(problem):
                raise
        else:
            narrowed = [name for name in ranges if ranges[name] != job.ranges[name]]
            verdict.notes.extend(f"'{name}' keeps its sizes of 1, where the model fails on 2." for name in narrowed)
            return made, verdict


def _first_trace(job: Job, subject: Subject, general: Tensors) -> tuple[Trace, Tensors, Mapping[str, ShapeRange]]:
    """The trace, and the inputs and ranges that it was made for."""
    sample = job.calls[0]
    try:
        return trace(subject, general, job.ranges), general, job.ranges
    except NeedsHost:
        if general is sample or job.start.fork().attempt(job.parameters, general):
            raise
    with contextlib.suppress(NeedsHost):
        return trace(subject, sample, job.ranges), sample, job.ranges
    ranges = with_small_sizes_fixed(job.ranges, sample)
    return trace(subject, sample, ranges), sample, ranges


def _general(job: Job) -> Tensors:
    """The sample with no dynamic size below 2: a size of 1 broadcasts, and hides which dimensions must be equal."""
    sample = job.calls[0]
    shapes = {
        name: tuple(min(max(size, 2), high) for size, high in zip(tensor.shape, job.ranges[name][2], strict=True))
        for name, tensor in sample.items()
    }
    if all(tensor.shape == shapes[name] for name, tensor in sample.items()):
        return sample
    return next(feeds_at(sample, shapes), sample)
