"""Measuring the largest magnitude of every tensor, in bodies too, without holding the tensors.

Each tensor is reduced to one number inside the graph, and the numbers leave it as one vector.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from onnxtrt.core.network import Feed, Network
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

GROWTH = 16
_GROWTHS = (GROWTH, 4, 2)  # the smaller ones are for an exponential, which overflows even fp32


@dataclasses.dataclass(frozen=True)
class Peaks:
    """By tensor name: the largest magnitude `seen` on the feeds, and `grown` when they are up to `GROWTH` times larger.

    A tensor that was never made, or was always empty, is missing.
    """

    seen: Mapping[str, float]
    grown: Mapping[str, float]


def measure(network: Network, feeds: Sequence[Feed], calls: Mapping[str, Call] | None) -> Peaks:
    graph = to_graph(network)
    retype(graph, lambda node: FLOAT)
    probes = _Probes(graph)
    names, vector = probes.attach(graph)
    if not names or not feeds:
        return Peaks({}, {})
    graph.outputs = [vector]
    reference = open_reference(to_network(graph), calls)

    def run(feed: Feed) -> np.ndarray:
        return reference.run(feed)[vector.name]

    def by_name(runs: Sequence[np.ndarray]) -> dict[str, float]:
        values = np.fmax.reduce([np.full(len(names), -np.inf), *runs])
        found = {name: float(value) for name, value in zip(names, values, strict=True) if value >= 0}
        for name, source in probes.aliases.items():
            if source in found:
                found[name] = found[source]
        return found

    seen = [run(feed) for feed in feeds]
    # Sums grow with their length, so the feed with the most values is enlarged as well as the sample.
    longest = int(np.argmax([sum(value.size for value in feed.values() if _is_signal(value)) for feed in feeds]))
    grown = [peaks for index in {0, longest} for peaks in _enlarged_runs(run, feeds[index], seen[index])]
    return Peaks(by_name(seen), by_name(grown))


def _enlarged_runs(run: Callable[[Feed], np.ndarray], feed: Feed, plain: np.ndarray) -> Iterator[np.ndarray]:
    """The finite peaks on enlarged inputs. Smaller factors are tried while a peak overflows that `plain` has finite."""
    signals = {name: value for name, value in feed.items() if _is_signal(value)}
    for growth in _GROWTHS if signals else ():
        try:
            peaks = run(feed | {name: _grown(value, growth) for name, value in signals.items()})
        except ConversionError:  # such inputs may be out of the model's domain
            continue
        yield np.where(np.isfinite(peaks), peaks, np.nan)
        if not np.isposinf(peaks[np.isfinite(plain)]).any():
            return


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
