"""The front end for ONNX files: a path or a ModelProto in, a Part out."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx

from onnxtrt.core.files import PathLike
from onnxtrt.core.network import Feed, Network, describe, subgraphs
from onnxtrt.core.options import Boundary
from onnxtrt.core.program import Computed, Part
from onnxtrt.core.wildcards import expanded
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.onnx_source.boundary import overflow_notes, with_boundary
from onnxtrt.onnx_source.cost import Meter
from onnxtrt.onnx_source.interface import MissingRanges, Shapes, input_types, signature_of, with_signature
from onnxtrt.onnx_source.operators import unknown_nodes
from onnxtrt.onnx_source.reading import read_network
from onnxtrt.onnx_source.suggesting import advice
from onnxtrt.onnx_source.trials import Forward, choose_trials
from onnxtrt.reference import open_reference
from onnxtrt.reference.flow import data_tensors
from onnxtrt.runtime.calling.arrays import as_feed
from onnxtrt.runtime.calling.onnx_file import OnnxConvention
from onnxtrt.samples.choosing import Chooser
from onnxtrt.trials import with_graph_trials
from onnxtrt.trials.branches import take_branches

__all__ = ["open_onnx", "read_network"]

_NAMED_OPERATORS = 5
_INDEXING = ("Gather", "MaxRoiPool", "MaxUnpool", "RoiAlign", "Scatter")


def open_onnx(
    model: PathLike | onnx.ModelProto,
    sample: Any = None,
    shapes: Shapes | None = None,
    inputs: Sequence[Any] = (),
    plugins: bool = False,
    rival: Network | None = None,
    device: str = "cpu",
    boundary: Boundary | None = None,
) -> Part:
    """Without a sample the first of `inputs` is the sample, and without either one is made up.

    `plugins` says that TensorRT may know operators that nothing here can run. `rival` is a graph that the model will
    be compared with, whose branches the trials take as well. A large model runs on `device`, if it can.
    """
    whole = read_network(model)
    network = with_boundary(whole, boundary or Boundary())
    dtypes = input_types(network)
    run = _runner(network, plugins, device)
    cut_off = set(whole.input_names) - dtypes.keys()
    calls = ([] if sample is None else [sample]) + list(inputs)
    given = [as_feed(_without(cut_off, call), dtypes) for call in calls]
    shapes = _without(cut_off, expanded(shapes or {}, whole.input_names))
    try:
        signature = signature_of(network, shapes, given)
    except MissingRanges as missing:
        raise InputError(f"{missing} {advice(network, shapes, missing, run)}") from None
    chooser, make_trial = choose_trials(signature, given, run, Meter(network))
    notes = chooser.notes + overflow_notes(whole, network, chooser.trials)
    convention = OnnxConvention({name: dtype.name for name, dtype in dtypes.items()}, network.output_names)
    part = with_graph_trials(
        Part("", with_signature(network, signature), signature, convention, chooser.trials, notes=notes),
        make_trial,
    )
    if rival is not None and set(rival.input_names) <= dtypes.keys():
        chooser = Chooser(make_trial, part.trials)
        take_branches(part, rival, chooser)
        notes = [note if note in part.notes else f"In the candidate: {note}" for note in chooser.notes]
        part = dataclasses.replace(part, trials=chooser.trials, notes=list(dict.fromkeys([*part.notes, *notes])))
    return part


def _without(names: Collection[str], given: Any) -> Any:
    return {name: value for name, value in given.items() if name not in names} if isinstance(given, Mapping) else given


def _suits_gpu(network: Network) -> bool:
    """Only the CPU refuses a made-up index that is out of range. ONNX Runtime's CUDA provider gives zeros for it."""
    from onnxtrt.core.true_fp32 import LEAST_BYTES  # it imports torch

    data = data_tensors(network)
    is_opaque = any(node.domain or any(subgraphs(node)) for node in network.nodes)
    indices = (name for node in network.nodes if node.op_type.startswith(_INDEXING) for name in node.input[1:])
    return network.weight_bytes >= LEAST_BYTES and not is_opaque and data.isdisjoint(indices)


def _runner(network: Network, plugins: bool, device: str) -> Forward:
    unknown = unknown_nodes(network)
    if unknown and plugins:
        return lambda feed: None
    if unknown:
        kinds = list({(node.domain, node.op_type): node for node in reversed(unknown)}.values())[::-1]
        listed = ", ".join(map(describe, kinds[:_NAMED_OPERATORS])) + (" and more" if kinds[_NAMED_OPERATORS:] else "")
        raise ConversionError(
            f"unknown operator{'s' * (len(kinds) > 1)} {listed}. Give the TensorRT plugin library with --plugins, "
            "or convert the PyTorch model itself, so that such operators can run in PyTorch."
        )
    reference = open_reference(network, device=device if device != "cpu" and _suits_gpu(network) else "cpu")

    def run(feed: Feed) -> Computed:
        results = reference.run(feed)
        for name, value in results.items():
            if not hasattr(value, "dtype") or value.dtype.kind in "OSU":
                raise InputError(f"the output '{name}' is not a tensor of numbers. Export the model so that it is.")
        return Computed(results, reference.method)

    return run
