"""One link of the chain: a candidate run by Polygraphy on every trial, and compared by its Comparator."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata
from polygraphy.comparator import Comparator, IterationResult, RunResults
from polygraphy.logger import G_LOGGER

from onnxtrt.core.quiet import VERBOSE_VARIABLE
from onnxtrt.errors import OnnxTrtError
from onnxtrt.report.data import StageInfo
from onnxtrt.validating.judge import Case, Judge
from onnxtrt.validating.measure import Measure, as_array, measure

Candidate = Callable[[Case], Mapping[str, Any]]
_UNSTABLE = 0.5  # of the tolerance


class _Runner(BaseRunner):
    def __init__(self, name: str, run: Candidate) -> None:
        super().__init__(name)
        self._run = run

    def get_input_metadata_impl(self) -> TensorMetadata:
        return TensorMetadata()

    def infer_impl(self, feed_dict: Any, case: Case) -> Mapping[str, Any]:
        start = time.perf_counter()
        results = self._run(case)
        self.inference_time = time.perf_counter() - start
        return results

    def result(self, case: Case) -> tuple[str, list[IterationResult]]:
        results = self.infer(case.feed, False, case)  # unchecked: Polygraphy knows neither bfloat16 nor text
        iteration = IterationResult(None, self.last_inference_time(), self.name)
        iteration.update(results)  # given to the constructor, they would make it import torch
        return self.name, [iteration]


@dataclasses.dataclass(frozen=True)
class _Finding:
    """What the Comparator takes for a match. Naming no second output stops it working out statistics to log."""

    case: Case
    result: Measure
    output1_name: None = None

    def __bool__(self) -> bool:
        return self.result.passed


def compare(info: StageInfo, judge: Judge, candidate: Candidate, repeats: int = 1) -> StageInfo:
    """Fill in `info` for the judge's cases, running the candidate `repeats` times on each."""
    worst: dict[str, _Finding] = {}
    excused: dict[str, _Finding] = {}
    notes, drift = [info.note], 0.0
    with G_LOGGER.verbosity(G_LOGGER.INFO if os.environ.get(VERBOSE_VARIABLE) else G_LOGGER.CRITICAL):
        for case in judge.cases:
            info.trials.append(case.label)
            try:
                runs = list(_runs(judge, case, candidate, repeats))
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


def _runs(judge: Judge, case: Case, candidate: Candidate, repeats: int) -> Iterator[dict[str, _Finding]]:
    def findings(got: IterationResult, want: IterationResult) -> dict[str, _Finding]:
        return {name: _Finding(case, result) for name, result in judge(case, dict(got.items())).items()}

    with _Runner("candidate", candidate) as ours, _Runner("reference", lambda case: case.want) as theirs:
        for _ in range(repeats):
            results = RunResults([ours.result(case), theirs.result(case)])
            (accuracy,) = Comparator.compare_accuracy(results, compare_func=findings)
            yield accuracy[ours.name, theirs.name][0]


def _drift(first: dict[str, _Finding], later: dict[str, _Finding]) -> float:
    """How far two runs are apart, over the tolerance; infinite if only one of them passes."""
    pairs = [(finding.result, later[name].result) for name, finding in first.items()]
    if any(a.passed != b.passed for a, b in pairs):
        return float("inf")
    comparable = [(a, b) for a, b in pairs if a.got is not None and as_array(a.got).size]
    return max((measure(b.got, a.got, a.limit).score for a, b in comparable), default=0.0)
