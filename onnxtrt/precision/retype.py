"""Giving each node of a graph a type to compute in, with casts where neighbours differ."""

from collections import ChainMap
from collections.abc import Callable

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Constant, Graph, Node, Tensor, Variable, graphs, walk
from onnxtrt.ir.passes import Context, rewire
from onnxtrt.precision.kinds import converted, floats, input_type, interface, is_engine_float, is_free, output_type

Casts = ChainMap[tuple[str, np.dtype], Tensor]


def retype(graph: Graph, type_of: Callable[[Node], np.dtype]) -> None:
    """`type_of` is asked about each free node. The inputs and outputs of the graph and of its bodies keep their types.

    A tensor's name stays with the node that makes it, except for an output, where it passes to the final cast.
    """
    retyper = _Retyper(graph, type_of)
    retyper.body(graph, ChainMap())
    retyper.restore_names()


class _Retyper:
    def __init__(self, graph: Graph, type_of: Callable[[Node], np.dtype]) -> None:
        self.graph, self.context = graph, Context(graph)
        self.types = {node: type_of(node) for node in walk(graph) if is_free(node)}
        self.original = {tensor.name: tensor.dtype for node in walk(graph) for tensor in floats(node.inputs)}
        self.pinned = interface(graph)
        self.constants: dict[tuple[str, np.dtype], Tensor] = {}

    def body(self, body: Graph, casts: Casts) -> None:
        nodes: list[Node] = []
        for node in body.nodes:
            op = Emitter(self.context, node)
            for index, tensor in enumerate(node.inputs):
                if is_engine_float(tensor) and tensor.dtype != (wanted := self.wanted(node, index)):
                    node.inputs[index] = self.in_type(tensor, wanted, op, casts)
            for inner in node.bodies:
                self.body(inner, casts.new_child())
            op.nodes.append(node)
            if node in self.types:
                self.set_outputs(node, op, casts)
            nodes += op.nodes
        body.nodes = nodes

    def wanted(self, node: Node, index: int) -> np.dtype:
        tensor = node.inputs[index]
        if node.operator in ("Cast", "Shape", "Size"):
            return tensor.dtype
        return input_type(node, index, self.types[node]) if node in self.types else self.original[tensor.name]

    def in_type(self, tensor: Tensor, dtype: np.dtype, op: Emitter, casts: Casts) -> Tensor:
        key = tensor.name, dtype
        if isinstance(tensor, Constant):
            if key not in self.constants:
                self.constants[key] = Constant(self.name(tensor, dtype), converted(tensor.values, dtype))
            return self.constants[key]
        if key not in casts:
            casts[key] = op.assign(Variable(self.name(tensor, dtype), dtype, tensor.shape), op.Cast(tensor, to=dtype))
        return casts[key]

    def set_outputs(self, node: Node, op: Emitter, casts: Casts) -> None:
        """Give the node's results their new types. One that is an output of a graph is cast back to its old type."""
        if node.op == "Cast" and is_engine_float(node.outputs[0]):
            node.attrs["to"] = node.outputs[0].dtype = self.pinned.get(node.outputs[0].name, self.types[node])
            if node.inputs[0].dtype == node.outputs[0].dtype:
                node.op, node.attrs = "Identity", {}
            return
        for index, tensor in enumerate(node.outputs):
            dtype = output_type(node, index, self.types[node])
            if not is_engine_float(tensor) or tensor.dtype == dtype:
                continue
            if tensor.name not in self.pinned:
                tensor.dtype = dtype
                continue
            inner = node.outputs[index] = Variable(self.name(tensor, dtype), dtype, tensor.shape)
            rewire(tensor, inner)
            self.original[inner.name], casts[inner.name, tensor.dtype] = tensor.dtype, tensor
            op.assign(tensor, op.Cast(inner, to=tensor.dtype))

    def name(self, tensor: Tensor, dtype: np.dtype) -> str:
        return self.graph.names.fresh(f"{tensor.name}~{dtype.name}")

    def restore_names(self) -> None:
        """A converted weight takes over the name of an original that nothing reads any more."""
        used = {tensor.name for node in walk(self.graph) for tensor in node.inputs}
        used.update(tensor.name for body in graphs(self.graph) for tensor in body.outputs)
        for (name, _), tensor in self.constants.items():
            if name not in used:
                tensor.name = name
                used.add(name)
