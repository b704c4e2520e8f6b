"""For a model that cannot be one graph: finding the largest submodules that can, and the inputs that they get."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from onnxtrt import samples
from onnxtrt.capture import slots
from onnxtrt.capture.arguments import describe_call, private
from onnxtrt.capture.convention import Parameters
from onnxtrt.capture.graph import Captured, Job, capture_graph
from onnxtrt.capture.host import flatten, route
from onnxtrt.capture.layout import Tensors
from onnxtrt.capture.sandbox import Sandbox
from onnxtrt.capture.source import NeedsHost
from onnxtrt.capture.trials import as_feed, as_tensors, failure, feeds_at
from onnxtrt.errors import InputError
from onnxtrt.network import Feed
from onnxtrt.signature import ShapeRange, Signature, TensorSpec
from onnxtrt.tensors import dtype_name

_CALLS_KEPT = 3
_LEAST_ROWS = 128


@dataclasses.dataclass(eq=False)
class _Seen:
    """The calls of one submodule that have the structure of its first. `counted` says that data decides their rows."""

    parameters: Parameters
    calls: list[Tensors]
    counted: bool

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            tensors = self.parameters.bind(args, kwargs)
        except InputError:
            return
        first = self.calls[0]
        if any((item.dim(), item.dtype) != (first[name].dim(), first[name].dtype) for name, item in tensors.items()):
            return
        is_new = all(any(call[name].shape != item.shape for name, item in tensors.items()) for call in self.calls)
        if is_new or len(self.calls) < _CALLS_KEPT:
            self.calls.append(private({name: tensors[name] for name in first}))

    def job(self, name: str, start: Sandbox) -> Job | None:
        calls = [call for call in self.calls if all(tensor.numel() for tensor in call.values())]
        if not calls and self.counted:
            rows = {
                key: (max(len(item), 2), *item.shape[1:]) if item.dim() else () for key, item in self.calls[0].items()
            }
            feeds = feeds_at(self.calls[0], rows)
            calls = [next((feed for feed in feeds if start.fork().attempt(self.parameters, feed)), self.calls[0])]
        calls = calls or self.calls
        if not calls[0] or not start.fork().attempt(self.parameters, calls[0]):
            return None
        return Job(name, start, self.parameters, calls, {key: self._range(key, calls) for key in calls[0]})

    def _range(self, name: str, calls: Sequence[Tensors]) -> ShapeRange:
        axes = list(zip(*(call[name].shape for call in calls), strict=True))
        low, high = [min(sizes) for sizes in axes], [max(sizes) for sizes in axes]
        if self.counted and axes:
            # No run shows how many proposals or detections there can be, so leave room.
            low[0], high[0] = min(low[0], 1), max(_LEAST_ROWS, 1 << (high[0] - 1).bit_length())
        return tuple(low), tuple(calls[0][name].shape), tuple(high)


class Survey:
    """Runs a module on its calls, and notes the calls of the outermost submodules with weights."""

    def __init__(self, job: Job, counted: bool = False) -> None:
        self.job = job
        self.replays: list[tuple[str, Tensors, Feed]] = []
        self._counted = counted
        self._seen: dict[str, _Seen] = {}
        self._changed: set[slots.Path] = set()
        self._sandbox = job.start.fork()
        self._is_inside = False
        self._is_random: bool | None = None

    def run(self, label: str, choices: Iterable[Tensors], required: bool = False) -> None:
        """Call the module on the first of `choices` that it accepts."""
        for tensors in choices:
            sandbox = self._sandbox.fork()
            for name, module in sandbox.model.named_modules():
                if name and _has_weights(module):
                    route(module, functools.partial(self._note, sandbox, name, module))
            try:
                run = sandbox.run(self.job.parameters, tensors)
            except Exception as error:
                if required:
                    raise failure(error, label) from error
                continue
            self._changed.update(run.reshaped, run.moved)
            expected = flatten(run.result)
            if not required and self.replays and not samples.is_meaningful(expected, self.replays[0][2]):
                continue
            if not self._is_random:
                self._is_random = self._sandbox.is_random(self.job.parameters, tensors, run)
            if not self._is_random:
                self.replays.append((label, tensors, expected))
            self._sandbox = sandbox
            return

    def explore(self, probes: Sequence[Tensors]) -> None:
        """More calls: the ends of the ranges, and values that may send a branch the other way."""
        job, sample = self.job, self.job.calls[0]
        specs = (
            TensorSpec(name, dtype_name(item.dtype), *job.ranges[name], (None,) * item.dim())
            for name, item in sample.items()
        )
        for variation in samples.variations(Signature(tuple(specs)), as_feed(sample)):
            self.run(variation.label, map(as_tensors, variation.feeds))
        for axis, shapes in _lopsided(job):
            self.run(f"dimension {axis} at its largest", feeds_at(sample, shapes))
        for number, tensors in enumerate(probes):
            self.run(f"other branch {number + 1}", [tensors])
        for label, factor in (("negated sample", -1), ("larger values", 8), ("smaller values", 0.05)):
            if self._unseen():
                self.run(label, [{k: v * factor if v.is_floating_point() else v for k, v in sample.items()}])

    def parts(self) -> list[Captured]:
        found: list[Captured] = []
        for name, seen in [*self._seen.items(), *self._guesses()]:
            path = f"{self.job.name}.{name}".removeprefix(".")
            if job := seen.job(path, self.job.start.fork(name)):
                found += self._capture(job, tuple(name.split(".")), seen.counted)
        return list({part.name: part for part in reversed(found)}.values())[::-1]

    def _capture(self, job: Job, path: slots.Path, counted: bool) -> list[Captured]:
        # State stays with the host, which must be able to read it and to run the original at any time.
        if not any(changed[: len(path)] == path for changed in self._changed):
            try:
                return [capture_graph(job)]
            except (NeedsHost, InputError):
                pass
        inner = Survey(job, counted)
        inner._changed = {changed[len(path) :] for changed in self._changed if changed[: len(path)] == path}
        for tensors in job.calls:
            inner.run("", [tensors])
        return inner.parts()

    def _note(self, sandbox: Sandbox, name: str, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call: Callable[..., Any] = module._call_impl
        if self._is_inside:
            return call(*args, **kwargs)
        with _disable_current_modes():
            self._record(name, module, args, kwargs, self._counted or sandbox.watcher.sized_by_data)
        self._is_inside = True
        try:
            return call(*args, **kwargs)
        finally:
            self._is_inside = False

    def _record(self, name: str, module: torch.nn.Module, args: Any, kwargs: Any, counted: bool) -> None:
        if name in self._seen:
            return self._seen[name].add(args, kwargs)
        try:
            parameters, tensors = describe_call(module, (args, kwargs))
        except InputError:
            return
        self._seen[name] = _Seen(parameters, [tensors], counted)

    def _unseen(self) -> list[str]:
        """The outermost submodules with weights that no call has reached."""
        found: list[str] = []
        for name, module in self.job.start.model.named_modules():
            is_related = any(_nested(name, other) or _nested(other, name) for other in (*self._seen, *found))
            if name and not is_related and _has_weights(module) and _is_callable(module):
                found.append(name)
        return found

    def _guesses(self) -> Iterator[tuple[str, _Seen]]:
        """A submodule in a branch that was not taken often gets what another one, or its parent, gets."""
        own = _Seen(self.job.parameters, list(self.job.calls), self._counted)
        for name in self._unseen():
            module = self.job.start.fork(name)
            for seen in (*self._seen.values(), own):
                calls = [seen.parameters.split(seen.parameters.build(call)) for call in seen.calls]
                try:
                    parameters, tensors = describe_call(module.model, calls[0])
                except InputError:
                    continue
                run = module.fork().attempt(parameters, tensors)
                if run and not run.reshaped and not run.moved:
                    guess = _Seen(parameters, [tensors], seen.counted)
                    for call in calls[1:]:
                        if module.fork().attempt(parameters, parameters.bind(*call)):
                            guess.add(*call)
                    yield name, guess
                    break


def _lopsided(job: Job) -> Iterator[tuple[int, dict[str, tuple[int, ...]]]]:
    """One axis at its largest and the others at their smallest, which is extreme for a model that resizes images."""
    axes = {axis for low, _, high in job.ranges.values() for axis in range(len(low)) if low[axis] != high[axis]}
    for axis in sorted(axes) if len(axes) > 1 else ():
        yield (
            axis,
            {
                name: (*low[:axis], *high[axis : axis + 1], *low[axis + 1 :])
                for name, (low, _, high) in job.ranges.items()
            },
        )


def _has_weights(module: torch.nn.Module) -> bool:
    return any(True for tensors in (module.parameters(), module.buffers()) for _ in tensors)


def _is_callable(module: torch.nn.Module) -> bool:
    if "script_methods" in vars(module):
        return "call_signature" in vars(module)
    return type(module).forward is not torch.nn.Module.forward


def _nested(inner: str, outer: str) -> bool:
    return f"{inner}.".startswith(f"{outer}.")
