"""Taking one graph through the stages: export check, surgery, precision, partition, build, and the engines' check."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence

from onnxtrt.core.network import Feed, describe, take_ownership
from onnxtrt.core.program import Part
from onnxtrt.errors import ConversionError
from onnxtrt.pipeline.checking import Attempt, check_build, check_surgery, try_recipe
from onnxtrt.pipeline.describing import add_to_report, output_dtypes
from onnxtrt.pipeline.detection import with_fixed_sizes, with_original
from onnxtrt.pipeline.diagnosing import Diagnosis
from onnxtrt.pipeline.engines import accepted_by_parser, build_engines, start_building
from onnxtrt.pipeline.job import Job
from onnxtrt.pipeline.mistranslations import without_mistranslations
from onnxtrt.pipeline.profiles import FixedProfiles
from onnxtrt.pipeline.profiles.given import with_given_profiles
from onnxtrt.pipeline.quantising import MARGINS, meets_tolerance, quantised
from onnxtrt.pipeline.quantising.timing import time_against_fp16
from onnxtrt.pipeline.racing import Race
from onnxtrt.pipeline.recipe import Decisions, Recipe, repaired
from onnxtrt.pipeline.remedies import Situation, mend
from onnxtrt.pipeline.remembering import PartCache, Recall
from onnxtrt.pipeline.task import Task
from onnxtrt.pipeline.tuning import Bout, Contest, for_speed
from onnxtrt.quantisation.inspection import is_quantised
from onnxtrt.report.data import StageInfo
from onnxtrt.runtime.devices import why_no_gpu
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.part import BuiltPart
from onnxtrt.validate import Validator

_EXPORTS = 4  # each leaves to PyTorch the operators that were mistranslated on one trial


@dataclasses.dataclass(frozen=True, eq=False)
class ConvertedPart:
    task: Task
    built: BuiltPart
    executor: Executor
    is_from_cache: bool = False
    decisions: Decisions | None = None


def convert_part(job: Job, part: Part, recall: Recall | None = None) -> ConvertedPart:
    """With `recall`, the result may come from the cache, and the caller must check it."""
    for note in part.notes:
        job.note(note)
    with job.references_for(part):
        return _export_checked(job, part, recall, _EXPORTS - 1)


def _export_checked(job: Job, part: Part, recall: Recall | None, exports_left: int) -> ConvertedPart:
    with job.step("validate"):
        validator = Validator(part, job.options.tolerance, job.options.progress)
    task, cache, wants_profile = Task(job, part, validator), PartCache(job, part), not job.report.error_profile
    if recall and (recalled := _recalled(task, cache, recall)):
        return recalled
    job.start_workers_for(part)
    with job.step("validate"):
        stage = validator.check_export()
    if again := stage and without_mistranslations(job, part, stage, validator.worst_feed(stage), exports_left > 0):
        return _export_checked(job, again, recall, exports_left - 1)
    if stage and stage.checked and not stage.passed:
        job.require([stage])
    with job.own_report() as report:
        report.stages += [stage] if stage else []
        converted = _convert_as_asked(task, wants_profile)
    cache.remember(converted.built, report)
    return converted


def _convert_as_asked(task: Task, wants_profile: bool) -> ConvertedPart:
    """For 8 bits, what is converted is a quantised form of the graph. If its engines miss the tolerance that it met,
    it is made again with more room to spare."""
    job = task.job
    before = {key: entries for key, entries in vars(job.report).items() if isinstance(entries, list)}
    for margin in MARGINS:
        vars(job.report).update(copy.deepcopy(before))
        with quantised(task, margin) as inner:
            converted = _convert(inner, wants_profile)
        if inner.choice is None or meets_tolerance(task, converted.executor):
            break
    built = with_original(converted.built, task.part)
    if job.has_gpu and is_quantised(inner.part.network):
        time_against_fp16(job, job.report.quantisation[-1], built)
    return dataclasses.replace(converted, task=task, built=built)


def repeat_part(job: Job, part: Part, decisions: Decisions) -> ConvertedPart:
    """For new weights: every check is made, but nothing is searched for, timed or mended."""
    for note in part.notes:
        job.note(note)
    job.start_workers_for(part)
    with job.references_for(part):
        with job.step("validate"):
            task = Task(job, part, Validator(part, job.options.tolerance, job.options.progress))
        job.builder.compiled.update(decisions.compiled)
        draft = start_building(task, decisions.repeated(task))
        profiles, race = FixedProfiles(task), Race(task, decisions.kernels)
        profiles.start(draft.partition)
        race.start(draft.partition)
        with job.step("validate"):
            job.require(list(filter(None, [task.validator.check_export()])))
        attempt = check_surgery(task, draft.recipe)
        attempt = attempt if attempt.failed else check_build(task, build_engines(task, draft), attempt)
        add_to_report(task, attempt.recipe, attempt.build)
        _conclude(task, attempt, Diagnosis(task))
        return _finished(task, attempt, profiles, race)


def _recalled(task: Task, cache: PartCache, recall: Recall) -> ConvertedPart | None:
    job, part = task.job, task.part
    with job.step("load"):
        if (entry := cache.entry(recall)) is None:
            return None
    job.add(entry.report)
    built = with_original(entry.built(part, _own_feeds(task)), part)
    return ConvertedPart(task, built, entry.executor, is_from_cache=True)


def _convert(task: Task, wants_profile: bool) -> ConvertedPart:
    job, diagnosis, profiles, race = task.job, Diagnosis(task), FixedProfiles(task), Race(task)
    plain = accepted_by_parser(task, with_fixed_sizes(task, repaired(task)))
    fast, bouts = for_speed(task, plain, timed=job.is_large_on_gpu(task.part))
    attempt = _first_attempt(task, fast, bouts, profiles, race)
    situation = Situation(task, plain, diagnosis)
    if attempt.failed and situation.allows(attempt.recipe):
        attempt = mend(situation, attempt)
        if fast.is_rewritten_for_speed and not attempt.recipe.is_rewritten_for_speed:
            job.note("The rewrites for speed are left out, because the model did not pass with them.")
    add_to_report(task, attempt.recipe, attempt.build)
    _refuse_fallback(job, attempt.recipe)
    if attempt.failed or wants_profile:
        job.report.error_profile = diagnosis.error_profile(attempt)
    _conclude(task, attempt, diagnosis)
    return _finished(task, attempt, profiles, race)


def _first_attempt(task: Task, fast: Recipe, bouts: Sequence[Bout], profiles: FixedProfiles, race: Race) -> Attempt:
    """The graph is checked, and the contested rewrites and the hot layers are timed, while the workers build."""
    builder = task.job.builder
    try:
        draft = start_building(task, fast)
    except ConversionError:  # the graph does not run, so its ranges cannot be measured. The check says why.
        return try_recipe(task, fast)
    contest = Contest(task, bouts, draft.recipe.assignment) if bouts else None
    if (attempt := check_surgery(task, fast)).failed:
        builder.abandon()
        return attempt
    if contest is not None:
        race.time_layers(draft.partition)
        if (faster := contest.faster_recipe()) is not None:
            builder.abandon()
            return _first_attempt(task, faster, (), profiles, race)
    profiles.start(draft.partition)
    race.start(draft.partition)
    return check_build(task, build_engines(task, draft), attempt)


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
    job.report.divergences += diagnosis.divergences
    if not job.has_gpu and attempt.build and any(segment.plan for segment in attempt.build.segments):
        note = f"there is no GPU, so the engines were built, but not run: {why_no_gpu()}"
        stages.append(StageInfo("engine", attempt.surgery.reference, "TensorRT", task.part.name, False, note=note))
    job.require(stages)


def _finished(task: Task, attempt: Attempt, profiles: FixedProfiles, race: Race) -> ConvertedPart:
    assert attempt.build is not None and attempt.executor is not None
    part, network, segments = task.part, attempt.build.partition.network, attempt.build.segments
    take_ownership([network, *(segment.network for segment in segments)])
    outputs = output_dtypes(part, attempt.build.partition)
    feeds = _own_feeds(task)
    built = BuiltPart(
        part.name, network, segments, part.signature, outputs, part.convention, part.state, part.calls, feeds
    )
    built = with_original(built, part)
    built, executor = profiles.finish(built, attempt.executor)
    built, executor = race.finish(with_given_profiles(task, built), executor)
    wins = race.wins if built.has_other_kernels else ()
    decisions = dataclasses.replace(Decisions.of(attempt.recipe), kernels=wins, compiled=task.job.builder.compiled)
    return ConvertedPart(task, built, executor, decisions=decisions)


def _own_feeds(task: Task) -> list[Feed]:
    return [{name: array.copy() for name, array in feed.items()} for feed in task.validator.feeds]
