"""Taking a small graph through the precision stage."""

import dataclasses

import numpy as np
import onnx

from onnxtrt import precision
from onnxtrt.build import Builder
from onnxtrt.core.network import Network, all_nodes
from onnxtrt.core.segments import Plan
from onnxtrt.ir.graph import walk
from onnxtrt.ir.serde import to_graph, to_network
from onnxtrt.ir.shapes import infer
from onnxtrt.reference.runner import Reference
from onnxtrt.surgery import operate
from tests import graphs

LOWEST = np.finfo(np.float32).min


def network(text, opset=20, **constants):
    """With types and shapes inferred, and each node named after its first output."""
    graph = to_graph(operate(graphs.network(text, opset, **constants), []).network)
    for node in walk(graph):
        infer(node, graph)
        node.name = node.outputs[0].name
    return to_network(graph)


def types(network):
    """By node name, the type of its first output."""
    return {node.name: getattr(node.outputs[0].dtype, "name", None) for node in walk(to_graph(network))}


def error(original, lowered, feed, calls=None):
    want, got = Reference(original, calls).run(feed), Reference(precision.simulate(lowered), calls).run(feed)
    pairs = [(got[name].astype(np.float64), value.astype(np.float64)) for name, value in want.items()]
    worst = np.max([np.abs(g - w).max() / np.abs(w).max() for g, w in pairs])
    return np.inf if np.isnan(worst) else worst


def build(network):
    with Builder() as builder:
        plan = builder.build(network)
    assert isinstance(plan, Plan), plan
    return plan


@dataclasses.dataclass
class Converted:
    original: Network
    assignment: precision.Assignment
    lowered: Network

    @property
    def kept(self):
        return set(self.assignment.kept)

    @property
    def casts(self):
        return sum(node.op_type == "Cast" for node in all_nodes(self.lowered.nodes))

    def error(self, **feed):
        return error(self.original, self.lowered, feed)

    def naive_error(self, **feed):
        """With nothing kept."""
        return error(
            self.original, precision.lower(self.original, precision.Assignment(self.assignment.precision)), feed
        )


def convert(network, name="fp16", /, **feed):
    assignment = precision.choose(network, name, [feed])
    lowered = precision.lower(network, assignment)
    onnx.checker.check_model(lowered.to_proto(), full_check=True)
    return Converted(network, assignment, lowered)
