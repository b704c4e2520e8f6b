"""Orders the stages and owns the loops between them.

capture -> export -> surgery -> precision -> partition -> build -> validate -> ConvertedModel
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from onnxtrt.core.options import Options, Tolerance
from onnxtrt.errors import AccuracyError
from onnxtrt.pipeline.calling import check_calls
from onnxtrt.pipeline.converting import convert_part
from onnxtrt.pipeline.counting.host import count_host
from onnxtrt.pipeline.front import home_device, model_name, read_program, snapshot_of
from onnxtrt.pipeline.hosting import check_host
from onnxtrt.pipeline.job import open_job
from onnxtrt.pipeline.quantising import settle_precision
from onnxtrt.pipeline.remembering import Recall
from onnxtrt.pipeline.speedup import compare_speed, warn_if_slower
from onnxtrt.report.progress import progress
from onnxtrt.runtime.model import ConvertedModel, Original
from onnxtrt.runtime.part import PartRunner

__all__ = ["convert", "convert_with"]


def convert(
    model: Any,
    sample: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Sequence[Sequence[int]]] | None = None,
    precision: str | None = None,
    inputs: Sequence[Any] = (),
    tolerance: Tolerance = None,
    fallback: bool = True,
) -> ConvertedModel:
    """Convert a model to TensorRT, and show that it computes the same thing. The model itself is not changed.

    Args:
        model: An nn.Module or a method of one, an fx.GraphModule, ScriptModule or ExportedProgram; or ONNX, as a path
            or a ModelProto.
        sample: One call: a tensor, a tuple of positional arguments or a mapping of keywords. Optional for ONNX.
        kwargs: More keyword arguments, the same in every call.
        shapes: `{argument or input name: (min_shape, opt_shape, max_shape)}` for the inputs whose shape varies.
        precision: "fp32", "fp16" or "bf16"; "int8" or "fp8", which need real data in `inputs`; or None, which keeps
            the model's types. Inputs and outputs keep theirs.
        inputs: More calls, each in the form of `sample`, to calibrate and validate on.
        tolerance: The largest error as a share of an output's scale: one value or `{output: value}`. For int8 and
            fp8, the relative L2 error over the calls that are held out from calibration.
        fallback: If false, refuse rather than leave any part outside TensorRT.

    Raises:
        InputError: The model or an argument cannot be used as given.
        ConversionError: The model cannot be exported or built.
        AccuracyError: The result differs from the original by more than the tolerance.
    """
    with progress("starting") as show:
        options = Options(shapes, precision, inputs, tolerance, fallback, progress=show)
        converted = convert_with(model, sample, kwargs, options)
    warn_if_slower(converted.report)
    return converted


def convert_with(
    model: Any, sample: Any, kwargs: Mapping[str, Any] | None, options: Options, recall: bool = True
) -> ConvertedModel:
    """If a result from the cache fails its check, the conversion is made from the beginning."""
    home = home_device(model, sample)
    with open_job(model_name(model), options, home) as job:
        remembered = Recall(job) if recall else None
        with remembered.prefetching(sample) if remembered else contextlib.nullcontext():
            snapshot = snapshot_of(job, model)
            program = read_program(job, model, sample, kwargs)
            if snapshot:
                snapshot.wait()
            settle_precision(job, program.parts)
            parts = [convert_part(job, part, remembered) for part in program.parts]
        runners = [PartRunner(part.built, part.executor, home) for part in parts]
        original = snapshot.original(job, program.host, parts, home) if snapshot else Original()
        converted = ConvertedModel(runners, program.host, job.report, job.target, options.tolerance, original)
        with contextlib.suppress(*([AccuracyError] if any(part.is_from_cache for part in parts) else [])):
            if program.host is None:
                check_calls(parts[0].task, converted)
            else:
                count_host(job, program.host, runners, sample, home)
                check_host(job, converted, program.host, program.parts, runners)
            compare_speed(job, converted, program, sample)
            return converted
    return convert_with(model, sample, kwargs, options, recall=False)
