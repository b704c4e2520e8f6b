"""Writing an assignment into a graph, and imitating the result on the CPU."""

import numpy as np

from onnxtrt.core.network import Network
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Graph, Tensor, Variable, graphs, prune, walk
from onnxtrt.ir.passes import Context
from onnxtrt.ir.serde import to_graph, to_network
from onnxtrt.precision import kinds, masks
from onnxtrt.precision.assignment import Assignment
from onnxtrt.precision.kinds import FLOAT, HALF
from onnxtrt.precision.retype import retype
from onnxtrt.precision.spread import wide_nodes

_BFLOAT_SPLIT = 2.0**16 + 1  # Veltkamp's constant for dropping 16 bits of a float32
_SPLIT_LIMIT = 1e33  # above this the split itself overflows


def lower(network: Network, assignment: Assignment) -> Network:
    """The network with its types written in. Inputs and outputs keep their types, and nodes and tensors their names."""
    graph, dtype = prepared(network, assignment), kinds.TYPES[assignment.precision]
    wide = wide_nodes(graph, assignment.kept, dtype)
    retype(graph, lambda node: FLOAT if node in wide else dtype)
    return to_network(graph)


def prepared(network: Network, assignment: Assignment) -> Graph:
    """The graph with the opset and the masks that the half type needs."""
    graph, dtype = to_graph(network), kinds.TYPES[assignment.precision]
    graph.opset = kinds.opset_for(graph, dtype)
    if dtype != FLOAT:
        for node, scores in masks.saturable(graph).items():
            if node.name not in assignment.kept:
                masks.saturate(node, scores, graph)
        prune(graph)
    return graph


def simulate(lowered: Network) -> Network:
    """A network that computes in fp32 and rounds each node's results to the type that they have in `lowered`.

    ONNX Runtime would run float16 nodes in fp32 without rounding, which hides overflow, and has no bfloat16 kernels.
    """
    graph = to_graph(lowered)
    narrow = {
        (node, index): tensor.dtype
        for node in walk(graph)
        if kinds.is_free(node) and node.op not in kinds.MOVING
        for index, tensor in enumerate(node.outputs)
        if kinds.is_engine_float(tensor) and tensor.dtype != FLOAT
    }
    retype(graph, lambda node: FLOAT)
    for body in graphs(graph):
        nodes = []
        for node in body.nodes:
            op = Emitter(Context(graph), node)
            for index, tensor in enumerate(node.outputs):
                if (node, index) in narrow and tensor.dtype == FLOAT:
                    exact = node.outputs[index] = Variable(graph.names.fresh(f"{tensor.name}~exact"), FLOAT)
                    op.assign(tensor, _rounded(exact, narrow[node, index], op))
            nodes += [node, *op.nodes]
        body.nodes = nodes
    return to_network(graph)


def _rounded(x: Tensor, dtype: np.dtype, op: Emitter) -> Tensor:
    if dtype == HALF:
        return op.Cast(op.Cast(x, to=HALF), to=FLOAT)
    # By arithmetic, because the reference runner widens every cast to bfloat16.
    scaled = op.Mul(x, _BFLOAT_SPLIT)
    return op.Where(op.Less(op.Abs(x), _SPLIT_LIMIT), op.Sub(scaled, op.Sub(scaled, x)), x)
