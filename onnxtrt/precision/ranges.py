"""Measuring the largest magnitude of every tensor, in bodies too, without holding the tensors.

For ONNX Runtime, each tensor is reduced to one number inside the graph, and the numbers leave it as one vector.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from onnxtrt.core.network import Feed, Network, all_graphs
from onnxtrt.core.program import Call
from onnxtrt.errors import ConversionError
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Graph, Node, Tensor
from onnxtrt.ir.passes import Context
from onnxtrt.ir.serde import to_graph, to_network
from onnxtrt.ir.totals import total_of_bodies
from onnxtrt.precision import kinds
from onnxtrt.precision.kinds import FLOAT
from onnxtrt.precision.retype import retype
from onnxtrt.reference import open_reference
from onnxtrt.reference.fast import open_fast_reference, reference_device
from onnxtrt.reference.runner import Reference

if TYPE_CHECKING:
    from onnxtrt.reference.on_gpu import KernelReference

GROWTH = 16
_GROWTHS = (GROWTH, 4, 2)  # the smaller ones are for an exponential, which overflows even fp32

_ByName = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Peaks:
    """By tensor name: the largest magnitude `seen` on the feeds, and `grown` when they are up to `GROWTH` times larger.

    A tensor that was never made, or was always empty, is missing.
    """

    seen: Mapping[str, float]
    grown: Mapping[str, float]


class RangeMeter:
    """Runs the network in fp32, once for each feed. `results` gives validation the outputs of the same runs."""

    def __init__(self, network: Network, calls: Mapping[str, Call] | None = None) -> None:
        self.network, self._calls = network, calls
        self._runs: dict[tuple[int, ...], tuple[Feed, Feed, _ByName]] = {}

    def results(self, feed: Feed) -> Feed:
        return self._recorded(feed)[1]

    def peaks(self, feeds: Sequence[Feed]) -> Peaks:
        if not feeds:
            return Peaks({}, {})
        seen = [self._recorded(feed)[2] for feed in feeds]
        # Sums grow with their length, so the feed with the most values is enlarged as well as the sample.
        longest = int(np.argmax([sum(value.size for value in feed.values() if _is_signal(value)) for feed in feeds]))
        grown = [peaks for index in {0, longest} for peaks in self._enlarged_runs(feeds[index], seen[index])]
        return Peaks(_largest(seen), _largest(grown))

    def _recorded(self, feed: Feed) -> tuple[Feed, Feed, _ByName]:
        """The feed is kept, so that no other arrays can get the ids of its own."""
        if (key := tuple(map(id, feed.values()))) not in self._runs:
            self._runs[key] = feed, *self._run(feed)
        return self._runs[key]

    def _enlarged_runs(self, feed: Feed, plain: _ByName) -> Iterator[_ByName]:
        """The finite peaks on enlarged inputs. Smaller factors are tried while one overflows that `plain` has not."""
        signals = {name: value for name, value in feed.items() if _is_signal(value)}
        for growth in _GROWTHS if signals else ():
            try:
                _, peaks = self._run(feed | {name: _grown(value, growth) for name, value in signals.items()})
            except ConversionError:  # such inputs may be out of the model's domain
                continue
            yield {name: peak for name, peak in peaks.items() if peak < math.inf}
            if not any(peaks.get(name) == math.inf for name, peak in plain.items() if peak < math.inf):
                return

    def _run(self, feed: Feed) -> tuple[Feed, _ByName]:
        if self._kernels is not None:
            with contextlib.suppress(Exception):  # ONNX Runtime then says whether the graph itself is at fault
                return self._kernels.run_with_peaks(feed)
        reference, names, aliases = self._with_probes
        results = reference.run(feed)
        vector = results.pop(reference.outputs[-1])
        peaks = {name: float(peak) for name, peak in zip(names, vector, strict=True) if peak >= 0}
        for name, source in aliases.items():
            if source in peaks:
                peaks[name] = peaks[source]
        return results, peaks

    @functools.cached_property
    def _kernels(self) -> KernelReference | None:
        """On a GPU each tensor can be looked at as it is made, except in bodies."""
        if reference_device() is None or len(all_graphs(self.network.model.graph)) > 1:
            return None
        return cast("KernelReference", open_fast_reference(self.network, self._calls))

    @functools.cached_property
    def _with_probes(self) -> tuple[Reference, list[str], dict[str, str]]:
        graph = to_graph(self.network)
        retype(graph, lambda node: FLOAT)
        probes = _Probes(graph)
        names, vector = probes.attach(graph)
        graph.outputs = [*graph.outputs, vector]
        return open_reference(to_network(graph), self._calls), names, probes.aliases


def _largest(runs: Sequence[_ByName]) -> _ByName:
    found: _ByName = {}
    for peaks in runs:
        found |= {name: max(peak, found.get(name, 0)) for name, peak in peaks.items()}
    return found


def _is_signal(value: object) -> bool:
    """Floats that are all whole numbers are masks, counts or pixels, whose range is given."""
    if not isinstance(value, np.ndarray) or value.dtype not in kinds.TYPES.values():
        return False
    return bool((value != np.floor(value)).any())


def _grown(value: np.ndarray, growth: int) -> np.ndarray:
    with np.errstate(over="ignore"):
        return kinds.converted(np.asarray(value.astype(FLOAT) * growth), value.dtype)


class _Probes:
    def __init__(self, graph: Graph) -> None:
        self.context = Context(graph)
        self.aliases: dict[str, str] = {}

    def attach(self, body: Graph) -> tuple[list[str], Tensor]:
        """Add the reductions to a graph or body. Returns the tensors' names and the vector of their peaks."""
        names: list[str] = []
        op = Emitter(self.context, Node("Probe", "peak", {}, [], []))
        vector = op.const([], FLOAT)
        waiting = self.reduce(body.inputs, names, op)
        for node in body.nodes:
            op.nodes.append(node)
            if node.operator in kinds.RESHAPING and kinds.variables(node.inputs[:1]):
                self.aliases[node.outputs[0].name] = node.inputs[0].name
                continue
            parts = self.reduce(node.outputs, names, op) + self.enter(node, names, op)
            if parts:
                # ONNX Runtime runs a node's later producer first. Joining one step late makes that the vector so
                # far, so each tensor is reduced, and can be freed, as soon as it is made.
                vector, waiting = op.Concat(vector, *waiting, axis=0), parts
        vector = op.Concat(vector, *waiting, axis=0)
        vector.dtype, vector.shape = FLOAT, [len(names)]
        body.nodes = op.nodes
        return names, vector

    @staticmethod
    def reduce(tensors: Sequence[Tensor], names: list[str], op: Emitter) -> list[Tensor]:
        parts = []
        for tensor in kinds.variables(tensors):
            wide = op.cast(tensor, FLOAT)
            peak = op.Max(op.ReduceMax(wide, keepdims=0), op.Neg(op.ReduceMin(wide, keepdims=0)))
            parts.append(op.Reshape(peak, [1]))
            names.append(tensor.name)
        return parts

    def enter(self, node: Node, names: list[str], op: Emitter) -> list[Tensor]:
        """Have an If or a Loop give the peaks inside it as one more output."""
        if node.operator not in ("If", "Loop"):
            return []
        inner = {body: self.attach(body) for body in node.bodies}
        unseen = {body: np.full(len(found), -np.inf, FLOAT) for body, (found, _) in inner.items()}
        names += [name for found, _ in inner.values() for name in found]

        def peaks(body: Graph) -> list[Tensor]:
            parts = unseen | {body: inner[body][1]}
            return [op.inside(body).Concat(*parts.values(), axis=0)]

        return [total_of_bodies(node, self.context, peaks, np.concatenate(list(unseen.values())), "Max")]
