"""Comparing a reference with an ONNX file, a plan or a saved model, which is what `onnxtrt-diff` does."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from onnx import helper

from onnxtrt.core.files import COMPILED_SUFFIXES, PathLike
from onnxtrt.core.network import Feed, Network
from onnxtrt.core.options import Options, Tolerance
from onnxtrt.core.program import Part
from onnxtrt.errors import InputError
from onnxtrt.onnx_source import open_onnx, read_network
from onnxtrt.onnx_source.formats import is_saved_outputs
from onnxtrt.onnx_source.interface import Shapes
from onnxtrt.reference import open_reference
from onnxtrt.report import Report, environment
from onnxtrt.report.data import Binding, Divergence, StageInfo
from onnxtrt.surgery.random_numbers import pin_random_numbers, random_outputs
from onnxtrt.tensorrt_api import choose_flavour
from onnxtrt.tools.saved_outputs import compare_with_saved
from onnxtrt.tools.sides import Side, on_cpu, onnx_side
from onnxtrt.validate import Validator
from onnxtrt.validating.locating.bisection import error_profile, locate
from onnxtrt.validating.locating.reproducer import save_reproducer
from onnxtrt.validating.measure import excess


def diff(
    reference_path: PathLike,
    candidate_path: PathLike,
    *,
    shapes: Shapes | None = None,
    inputs: Sequence[Any] = (),
    tolerance: Tolerance = None,
    reproducer: PathLike | None = None,
) -> Report:
    """The reference is an ONNX file, or Polygraphy's saved outputs for `inputs`.

    A difference is not an error: see the report's `passed` and `divergences`.
    """
    Options(shapes=shapes, inputs=inputs, tolerance=tolerance)  # checks them
    start, reference, path = time.perf_counter(), Path(reference_path), Path(candidate_path)
    report = Report(f"{path.name} against {reference.name}")
    if not is_saved_outputs(reference):
        _compare(*_open(reference, path, shapes or {}, inputs, report), tolerance, reproducer, report)
    elif shapes or reproducer:
        raise InputError(
            f"{reference} holds saved outputs, so there is no graph to run at other shapes or cut a reproducer from. "
            "Leave out the shapes and --reproducer, or give an ONNX file as the reference."
        )
    else:
        compare_with_saved(reference, path, inputs, tolerance, report)
    report.seconds["validate"] = time.perf_counter() - start
    report.environment = report.environment or environment.describe(choose_flavour(has_gpu=False), None)
    return report


def _open(reference: Path, path: Path, shapes: Shapes, inputs: Sequence[Any], report: Report) -> tuple[Part, Side]:
    if path.suffix.lower() not in COMPILED_SUFFIXES:
        network = read_network(path)
        part = open_onnx(reference, None, shapes, inputs, rival=network)
        return part, onnx_side(path, network, part.network.input_names, part.network.output_names, report)

    from onnxtrt.tools.candidate import compiled_side  # imports torch

    side, known = compiled_side(path, report), read_network(reference).input_names
    ranges = {name: span for name, span in side.ranges.items() if name in known}  # for shapes that are not given
    part = open_onnx(reference, None, {**ranges, **shapes}, inputs)
    if random := random_outputs(pin_random_numbers(part.network)):
        report.notes.append(f"Not compared, since they depend on random numbers: {', '.join(random)}.")
        kept = (value for value in part.network.model.graph.output if value.name not in random)
        part = dataclasses.replace(part, network=part.network.with_outputs(kept))
    return part, side


def _compare(part: Part, side: Side, tolerance: Tolerance, reproducer: PathLike | None, report: Report) -> None:
    report.notes += part.notes
    report.inputs = [Binding(spec.name, spec.dtype, spec.allowed()) for spec in part.signature.inputs]
    if not part.network.output_names:
        note = "Every output depends on random numbers, which a built model generates for itself."
        unchecked = StageInfo("diff", "reference", side.description, checked=False, passed=False, note=note)
        report.stages.insert(0, unchecked)
        return
    validator = Validator(part, tolerance)
    limits = side.limits(tolerance, validator.precisions)
    types = {value.name: value.type.tensor_type.elem_type for value in part.network.model.graph.output}
    run = side.run_as({name: helper.tensor_dtype_to_np_dtype(code) for name, code in types.items() if code}, report)
    stage = validator.check(side.stage, run, side.description, repeats=side.repeats, limits=limits)
    report.stages.insert(0, stage)
    if side.network is None or not stage.checked:
        return
    feed, candidate = validator.worst_feed(stage), on_cpu(side.network)
    report.error_profile = error_profile(validator.network, candidate, feed)
    if stage.passed:
        return
    worst = max(stage.outputs, key=lambda row: excess(row.error, row.tolerance), default=None)
    output, limit = (worst.output, worst.tolerance) if worst and not worst.passed else (None, limits.default(*types))
    pinned = pin_random_numbers(side.network)
    if located := locate(validator.network, pinned, _run_piece, feed, limit, output=output):
        report.divergences.append(Divergence(side.stage, located.first))
        if reproducer is not None:
            report.notes.append(f"{save_reproducer(reproducer, located)} and the data beside it show the difference.")
    elif side.on_gpu:
        report.notes.append("The saved graph is right on the CPU, so the fault is in an engine. Convert it again.")


def _run_piece(piece: Network) -> Callable[[Feed], Feed]:
    return open_reference(on_cpu(piece)).run
