"""Checking the parts together, with the Python that stays between them.

There is no graph of that Python to look for near-ties in. The evidence is what it does when it is run again with the
parts' results disturbed by as much as their engines were measured to be off.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from onnxtrt import validate
from onnxtrt.core.network import Feed
from onnxtrt.core.program import Host, Part
from onnxtrt.core.tensors import to_numpy
from onnxtrt.core.tolerances import Precision, output_precisions
from onnxtrt.pipeline.candidates import simulated
from onnxtrt.pipeline.job import Job
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.model import ConvertedModel, trying_out
from onnxtrt.runtime.part import PartRunner
from onnxtrt.validating.excuses.evidence import RUNS, SIZES, Alternatives, Nearness
from onnxtrt.validating.judge import Case
from onnxtrt.validating.limits import Limits, Rounding
from onnxtrt.validating.measure import furthest_moves, scale_of

_LEAST_NOISE = 1e-6  # of a result's scale: enough to break an exact tie, which a GPU and a CPU may order differently
_MOST_ROUNDINGS = 8  # an engine that is further off than this many roundings does not widen what counts as a tie
_REASON = "rows changed places, or came and went, as they do when the parts' results move by their rounding"


def check_host(
    job: Job, model: ConvertedModel | None, host: Host, parts: Sequence[Part], runners: Sequence[PartRunner]
) -> None:
    """Leaves the host attached to the runners, and all of them in their initial state. Calls go through `model`."""
    own = own_precision(parts)
    imitate = not job.has_gpu and job.options.precision is not None
    checked = {runner.part.name: _rounded(runner) if imitate else runner for runner in runners}
    with job.step("validate"), trying_out(model) if model else contextlib.nullcontext():
        host.attach(checked)
        rows = host.replay(model)
        outputs = dict.fromkeys((name for _, _, want in rows for name in want), own)
        limits = Limits(False, job.options.precision, job.options.tolerance, outputs)
        most = _MOST_ROUNDINGS * limits.rounding(*outputs).matrix
        replays = _Replays(
            model, host, [_Disturbed(runner, _errors(job, name, most)) for name, runner in checked.items()]
        )
        cases = {
            Case(label, {}, want, _HostEvidence(replays, index, got), mirrored=True): got
            for index, (label, got, want) in enumerate(rows)
        }
        stage = validate.compare_results("host", cases, limits)
        host.attach({runner.part.name: runner for runner in runners})
    job.require([stage])


def own_precision(parts: Sequence[Part]) -> Precision:
    """Python can mix any of its parts' results, so it is held to the finest precision among them."""
    found = (each for part in parts for each in output_precisions(part.network).values())
    return min(found, key=lambda each: each.tolerance, default=Precision())


def _rounded(runner: PartRunner) -> PartRunner:
    executor = Executor(simulated(runner.part.segments), runner.part.calls, runner.part.outputs)
    return PartRunner(runner.part, executor, torch.device("cpu"))


def _errors(job: Job, part: str, most: float) -> dict[str, float]:
    """The error that validation measured in each output of a part, as a fraction of its scale."""
    errors: dict[str, float] = {}
    for row in (row for stage in job.report.stages if stage.part == part for row in stage.outputs if row.tolerance):
        errors[row.output] = min(max(errors.get(row.output, _LEAST_NOISE), row.error), most)
    return errors


class _Disturbed:
    """Calls a part, and moves each result up or down by `size` times its error. Zeros, masks and counts are exact.

    A part that the Python calls on its own arguments, such as a backbone, gets the same inputs in every replay. So the
    calls of the first replay are kept, and one that comes again in the same place is not run again.
    """

    def __init__(self, runner: PartRunner, errors: Mapping[str, float]) -> None:
        self.name = runner.part.name
        self._runner, self._errors = runner, errors
        self._size, self._position = 0.0, 0
        self._first: list[_PartCall] = []
        self._generator = torch.Generator(runner.executor.device).manual_seed(0)

    def start_replay(self, size: float) -> None:
        self._size, self._position = size, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        convention = self._runner.part.convention
        inputs = {name: tensor.clone() for name, tensor in convention.bind(args, kwargs).items()}
        call = self._first[self._position] if self._position < len(self._first) else None
        if call is None or not all(torch.equal(tensor, call.inputs[name]) for name, tensor in inputs.items()):
            found = convention.outputs(self._runner(*args, **kwargs), args, kwargs)
            results = {name: found[name].clone() for name in self._runner.part.outputs}
            call = _PartCall(inputs, results, {name: self._error(name, tensor) for name, tensor in results.items()})
            if self._position == len(self._first):
                self._first.append(call)
        self._position += 1
        moved = {name: self._moved(tensor, call.errors[name]) for name, tensor in call.results.items()}
        return convention.finish(moved, args, kwargs)

    def _error(self, name: str, tensor: torch.Tensor) -> torch.Tensor | None:
        if not tensor.is_floating_point() or name not in self._errors or torch.equal(tensor, tensor.floor()):
            return None
        return self._errors[name] * torch.as_tensor(scale_of(to_numpy(tensor)).channels, device=tensor.device)

    def _moved(self, tensor: torch.Tensor, error: torch.Tensor | None) -> torch.Tensor:
        if error is None:
            return tensor.clone()
        signs = 2 * torch.randint(2, tensor.shape, generator=self._generator, device=self._generator.device) - 1
        moved = tensor + signs.to(tensor.device) * (self._size * error)
        return torch.where(tensor == 0, tensor, moved.to(tensor.dtype))


@dataclasses.dataclass(frozen=True, eq=False)
class _PartCall:
    inputs: Mapping[str, torch.Tensor]
    results: Mapping[str, torch.Tensor]
    errors: Mapping[str, torch.Tensor | None]


class _Replays:
    """All the validation calls, made again and again with disturbed parts."""

    def __init__(self, model: ConvertedModel | None, host: Host, parts: Sequence[_Disturbed]) -> None:
        self._model, self._host, self._parts = model, host, parts
        self._sizes = itertools.cycle(SIZES)
        self._results: list[list[Feed]] = []

    def results(self, call: int, count: int) -> list[Feed]:
        while len(self._results) < count:
            size = next(self._sizes)
            for part in self._parts:
                part.start_replay(size)
            self._host.attach({part.name: part for part in self._parts})
            try:
                self._results.append([got for _, got, _ in self._host.replay(self._model)])
            except Exception:  # the model's own code failed on the disturbed values, which excuses nothing
                self._results.append([])
        return [results[call] for results in self._results[:count] if results]


@dataclasses.dataclass(frozen=True, eq=False)
class _HostEvidence:
    replays: _Replays
    call: int
    plain: Feed

    def movement(self, rounding: Rounding, thorough: bool = False) -> Feed:
        runs = self.replays.results(self.call, len(SIZES))
        return furthest_moves(self.plain, ({name: run.get(name) for name in self.plain} for run in runs))

    def alternatives(self, nearness: Nearness, other: Feed, failed: Collection[str]) -> Iterator[Alternatives]:
        for count in RUNS:
            yield Alternatives(self.replays.results(self.call, count), _REASON, opaque=True)
