"""Taking one graph through the stages: export check, surgery, precision, partition, build, and the engines' check."""

from __future__ import annotations

import dataclasses

from onnxtrt.core.network import describe, take_ownership
from onnxtrt.core.program import Part
from onnxtrt.errors import ConversionError
from onnxtrt.pipeline.checking import Attempt, check_build, check_surgery, try_recipe
from onnxtrt.pipeline.describing import add_to_report, output_dtypes
from onnxtrt.pipeline.diagnosing import Diagnosis
from onnxtrt.pipeline.engines import accepted_by_parser, build_engines, start_building
from onnxtrt.pipeline.job import Job
from onnxtrt.pipeline.mistranslations import without_mistranslations
from onnxtrt.pipeline.recipe import Recipe, repaired
from onnxtrt.pipeline.remedies import Situation, mend
from onnxtrt.pipeline.remembering import Findings, RecipeCache
from onnxtrt.pipeline.task import Task
from onnxtrt.pipeline.tuning import Contest, for_speed
from onnxtrt.report.data import StageInfo
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.part import BuiltPart
from onnxtrt.validate import Validator

_EXPORTS = 4  # each leaves to PyTorch the operators that were mistranslated on one trial


@dataclasses.dataclass(frozen=True, eq=False)
class ConvertedPart:
    task: Task
    built: BuiltPart
    executor: Executor


def convert_part(job: Job, part: Part) -> ConvertedPart:
    with job.references_for(part):
        return _convert(job, part)


def _convert(job: Job, part: Part) -> ConvertedPart:
    task = _check_export(job, part)
    first, diagnosis, cache = repaired(task), Diagnosis(task), RecipeCache(task)
    attempt = _as_remembered(task, first, diagnosis, cache) or _from_the_beginning(task, first, diagnosis, cache)
    add_to_report(task, attempt.recipe, attempt.build)
    _refuse_fallback(job, attempt.recipe)
    _conclude(task, attempt, diagnosis)
    return _finished(task, attempt)


def _from_the_beginning(task: Task, first: Recipe, diagnosis: Diagnosis, cache: RecipeCache) -> Attempt:
    job, earlier_notes = task.job, len(task.job.report.notes)
    plain = accepted_by_parser(task, first)
    fast, rival = for_speed(task, plain, timed=job.is_large_on_gpu(task.part))
    attempt = _first_attempt(task, fast, rival)
    situation = Situation(task, plain, diagnosis)
    if attempt.failed and situation.allows(attempt.recipe):
        attempt = mend(situation, attempt)
        if fast.is_rewritten_for_speed and not attempt.recipe.is_rewritten_for_speed:
            job.note("The rewrites for speed are left out, because the model did not pass with them.")
    if not attempt.failed and situation.allows(attempt.recipe):
        cache.remember(attempt.recipe, Findings(job.report.notes[earlier_notes:], diagnosis.divergences))
    return attempt


def _first_attempt(task: Task, fast: Recipe, rival: Recipe) -> Attempt:
    """The graph is checked, and the contested rewrites are timed, while the workers build."""
    builder = task.job.builder
    try:
        draft = start_building(task, fast)
    except ConversionError:  # the graph does not run, so its ranges cannot be measured. The check says why.
        return try_recipe(task, fast)
    contest = None if rival is fast else Contest(task, draft.recipe, rival)
    if (attempt := check_surgery(task, fast)).failed:
        builder.abandon()
        return attempt
    if contest is not None and contest.rival_wins():
        builder.abandon()
        return _first_attempt(task, rival, rival)
    return check_build(task, build_engines(task, draft), attempt)


def _as_remembered(task: Task, first: Recipe, diagnosis: Diagnosis, cache: RecipeCache) -> Attempt | None:
    if (known := cache.recall(first)) is None:
        return None
    recipe, findings = known
    if (attempt := try_recipe(task, recipe)).failed:
        return None
    for note in findings.notes:
        task.job.note(note)
    diagnosis.divergences += findings.divergences
    return attempt


def _check_export(job: Job, part: Part) -> Task:
    for note in part.notes:
        job.note(note)
    for exports_left in reversed(range(_EXPORTS)):
        with job.step("validate"):
            validator = Validator(part, job.options.tolerance)
            stage = validator.check_export()
        again = stage and exports_left and without_mistranslations(job, part, stage, validator.worst_feed(stage))
        if not again:
            break
        part = again
    job.require([stage] if stage else [])
    return Task(job, part, validator)


def _refuse_fallback(job: Job, recipe: Recipe) -> None:
    """Raises if any node is outside TensorRT, and the user allows none there."""
    found = [f"{describe(node)}: {recipe.outside[node.name]}" for node in recipe.nodes_outside]
    if found and not job.options.may_fall_back:
        way_out = "Write a .onnxtrt file" if job.options.one_engine else "Convert with fallback=True"
        raise ConversionError(
            "\n  ".join([f"TensorRT cannot take {len(found)} of the nodes:", *found])
            + f"\n{way_out}, which runs them in PyTorch or ONNX Runtime between engines; "
            "or replace them, with onnxtrt.register_symbolic or onnxtrt.register_pass."
        )


def _conclude(task: Task, attempt: Attempt, diagnosis: Diagnosis) -> None:
    """Put the checks into the report. Raises AccuracyError if one failed."""
    job, stages = task.job, list(attempt.stages)
    if attempt.failed or not job.report.error_profile:
        job.report.error_profile = diagnosis.error_profile(attempt)
    job.report.divergences += diagnosis.divergences
    if not job.has_gpu and attempt.build and any(segment.plan for segment in attempt.build.segments):
        note = "there is no GPU: the engines were built, but not run"
        stages.append(StageInfo("engine", attempt.surgery.reference, "TensorRT", task.part.name, False, note=note))
    job.require(stages)


def _finished(task: Task, attempt: Attempt) -> ConvertedPart:
    assert attempt.build is not None and attempt.executor is not None
    part, network, segments = task.part, attempt.build.partition.network, attempt.build.segments
    take_ownership([network, *(segment.network for segment in segments)])
    outputs = output_dtypes(part, attempt.build.partition)
    feeds = [{name: array.copy() for name, array in feed.items()} for feed in task.validator.feeds]
    built = BuiltPart(
        part.name, network, segments, part.signature, outputs, part.convention, part.state, part.calls, feeds
    )
    return ConvertedPart(task, built, attempt.executor)
