"""The loops that end in an accurate model: an engine that is off goes back to precision, or loses its faulty nodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch

from onnxtrt import precision, validate
from onnxtrt.accuracy.draws import pin_draws
from onnxtrt.accuracy.limits import own_precision
from onnxtrt.accuracy.locate import Located, error_profile, locate
from onnxtrt.accuracy.reproducer import save_reproducer
from onnxtrt.errors import ConversionError
from onnxtrt.network import Network, take_ownership
from onnxtrt.partition import TENSORRT
from onnxtrt.partition.survey import cast_feed
from onnxtrt.pipeline.candidates import Candidates, Run
from onnxtrt.pipeline.describing import offenders, output_types
from onnxtrt.pipeline.faults import Faults
from onnxtrt.pipeline.fitting import Fit, Fitter
from onnxtrt.pipeline.job import Job
from onnxtrt.report.data import Divergence, StageInfo, TensorError
from onnxtrt.runtime.executor import Executor
from onnxtrt.tensors import torch_dtype

_REPEATS = 3
_SMALL_BYTES = 2**23
_SEARCH_BUILDS = 10
_UNRUNNABLE = 16  # nodes, found one at a time
_FAULTS = 6  # found and worked around, one after another


@dataclasses.dataclass(frozen=True, eq=False)
class Checked:
    """A fit, the executor that runs it, and the link of the chain that judged it, if one could."""

    fit: Fit
    outputs: dict[str, torch.dtype]
    executor: Executor
    stage: StageInfo | None

    @property
    def passed(self) -> bool:
        return self.stage is None or self.stage.passed or not self.stage.checked


class Checker:
    """Checks a fit and mends it if it can. `fit` is the latest; `divergences` are the faults found on the way."""

    def __init__(self, job: Job, validator: validate.Validator, fitter: Fitter, fit: Fit) -> None:
        self._job, self._validator, self._part = job, validator, fitter.part
        self.fitter, self.fit = fitter, fit
        self._candidates = Candidates(job, self._part)
        self._own_precision = own_precision(self._part.network)
        self.divergences: list[Divergence] = []
        self.profile: list[TensorError] = []

    def run(self, mend: bool) -> tuple[list[StageInfo], Checked | None]:
        """The links after export, and the result if all of them passed. Raises if it needs forbidden fallback."""
        self._require_allowed()
        repaired = self._check_surgery(locate=mend)
        if repaired.checked and not repaired.passed:
            return [repaired], None
        result = self._judge(self.fit, _REPEATS)
        if not result.passed and mend:
            with self._job.step("search"):
                result = self._remedy(result)
        self.fit = result.fit
        if result.passed:
            self._require_allowed()
        if result.passed or not self.profile:  # a profile from locating a fault is that of a discarded attempt
            self.profile = self._rounding_profile()
        stages = [repaired, *([result.stage] if result.stage else [])]
        if not self._job.has_gpu and any(segment.plan for segment in result.fit.segments):
            note = "there is no GPU: the engines were built, but not run"
            stages.append(StageInfo("engine", repaired.reference, "TensorRT", self._part.name, False, note=note))
        return stages, result if result.passed else None

    def _forbidden(self, fit: Fit) -> list[str]:
        """The nodes outside TensorRT, if the user allows none there."""
        return [] if self._job.options.may_fall_back else offenders(fit, self.fitter.outside)

    def _require_allowed(self) -> None:
        if found := self._forbidden(self.fit):
            way_out = "Write a .onnxtrt file" if self._job.options.one_engine else "Convert with fallback=True"
            raise ConversionError(
                "\n  ".join([f"TensorRT cannot take {len(found)} of the nodes:", *found])
                + f"\n{way_out}, which runs them in PyTorch or ONNX Runtime between engines; "
                "or replace them, with onnxtrt.register_symbolic or onnxtrt.register_pass."
            )

    def _outputs(self, fit: Fit) -> dict[str, torch.dtype]:
        return dict(zip(self._part.network.output_names, map(torch_dtype, output_types(self._part, fit)), strict=True))

    def _check_surgery(self, locate: bool) -> StageInfo:
        approximate = any(entry.accuracy == "approximate" for entry in self.fitter.rewrites.values())
        with self._job.step("validate"):
            run = self._candidates.on_cpu(self.fitter.unbuilt_segments(), self._outputs(self.fit))
            description = "the repaired graph" + (", with its approximations" if approximate else "")
            requested = self._job.options.precision if approximate else None
            stage = self._validator.check("surgery", run, description, precision=requested)
        if stage.checked and not stage.passed and locate:
            with self._job.step("search"):
                self._locate(stage, self._part.network, self.fitter.network, self._candidates.piece_on_cpu)
        return stage

    def _rounding_profile(self) -> list[TensorError]:
        """The report's plot of simulated error through the network: when it is asked for, or costs next to nothing."""
        reference, lowered = self.fitter.network, self.fit.partition.network
        if self.fit.assignment is None or not (self._job.options.error_plot or reference.weight_bytes < _SMALL_BYTES):
            return []
        with self._job.step("validate"):
            rounded = precision.simulate(pin_draws(lowered))
            return error_profile(pin_draws(reference), rounded, self.fitter.feeds[0], self._part.calls)

    def _judge(self, fit: Fit, repeats: int) -> Checked:
        job, outputs = self._job, self._outputs(fit)
        requested = fit.assignment.precision if fit.assignment else None
        with job.step("load"):
            take_ownership(segment.network for segment in fit.segments if segment.backend != TENSORRT)
            executor = Executor(fit.segments, self._part.calls, outputs, job.target, job.cache)
        with job.step("validate"):
            stage = None
            if job.has_gpu and any(segment.backend == TENSORRT for segment in fit.segments):
                run = self._candidates.on_gpu(executor, fit.segments, outputs)
                description = f"{job.target.platform['tensorrt']} on {job.target.gpu}"
                stage = self._validator.check("engine", run, description, precision=requested, repeats=repeats)
            elif requested or self._own_precision != "fp32":
                run = self._candidates.on_cpu(fit.segments, outputs, rounded=True)
                description = f"{requested or self._own_precision} rounding, simulated on the CPU"
                stage = self._validator.check("precision", run, description, precision=requested)
        return Checked(fit, outputs, executor, stage)

    def _remedy(self, result: Checked) -> Checked:
        result = self._make_runnable(result)
        if result.passed or result.stage is None or result.stage.verdict == "unstable":
            return result
        located = self._locate_in(result)
        half = self._job.options.precision or self._own_precision
        if half in ("fp16", "bf16") and (better := self._search(result, half)) is not None:
            self._remedied(located, "a search kept more nodes in fp32")
            return better
        return self._heal(result, located)

    def _make_runnable(self, result: Checked) -> Checked:
        """TensorRT makes some of its checks on dynamic shapes only when the engine runs."""
        for _ in range(_UNRUNNABLE):
            if result.passed or result.stage is None:
                break
            if not Faults(self.fitter).unrunnable(result.stage.note, result.fit.partition):
                break
            if self._forbidden(result.fit):
                break
            result = self._judge(self.fitter.fit(), _REPEATS)
        return result

    def _heal(self, result: Checked, located: Located | None) -> Checked:
        faults = Faults(self.fitter)
        for tries_left in reversed(range(_FAULTS)):
            stage, graph = result.stage, self.fitter.network
            if located is None or stage is None or (stage.name, stage.verdict) != ("engine", "wrong"):
                break
            if (remedy := faults.work_around(located, result.fit.partition, last_try=not tries_left)) is None:
                break
            if self._forbidden(result.fit):
                break
            fit = self.fitter.fit(result.fit.assignment if self.fitter.network is graph else None)
            self._remedied(located, remedy)
            if (result := self._judge(fit, _REPEATS)).passed:
                break
            located = self._locate_in(result)
        return result

    def _search(self, result: Checked, half: str) -> Checked | None:
        def score(assignment: precision.Assignment) -> float:
            stage = self._judge(self.fitter.fit(assignment), repeats=1).stage
            return validate.score(stage) if stage else 0.0

        fitter = self.fitter
        start = result.fit.assignment or fitter.choose(half)
        if result.fit.assignment is None and score(start) <= 1:
            found: precision.Assignment | None = start
        else:
            found = precision.search(fitter.network, start, fitter.feeds, self._part.calls, score, _SEARCH_BUILDS)
        better = self._judge(fitter.fit(found), _REPEATS) if found else None
        return better if better and better.passed else None

    def _remedied(self, located: Located | None, remedy: str) -> None:
        if located is not None:
            self.divergences[-1].remedy = remedy

    def _locate_in(self, result: Checked) -> Located | None:
        assert result.stage is not None
        on_gpu = result.stage.name == "engine"

        def run(piece: Network) -> Run:
            if on_gpu:
                return self._candidates.piece_on_gpu(piece, self.fitter.outside)
            return self._candidates.piece_on_cpu(piece, rounded=True)

        return self._locate(result.stage, self.fitter.network, result.fit.partition.network, run)

    def _locate(
        self, stage: StageInfo, reference: Network, candidate: Network, run: Callable[[Network], Run]
    ) -> Located | None:
        feed = cast_feed(reference, self._validator.worst_feed(stage))
        tolerances = {output.output: output.tolerance for output in stage.outputs}
        failed = next((output.output for output in stage.outputs if not output.passed), None)
        pinned = pin_draws(reference), pin_draws(candidate)
        located = locate(*pinned, run, feed, tolerances, self._part.calls, output=failed)
        if located is not None:
            self.divergences.append(Divergence(stage.name, located.first, self._part.name))
            self.profile = located.profile
            if self._job.options.reproducer is not None and len(self.divergences) == 1:
                save_reproducer(self._job.options.reproducer, located)
        return located
