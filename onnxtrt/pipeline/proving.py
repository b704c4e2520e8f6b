"""Taking a part from an exported graph to a result that has been shown to be right."""

from __future__ import annotations

import dataclasses

from onnxtrt import precision, validate
from onnxtrt.network import take_ownership
from onnxtrt.pipeline.checking import Checked, Checker
from onnxtrt.pipeline.describing import bindings, caveats, segment_infos
from onnxtrt.pipeline.fitting import Fitter, merge_rewrites
from onnxtrt.pipeline.job import Job
from onnxtrt.pipeline.tuning import tuned
from onnxtrt.program import Part
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.part import BuiltPart
from onnxtrt.surgery.passes import Kind


def prove_part(job: Job, part: Part) -> tuple[BuiltPart, Executor, validate.Validator]:
    for note in part.notes:
        job.note(note)
    with job.step("validate"):
        validator = validate.Validator(part, job.options.tolerance)
        exported = validator.check_export()
    job.require([exported] if exported else [])
    repaired = Fitter(job, part, validator.feeds)
    checker = Checker(job, validator, *tuned(job, repaired))
    try:
        has_speed = any(entry.kind == Kind.FOR_SPEED.value for entry in checker.fitter.rewrites.values())
        stages, result = checker.run(mend=not has_speed)
        if result is None and has_speed:
            # One build shows whether the rewrites for speed are at fault, where locating the fault takes dozens.
            plain = Checker(job, validator, repaired, repaired.fit())
            for checker, mend in [(plain, False), (checker, True), (plain, True)]:  # noqa: B020
                stages, result = checker.run(mend)
                if result is not None:
                    break
            if checker is plain:
                job.note("The rewrites for speed are left out, because the model did not pass with them.")
    finally:
        _describe(job, part, checker)
    job.require(stages)
    assert result is not None
    return _built(part, result, validator), result.executor, validator


def _describe(job: Job, part: Part, checker: Checker) -> None:
    report, fit, fitter = job.report, checker.fit, checker.fitter
    report.segments += segment_infos(part, fit, fitter.outside)
    rewrites = {entry.name: entry for entry in report.rewrites}
    merge_rewrites(rewrites, list(fitter.rewrites.values()))
    report.rewrites = list(rewrites.values())
    report.divergences += checker.divergences
    if not report.error_profile or any(not found.remedy for found in checker.divergences):  # the part that failed
        report.error_profile = checker.profile
    if fit.assignment is not None:
        summary = precision.summarise(fitter.network, fit.partition.network, fit.assignment)
        report.precision.append(dataclasses.replace(summary, part=part.name))
    for caveat in caveats(part, fit, job.target):
        job.note(caveat)
    if not part.name:
        report.inputs, report.outputs = bindings(part, fit)


def _built(part: Part, result: Checked, validator: validate.Validator) -> BuiltPart:
    network, segments = result.fit.partition.network, result.fit.segments
    take_ownership([network, *(segment.network for segment in segments)])
    feeds = [{name: array.copy() for name, array in feed.items()} for feed in validator.feeds]
    return BuiltPart(
        part.name, network, segments, part.signature, result.outputs, part.convention, part.state, part.calls, feeds
    )
