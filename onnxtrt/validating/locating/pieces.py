"""Running one subgraph of a candidate in place of the same subgraph of the reference."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxtrt.core.dtypes import is_float
from onnxtrt.core.network import Feed, Network, reads
from onnxtrt.core.program import Call
from onnxtrt.core.subgraph import ancestors, extract, free_inputs, typed_like, untyped
from onnxtrt.reference import open_reference
from onnxtrt.reference.flow import element_types
from onnxtrt.report.data import NodeNote, TensorError
from onnxtrt.validating.locating.pairing import pair_tensors
from onnxtrt.validating.measure import measure, scale_of


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
    """Some of the candidate's nodes as a network of fixed shapes, with the reference's values in and out."""

    network: Network
    feed: Feed
    want: Feed


class Sides:
    """A reference and a candidate on one input. Tensors go by the candidate's names.

    `points` are the tensors that both compute, in the candidate's order. Each is a place where it can be cut.
    """

    def __init__(self, reference: Network, candidate: Network, feed: Feed, calls: Mapping[str, Call] | None) -> None:
        self.reference, self.candidate, self.calls = reference, candidate, calls
        self.feed = {v.name: _cast(feed[v.name], _dtype(v.type.tensor_type.elem_type)) for v in reference.inputs}
        self.pairs = pair_tensors(reference, candidate)
        self._positions = {name: place for place, node in enumerate(candidate.nodes) for name in node.output}
        self._types = element_types(candidate)
        self.points = [name for name in self._positions if name in self.pairs and name in self._types]

    def keep_only_sources_of(self, output: str) -> None:
        upstream = {name for node in ancestors(self.candidate, [output]) for name in node.output}
        last = self.candidate.nodes[self._positions[output]].output
        self.points = [name for name in self.points if name in upstream and name not in last] + [output]

    def reference_values(self, names: Sequence[str]) -> Feed:
        wanted = [self.pairs[name] for name in names]
        values = open_reference(self.reference, self.calls, list(dict.fromkeys(wanted))).run(self.feed)
        return {name: values[theirs] for name, theirs in zip(names, wanted, strict=True)}

    def frontier(self, start: int, end: int) -> list[str]:
        """Those of `points[start:end]` that later ones are computed from, or the last point."""
        later = ancestors(self.candidate, self.points[end:], self.points[:end])
        needed = {name for node in later for name in reads(node)} | {self.points[-1]}
        return [name for name in self.points[start:end] if name in needed]

    def piece(self, outputs: Sequence[str], start: int = 0) -> Piece:
        """The subgraph that computes `outputs` from the inputs and `points[:start]`."""
        nodes = ancestors(self.candidate, outputs, self.points[:start])
        inputs = free_inputs(self.candidate, nodes)
        values = self.reference_values([*inputs, *outputs])
        feed = {name: _cast(values[name], _dtype(self._types.get(name))) for name in inputs}
        declared = [typed_like(name, value, getattr(value, "shape", None)) for name, value in feed.items()]
        results = [self._declare(name) for name in outputs]
        return Piece(extract(self.candidate, nodes, declared, results), feed, {name: values[name] for name in outputs})

    def finish(self, results: Feed, want: Feed, output: str) -> Any:
        """What the reference makes of `output` if these tensors take the place of its own."""
        given = {self.pairs[name]: like(value, want[name]) for name, value in results.items()}
        if self.pairs[output] in given:
            return given[self.pairs[output]]
        nodes = ancestors(self.reference, [self.pairs[output]], given)
        nodes = [_without_outputs(node, given) for node in nodes]
        feed = {name: (self.feed | given)[name] for name in free_inputs(self.reference, nodes)}
        inputs = [typed_like(name, value) for name, value in feed.items()]
        rest = extract(self.reference, nodes, inputs, [untyped(self.pairs[output])])
        return open_reference(rest, self.calls).run(feed)[self.pairs[output]]

    def error(self, name: str, got: Any, want: Any) -> TensorError:
        node = self.candidate.nodes[self._positions[name]]
        scale = scale_of(want).sure if isinstance(want, np.ndarray) and is_float(want.dtype) else None
        result = measure(like(got, want), want, None if scale is None else 0.0, scale)
        return TensorError(self._positions[name], name, result.error, NodeNote.of(node, result.note))

    def _declare(self, name: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, self._types[name], None) if name in self._types else untyped(name)


def like(value: Any, model: Any) -> Any:
    """`value` in the type of `model`: inner tensors change theirs in surgery and in half precision."""
    return _cast(value, model.dtype if isinstance(model, np.ndarray) else None)


def _cast(value: Any, dtype: np.dtype | None) -> Any:
    with np.errstate(all="ignore"):
        return value.astype(dtype, copy=False) if isinstance(value, np.ndarray) and dtype is not None else value


def _dtype(element_type: int | None) -> np.dtype | None:
    return helper.tensor_dtype_to_np_dtype(element_type) if element_type else None


def _without_outputs(node: onnx.NodeProto, taken: Mapping[str, Any]) -> onnx.NodeProto:
    """A node with several outputs may still be needed for those that are not replaced."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.output[:] = [f"onnxtrt.replaced.{name}" if name in taken else name for name in node.output]
    return copy
