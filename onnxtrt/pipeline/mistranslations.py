"""Running an operator in PyTorch when its built-in translation turns out to be wrong."""

from __future__ import annotations

import dataclasses
import itertools

from onnxtrt.core.network import Feed
from onnxtrt.core.program import Part
from onnxtrt.pipeline.job import Job
from onnxtrt.report.data import StageInfo
from onnxtrt.validating.wording import export_fault, operator_and_place

_SECONDS = 120


def without_mistranslations(job: Job, part: Part, failed: StageInfo, feed: Feed, may_export: bool) -> Part | None:
    """The part exported again with the operators that are wrong on `feed` left to PyTorch, or None if that is no cure.

    The stage's note gets what was found. A symbolic function that the user registered is never passed over: the user
    has to hear that it is wrong.
    """
    if part.source is None or failed.passed or not failed.checked:
        return None
    wrong = [row.output for row in failed.outputs if not row.passed]
    with job.step("search"):
        deadline = job.deadline(_SECONDS)

        def go_on(operators_left: int) -> bool:
            job.options.progress(f"search: comparing each operator with PyTorch, {operators_left} to go")
            return not deadline.has_passed

        search = part.source.mistranslations(feed, wrong, go_on)
        found = list(search if may_export and job.options.may_fall_back else itertools.islice(search, 1))
        stopped = f"The search for the operator at fault stopped after {deadline.seconds:.0f} s. Convert a submodule."
        finding = stopped if deadline.has_passed and not found else export_fault(next(iter(found), None))
        failed.note = f"{failed.note} {finding}".strip()
        if not found or not may_export or any(each.is_registered for each in found):
            return None
        if not job.options.may_fall_back:
            failed.note += " With fallback allowed, onnxtrt runs that operator in PyTorch by itself."
            return None
        source = part.source.leaving_to_pytorch(found)
        exported = source.export()
    for each in found:
        job.note(f"{operator_and_place(each)} runs in PyTorch, because its translation to ONNX {each.evidence}.")
    return dataclasses.replace(part, network=exported.network, calls=exported.calls, source=source)
