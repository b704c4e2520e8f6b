"""Building the engines of a saved model again, for another TensorRT release or GPU."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping

import torch

from onnxtrt.core.network import cast_feed
from onnxtrt.core.options import EIGHT_BITS, Options
from onnxtrt.core.program import Part, Trial
from onnxtrt.pipeline.converting import convert_part
from onnxtrt.pipeline.job import open_job
from onnxtrt.pipeline.quantising.describing import after_rebuild
from onnxtrt.report import Report
from onnxtrt.runtime import archive
from onnxtrt.runtime.devices import can_be_portable
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.part import PartRunner
from onnxtrt.tensorrt_api import Target, this_system

_CPU = torch.device("cpu")


def rebuild(contents: archive.SavedModel) -> tuple[PartRunner, Report, Target]:
    """The saved graph has its final types, and goes through the pipeline as an ONNX model would."""
    saved, earlier = contents.part, contents.report
    feeds = [cast_feed(saved.network, feed) for feed in saved.feeds]
    specs = tuple(dataclasses.replace(spec, dtype=feeds[0][spec.name].dtype.name) for spec in saved.signature.inputs)
    trials = [Trial(f"saved input {number}", feed) for number, feed in enumerate(feeds, 1)]
    signature = dataclasses.replace(saved.signature, inputs=specs)
    part = Part("", saved.network, signature, saved.convention, trials, saved.state, saved.calls)
    settings = dataclasses.replace(contents.settings, portable=contents.settings.portable and can_be_portable())
    # The tolerance of a calibrated model was for its quantisation, and says nothing about its engines.
    tolerance = None if any(info.calibration_calls for info in earlier.quantisation) else contents.tolerance
    with open_job(earlier.model, Options(tolerance=tolerance, settings=settings), _CPU) as job:
        then, now = _describe(contents.platform), _describe(job.target.platform)
        change = f"built for {then}, so they were built again for {now}"
        job.note(f"The saved engines were {change}.")
        built = convert_part(job, part).built
    built = dataclasses.replace(built, signature=saved.signature, outputs=saved.outputs, feeds=saved.feeds)
    built = dataclasses.replace(built, original=saved.original)
    executor = Executor(built.segments, built.calls, built.outputs, job.target, job.cache, built.padding)
    report = _continued(earlier, job.report)
    checked = "and checked" if report.engine_checked else "but not run"
    warnings.warn(f"onnxtrt: the saved engines were {change}, {checked}.", RuntimeWarning, stacklevel=4)
    return PartRunner(built, executor, executor.device), report, job.target


def _continued(earlier: Report, later: Report) -> Report:
    """What was shown about the graph still holds; what was shown about the old engines does not."""
    quantisation = [after_rebuild(info, later.quantisation) for info in earlier.quantisation] or later.quantisation
    precision = [
        dataclasses.replace(info, matrix_share=quantisation[0].matrix_share) if info.requested in EIGHT_BITS else info
        for info in earlier.precision
    ]
    return dataclasses.replace(
        later,
        inputs=earlier.inputs,
        outputs=earlier.outputs,
        rewrites=earlier.rewrites + later.rewrites,
        precision=precision + later.precision,
        quantisation=quantisation,
        stages=[stage for stage in earlier.stages if stage.name not in ("engine", "call")] + later.stages,
        notes=list(dict.fromkeys(earlier.notes + later.notes)),
    )


def _describe(platform: Mapping[str, str]) -> str:
    system = "" if platform["system"] == this_system() else f" ({platform['system']})"
    return f"{platform['tensorrt']} " + (f"on {platform['gpu']}" if platform["gpu"] else "without a GPU") + system
