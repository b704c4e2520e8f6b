"""Checking the job as a whole: its final result, with the engines in place, against PyTorch's."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxtrt.accelerating.built import Built
from onnxtrt.accelerating.capturing import Survey
from onnxtrt.accelerating.recording import Recorder, run_job, seconds_for
from onnxtrt.accelerating.results import as_arrays
from onnxtrt.accelerating.standin import copy_of, home_of, modules_of
from onnxtrt.accelerating.wiring import StandIn, Wiring
from onnxtrt.capture.hosting.switch import CallCounter
from onnxtrt.core.names import listed
from onnxtrt.core.network import Feed
from onnxtrt.core.program import Part
from onnxtrt.errors import AccuracyError, ConversionError
from onnxtrt.generation.sizes import part_names
from onnxtrt.pipeline.counting.host import count_host
from onnxtrt.pipeline.hosting import check_host, own_precision
from onnxtrt.pipeline.job import Job
from onnxtrt.report.data import SpeedInfo

_REPEATABLE = 1e-3  # of a result's scale; a GPU's sums need not have the same order twice


def check_job(
    job: Job, built: Built, run: Callable[[Any], Any], found: Survey, recorder: Recorder, parts: Mapping[str, Part]
) -> None:
    with job.step("load"):
        wiring = built.rounded_wiring() if job.options.precision and not job.has_gpu else built.wiring
    host = _JobHost(job, wiring, run, found, recorder)
    runners = [built.runners[name] for each in built.switches.values() for name in each.parts]
    count_host(job, host, runners, (), home_of(built.subject))
    try:
        check_host(job, None, host, list(parts.values()), runners)
    except AccuracyError:  # a fault of a decoder is the more useful thing to be told
        _check_decoders(job, built, wiring, host, recorder, parts)
        raise
    if not host.expected:
        job.report.stages[-1].note = "The job returns nothing that can be compared. Let `run` return its result."
    _check_decoders(job, built, wiring, host, recorder, parts)
    for name, cause in host.counter.causes.items():
        job.note(f"In the job, '{name}' runs in PyTorch at least once, because {cause}.")
    if not host.counter.counts["tensorrt"]:
        raise ConversionError(f"no call of the job reaches an engine. {job.report.notes[-1]}")
    if job.has_gpu:
        with job.step("time"):
            stand_in = StandIn(built.wiring, CallCounter()).subject
            seconds = min(seconds_for(run, stand_in)[0] for _ in range(2))
        job.report.speed = SpeedInfo(1e3 * seconds, "the job in PyTorch", 1e3 * host.seconds, host.seconds / seconds)


class _JobHost:
    """The job, as the Python around the parts. Each run is on a new stand-in.

    `counter` and `teachers` are those of the first replay, and `seconds` is the job's time in PyTorch.
    """

    def __init__(self, job: Job, wiring: Wiring, run: Callable[[Any], Any], found: Survey, recorder: Recorder) -> None:
        self._wiring, self._run, self._recordings = wiring, run, recorder.generations
        problem = next(iter(found.left.values()), None)
        self.reason = problem.reason if problem else "the job's own code runs around the converted modules"
        self.source = problem.place.text if problem else _place_of(run)
        self._has_replayed = False
        with job.step("validate"):
            self.seconds, again = seconds_for(run, copy_of(wiring.subject))
        first, second = as_arrays(recorder.result), as_arrays(again)
        self.expected = {name: x for name, x in first.items() if name in second and _is_repeated(x, second[name])}
        if varying := [f"'{name}'" for name in first if name not in self.expected]:
            job.note(f"The job's {listed(varying, 3)} cannot be compared: PyTorch gives other values in each run.")

    def attach(self, runners: Mapping[str, Callable[..., Any]]) -> None:
        """Makes the stand-in for one run, so that none of that work is counted as the job's."""
        self._counter, self._teachers = CallCounter(), {}
        for name in self._wiring.generators:
            from onnxtrt.generation.checking import Teacher

            self._teachers[name] = Teacher(self._recordings[name])
        wiring = dataclasses.replace(self._wiring, runners={**self._wiring.runners, **runners})
        self._stand_in = StandIn(wiring, self._counter, teachers=self._teachers).subject

    def reset_state(self) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return run_job(self._run, self._stand_in)

    def replay(self, model: Callable[..., Any] | None = None) -> Sequence[tuple[str, Feed, Feed]]:
        if not self._has_replayed:
            self.counter, self.teachers, self._has_replayed = self._counter, self._teachers, True
        return [("the job", as_arrays(self()), self.expected)]


def _check_decoders(
    job: Job, built: Built, wiring: Wiring, host: _JobHost, recorder: Recorder, parts: Mapping[str, Part]
) -> None:
    modules = modules_of(built.subject)
    for name, sizes in built.sizes.items():
        from onnxtrt.generation.checking import judged, long_runs
        from onnxtrt.generation.converting import describe

        recording, step = recorder.generations[name], parts[part_names(name, sizes)[0]]
        describe(job, name, sizes, recording)
        with job.step("validate"):
            runs = long_runs(modules[name], wiring.generators[name].decoder, recording, every_size=job.has_gpu)
            stage = judged(job, step.name, own_precision([step]), [*host.teachers[name].comparisons(), *runs])
        job.require([stage])


def _is_repeated(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape or first.dtype.kind in "biu":
        return np.array_equal(first, second)
    first, second = first.astype(np.complex128), second.astype(np.complex128)
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=_REPEATABLE * scale, equal_nan=True)


def _place_of(run: Callable[[Any], Any]) -> str:
    code = getattr(run, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(run)
