"""Checking, stage by stage, that a conversion computes what the original does.

PyTorch is compared with the exported graph. Every later stage is compared with that graph as ONNX Runtime runs it, so
the first check to fail belongs to the stage that brought the error in.
"""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from onnxtrt.core.dtypes import is_float
from onnxtrt.core.network import Feed, Network
from onnxtrt.core.options import EIGHT_BITS, Tolerance
from onnxtrt.core.program import Call, Part, Trial
from onnxtrt.core.signature import Signature
from onnxtrt.core.tolerances import Precision, output_precisions
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.reference import open_reference
from onnxtrt.reference.fast import open_fast_reference, reference_device
from onnxtrt.reference.runner import MissingKernel
from onnxtrt.report.data import StageInfo
from onnxtrt.surgery.random_numbers import has_random_shapes, pin_random_numbers, random_outputs
from onnxtrt.validating.comparison import run_check
from onnxtrt.validating.excuses.near_ties import GraphEvidence
from onnxtrt.validating.excuses.probe import Probe
from onnxtrt.validating.judge import Case, Judge
from onnxtrt.validating.levels import outputs_behind_quantisers
from onnxtrt.validating.limits import Limits, check_names, precisions_of
from onnxtrt.validating.measure import as_array, excess, mismatch
from onnxtrt.validating.padded import Trimming
from onnxtrt.validating.statistics import split
from onnxtrt.validating.wording import failure_message

__all__ = ["Validator", "always_nan", "compare_results", "failure_message", "score"]


@dataclasses.dataclass
class _Runs:
    """The original graph on the trials. If it ran on a GPU, `in_onnx_runtime` has the first trial's results as well."""

    results: dict[Trial, Feed] = dataclasses.field(default_factory=dict)
    refusals: dict[Trial, ConversionError] = dataclasses.field(default_factory=dict)
    method: str = ""
    all_nan: Sequence[str] = ()
    in_onnx_runtime: Future[Feed] | None = None


class Validator:
    """Runs the original once on every trial, when first needed, and compares each later stage with those results.

    `network` is the original with its random operators pinned, and `feeds` are the inputs that it is checked on.
    `title` is what the report calls it.
    """

    def __init__(
        self,
        part: Part,
        tolerance: Tolerance = None,
        progress: Callable[[str], None] = lambda step: None,
        title: str = "original graph",
    ) -> None:
        if not part.name:  # else the names are those of the whole model's results
            check_names(tolerance, part.network.output_names)
        self.network = pin_random_numbers(part.network)
        self._part, self._tolerance, self._title = part, tolerance, title
        self._quantised = outputs_behind_quantisers(part.network)
        self.precisions = output_precisions(part.network)
        self.own_precision = Precision.coarsest(self.precisions.values()).name
        self._is_exported = all(trial.expected is not None for trial in part.trials)
        open_graph = open_fast_reference if self._is_exported else open_reference
        self._probe = Probe(self.network, part.calls, progress, open_graph)
        self.feeds = [trial.feed for trial in part.trials if self._is_exported or trial in self._results]
        self.feeds = self.feeds or [trial.feed for trial in part.trials]

    @functools.cached_property
    def _original(self) -> _Runs:
        """The kernels on the GPU answer only for graphs whose results PyTorch has given too."""
        part, device = self._part, reference_device()
        if self._is_exported:
            reference = open_fast_reference(self.network, part.calls)
        else:
            reference = open_reference(self.network, part.calls, device=device or "cpu")
        runs = _Runs()
        known = {t: t.computed for t in part.trials if t.computed and self.network is part.network}  # unless pinned
        for trial in part.trials:
            try:
                runs.results[trial] = known[trial].results if trial in known else reference.run(trial.feed)
            except ConversionError as error:
                runs.refusals[trial] = error
        runs.method = [*known.values()][-1].method if known else reference.method
        runs.all_nan = self._uncompared_outputs(runs.results)
        if self._is_exported and device is not None and runs.results:
            runs.in_onnx_runtime = _run_in_background(self.network, part.calls, next(iter(runs.results)).feed)
        return runs

    @property
    def _results(self) -> Mapping[Trial, Feed]:
        return self._original.results

    @functools.cached_property
    def _cases(self) -> list[Case]:
        return [Case(t.label, t.feed, want, self._evidence(t), t.given) for t, want in self._results.items()]

    def _limits(self, stage: str, precision: str | None = None) -> Limits:
        limits = Limits.for_stage(stage, precision, self._tolerance, self.precisions)
        return dataclasses.replace(limits, quantised=self._quantised)

    def _evidence(self, trial: Trial) -> GraphEvidence:
        return GraphEvidence(self._probe, trial.feed, lambda: self._results.get(trial, {}))

    @property
    def known_trials(self) -> list[Trial]:
        """The trials for which the original's results are known, in their order."""
        return [trial for trial in self._part.trials if trial.expected is not None or trial in self._results]

    def worst_feed(self, info: StageInfo) -> Feed:
        """The input on which a check did worst, which is the one to locate its fault with."""
        rows = [row for row in info.outputs if not row.passed] or (info.outputs if info.passed else [])
        label = max(rows, key=lambda row: excess(row.error, row.tolerance)).trial if rows else "".join(info.trials[-1:])
        return next((trial.feed for trial in self._part.trials if trial.label == label), self.feeds[0])

    def check_export(self) -> StageInfo | None:
        """PyTorch against the exported graph. None for a model that came as ONNX."""
        trials = [trial for trial in self._part.trials if trial.expected is not None]
        if not trials and not self._part.name and not self._part.calls:
            return None
        info = StageInfo("export", "PyTorch", f"exported graph ({self._original.method})", self._part.name)
        if not trials:
            return _unchecked(info, "PyTorch's results for this part are not known.")
        if not self._results and isinstance(self._original.refusals[trials[0]], MissingKernel):
            return _unchecked(info, str(self._original.refusals[trials[0]]))
        if random := random_outputs(self.network):
            info.note = _random_note(random)
        cases = [self._case(trial, self._results.get(trial, {}), random, mirrored=True) for trial in trials]
        trial_of = {id(case.feed): trial for case, trial in zip(cases, trials, strict=True)}

        def exported(feed: Feed) -> Feed:
            if (trial := trial_of[id(feed)]) in self._original.refusals:
                raise self._original.refusals[trial]
            return self._results[trial]

        return run_check(info, Judge("export", self._limits("export"), cases), self._part.signature, exported)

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
        info = StageInfo(
            stage, f"{self._title} ({self._original.method})", description, self._part.name, note=self._caveats()
        )
        cases = self._cases
        if not cases and stage == "engine" and self.network is self._part.network:
            cases = [Case(t.label, t.feed, t.expected, None, t.given) for t in self._part.trials if t.expected]
            info.reference, info.note = "PyTorch", ""
        elif stage == "engine" and (in_onnx_runtime := self._original.in_onnx_runtime) is not None:
            try:
                cases = [dataclasses.replace(cases[0], want=in_onnx_runtime.result(), scales={}), *cases[1:]]
                info.reference = f"{self._title} (ONNX Runtime on the {cases[0].label}, else {self._original.method})"
            except ConversionError as error:
                info.note = f"{info.note} Not compared with ONNX Runtime: {error}".strip()
        if not cases:
            return _unchecked(
                info, f"There is nothing to compare with: {next(iter(self._original.refusals.values()), '')}"
            )
        limits = dataclasses.replace(limits or self._limits(stage, precision), quantised=self._quantised)
        judge, run = Judge(stage, limits, cases), Trimming(candidate, self._run_original, self.network.output_names)
        return run.noted(run_check(info, judge, self._part.signature, run, repeats))

    def check_quantised(
        self, candidate: Callable[[Feed], Feed], description: str, trials: Collection[Trial]
    ) -> StageInfo:
        """A quantised form of the graph against the graph itself, on these trials together."""
        info = StageInfo("quantisation", f"{self._title} ({self._original.method})", description, self._part.name)
        cases = [case for trial, case in zip(self._results, self._cases, strict=True) if trial in trials]
        if not cases:
            return _unchecked(info, "The original graph does not run on the calls that were held out.")
        judge = Judge(info.name, self._limits(info.name, EIGHT_BITS[0]), cases)
        return run_check(info, judge, Signature(()), Trimming(candidate, self._run_original, self.network.output_names))

    def _run_original(self, feed: Feed) -> Feed:
        return open_fast_reference(self.network, self._part.calls).run(feed)

    def check_calls(self, results: Mapping[Trial, Feed], precision: str | None) -> StageInfo:
        """What the converted model returned for `known_trials`, called one after another, against the original."""
        from_torch = any(trial.expected is not None for trial in results)
        reference = "PyTorch" if from_torch else f"{self._title} ({self._original.method})"
        info = StageInfo("call", reference, "the converted model, called as its user calls it")
        if random := random_outputs(self.network, self._part.state):
            info.note = _random_note(random)
        if precision in EIGHT_BITS and (held_out := split(self.known_trials)[1]):
            results = {trial: got for trial, got in results.items() if trial in held_out}
        cases = {self._case(trial, got, random, mirrored=False): got for trial, got in results.items()}
        for case, got in cases.items():
            for name in {state.output for state in self._part.state} - got.keys():
                del case.want[name]
        return run_check(info, Judge("call", self._limits("call", precision), list(cases)), self._part.signature, cases)

    def _case(self, trial: Trial, got: Feed, random: list[str], mirrored: bool) -> Case:
        """The original's own results, in which the `random` outputs take their values from `got`."""
        want = dict(self._results[trial] if trial.expected is None else trial.expected)
        for name in random:
            if (
                name in got
                and name in want
                and (not mismatch(got[name], want[name]) or has_random_shapes(self.network))
            ):
                want[name] = got[name]
        return Case(trial.label, dict(trial.feed), want, self._evidence(trial), trial.given, mirrored)

    def _uncompared_outputs(self, results: Mapping[Trial, Feed]) -> list[str]:
        """The outputs that are all NaN on every trial. Raises InputError if all are, or if an input is too."""
        outputs = always_nan(list(results.values()))
        inputs = always_nan([trial.feed for trial in results])
        if outputs and not self._part.name and (inputs or len(outputs) == len(self.network.output_names)):
            cause = f", and so is the input '{inputs[0]}'" if inputs else ""
            raise InputError(
                f"nothing can be compared: the original's output '{outputs[0]}' is all NaN on every trial{cause}. "
                "Give data on which it has real values, with --inputs (in Python: the sample or `inputs`)."
            )
        return outputs

    def _caveats(self) -> str:
        notes = [
            f"Left out {trial.label}, which the original refuses: {why}"
            for trial, why in self._original.refusals.items()
        ]
        if self.network is not self._part.network:
            notes.append("Random operators give the same numbers on both sides.")
        notes += [
            f"'{name}' is not checked: it is all NaN on every trial. Give real data." for name in self._original.all_nan
        ]
        return " ".join(notes)


def _run_in_background(network: Network, calls: Mapping[str, Call], feed: Feed) -> Future[Feed]:
    """In ONNX Runtime on the CPU, with half of the cores: the builders need the others."""
    threads = ThreadPoolExecutor(1)
    result = threads.submit(open_reference(network, calls, threads=max((os.cpu_count() or 1) // 2, 1)).run, feed)
    threads.shutdown(wait=bool(calls))  # the user's own operators may not expect a second thread
    return result


def score(info: StageInfo) -> float:
    """The worst error over its tolerance: at most 1 for a pass, infinite for a NaN, a shape or a failure to run."""
    if not info.passed and all(row.passed for row in info.outputs):
        return float("inf")
    return max((excess(row.error, row.tolerance) for row in info.outputs), default=0.0)


def compare_results(stage: str, cases: Mapping[Case, Feed], limits: Limits) -> StageInfo:
    """Judge results that exist already. An output of a half type gets that type's tolerance.

    Results are looked up by the identity of their feed, so each case gets a feed of its own.
    """
    info = StageInfo(stage, "PyTorch", "converted model")
    own = precisions_of({name: value for case in cases for name, value in case.want.items()})
    if not own:
        return _unchecked(info, "Every result depends on random numbers.")
    check_names(limits.tolerance, own)
    if limits.precision in EIGHT_BITS:  # the sample and the made-up calls may leave the calibrated ranges
        cases = {case: got for case, got in cases.items() if case.label.startswith("inputs[")} or cases
    cases = {dataclasses.replace(case, feed=dict(case.feed)): got for case, got in cases.items()}
    return run_check(info, Judge(stage, limits.no_finer_than(own), list(cases)), Signature(()), cases)


def _random_note(outputs: Sequence[str]) -> str:
    return f"Only the shape and type of {', '.join(outputs)} are checked, since they are random."


def _unchecked(info: StageInfo, reason: str) -> StageInfo:
    return dataclasses.replace(info, checked=False, passed=False, note=reason)


def always_nan(feeds: Sequence[Feed]) -> list[str]:
    """The names whose values are all NaN in every feed. Empty arrays count neither way."""

    def is_all_nan(name: str) -> bool:
        arrays = [array for feed in feeds if (array := as_array(feed[name])).size]
        return bool(arrays) and all(is_float(a.dtype) and np.isnan(a.flat[0]) and np.isnan(a).all() for a in arrays)

    return list(filter(is_all_nan, feeds[0])) if feeds else []
