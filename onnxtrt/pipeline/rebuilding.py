"""Building the engines of a saved model again, for another TensorRT release or GPU."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping, Sequence

import torch

from onnxtrt.core.network import cast_feed
from onnxtrt.core.options import EIGHT_BITS, Options
from onnxtrt.core.program import Part, Trial
from onnxtrt.pipeline.converting import convert_part
from onnxtrt.pipeline.job import Job, open_job
from onnxtrt.pipeline.quantising.describing import after_rebuild
from onnxtrt.report import Report
from onnxtrt.runtime import archive
from onnxtrt.runtime.devices import can_be_portable
from onnxtrt.runtime.part import BuiltPart
from onnxtrt.tensorrt_api import Target, this_system
from onnxtrt.validating.statistics import tolerance_for_engines

_CPU = torch.device("cpu")


def rebuild(contents: archive.SavedModel) -> tuple[archive.SavedModel, Target]:
    settings = dataclasses.replace(contents.settings, portable=contents.settings.portable and can_be_portable())
    is_calibrated = any(info.calibration_calls for info in contents.report.quantisation)
    tolerance = tolerance_for_engines(contents.tolerance) if is_calibrated else contents.tolerance
    with open_job(contents.report.model, Options(tolerance=tolerance, settings=settings), _CPU) as job:
        then, now = _describe(contents.platform), _describe(job.target.platform)
        change = f"built for {then}, so they were built again for {now}"
        job.note(f"The saved engines were {change}.")
        planned = (contents.source or {}).get("planned", {})
        parts = [_rebuilt(job, part, planned.get(part.name, ())) for part in contents.parts]
    report = _continued(contents.report, job.report, contents.has_python)
    checked = "and checked" if report.engine_checked else "but not run"
    warnings.warn(f"onnxtrt: the saved engines were {change}, {checked}.", RuntimeWarning, stacklevel=6)
    return dataclasses.replace(contents.with_parts(parts), report=report, platform=job.target.platform), job.target


def _rebuilt(job: Job, saved: BuiltPart, planned: Sequence[Mapping[str, Sequence[int]]]) -> BuiltPart:
    """The saved graph has its final types, and goes through the pipeline as an ONNX model would."""
    feeds = [cast_feed(saved.network, feed) for feed in saved.feeds]
    specs = tuple(dataclasses.replace(spec, dtype=feeds[0][spec.name].dtype.name) for spec in saved.signature.inputs)
    trials = [Trial(f"saved input {number}", feed) for number, feed in enumerate(feeds, 1)]
    signature = dataclasses.replace(saved.signature, inputs=specs)
    shapes = [{name: tuple(shape) for name, shape in each.items()} for each in planned]
    part = Part(
        saved.name, saved.network, signature, saved.convention, trials, saved.state, saved.calls, planned=shapes
    )
    built = dataclasses.replace(convert_part(job, part).built, signature=saved.signature, outputs=saved.outputs)
    return dataclasses.replace(built, feeds=saved.feeds, original=saved.original)


def _continued(earlier: Report, later: Report, has_python: bool) -> Report:
    """What was shown about the graph still holds; what was shown about the old engines does not."""
    quantisation = [after_rebuild(info, later.quantisation) for info in earlier.quantisation] or later.quantisation
    precision = [
        dataclasses.replace(info, matrix_share=quantisation[0].matrix_share) if info.requested in EIGHT_BITS else info
        for info in earlier.precision
    ]
    stages = [stage for stage in later.stages if not (stage.name == "export" and stage.part)]
    if has_python:  # the job is not run again, so its arithmetic is as it was counted
        for segment in later.segments:
            alike = [other for other in later.segments if other.part == segment.part]
            total = sum(other.flops for other in earlier.segments if other.part == segment.part)
            segment.flops = total if len(alike) == 1 else segment.flops
    return dataclasses.replace(
        later,
        inputs=earlier.inputs,
        outputs=earlier.outputs,
        segments=[*earlier.segments[:has_python], *later.segments],
        rewrites=earlier.rewrites + later.rewrites,
        precision=precision + later.precision,
        quantisation=quantisation,
        stages=[stage for stage in earlier.stages if stage.name not in ("engine", "host", "call")] + stages,
        notes=list(dict.fromkeys(earlier.notes + later.notes)),
    )


def _describe(platform: Mapping[str, str]) -> str:
    system = "" if platform["system"] == this_system() else f" ({platform['system']})"
    return f"{platform['tensorrt']} " + (f"on {platform['gpu']}" if platform["gpu"] else "without a GPU") + system
