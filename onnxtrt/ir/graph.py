"""GraphSurgeon's graph, with what surgery needs on top: provenance, identity, order and removal in linear time.

Every tensor has a NumPy `dtype` or None, and a `shape` of ints, symbols and Nones, or None. Equal symbols are equal
sizes. Constants belong to no graph, so any body may use any of them. An absent optional input is `Variable.empty()`.
Tensors are not hashable: key tables by `name`, which is unique across all bodies.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import helper
from onnx_graphsurgeon import Constant as Constant
from onnx_graphsurgeon import Tensor as Tensor
from onnx_graphsurgeon import Variable as Variable

from onnxtrt.core.network import Origin
from onnxtrt.core.ordering import topological_order
from onnxtrt.errors import InputError

_COMPARED_ELEMENTS = 1024
RANDOM_OPERATORS = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


class Node(gs.Node):
    """`attrs` holds Python values, arrays for tensors, and a Graph for each body. `domain` is "" if standard."""

    __eq__ = object.__eq__  # GraphSurgeon compares nodes by structure, on every change of an input
    __hash__ = object.__hash__
    overload = ""  # tells local functions of one name apart

    def __init__(
        self,
        op: str,
        name: str,
        attrs: dict[str, Any],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        domain: str = "",
        origin: Origin | None = None,
    ) -> None:
        super().__init__(op, name, attrs, list(inputs), list(outputs), domain)
        self.origin = origin or Origin()
        self._places: dict[int, list[int]] = {}

    @property
    def operator(self) -> str:
        """`Relu` for the standard operator, `my.ops.Relu` for a foreign one. Match on this, never on `op`."""
        return f"{self.domain}.{self.op}" if self.domain else self.op

    def input(self, index: int) -> Tensor | None:
        """An optional input."""
        return self.inputs[index] if index < len(self.inputs) and self.inputs[index].name else None

    def output(self, index: int) -> Tensor | None:
        """An optional output."""
        return self.outputs[index] if index < len(self.outputs) and self.outputs[index].name else None

    def places(self, tensor: Tensor, count: int) -> list[int]:
        """The positions among the inputs of a tensor that occurs `count` times. Cached, as a Concat may be huge."""
        inputs = self.inputs
        found = [i for i in self._places.get(id(tensor), ()) if i < len(inputs) and inputs[i] is tensor]
        if len(found) == count:
            return found
        self._places = {}
        for index, given in enumerate(inputs):
            self._places.setdefault(id(given), []).append(index)
        return self._places[id(tensor)]

    @property
    def bodies(self) -> list[Graph]:
        return [value for value in self.attrs.values() if isinstance(value, gs.Graph)]

    def detach(self) -> None:
        """Disconnect the node from its inputs and outputs, and the nodes of its bodies too."""
        self.inputs.clear()
        self.outputs.clear()
        for body in self.bodies:
            for node in body.nodes:
                node.detach()


class Graph(gs.Graph):
    """A main graph or a body."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__


def constant(tensor: Tensor | None) -> np.ndarray | None:
    """The values, if they are known now. They are shared: do not write to them."""
    return tensor.values if isinstance(tensor, Constant) else None


def number(tensor: Tensor | None) -> Any:
    """The value of a constant with one element as a Python number, and None for any other tensor."""
    values = constant(tensor)
    return values.item() if values is not None and values.size == 1 else None


def producer(tensor: Tensor | None, *operators: str) -> Node | None:
    """The node that makes a tensor, if it is one of `operators` or none are given."""
    node = tensor.inputs[0] if tensor is not None and tensor.inputs else None
    return node if node is not None and (not operators or node.operator in operators) else None


def static_shape(tensor: Tensor) -> tuple[int, ...] | None:
    known = tensor.shape is not None and all(isinstance(size, int) for size in tensor.shape)
    return tuple(tensor.shape) if known else None


def same_shape(a: Tensor, b: Tensor) -> bool:
    """Whether the two shapes are known to be equal."""
    return a.shape is not None and b.shape is not None and None not in a.shape and list(a.shape) == list(b.shape)


def is_integer(tensor: Tensor) -> bool:
    return tensor.dtype is not None and tensor.dtype.kind in "iu"


def type_attribute(node: Node, name: str) -> np.dtype | None:
    """A file gives an element type as a number, and a rewrite may give it as a dtype."""
    value = node.attrs.get(name)
    return value if isinstance(value, np.dtype) else helper.tensor_dtype_to_np_dtype(value) if value else None


def fill_value(constant_of_shape: Node) -> np.ndarray:
    """The value that a ConstantOfShape node repeats, as a scalar."""
    return constant_of_shape.attrs.get("value", np.zeros(1, np.float32)).reshape(())


def is_pure(node: Node) -> bool:
    """A standard node without a body, which gives equal results whenever its inputs are equal."""
    return not (node.domain or node.op in RANDOM_OPERATORS or node.op == "Dropout" or node.bodies)


def fingerprint(value: Any) -> Hashable:
    """Equal only for equal attributes or arrays. A large array counts by identity, so keep it alive."""
    if isinstance(value, np.ndarray):
        small = value.size <= _COMPARED_ELEMENTS and not value.dtype.hasobject
        return value.dtype, value.shape, value.tobytes() if small else id(value)
    if isinstance(value, dict):
        return tuple((key, fingerprint(value[key])) for key in sorted(value))
    return repr(helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value)


def graphs(graph: Graph) -> Iterator[Graph]:
    """The graph, then its bodies at any depth."""
    yield graph
    for node in graph.nodes:
        for body in node.bodies:
            yield from graphs(body)


def walk(graph: Graph) -> Iterator[Node]:
    """Every node in order, each followed by those of its bodies."""
    for node in graph.nodes:
        yield node
        for body in node.bodies:
            yield from walk(body)


def reads(node: Node) -> list[Tensor]:
    """A node's inputs, and the outer tensors that its bodies use."""
    tensors = [tensor for tensor in node.inputs if tensor.name]
    for body in node.bodies:
        local = {tensor.name for tensor in body.inputs} | {t.name for inner in body.nodes for t in inner.outputs}
        used = [tensor for inner in body.nodes for tensor in reads(inner)] + body.outputs
        tensors += [tensor for tensor in used if tensor.name not in local]
    return tensors


def sort(graph: Graph) -> None:
    """Put producers before consumers, keeping the present order where it is free. GraphSurgeon's own sort recurses."""
    for body in list(graphs(graph)):
        nodes = body.nodes
        made_by = {tensor.name: index for index, node in enumerate(nodes) for tensor in node.outputs if tensor.name}
        order = topological_order([{made_by[t.name] for t in reads(node) if t.name in made_by} for node in nodes])
        if stuck := set(range(len(nodes))).difference(order):
            name = nodes[min(stuck)].name
            raise InputError(f"the graph has a cycle that leads to node '{name}'. Export the model again.")
        body.nodes = [nodes[index] for index in order]


def prune(graph: Graph) -> int:
    """Remove the nodes that no output depends on, from a sorted graph and its bodies. Returns how many."""
    needed = {tensor.name for tensor in graph.outputs}
    kept, dead, count = [], [], 0
    for node in reversed(graph.nodes):
        if any(tensor.name in needed for tensor in node.outputs):
            count += sum(map(prune, node.bodies))
            needed.update(tensor.name for tensor in reads(node))
            kept.append(node)
        else:
            dead.append(node)
    for node in reversed(dead):  # front to back, so that each is found at the head of its inputs' consumers
        node.detach()
    graph.nodes = kept[::-1]
    return count + len(dead)
