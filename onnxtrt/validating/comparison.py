"""One check: two Polygraphy runners on every trial, compared by its Comparator with our rules for a match."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from polygraphy.backend.base import BaseRunner
from polygraphy.comparator import Comparator, IterationResult, RunResults
from polygraphy.logger import G_LOGGER

from onnxtrt.core.deadline import Deadline
from onnxtrt.core.network import Feed
from onnxtrt.core.options import EIGHT_BITS
from onnxtrt.core.quiet import VERBOSE_VARIABLE
from onnxtrt.core.signature import Signature
from onnxtrt.errors import GpuError, OnnxTrtError
from onnxtrt.report.data import StageInfo
from onnxtrt.validating import statistics
from onnxtrt.validating.judge import Case, Judge
from onnxtrt.validating.measure import Measure, as_array, measure
from onnxtrt.validating.runners import Runner

_UNSTABLE = 0.5  # runs that differ by this fraction of the tolerance are called unstable
_SECONDS_TO_FAIL = 5  # after which a check that has failed tries no more inputs


@dataclasses.dataclass(frozen=True)
class _Finding:
    """The result for one output, as the Comparator reads it. Without `output1_name` it computes no statistics."""

    case: Case
    result: Measure
    output1_name: None = None

    def __bool__(self) -> bool:
        return self.result.passed


def run_check(
    info: StageInfo,
    judge: Judge,
    signature: Signature,
    candidate: Callable[[Feed], Feed] | Mapping[Case, Feed],
    repeats: int = 1,
) -> StageInfo:
    """Fill in `info`. `candidate` is a function to run `repeats` times on each of the judge's cases, or its results."""
    if judge.limits.precision in EIGHT_BITS:
        return _run_together(info, judge, candidate if callable(candidate) else _recorded(candidate))
    reference = Runner("the reference", signature, _recorded({case: case.want for case in judge.cases}))
    runner = Runner("the candidate", signature, candidate if callable(candidate) else _recorded(candidate))
    worst: dict[str, _Finding] = {}
    excused: dict[str, _Finding] = {}
    notes, drift, deadline = [info.note], 0.0, Deadline(_SECONDS_TO_FAIL)
    verbosity = G_LOGGER.INFO if os.environ.get(VERBOSE_VARIABLE) else G_LOGGER.CRITICAL
    with G_LOGGER.verbosity(verbosity), runner, reference:
        for case in judge.cases:
            if deadline.has_passed and not all(worst.values()):
                notes.append("The check stopped there, so other inputs may be further off.")
                break
            info.trials.append(case.label)
            try:
                runs = list(_runs(judge, case, [runner, reference], repeats))
            except GpuError:
                raise
            except OnnxTrtError as error:
                notes.append(f"On {case.label}: {error}")
                info.passed, info.verdict = False, "wrong"
                break
            drift = max([drift, *(_drift(runs[0], run) for run in runs[1:])])
            for name, finding in (item for run in runs for item in run.items()):
                if name not in worst or finding.result.score > worst[name].result.score:
                    worst[name] = finding
                if finding and finding.result.excused > (excused[name].result.excused if name in excused else 0):
                    excused[name] = finding
    info.outputs = [finding.result.row(name, finding.case.label) for name, finding in worst.items()]
    for row in info.outputs:
        if row.passed and (most := excused.get(row.output)) is not None:
            row.excused, row.raw_error = most.result.excused, most.result.raw_error
            row.note = f"on {most.case.label}, {most.result.note}"
    failed = {name: finding for name, finding in worst.items() if not finding}
    if drift:
        notes.append("Repeated runs on the same input gave different results" + ("." if failed else ", all good."))
    if failed and info.passed:
        sensitive = (judge.is_sensitive(found.case, name, found.result) for name, found in failed.items())
        info.verdict = "unstable" if drift > _UNSTABLE else "sensitive" if all(sensitive) else "wrong"
        info.passed = False
    info.note = " ".join(filter(None, notes))
    return info


def _run_together(info: StageInfo, judge: Judge, candidate: Callable[[Feed], Feed]) -> StageInfo:
    """Made-up inputs leave the ranges that a quantised model was calibrated for, so real ones are preferred."""
    cases = [case for case in judge.cases if case.given] or judge.cases
    try:
        return statistics.compare(info, {case: candidate(case.feed) for case in cases}, judge.limits.tolerance)
    except GpuError:
        raise
    except OnnxTrtError as error:
        return dataclasses.replace(info, passed=False, verdict="wrong", note=f"{info.note} {error}".strip())


def _recorded(results: Mapping[Case, Feed]) -> Callable[[Feed], Feed]:
    """Looks a feed up by its identity, because a model with state gives different results for equal inputs."""
    return lambda feed: next(found for case, found in results.items() if case.feed is feed)


def _runs(judge: Judge, case: Case, runners: Sequence[BaseRunner], repeats: int) -> Iterator[dict[str, _Finding]]:
    def findings(got: IterationResult, want: IterationResult) -> dict[str, _Finding]:
        return {name: _Finding(case, result) for name, result in judge(case, dict(got.items())).items()}

    first = None
    for _ in range(repeats):
        iterations = [_infer(runner, case.feed) for runner in runners]
        if first is not None and all(
            np.array_equal(as_array(got), as_array(first[k])) for k, got in iterations[0].items()
        ):
            continue  # the same values would get the same verdict
        first = dict(iterations[0].items()) if first is None else first
        results = RunResults([(runner.name, [each]) for runner, each in zip(runners, iterations, strict=True)])
        (accuracy,) = Comparator.compare_accuracy(results, compare_func=findings)
        yield accuracy[tuple(results.keys())][0]


def _infer(runner: BaseRunner, feed: Feed) -> IterationResult:
    """One step of `Comparator.run`, which itself imports torch and refuses bfloat16 arrays and text."""
    outputs = runner.infer(feed, check_inputs=False)
    iteration = IterationResult(None, runner.last_inference_time(), runner.name)
    iteration.update(outputs)  # given to the constructor, they would make it import torch
    return iteration


def _drift(first: dict[str, _Finding], later: dict[str, _Finding]) -> float:
    """How far two runs are apart, over the tolerance; infinite if only one of them passes."""
    pairs = [(finding.result, later[name].result) for name, finding in first.items()]
    if any(a.passed != b.passed for a, b in pairs):
        return float("inf")
    comparable = [(a, b) for a, b in pairs if a.got is not None and as_array(a.got).size]
    return max((measure(b.got, a.got, a.limit).score for a, b in comparable), default=0.0)
