"""Comparing a candidate with the outputs that `polygraphy run --save-outputs` wrote."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from onnxtrt.core.files import COMPILED_SUFFIXES
from onnxtrt.core.network import Feed, Network
from onnxtrt.core.options import Tolerance
from onnxtrt.core.signature import Signature, TensorSpec
from onnxtrt.errors import InputError
from onnxtrt.onnx_source import read_network
from onnxtrt.onnx_source.datafiles import read_saved_outputs
from onnxtrt.onnx_source.interface import input_types, signature_of
from onnxtrt.report import Report
from onnxtrt.report.data import StageInfo
from onnxtrt.report.wording import counted
from onnxtrt.runtime.calling.arrays import as_feed, by_name
from onnxtrt.samples.choosing import shapes_of
from onnxtrt.surgery.random_numbers import pin_random_numbers, random_outputs
from onnxtrt.tools.sides import Side, onnx_side
from onnxtrt.validate import always_nan
from onnxtrt.validating.comparison import run_check
from onnxtrt.validating.judge import Case, Judge
from onnxtrt.validating.limits import check_names, precisions_of
from onnxtrt.validating.locating.pairing import pair_ends


def compare_with_saved(saved: Path, path: Path, inputs: Sequence[Any], tolerance: Tolerance, report: Report) -> None:
    """Add one check for each runner in the file. Without the reference's graph, no difference can be excused."""
    runners = read_saved_outputs(saved)
    for runner, results in runners:
        if len(results) != len(inputs):
            raise InputError(
                f"{saved} has {counted(len(results), 'iteration')} of {runner}, but --inputs gives "
                f"{len(inputs) or 'none'}. Give it what `polygraphy run --save-inputs` wrote in the same run."
            )
    names = list(dict.fromkeys(name for _, results in runners for name in results[0]))
    check_names(tolerance, names)
    side, feeds = _open(path, inputs, names, report)
    left_out = _incomparable(side.network, names, report)
    stages = []
    for runner, results in runners:
        wanted = [{name: value for name, value in each.items() if name not in left_out} for each in results]
        info = StageInfo(side.stage, f"{runner} in {saved.name}", side.description)
        stages.append(_check(info, side, feeds, wanted, tolerance, report))
    report.stages[:0] = stages
    if not report.passed:
        report.notes.append(
            "Saved outputs do not say which inputs they came from: check that --inputs is from the same run. "
            "To find the node at fault, give the ONNX file as the reference."
        )


def _open(path: Path, inputs: Sequence[Any], outputs: list[str], report: Report) -> tuple[Side, list[Feed]]:
    """The candidate, and the inputs as it takes them."""
    if path.suffix.lower() not in COMPILED_SUFFIXES:
        network = read_network(path)
        dtypes = input_types(network)
        with _blaming_the_inputs(path):
            feeds = [as_feed(call, dtypes) for call in inputs]
            for feed in feeds:
                signature_of(network, None, [feed])
        return onnx_side(path, network, network.input_names, outputs, report), feeds

    from onnxtrt.tools.candidate import compiled_side  # imports torch

    side = compiled_side(path, report)
    with _blaming_the_inputs(path):
        names = list(side.ranges)
        feeds = [by_name(names, (), call) if isinstance(call, dict) else by_name(names, call, {}) for call in inputs]
        specs = (TensorSpec(name, "", *shapes, (None,) * len(shapes[0])) for name, shapes in side.ranges.items())
        signature = Signature(tuple(specs))
        for feed in feeds:
            signature.check(shapes_of(feed))
    return side, feeds


@contextlib.contextmanager
def _blaming_the_inputs(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"--inputs does not suit {path.name}: {error}") from error


def _incomparable(network: Network | None, saved: list[str], report: Report) -> list[str]:
    """The saved tensors that the candidate does not return although it computes them, and those that are random."""
    if network is None:
        return []
    paired = pair_ends(saved, network.output_names)
    computed = {name for node in network.nodes for name in node.output}
    inner = [name for name in saved if name in computed and name not in paired.values()]
    random = [paired[name] for name in random_outputs(pin_random_numbers(network)) if name in paired]
    unsaved = [name for name in network.output_names if name not in paired]
    reasons = {"are not outputs of the candidate": inner, "depend on random numbers": random, "were not saved": unsaved}
    report.notes += [f"Not compared, since they {why}: {', '.join(names)}." for why, names in reasons.items() if names]
    return inner + random


def _check(
    info: StageInfo, side: Side, feeds: list[Feed], wanted: list[Feed], tolerance: Tolerance, report: Report
) -> StageInfo:
    all_nan = always_nan(wanted)
    if len(all_nan) == len(wanted[0]):
        note = "No saved output is left to compare, or every one is all NaN."
        return dataclasses.replace(info, checked=False, passed=False, note=note)
    info.note = " ".join(f"'{name}' is not checked: it is all NaN in every iteration." for name in all_nan)
    cases = [Case(f"iteration {index}", feed, wanted[index]) for index, feed in enumerate(feeds)]
    limits = side.limits(tolerance, precisions_of(wanted[0]))
    run = side.run_as({name: value.dtype for name, value in wanted[0].items()}, report)
    signature = Signature(tuple(TensorSpec.fixed(name, data.dtype.name, data.shape) for name, data in feeds[0].items()))
    return run_check(info, Judge(info.name, limits, cases), signature, run, side.repeats)
