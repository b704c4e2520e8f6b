"""Comparing an ONNX file with another, with a plan or with a saved model, which is what `onnxtrt-diff` does."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from onnxtrt import precision
from onnxtrt.core.dtypes import is_float
from onnxtrt.core.files import PLAN_SUFFIXES, PathLike
from onnxtrt.core.network import Feed, Network
from onnxtrt.core.options import Options, Tolerance
from onnxtrt.core.program import Part
from onnxtrt.core.signature import ShapeRange
from onnxtrt.core.tolerances import Precision, output_precisions, own_precision
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.ir.analysis import analyse
from onnxtrt.ir.serde import to_graph, to_network
from onnxtrt.onnx_source import open_onnx, read_network
from onnxtrt.onnx_source.operators import unknown_nodes
from onnxtrt.reference import open_reference
from onnxtrt.report import Report, environment
from onnxtrt.report.data import Binding, Divergence, StageInfo
from onnxtrt.surgery import operate
from onnxtrt.surgery.random_numbers import pin_random_numbers, random_outputs
from onnxtrt.surgery.structure import functions, opset
from onnxtrt.tensorrt_api import RTX
from onnxtrt.validate import Validator
from onnxtrt.validating.limits import Limits
from onnxtrt.validating.locating.bisection import error_profile, locate
from onnxtrt.validating.locating.pairing import pair_ends
from onnxtrt.validating.locating.reproducer import save_reproducer
from onnxtrt.validating.measure import excess

_COMPILED = (*PLAN_SUFFIXES, ".onnxtrt")
_REPEATS = 3

_OpenReference = Callable[[Mapping[str, ShapeRange], Network | None], Part]


@dataclasses.dataclass(frozen=True)
class _Side:
    """A candidate of any kind. `run` takes and returns the reference's names."""

    run: Callable[[Feed], Feed]
    description: str
    precision: str | None
    network: Network | None
    on_gpu: bool = False


def diff(
    reference_path: PathLike,
    candidate_path: PathLike,
    *,
    shapes: Mapping[str, Sequence[Sequence[int]]] | None = None,
    inputs: Sequence[Any] = (),
    tolerance: Tolerance = None,
    reproducer: PathLike | None = None,
) -> Report:
    """A difference is not an error: see the report's `passed` and `divergences`."""
    Options(shapes=shapes, inputs=inputs, tolerance=tolerance)  # checks them
    start, path = time.perf_counter(), Path(candidate_path)
    report = Report(f"{path.name} against {Path(reference_path).name}")
    opener = _open_compiled if path.suffix.lower() in _COMPILED else _open_onnx
    part, side = opener(path, functools.partial(_open_reference, reference_path, shapes, inputs), report)
    report.notes += part.notes
    report.inputs = [Binding(spec.name, spec.dtype, spec.allowed()) for spec in part.signature.inputs]
    if part.network.output_names:
        _compare(part, side, tolerance, reproducer, report)
    else:
        note = "Every output depends on random numbers, which a built model draws for itself."
        report.stages.insert(
            0, StageInfo("diff", "reference", side.description, checked=False, passed=False, note=note)
        )
    report.seconds["validate"] = time.perf_counter() - start
    report.environment = report.environment or environment.describe(RTX, None)
    return report


def _compare(part: Part, side: _Side, tolerance: Tolerance, reproducer: PathLike | None, report: Report) -> None:
    validator = Validator(part, tolerance)
    limits = Limits(not side.on_gpu, side.precision, tolerance, validator.precisions)
    limits = limits.no_finer_than(_precisions(side.network, part.network.output_names))
    types = {value.name: value.type.tensor_type.elem_type for value in part.network.model.graph.output}

    def run(feed: Feed) -> Feed:
        return {name: _retyped(name, value, types.get(name), report) for name, value in side.run(feed).items()}

    name, repeats = ("engine", _REPEATS) if side.on_gpu else ("diff", 1)
    stage = validator.check(name, run, side.description, repeats=repeats, limits=limits)
    report.stages.insert(0, stage)
    if side.network is None or not stage.checked:
        return
    feed, candidate = validator.worst_feed(stage), _on_cpu(side.network)
    report.error_profile = error_profile(validator.network, candidate, feed)
    if stage.passed:
        return
    worst = max(stage.outputs, key=lambda row: excess(row.error, row.tolerance), default=None)
    output, limit = (worst.output, worst.tolerance) if worst and not worst.passed else (None, limits.default(*types))
    pinned = pin_random_numbers(side.network)
    if located := locate(validator.network, pinned, _run_piece, feed, limit, output=output):
        report.divergences.append(Divergence(name, located.first))
        if reproducer is not None:
            report.notes.append(f"{save_reproducer(reproducer, located)} and the data beside it show the difference.")
    elif side.on_gpu:
        report.notes.append("The saved graph is right on the CPU, so the fault is in an engine. Convert it again.")


def _precisions(candidate: Network | None, outputs: list[str]) -> dict[str, Precision]:
    """Of the candidate's outputs, under the reference's names."""
    own = {} if candidate is None else output_precisions(candidate)
    return {theirs: own[ours] for ours, theirs in pair_ends(outputs, list(own)).items()}


def _open_reference(
    path: PathLike, shapes: Any, inputs: Sequence[Any], ranges: Mapping[str, ShapeRange], rival: Network | None
) -> Part:
    """A built candidate's `ranges` stand in for shapes that the user does not give."""
    known = set(read_network(path).input_names) if ranges else set()
    return open_onnx(
        path,
        None,
        {name: span for name, span in ranges.items() if name in known} | dict(shapes or {}),
        inputs,
        rival=rival,
    )


def _open_onnx(path: Path, reference: _OpenReference, report: Report) -> tuple[Part, _Side]:
    network = read_network(path)
    part = reference({}, network)
    if unknown := unknown_nodes(network):
        raise ConversionError(f"{path.name} has the operator {unknown[0].op_type}, which does not run on the CPU.")
    ins = pair_ends(part.network.input_names, network.input_names)
    outs = pair_ends(part.network.output_names, network.output_names)
    if len(ins) < len(network.input_names):
        raise InputError(
            f"{path.name} takes {network.input_names}, but the reference takes {part.network.input_names}. "
            "Check that they are forms of one model."
        )
    report.notes += [f"The candidate's '{a}' is taken for '{b}'." for a, b in (ins | outs).items() if a != b]
    types = {v.name: helper.tensor_dtype_to_np_dtype(v.type.tensor_type.elem_type) for v in network.inputs}
    runner = open_reference(_on_cpu(network))

    def run(feed: Feed) -> Feed:
        with np.errstate(all="ignore"):
            results = runner.run({ours: feed[theirs].astype(types[ours], copy=False) for ours, theirs in ins.items()})
        return {theirs: results[ours] for ours, theirs in outs.items()}

    own = own_precision(network)
    how = "ONNX Runtime" if own == "fp32" else f"{own} rounding, simulated on the CPU"
    return part, _Side(run, f"{path.name} ({how})", None, network)


def _open_compiled(path: Path, reference: _OpenReference, report: Report) -> tuple[Part, _Side]:
    from onnxtrt.runtime.devices import find_target
    from onnxtrt.tools.candidate import open_candidate  # imports torch

    built = open_candidate(path)
    part = reference(built.ranges, None)
    if drawn := random_outputs(pin_random_numbers(part.network)):
        report.notes.append(f"Not compared, since they depend on random numbers: {', '.join(drawn)}.")
        part = dataclasses.replace(part, network=_without(part.network, drawn))
    target = find_target()
    report.environment = environment.describe(target.flavour, target.gpu if built.on_gpu else None)
    if not built.on_gpu:
        note = "There is no GPU: the saved graphs were compared, but not the engines."
        report.stages.append(StageInfo("engine", "reference", "TensorRT", checked=False, passed=False, note=note))
    return part, _Side(built.run, built.description, built.precision, built.network, built.on_gpu)


def _without(network: Network, outputs: Sequence[str]) -> Network:
    result = network.copy()
    result.model.graph.ClearField("output")
    result.model.graph.output.extend(value for value in network.model.graph.output if value.name not in outputs)
    return result


def _on_cpu(network: Network) -> Network:
    pinned = pin_random_numbers(network)
    if own_precision(pinned) == "fp32":
        return pinned
    graph = to_graph(operate(pinned, [opset.raise_opset, functions.inline_local_functions]).network)
    analyse(graph)  # the simulation rounds only tensors that declare their types
    return precision.simulate(to_network(graph))


def _run_piece(piece: Network) -> Callable[[Feed], Feed]:
    return open_reference(_on_cpu(piece)).run


def _retyped(name: str, value: Any, element_type: int | None, report: Report) -> Any:
    """A narrower float, or another width of integer, is a form of the same output. Any other change of type fails."""
    if not element_type or not isinstance(value, np.ndarray):
        return value
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    both_whole = value.dtype.kind in "iu" and dtype.kind in "iu" and (value.astype(dtype) == value).all()
    if value.dtype == dtype or not (both_whole or (is_float(value.dtype) and is_float(dtype))):
        return value
    if (note := f"The candidate gives '{name}' as {value.dtype.name}, not {dtype.name}.") not in report.notes:
        report.notes.append(note)
    with np.errstate(all="ignore"):
        return value.astype(dtype)
