"""The candidate of `onnxtrt-diff`, whichever kind of file it is, as one function of the reference's inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxtrt import precision
from onnxtrt.core.dtypes import is_float
from onnxtrt.core.network import Feed, Network, cast_feed
from onnxtrt.core.options import Tolerance
from onnxtrt.core.signature import ShapeRange
from onnxtrt.core.tolerances import Precision, output_precisions, own_precision
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.ir.analysis import analyse
from onnxtrt.ir.serde import to_graph, to_network
from onnxtrt.onnx_source.operators import unknown_nodes
from onnxtrt.reference import open_reference
from onnxtrt.report import Report
from onnxtrt.surgery import operate
from onnxtrt.surgery.random_numbers import pin_random_numbers
from onnxtrt.surgery.structure import functions, opset
from onnxtrt.validating.limits import Limits
from onnxtrt.validating.locating.pairing import pair_ends

_REPEATS_ON_GPU = 3


@dataclasses.dataclass(frozen=True)
class Side:
    """`run` takes and returns the reference's names. `network` is the candidate's graph, if it has one.

    A plan or a saved model has `ranges` of shapes, and the `precision` that it was converted with, if that is known.
    """

    run: Callable[[Feed], Feed]
    description: str
    precision: str | None
    network: Network | None
    on_gpu: bool = False
    ranges: Mapping[str, ShapeRange] = dataclasses.field(default_factory=dict)

    @property
    def stage(self) -> str:
        return "engine" if self.on_gpu else "diff"

    @property
    def repeats(self) -> int:
        return _REPEATS_ON_GPU if self.on_gpu else 1

    def limits(self, tolerance: Tolerance, reference: Mapping[str, Precision]) -> Limits:
        """Each output's default tolerance is that of the coarser of the two sides."""
        own = {} if self.network is None else output_precisions(self.network)
        renamed = {theirs: own[ours] for ours, theirs in pair_ends(list(reference), list(own)).items()}
        return Limits(not self.on_gpu, self.precision, tolerance, reference).no_finer_than(renamed)

    def run_as(self, dtypes: Mapping[str, np.dtype], report: Report) -> Callable[[Feed], Feed]:
        """`run`, with its results in the reference's types where only their width differs."""
        return lambda feed: {
            name: _retyped(name, got, dtypes.get(name), report) for name, got in self.run(feed).items()
        }


def onnx_side(path: Path, network: Network, inputs: Sequence[str], outputs: Sequence[str], report: Report) -> Side:
    """`inputs` and `outputs` are the reference's names."""
    if unknown := unknown_nodes(network):
        raise ConversionError(f"{path.name} has the operator {unknown[0].op_type}, which does not run on the CPU.")
    ins, outs = pair_ends(list(inputs), network.input_names), pair_ends(list(outputs), network.output_names)
    if len(ins) < len(network.input_names):
        raise InputError(
            f"{path.name} takes {network.input_names}, but the reference takes {list(inputs)}. "
            "Check that they are forms of one model."
        )
    report.notes += [f"The candidate's '{a}' is taken for '{b}'." for a, b in (ins | outs).items() if a != b]
    runner = open_reference(on_cpu(network))

    def run(feed: Feed) -> Feed:
        with np.errstate(all="ignore"):
            results = runner.run(cast_feed(network, {ours: feed[theirs] for ours, theirs in ins.items()}))
        return {theirs: results[ours] for ours, theirs in outs.items()}

    own = own_precision(network)
    how = "ONNX Runtime" if own == "fp32" else f"{own} rounding, simulated on the CPU"
    return Side(run, f"{path.name} ({how})", None, network)


def on_cpu(network: Network) -> Network:
    """The network with fixed random numbers, and with its half-precision rounding simulated in float32."""
    pinned = pin_random_numbers(network)
    if own_precision(pinned) == "fp32":
        return pinned
    graph = to_graph(operate(pinned, [opset.raise_opset, functions.inline_local_functions]).network)
    analyse(graph)  # the simulation rounds only tensors that declare their types
    return precision.simulate(to_network(graph))


def _retyped(name: str, value: Any, dtype: np.dtype | None, report: Report) -> Any:
    """A narrower float, or another width of integer, is a form of the same output. Any other change of type fails."""
    if dtype is None or not isinstance(value, np.ndarray):
        return value
    both_whole = value.dtype.kind in "iu" and dtype.kind in "iu" and (value.astype(dtype) == value).all()
    if value.dtype == dtype or not (both_whole or (is_float(value.dtype) and is_float(dtype))):
        return value
    if (note := f"The candidate gives '{name}' as {value.dtype.name}, not {dtype.name}.") not in report.notes:
        report.notes.append(note)
    with np.errstate(all="ignore"):
        return value.astype(dtype)
