"""The first choice of what stays in fp32, and its summary for the report."""

import itertools
from collections.abc import Mapping, Sequence

from onnxtrt.core.flops import MATRIX_OPERATORS, flops
from onnxtrt.core.network import Feed, Network, Shape
from onnxtrt.core.program import Call
from onnxtrt.ir.graph import Graph, Node, walk
from onnxtrt.ir.serde import node_proto, to_graph
from onnxtrt.precision import kinds, magnitudes
from onnxtrt.precision.assignment import Assignment
from onnxtrt.precision.kinds import FLOAT
from onnxtrt.precision.masks import saturable
from onnxtrt.precision.ranges import RangeMeter
from onnxtrt.precision.risks import risks
from onnxtrt.precision.spread import dequantisers
from onnxtrt.report.data import NodeNote, PrecisionInfo

_DYNAMIC_SIZE = 16  # stands in for a size that is known only at run time


def choose(
    network: Network,
    precision: str,
    feeds: Sequence[Feed],
    calls: Mapping[str, Call] | None = None,
    meter: RangeMeter | None = None,
) -> Assignment:
    """Keep in fp32 what the structure of the graph, or its values on `feeds`, put at risk in `precision`."""
    dtype = kinds.TYPES[precision]
    if dtype == FLOAT:
        return Assignment(precision)
    graph = to_graph(network)
    peaks = magnitudes.with_constants(graph, (meter or RangeMeter(network, calls)).peaks(feeds))
    masked = saturable(graph)
    found = itertools.chain(
        risks(graph, masked),
        magnitudes.too_large(graph, peaks, dtype, masked),
        magnitudes.too_small(graph, peaks, dtype),
        magnitudes.large_phases(graph, peaks),
        magnitudes.unmeasured(graph, peaks),
    )
    reasons: dict[Node, str] = {}
    for node, reason in found:
        reasons.setdefault(node, reason)
    for node in filter(reasons.__contains__, masked):  # its mask is not saturated after all
        reasons.setdefault(kinds.consumers(node)[0], "it carries a mask's large negative value")
    return Assignment(precision, {n.name: reasons[n] for n in walk(graph) if n in reasons and kinds.is_free(n)})


def summarise(network: Network, lowered: Network, assignment: Assignment) -> PrecisionInfo:
    graph, dtype = to_graph(lowered), kinds.TYPES[assignment.precision]
    original = {node.name for node in walk(to_graph(network))}
    info = PrecisionInfo(assignment.precision, matrix_share=_matrix_fraction(graph, assignment))
    for node in filter(kinds.is_free, walk(graph)):
        results = kinds.floats(node.outputs[:1])
        if node.op == "Cast":
            info.casts += node.name not in original
        elif node.name in assignment.kept:
            info.kept.append(NodeNote.of(node_proto(node), assignment.kept[node.name]))
        elif results and results[0].dtype != dtype and node.op not in kinds.MOVING:
            follows = kinds.takes(node, dtype, graph.opset)
            reason = "its neighbours are in fp32" if follows else f"this operator is not run in {assignment.precision}"
            info.kept.append(NodeNote.of(node_proto(node), reason))
    return info


def _matrix_fraction(graph: Graph, assignment: Assignment) -> float:
    total = narrow = 0.0
    for node in walk(graph):
        if node.operator in MATRIX_OPERATORS and kinds.floats(node.outputs):
            shapes: dict[str, Shape] = {
                tensor.name: tuple(size if isinstance(size, int) else _DYNAMIC_SIZE for size in tensor.shape)
                for tensor in (*node.inputs, *node.outputs)
                if tensor.shape is not None
            }
            total += (work := flops(node_proto(node), shapes))
            is_narrow = kinds.floats(node.outputs)[0].dtype == kinds.TYPES[assignment.precision]
            narrow += work * (is_narrow or bool(dequantisers(node)))  # 8 bits are narrower still
    return narrow / total if total else 1.0
