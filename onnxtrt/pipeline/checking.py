"""One attempt: a recipe is checked, built, and checked again as engines."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from onnxtrt.core.network import Feed, take_ownership
from onnxtrt.core.segments import TENSORRT
from onnxtrt.errors import EngineError
from onnxtrt.pipeline import candidates
from onnxtrt.pipeline.describing import output_dtypes
from onnxtrt.pipeline.engines import Build, Draft, build_engines
from onnxtrt.pipeline.recipe import Recipe
from onnxtrt.pipeline.task import Task
from onnxtrt.report.data import StageInfo
from onnxtrt.runtime.executor import Executor

REPEATS = 3  # runs of an engine on each trial, since some faults come and go


@dataclasses.dataclass(frozen=True, eq=False)
class Attempt:
    """How far a recipe got. If its `surgery` check fails it is not built.

    `final` is the check of the engines, or without a GPU that of their simulated rounding, if they round.
    `run_error` is what an engine raised instead of giving a result.
    """

    recipe: Recipe
    surgery: StageInfo
    build: Build | None = None
    executor: Executor | None = None
    final: StageInfo | None = None
    run_error: EngineError | None = None

    @property
    def stages(self) -> Sequence[StageInfo]:
        return [self.surgery] if self.final is None else [self.surgery, self.final]

    @property
    def failed(self) -> StageInfo | None:
        return next((stage for stage in self.stages if stage.checked and not stage.passed), None)


def check_surgery(task: Task, recipe: Recipe) -> Attempt:
    """The repaired graph against the original, at the model's own precision."""
    approximate = any(entry.accuracy == "approximate" for entry in recipe.rewrites)
    description = "the repaired graph" + (", with its approximations" if approximate else "")
    with task.job.step("validate"):
        partition = recipe.partition()
        run = candidates.unbuilt(task, partition, output_dtypes(task.part, partition))
        requested = task.job.options.precision if approximate else None
        return Attempt(recipe, task.validator.check("surgery", run, description, precision=requested))


def try_recipe(task: Task, recipe: Recipe, earlier: Attempt | None = None, repeats: int = REPEATS) -> Attempt:
    """The surgery check of an `earlier` attempt on the same graph is not made again."""
    checked = _surgery_checked(task, recipe, earlier)
    return checked if checked.failed else check_build(task, build_engines(task, recipe), checked, repeats)


def check_build(task: Task, build: Build, earlier: Attempt, repeats: int = REPEATS) -> Attempt:
    checked = _surgery_checked(task, build.recipe, earlier)  # the builder's refusals may have brought more rewrites
    if checked.failed:
        return checked
    job, segments, outputs = task.job, build.segments, output_dtypes(task.part, build.partition)
    with job.step("load"):
        take_ownership(segment.network for segment in segments if segment.backend != TENSORRT)
        executor = Executor(segments, task.part.calls, outputs, job.target, job.cache)
    attempt = dataclasses.replace(checked, build=build, executor=executor)
    requested = build.recipe.assignment.precision if build.recipe.assignment else None
    with job.step("validate"):
        if job.has_gpu and (any(s.backend == TENSORRT for s in segments) or build.partition.nodes_with_kernels()):
            run = candidates.on_gpu(task, executor, segments, outputs)
            return _check_engines(task, attempt, run, requested, repeats)
        if requested or task.validator.own_precision != "fp32":
            return dataclasses.replace(attempt, final=check_rounding(task, build))
    return attempt


def check_rounding(task: Task, draft: Draft) -> StageInfo:
    """The graph with its rounding simulated on the CPU, which needs no build."""
    partition, requested = draft.partition, draft.recipe.assignment.precision if draft.recipe.assignment else None
    segments = [partition.candidates(backend, indices)[-1] for backend, indices in partition.groups]
    run = candidates.on_cpu(task, segments, output_dtypes(task.part, partition), rounded=True)
    description = f"{requested or task.validator.own_precision} rounding, simulated on the CPU"
    return task.validator.check("precision", run, description, precision=requested)


def _surgery_checked(task: Task, recipe: Recipe, earlier: Attempt | None) -> Attempt:
    if earlier is not None and earlier.recipe.network is recipe.network:
        return Attempt(recipe, earlier.surgery)
    return check_surgery(task, recipe)


def _check_engines(task: Task, attempt: Attempt, run: candidates.Run, requested: str | None, repeats: int) -> Attempt:
    errors: list[EngineError] = []

    def watched(feed: Feed) -> Feed:
        try:
            return run(feed)
        except EngineError as error:
            errors.append(EngineError(str(error), error.names))  # without the traceback, which holds GPU memory
            raise

    target = task.job.target
    description = f"{target.platform['tensorrt']} on {target.gpu}"
    stage = task.validator.check("engine", watched, description, precision=requested, repeats=repeats)
    return dataclasses.replace(attempt, final=stage, run_error=errors[0] if errors else None)
