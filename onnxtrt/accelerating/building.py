"""The order of the work: record the job, convert its parts, and check it as a whole."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from onnxtrt.accelerating.built import Built
from onnxtrt.accelerating.capturing import Survey, survey
from onnxtrt.accelerating.checking import check_job
from onnxtrt.accelerating.recording import Recorder
from onnxtrt.accelerating.standin import home_of, modules_of, state_of
from onnxtrt.capture.fingerprint import fingerprint, with_results
from onnxtrt.capture.source import NeedsHost
from onnxtrt.core.names import listed
from onnxtrt.core.options import Options
from onnxtrt.core.program import Part
from onnxtrt.errors import AccuracyError, ConversionError, InputError
from onnxtrt.generation.sizes import part_names
from onnxtrt.pipeline.converting import ConvertedPart, convert_part
from onnxtrt.pipeline.job import Job, open_job
from onnxtrt.pipeline.remembering import Recall
from onnxtrt.pipeline.updating import Blueprint, continue_report, quick_or_anew
from onnxtrt.report import Report
from onnxtrt.report.progress import progress
from onnxtrt.runtime.archive import SavedModel
from onnxtrt.runtime.part import PartRunner

Run = Callable[[Any], Any]


def build(subject: Any, run: Run, options: Options, recall: bool = True) -> Built:
    """`subject` is a private copy. If a result from the cache fails its check, the work is done from the beginning."""
    with open_job(type(subject).__name__, options, home_of(subject)) as job:
        found, parts, recorder = survey(job, subject, run)
        _describe(job, found, parts)
        recalled: list[bool] = []

        def converted() -> Iterable[ConvertedPart]:
            for part in parts:
                yield (each := convert_part(job, part, Recall(job) if recall else None))
                recalled.append(each.is_from_cache)

        built, final_parts = _assembled(job, subject, run, found, converted())
        with contextlib.suppress(*([AccuracyError] if any(recalled) else [])):
            check_job(job, built, run, found, recorder, final_parts)
            return built
    return build(subject, run, options, recall=False)


def _update(
    run: Run, found: Survey, blueprints: Sequence[Blueprint], options: Options, earlier: Report, subject: Any
) -> Built:
    def attempt(options: Options, quick: bool) -> Built:
        with open_job(earlier.model, options, home_of(subject)) as job:
            _describe(job, found, [each.part for each in blueprints])
            modules = Built.part_modules(subject, found.switches, found.sizes)
            converted = (each.convert(job, modules[each.part.name], quick) for each in blueprints)
            built, parts = _assembled(job, subject, run, found, converted)
            with job.step("record"):
                recorder = Recorder(subject, run, found.left)
            check_job(job, built, run, found, recorder, parts)
            continue_report(earlier, job.report)
            return built

    with progress("starting") as show:
        return quick_or_anew(functools.partial(attempt, dataclasses.replace(options, progress=show)))


def _assembled(
    job: Job, subject: Any, run: Run, found: Survey, converted: Iterable[ConvertedPart]
) -> tuple[Built, Mapping[str, Part]]:
    """A decoder's step gets an executor of its own later, so the one that it was checked on is not kept."""
    modules, home = Built.part_modules(subject, found.switches, found.sizes), home_of(subject)
    steps = {part_names(name, sizes)[0] for name, sizes in found.sizes.items()}
    parts, built_parts, blueprints, runners = {}, [], [], {}
    for each in converted:
        parts[name := each.built.name] = each.task.part
        built_parts.append(each.built)
        blueprints.append(Blueprint.of(each, modules[name]))
        if name not in steps:
            runners[name] = PartRunner(each.built, each.executor, home)
    source = with_results(fingerprint(modules_of(subject), state_of(subject)), parts.values())
    source["planned"] = {name: part.planned for name, part in parts.items() if part.planned}
    source["job"] = {
        "switches": {name: dataclasses.asdict(each) for name, each in found.switches.items()},
        "decoders": {name: dataclasses.asdict(sizes) for name, sizes in found.sizes.items()},
        "training": [name for name, module in modules_of(subject).items() if module.training],
    }
    first, *more = built_parts
    target, options = job.target, dataclasses.replace(job.options, progress=Options.progress)
    contents = SavedModel(first, job.report, target.platform, options.tolerance, target.settings, source, more)
    update = functools.partial(_update, run, found, blueprints, options, job.report)
    return Built(subject, contents, runners, found.switches, found.sizes, target, update), parts


def _describe(job: Job, found: Survey, parts: Sequence[Part]) -> None:
    """Raises if there is nothing to convert."""
    reasons = [_why_in_python(name, problem) for name, problem in found.left.items()]
    if not parts and not reasons:
        raise InputError(
            "`run` called no module of the object that it was given. Use its argument, as in `lambda model: model(x)`."
        )
    if not parts:
        raise ConversionError("\n  ".join(["no module of this job can be converted:", *reasons]))
    for reason in reasons:
        job.note(reason)
    for part in parts:
        if any(part.name in each.parts for each in found.switches.values()):
            inputs = [f"'{spec.name}' {spec.allowed()}" for spec in part.signature.inputs]
            job.note(f"'{part.name}' takes {listed(inputs, 4)}. Other calls run in PyTorch.")


def _why_in_python(name: str, problem: NeedsHost) -> str:
    return f"'{name}' stays in Python: {problem.reason}" + (f" ({problem.place.text})." if problem.place.text else ".")
