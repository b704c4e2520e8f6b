"""Finding what a model carries from one call to the next, and how a graph can carry it.

1. A tensor that each call replaces or writes is an input and an output of the graph.
2. It is not state if no call reads what an earlier call left in it. Examples are a scratch tensor, and a
   result that is kept for inspection.
3. What the first call sets up, such as a cached table, is computed in the graph. A state that it sets up starts as
   zeros, if that gives the first call's result.
4. Python values and shapes that keep changing cannot be in a graph.
5. Neither can what a call leaves for later ones in a closure, a global or a class attribute.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import torch

from onnxtrt.capture.eager import slots
from onnxtrt.capture.eager.copies import storage_id
from onnxtrt.capture.eager.sandbox import EagerRun, Sandbox
from onnxtrt.capture.eager.slots import Path
from onnxtrt.capture.source import NeedsHost, place_of_forward
from onnxtrt.capture.state.liveness import live_state
from onnxtrt.capture.tracing.trace import Subject, trace
from onnxtrt.capture.trials import feeds_at
from onnxtrt.core.signature import ShapeRange
from onnxtrt.core.tolerances import is_close
from onnxtrt.runtime.calling.layout import Tensors


def with_state(subject: Subject, sample: Tensors, warm: Sandbox, ranges: Mapping[str, ShapeRange]) -> Subject:
    """The subject with its state made explicit. `warm` is the model after the call on the sample."""
    start, first = subject.sandbox, subject.first
    second, later = _second_call(subject, sample, warm)
    if later.reshaped:
        raise _refusal(warm, later.reshaped[0], "changes its value or size from call to call")
    in_place = {*later.in_place, *(() if first.reshaped else first.in_place)}
    carried = list(dict.fromkeys([*(first.tainted if first.reshaped else first.moved), *later.moved]))
    steady = warm if first.reshaped else start
    _check_aliases(steady, in_place)
    live = _live(dataclasses.replace(subject, sandbox=steady), carried, sample, ranges)
    scratch = [path for path in carried if path in in_place and path not in live.values()]
    if not first.reshaped:
        if not live and any(low != high for low, _, high in ranges.values()):
            return _without_scratch(subject, scratch, [sample, second]) or dataclasses.replace(subject, scratch=scratch)
        return dataclasses.replace(subject, state=live, scratch=scratch)
    if live:
        prepared = dataclasses.replace(
            subject, sandbox=_with_initial_state(start, warm, live.values()), state=live, scratch=scratch
        )
        if all(_behave_alike(prepared, start, tensors) for tensors in (sample, second)):
            return prepared
    elif (alone := start.fork().attempt(subject.parameters, second)) and alone.agrees_with(later):
        return dataclasses.replace(subject, scratch=first.in_place)
    raise _refusal(warm, next(iter(live.values()), first.reshaped[0]), "makes the first call differ from later ones")


def check_outside(subject: Subject, sample: Tensors, warm: Sandbox) -> None:
    """Raises NeedsHost unless what calls change outside the model is a cache, or is written and never read."""
    second, later = _second_call(subject, sample, warm)
    carried = [item for item in later.outside if (item.is_python and not item.is_observation) or item in later.recalled]
    cold = warm.fork()
    cold.outside = subject.sandbox.outside
    if carried or not ((alone := cold.attempt(subject.parameters, second)) and alone.agrees_with(later)):
        what = f"`{carried[0].label}`" if carried else "a closure, a global or a class attribute"
        raise NeedsHost(
            f"the model keeps state outside itself, in {what}",
            place_of_forward(warm.model),
            "Keep it in a buffer of the model, or pass it in and return it.",
        )


def _second_call(subject: Subject, sample: Tensors, warm: Sandbox) -> tuple[Tensors, EagerRun]:
    for tensors in feeds_at(sample, {name: tuple(tensor.shape) for name, tensor in sample.items()}):
        if run := warm.fork().attempt(subject.parameters, tensors):
            return tensors, run
    way_out = "Move the computation into submodules that keep nothing between calls."
    raise NeedsHost("the model fails when it is called a second time", place_of_forward(warm.model), way_out)


def _live(
    subject: Subject, carried: Sequence[Path], sample: Tensors, ranges: Mapping[str, ShapeRange]
) -> dict[str, Path]:
    state = {f"state.{slots.label(path)}": path for path in carried}
    if not state:
        return {}
    made = trace(dataclasses.replace(subject, state=state, may_resize_state=True), sample, ranges)
    return {name: state[name] for name in live_state(made)}


def _check_aliases(sandbox: Sandbox, written: Collection[Path]) -> None:
    memory = {path: storage_id(tensor) for path, tensor in slots.tensors(slots.walk(sandbox.model)).items()}
    for path in written:
        if alias := next((other for other in memory if other != path and memory[other] == memory.get(path)), None):
            raise _refusal(sandbox, path, f"is written in place and shares memory with self.{slots.label(alias)}")


def _with_initial_state(start: Sandbox, warm: Sandbox, paths: Collection[Path]) -> Sandbox:
    """The model as it is after a call, but with the state that it had before, or zeros where it had none."""
    prepared = warm.fork()
    before = slots.tensors(slots.walk(start.model))
    for path in paths:
        held = slots.read(prepared.model, path)
        blank = torch.zeros_like(held)
        is_alike = path in before and (before[path].shape, before[path].dtype) == (blank.shape, blank.dtype)
        value = before[path].clone() if is_alike else blank
        is_weight = isinstance(held, torch.nn.Parameter)
        slots.write(prepared.model, path, torch.nn.Parameter(value, requires_grad=False) if is_weight else value)
    return prepared


def _without_scratch(subject: Subject, scratch: Sequence[Path], calls: Sequence[Tensors]) -> Subject | None:
    """The model without its cached scratch tensors, if it then makes them again: a cached one would fix the sizes."""
    cold = subject.sandbox.fork()
    for path in scratch:
        slots.write(cold.model, path, None)
    candidate = dataclasses.replace(subject, sandbox=cold)
    return candidate if all(_behave_alike(candidate, subject.sandbox, tensors) for tensors in calls) else None


def _behave_alike(subject: Subject, start: Sandbox, tensors: Tensors) -> bool:
    ours, theirs = subject.sandbox.fork(), start.fork()
    run, reference = ours.attempt(subject.parameters, tensors), theirs.attempt(subject.parameters, tensors)
    if not (run and reference and run.agrees_with(reference)):
        return False
    return all(map(is_close, subject.state_in(ours).values(), subject.state_in(theirs).values()))


def _refusal(sandbox: Sandbox, path: Path, what: str) -> NeedsHost:
    values = slots.walk(sandbox.model)
    depth = max(depth for depth in range(len(path)) if isinstance(values.get(path[:depth]), torch.nn.Module))
    return NeedsHost(
        f"self.{slots.label(path[: depth + 1])} {what}",
        place_of_forward(values[path[:depth]], path[depth]),
        "Keep it in a tensor of fixed shape that exists before the first call, or pass it in and return it.",
    )
