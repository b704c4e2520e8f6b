"""For a model that cannot be one graph: finding the largest submodules that can."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from onnxtrt import samples
from onnxtrt.capture.eager import slots
from onnxtrt.capture.eager.outside import Version
from onnxtrt.capture.eager.sandbox import Run, Sandbox, is_close
from onnxtrt.capture.graph import Captured, Job, capture_graph
from onnxtrt.capture.hosting.host import flatten, route
from onnxtrt.capture.hosting.inner_calls import InnerCall, Seen
from onnxtrt.capture.source import NeedsHost
from onnxtrt.capture.trials import as_feed, as_tensors, failure, feeds_at, plain_signature, refusal
from onnxtrt.core.network import Feed
from onnxtrt.core.program import Trial
from onnxtrt.core.signature import Shape
from onnxtrt.errors import InputError
from onnxtrt.runtime.calling.layout import Tensors
from onnxtrt.samples.choosing import NEW_NANS, Chooser, Refused

Replay = tuple[str, Tensors, Feed]

_OTHER_VALUES = {"negated sample": -1, "larger values": 8, "smaller values": 0.05}


def split(job: Job, probes: Sequence[Tensors]) -> tuple[list[Captured], list[Replay], Version]:
    """The parts, calls of the whole model with PyTorch's results, and what those changed outside the model.

    `probes` take the model's other branches.
    """
    survey = _Survey("", job.start)
    replays: list[Replay] = []
    random: set[str] = set()

    def call(label: str, tensors: Tensors, given: bool) -> None:
        before = survey.sandbox
        try:
            run = survey.run(InnerCall(job.parameters, tensors, given))
        except Exception as error:
            raise (failure(error, label) if given else refusal(error)) from error
        expected = flatten(run.result)
        if not given and not samples.is_meaningful(expected, replays[0][2]):
            survey.sandbox = before
            raise Refused(NEW_NANS)
        random.update(_random_results(before, job, tensors, expected) if run.drew else ())
        replays.append((label, tensors, expected))

    def attempt(label: str, feed: Feed) -> Trial:
        call(label, as_tensors(feed), given=False)
        return Trial(label, feed)

    for number, tensors in enumerate(job.calls):
        call(f"inputs[{number - 1}]" if number else "sample", tensors, given=True)
    chooser = Chooser(attempt)
    for variation in _variations(job, probes, survey):
        chooser.add(variation)
    parts = survey.parts()
    parts[:1] = [dataclasses.replace(part, notes=[*chooser.notes, *part.notes]) for part in parts[:1]]
    replays = [(label, given, {k: v for k, v in want.items() if k not in random}) for label, given, want in replays]
    return parts, replays, survey.sandbox.outside


def _random_results(before: Sandbox, job: Job, tensors: Tensors, expected: Feed) -> set[str]:
    """The results of this call that change with the seed of the random numbers."""
    others = [as_tensors(flatten(before.fork().run(job.parameters, tensors, seed).result)) for seed in (1, 2, 3)]
    ours = as_tensors(expected)
    return {name for name in ours if not all(name in other and is_close(other[name], ours[name]) for other in others)}


def _variations(job: Job, probes: Sequence[Tensors], survey: _Survey) -> Iterator[samples.Variation]:
    sample, feed = job.calls[0], as_feed(job.calls[0])

    def at(shapes: dict[str, Shape]) -> Iterator[Feed]:
        return map(as_feed, feeds_at(sample, shapes))

    yield from samples.variations(plain_signature(sample, job.ranges), feed)
    yield from samples.paddings(feed)
    for axis, shapes in _lopsided(job):
        yield samples.Variation(f"dimension {axis} at its largest", functools.partial(at, shapes))
    for number, tensors in enumerate(probes, 1):
        yield samples.Variation.of(f"other branch {number}", [as_feed(tensors)])
    for label, factor in _OTHER_VALUES.items():
        if survey.unseen():
            scaled = {name: value * factor if value.is_floating_point() else value for name, value in sample.items()}
            yield samples.Variation.of(label, [as_feed(scaled)])


class _Survey:
    """Runs a module, and notes the calls of its outermost submodules that have weights.

    `changed` has the paths in the whole model of what calls change, and `counted` is as for `Seen`.
    """

    def __init__(self, name: str, start: Sandbox, changed: Collection[str] = (), counted: bool = False) -> None:
        self.sandbox = self._start = start
        self._prefix = f"{name}." if name else ""
        self._changed = set(changed)
        self._own = Seen(counted)
        self._seen: dict[str, Seen] = {}
        self._is_inside = False

    def run(self, call: InnerCall) -> Run:
        """Raises what the module raises."""
        sandbox = self.sandbox.fork()
        for name, module in sandbox.model.named_modules():
            if name and _has_weights(module):
                route(module, functools.partial(self._note, sandbox, name, module, call.given))
        run = sandbox.run(call.parameters, call.tensors)
        self._changed.update(self._prefix + slots.label(path) for path in (*run.reshaped, *run.moved))
        self._own.calls.append(call)
        self.sandbox = sandbox
        return run

    def parts(self) -> list[Captured]:
        found = (part for name, seen in [*self._seen.items(), *self._guesses()] for part in self._capture(name, seen))
        return list({part.name: part for part in found}.values())

    def unseen(self) -> list[str]:
        """The outermost submodules with weights that no call has reached."""
        found: list[str] = []
        for name, module in self._start.model.named_modules():
            is_related = any(_nested(name, other) or _nested(other, name) for other in (*self._seen, *found))
            if name and not is_related and _has_weights(module) and _is_callable(module):
                found.append(name)
        return found

    def _capture(self, name: str, seen: Seen) -> list[Captured]:
        start, path = self._start.fork(name), self._prefix + name
        # State stays with the host, which must be able to read it and to run the original at any time.
        if not any(_nested(changed, path) for changed in self._changed) and (job := seen.job(path, start)):
            with contextlib.suppress(NeedsHost, InputError):
                return [capture_graph(job)]
        inner = _Survey(path, start, self._changed, seen.counted)
        for call in seen.calls:
            with contextlib.suppress(Exception):
                inner.run(call)
        return inner.parts()

    def _note(self, sandbox: Sandbox, name: str, module: Any, given: bool, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return module._call_impl(*args, **kwargs)
        with _disable_current_modes():
            seen = self._seen.setdefault(name, Seen(self._own.counted or sandbox.watcher.sized_by_data))
            seen.add(module, (args, kwargs), given)
        self._is_inside = True
        try:
            return module._call_impl(*args, **kwargs)
        finally:
            self._is_inside = False

    def _guesses(self) -> Iterator[tuple[str, Seen]]:
        """A submodule in a branch that was not taken often gets what another one, or its parent, gets."""
        for name in self.unseen():
            start = self._start.fork(name)
            for other in (*self._seen.values(), self._own):
                guess = Seen(other.counted)
                for call in other.calls:
                    guess.add(start.model, call.arguments(), given=False)
                runs = [(call, start.fork().attempt(call.parameters, call.tensors)) for call in guess.calls]
                guess.calls = [call for call, run in runs if run and not run.reshaped and not run.moved]
                if guess.calls:
                    yield name, guess
                    break


def _lopsided(job: Job) -> Iterator[tuple[int, dict[str, Shape]]]:
    """One axis at its largest and the others at their smallest, which is extreme for a model that resizes images."""
    spans = {name: (low, high) for name, (low, _, high) in job.ranges.items()}
    axes = {axis for low, high in spans.values() for axis in range(len(low)) if low[axis] != high[axis]}
    for axis in sorted(axes) if len(axes) > 1 else ():
        yield axis, {key: (*low[:axis], *high[axis : axis + 1], *low[axis + 1 :]) for key, (low, high) in spans.items()}


def _has_weights(module: torch.nn.Module) -> bool:
    return any(True for tensors in (module.parameters(), module.buffers()) for _ in tensors)


def _is_callable(module: torch.nn.Module) -> bool:
    if "script_methods" in vars(module):
        return "call_signature" in vars(module)
    return type(module).forward is not torch.nn.Module.forward


def _nested(inner: str, outer: str) -> bool:
    return f"{inner}.".startswith(f"{outer}.")
