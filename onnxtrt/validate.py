"""Proving, link by link, that a conversion computes what the original does.

PyTorch is compared with the exported graph. Every later stage is compared with that graph as ONNX Runtime runs it, so
the first link to fail is the one that brought the error in.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence

import numpy as np

from onnxtrt.accuracy.draws import pin_draws, random_outputs
from onnxtrt.accuracy.judge import Case, Judge
from onnxtrt.accuracy.kinds import is_float
from onnxtrt.accuracy.limits import CPU_STAGES, Limits, check_names, coarsest, own_precision
from onnxtrt.accuracy.measure import as_array, excess, mismatch
from onnxtrt.accuracy.probe import Probe
from onnxtrt.accuracy.wording import export_fault, failure_message
from onnxtrt.errors import ConversionError
from onnxtrt.network import Feed
from onnxtrt.options import Tolerance
from onnxtrt.program import Part, Trial
from onnxtrt.reference import Reference
from onnxtrt.report.data import StageInfo

__all__ = ["Validator", "compare_results", "failure_message", "score"]

_NO_KERNEL = re.compile(r"not a registered function|No Op registered|NOT_IMPLEMENTED|Could not find an implementation")


class Validator:
    """Runs the original once on every trial, and holds each later stage to those results.

    `network` is the original with its random operators pinned, and `feeds` are the inputs that it is checked on.
    """

    def __init__(self, part: Part, tolerance: Tolerance = None) -> None:
        if not part.name:  # else the names are those of the whole model's results
            check_names(tolerance, part.network.output_names)
        self.network = pin_draws(part.network)
        self._part, self._tolerance = part, tolerance
        self._precision = own_precision(part.network)
        self._probe = Probe(self.network, part.calls)
        self._results: dict[Trial, Feed] = {}
        self._refusals: dict[Trial, ConversionError] = {}
        reference = Reference(self.network, part.calls)
        for trial in part.trials:
            try:
                self._results[trial] = reference.run(trial.feed)
            except ConversionError as error:
                self._refusals[trial] = error
        self.method = reference.method
        self._cases = [Case(t.label, t.feed, want, want, t.given) for t, want in self._results.items()]
        self.feeds = [trial.feed for trial in self._results or part.trials]

    def _limits(self, stage: str, precision: str | None = None) -> Limits:
        on_cpu = stage in CPU_STAGES
        return Limits.of(on_cpu, coarsest(precision, self._precision), self._tolerance, tightest=on_cpu)

    def worst_feed(self, info: StageInfo) -> Feed:
        """The input on which a link did worst, which is the one to locate its fault with."""
        rows = [row for row in info.outputs if not row.passed] or (info.outputs if info.passed else [])
        label = max(rows, key=lambda row: excess(row.error, row.tolerance)).trial if rows else "".join(info.trials[-1:])
        return next((trial.feed for trial in self._part.trials if trial.label == label), self.feeds[0])

    def check_export(self) -> StageInfo | None:
        """PyTorch against the exported graph. None for a model that came as ONNX."""
        trials = [trial for trial in self._part.trials if trial.expected is not None]
        if not trials and not self._part.name and not self._part.calls:
            return None
        info = StageInfo("export", "PyTorch", f"exported graph ({self.method})", self._part.name)
        if not trials:
            return _unchecked(info, "PyTorch's results for this part are not known.")
        if not self._results and _NO_KERNEL.search(reason := str(self._refusals[trials[0]])):
            return _unchecked(info, reason)
        if drawn := random_outputs(self.network):
            info.note = f"Only the shape and type of {', '.join(drawn)} are checked, since PyTorch draws other numbers."
        cases = {self._export_case(trial, drawn): trial for trial in trials}

        def exported(case: Case) -> Feed:
            if cases[case] in self._refusals:
                raise self._refusals[cases[case]]
            return self._results[cases[case]]

        info = _compare(info, Judge("export", self._limits("export"), self._probe, list(cases)), exported)
        if info.checked and not info.passed:
            wrong = [row.output for row in info.outputs if not row.passed]
            info.note = f"{info.note} {export_fault(self._part, wrong, self.worst_feed(info))}".strip()
        return info

    def check(
        self,
        stage: str,
        candidate: Callable[[Feed], Feed],
        description: str,
        *,
        precision: str | None = None,
        repeats: int = 1,
        limits: Limits | None = None,
    ) -> StageInfo:
        """`candidate` takes and returns the original's types, and has its random operators pinned."""
        info = StageInfo(stage, f"original graph ({self.method})", description, self._part.name, note=self._caveats())
        cases = self._cases
        if not cases and stage == "engine" and self.network is self._part.network:
            cases = [Case(t.label, t.feed, t.expected, None, t.given) for t in self._part.trials if t.expected]
            info.reference, info.note = "PyTorch", ""
        if not cases:
            return _unchecked(info, f"There is nothing to compare with: {next(iter(self._refusals.values()), '')}")
        judge = Judge(stage, limits or self._limits(stage, precision), self._probe, cases)
        return _compare(info, judge, lambda case: candidate(case.feed), repeats)

    def _export_case(self, trial: Trial, drawn: Sequence[str]) -> Case:
        want, plain = dict(trial.expected or {}), self._results.get(trial)
        for name in drawn:
            if plain is not None and name in want and not mismatch(plain[name], want[name]):
                want[name] = plain[name]
        return Case(trial.label, trial.feed, want, plain, trial.given)

    def _caveats(self) -> str:
        notes = [f"Left out {trial.label}, which the original refuses: {why}" for trial, why in self._refusals.items()]
        if self.network is not self._part.network:
            notes.append("Random operators give the same draws on both sides.")
        for name in self.network.output_names if self._cases else ():
            if all(_is_all_nan(as_array(case.want[name])) for case in self._cases):
                notes.append(f"The original's '{name}' is all NaN on every input, which proves little. Give real data.")
        return " ".join(notes)


def score(info: StageInfo) -> float:
    """The worst error over its tolerance: at most 1 for a pass, infinite for a NaN, a shape or a failure to run."""
    if not info.passed and all(row.passed for row in info.outputs):
        return float("inf")
    return max((excess(row.error, row.tolerance) for row in info.outputs), default=0.0)


def compare_results(
    stage: str, rows: Sequence[tuple[str, Feed, Feed]], tolerance: Tolerance = None, precision: str | None = None
) -> StageInfo:
    """Judge results that exist already: (label, got, want). With no network to probe, no near tie is excused."""
    info = StageInfo(stage, "PyTorch", "converted model")
    if not rows:
        return _unchecked(info, "There were no calls to compare.")
    check_names(tolerance, dict.fromkeys(name for _, _, want in rows for name in want))
    types = {as_array(value).dtype.name for _, _, want in rows for value in want.values()}
    own = "bf16" if "bfloat16" in types else "fp16" if "float16" in types else None
    cases = {Case(label, {}, want): got for label, got, want in rows}
    limits = Limits.of(stage in CPU_STAGES, coarsest(precision, own), tolerance)
    return _compare(info, Judge(stage, limits, None, list(cases)), cases.__getitem__)


def _compare(info: StageInfo, judge: Judge, candidate: Callable[[Case], Feed], repeats: int = 1) -> StageInfo:
    from onnxtrt.accuracy.comparison import compare  # imports Polygraphy

    return compare(info, judge, candidate, repeats)


def _unchecked(info: StageInfo, reason: str) -> StageInfo:
    return dataclasses.replace(info, checked=False, passed=False, note=reason)


def _is_all_nan(array: np.ndarray) -> bool:
    return bool(array.size and is_float(array.dtype) and np.isnan(array.flat[0]) and np.isnan(array).all())
