"""For a model that cannot be one graph: finding the largest submodules that can."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from onnxtrt import samples
from onnxtrt.capture.arguments import private, tensors_in
from onnxtrt.capture.cost import capacity_of, extrapolated
from onnxtrt.capture.eager import slots
from onnxtrt.capture.eager.sandbox import EagerRun, Sandbox
from onnxtrt.capture.eager.visits import Version
from onnxtrt.capture.graph import Captured, CaptureRequest, capture_graph
from onnxtrt.capture.hosting.host import Replay
from onnxtrt.capture.hosting.inner_calls import InnerCall, SubmoduleCalls
from onnxtrt.capture.source import NeedsHost
from onnxtrt.capture.trials import as_feed, failure, feeds_at, plain_signature, refusal
from onnxtrt.core.network import Feed
from onnxtrt.core.program import Trial
from onnxtrt.core.signature import Shape, ShapeRange
from onnxtrt.core.tensors import as_tensors
from onnxtrt.core.tolerances import is_close
from onnxtrt.errors import InputError
from onnxtrt.fx.dispatch import without_dispatch_modes
from onnxtrt.fx.modules import call_unrouted, route
from onnxtrt.runtime.calling.layout import Tensors
from onnxtrt.samples.choosing import NEW_NANS, Chooser, Refused

_OTHER_VALUES = {"negated sample": -1, "larger values": 8, "smaller values": 0.05}
_Widen = Callable[[Mapping[str, ShapeRange]], Mapping[str, ShapeRange]]


def split(request: CaptureRequest, probes: Sequence[Tensors]) -> tuple[list[Captured], list[Replay], Version]:
    """The parts, calls of the whole model with PyTorch's results, and what those changed outside the model.

    `probes` take the model's other branches.
    """
    finder = _SubmoduleFinder("", request.start)
    replays: list[Replay] = []
    random: set[str] = set()

    def call(label: str, tensors: Tensors, given: bool) -> None:
        before = finder.sandbox
        try:
            run = finder.run(InnerCall(request.parameters, tensors, given, len(replays)))
        except Exception as error:
            raise (failure(error, label) if given else refusal(error)) from error
        expected = as_feed(tensors_in(run.result))
        if not given and not samples.is_meaningful(expected, replays[0][2]):
            finder.sandbox = before
            raise Refused(NEW_NANS)
        random.update(_random_results(before, request, tensors, expected) if run.generators_used else ())
        replays.append((label, tensors, expected))

    def attempt(label: str, feed: Feed) -> Trial:
        call(label, as_tensors(feed), given=False)
        return Trial(label, feed)

    for number, tensors in enumerate(request.calls):
        call(f"inputs[{number - 1}]" if number else "sample", tensors, given=True)
    chooser = Chooser(attempt)
    for variation in _variations(request, probes, finder):
        chooser.add(variation)
    calls = [tensors for _, tensors, _ in replays]
    parts = finder.parts(functools.partial(extrapolated, outer=request.ranges, calls=calls))
    parts[:1] = [dataclasses.replace(part, notes=[*chooser.notes, *part.notes]) for part in parts[:1]]
    replays = [(label, given, {k: v for k, v in want.items() if k not in random}) for label, given, want in replays]
    return parts, replays, finder.sandbox.outside


def _random_results(before: Sandbox, request: CaptureRequest, tensors: Tensors, expected: Feed) -> set[str]:
    """The results of this call that change with the seed of the random numbers."""
    others = [private(tensors_in(before.fork().run(request.parameters, tensors, seed).result)) for seed in (1, 2, 3)]
    ours = as_tensors(expected)
    return {name for name in ours if not all(name in other and is_close(other[name], ours[name]) for other in others)}


def _variations(
    request: CaptureRequest, probes: Sequence[Tensors], finder: _SubmoduleFinder
) -> Iterator[samples.Variation]:
    sample, feed = request.calls[0], as_feed(request.calls[0])

    def at(shapes: dict[str, Shape]) -> Iterator[Feed]:
        return map(as_feed, feeds_at(sample, shapes))

    signature, capacity = plain_signature(sample, request.ranges), capacity_of(request.start, request.parameters, feed)
    yield from capacity.variations(signature)
    yield from samples.paddings(feed)
    for axis, shapes in _one_axis_largest(request):
        if capacity.fits(signature, shapes):
            yield samples.Variation(f"dimension {axis} at its largest", functools.partial(at, shapes))
    for number, tensors in enumerate(probes, 1):
        yield samples.Variation.of(f"other branch {number}", [as_feed(tensors)])
    for label, factor in _OTHER_VALUES.items():
        if finder.unseen():
            scaled = {name: value * factor if value.is_floating_point() else value for name, value in sample.items()}
            yield samples.Variation.of(label, [as_feed(scaled)])


class _SubmoduleFinder:
    """Runs a module, and notes the calls of its outermost submodules that have weights.

    `changed` has the paths in the whole model of what calls change, and `sized_by_data` is as for `SubmoduleCalls`.
    """

    def __init__(self, name: str, start: Sandbox, changed: Collection[str] = (), sized_by_data: bool = False) -> None:
        self.sandbox = self._start = start
        self._prefix = f"{name}." if name else ""
        self._changed = set(changed)
        self._own = SubmoduleCalls(sized_by_data)
        self._seen: dict[str, SubmoduleCalls] = {}
        self._is_inside = False

    def run(self, call: InnerCall) -> EagerRun:
        """Raises what the module raises."""
        sandbox = self.sandbox.fork()
        for name, module in sandbox.model.named_modules():
            if name and _has_weights(module):
                route(module, functools.partial(self._note, sandbox, name, module, call))
        run = sandbox.run(call.parameters, call.tensors)
        self._changed.update(self._prefix + slots.label(path) for path in (*run.reshaped, *run.moved))
        self._own.calls.append(call)
        self.sandbox = sandbox
        return run

    def parts(self, widen: _Widen) -> list[Captured]:
        """`widen` carries a submodule's ranges on to the calls that were too large to make."""
        submodules = [*self._seen.items(), *self._guesses()]
        found = (part for name, seen in submodules for part in self._capture(name, seen, widen))
        return list({part.name: part for part in found}.values())

    def unseen(self) -> list[str]:
        """The outermost submodules with weights that no call has reached."""
        found: list[str] = []
        for name, module in self._start.model.named_modules():
            is_related = any(_nested(name, other) or _nested(other, name) for other in (*self._seen, *found))
            if name and not is_related and _has_weights(module) and _is_callable(module):
                found.append(name)
        return found

    def _capture(self, name: str, seen: SubmoduleCalls, widen: _Widen) -> list[Captured]:
        start, path = self._start.fork(name), self._prefix + name
        # State stays with the host, which must be able to read it and to run the original at any time.
        if not any(_nested(changed, path) for changed in self._changed) and (request := seen.request(path, start)):
            with contextlib.suppress(NeedsHost, InputError):
                return [capture_graph(dataclasses.replace(request, ranges=widen(request.ranges)))]
        inner = _SubmoduleFinder(path, start, self._changed, seen.sized_by_data)
        for call in seen.calls:
            with contextlib.suppress(Exception):
                inner.run(call)
        return inner.parts(widen)

    def _note(self, sandbox: Sandbox, name: str, module: Any, outer: InnerCall, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return call_unrouted(module, *args, **kwargs)
        with without_dispatch_modes():
            seen = self._seen.setdefault(name, SubmoduleCalls(self._own.sized_by_data or sandbox.watcher.sized_by_data))
            seen.add(module, (args, kwargs), outer.given, outer.outer)
        self._is_inside = True
        try:
            return call_unrouted(module, *args, **kwargs)
        finally:
            self._is_inside = False

    def _guesses(self) -> Iterator[tuple[str, SubmoduleCalls]]:
        """A submodule in a branch that was not taken often gets what another one, or its parent, gets."""
        for name in self.unseen():
            start = self._start.fork(name)
            for other in (*self._seen.values(), self._own):
                guess = SubmoduleCalls(other.sized_by_data)
                for call in other.calls:
                    guess.add(start.model, call.arguments(), given=False)
                runs = [(call, start.fork().attempt(call.parameters, call.tensors)) for call in guess.calls]
                guess.calls = [call for call, run in runs if run and not run.has_memory]
                if guess.calls:
                    yield name, guess
                    break


def _one_axis_largest(request: CaptureRequest) -> Iterator[tuple[int, dict[str, Shape]]]:
    """One axis at its largest and the others at their smallest, which is extreme for a model that resizes images."""
    spans = {name: (low, high) for name, (low, _, high) in request.ranges.items()}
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
