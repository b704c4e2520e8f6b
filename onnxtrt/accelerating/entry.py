"""`onnxtrt.accelerate`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from onnxtrt.accelerating.building import build
from onnxtrt.accelerating.handle import stand_in_for
from onnxtrt.accelerating.standin import checked_copy_of
from onnxtrt.core.options import EIGHT_BITS, Options, Tolerance
from onnxtrt.errors import InputError
from onnxtrt.pipeline.speedup import warn_if_slower
from onnxtrt.report.progress import progress

T = TypeVar("T")


def accelerate(subject: T, run: Callable[[T], Any], precision: str | None = None, tolerance: Tolerance = None) -> T:
    """A stand-in for `subject`, of the same class, whose modules run in TensorRT. `subject` is not changed.

    Args:
        subject: A module, or any object that holds modules, such as a pipeline.
        run: Does the real job with the object that it is given, and returns the result. It is called several times.
        precision: "fp32", "fp16" or "bf16"; None keeps the model's types. Inputs and outputs keep theirs.
        tolerance: The largest error as a share of an output's scale: one value or `{output: value}`.

    Raises:
        InputError: An argument cannot be used as given.
        ConversionError: No module can be converted.
        AccuracyError: A module or the job's result differs from the original by more than the tolerance.
    """
    if not callable(run) or isinstance(run, torch.nn.Module):
        raise InputError("`run` must be a function that does the job, such as `lambda model: model(x)`.")
    if precision in EIGHT_BITS:
        raise InputError(f"{precision} needs calibration calls. Give those to onnxtrt.convert, or use fp16 here.")
    with progress("starting") as show, torch.inference_mode(False):
        options = Options(precision=precision, tolerance=tolerance, progress=show)
        built = build(checked_copy_of(subject), run, options)
        stand_in = stand_in_for(built)
    warn_if_slower(built.contents.report)
    return stand_in
