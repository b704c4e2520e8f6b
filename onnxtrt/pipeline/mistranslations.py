"""Running an operator in PyTorch when its built-in translation turns out to be wrong."""

from __future__ import annotations

import dataclasses

from onnxtrt.core.network import Feed
from onnxtrt.core.program import Part
from onnxtrt.pipeline.job import Job
from onnxtrt.report.data import StageInfo
from onnxtrt.validating.wording import operator_and_place


def without_mistranslations(job: Job, part: Part, failed: StageInfo, feed: Feed) -> Part | None:
    """The part exported again with the operators that are wrong on `feed` left to PyTorch, or None if that is no cure.

    A symbolic function that the user registered is never passed over: the user has to hear that it is wrong.
    """
    if part.source is None or failed.passed or not failed.checked:
        return None
    wrong = [row.output for row in failed.outputs if not row.passed]
    with job.step("export"):
        found = list(part.source.mistranslations(feed, wrong))
        if not found or any(each.is_registered for each in found):
            return None
        if not job.options.may_fall_back:
            failed.note += " With fallback allowed, onnxtrt runs that operator in PyTorch by itself."
            return None
        source = part.source.leaving_to_pytorch(found)
        exported = source.export()
    for each in found:
        job.note(f"{operator_and_place(each)} runs in PyTorch, because its translation to ONNX {each.evidence}.")
    return dataclasses.replace(part, network=exported.network, calls=exported.calls, source=source)
