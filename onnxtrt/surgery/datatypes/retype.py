"""Replacing one element type by another throughout a graph, except around the nodes that must keep theirs."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping

import numpy as np
import onnx
from onnx import helper

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Constant, Graph, Node, Tensor, graphs, producer, walk
from onnxtrt.ir.passes import Context, output_names
from onnxtrt.ir.serde import container_type, copy_container

Carriers = Mapping[np.dtype, np.dtype]
Fixed = Callable[[Node], bool]

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "stash_type", "softmax_precision")


def is_opaque(node: Node) -> bool:
    """Whether there is no telling what the node would do with other types."""
    untyped = any(t.name and t.dtype is None and getattr(t, "type", None) is None for t in node.inputs)
    return bool(node.domain) or node.op == "BitCast" or (untyped and not node.bodies)


def tensors(graph: Graph) -> Iterator[Tensor]:
    """Every tensor of the graph and its bodies, once."""
    found = [tensor for body in graphs(graph) for tensor in (*body.inputs, *body.outputs)]
    found += [tensor for node in walk(graph) for tensor in (*node.inputs, *node.outputs)]
    return iter({tensor.name: tensor for tensor in found if tensor.name}.values())


def isolate(context: Context, carriers: Carriers, fixed: Fixed) -> set[str]:
    """Put Casts between the `fixed` nodes and the rest. Returns the names of the tensors that must keep their type."""
    main = context.graph
    border = _Border(fixed, output_names(main), main)
    for body in graphs(main):
        nodes = []
        for node in body.nodes:
            before, after = Emitter(context, node), Emitter(context, node)
            if fixed(node):
                for index, tensor in enumerate(node.inputs):
                    if tensor.dtype in carriers:
                        border.enter(node, index, before)
                for tensor in node.outputs:
                    if tensor.dtype in carriers:
                        border.leave(tensor, after)
            nodes += [*before.nodes, node, *after.nodes]
        body.nodes = nodes
    return border.kept


def retype(
    context: Context, carriers: Carriers, kept: Container[str], convert: Callable[[str, np.ndarray], np.ndarray]
) -> int:
    """Change every tensor that is not `kept`, and the attributes that say its type. Returns how many changed.

    `convert` is given the name and the values of each constant.
    """
    numbers: dict[int, int] = {
        helper.np_dtype_to_tensor_dtype(a): helper.np_dtype_to_tensor_dtype(b) for a, b in carriers.items()
    }
    changed = set()
    for tensor in tensors(context.graph):
        if tensor.name in kept:
            continue
        if tensor.dtype in carriers:
            changed.add(tensor.name)
            if isinstance(tensor, Constant):
                tensor.values = convert(tensor.name, tensor.values)
            else:
                tensor.dtype = carriers[tensor.dtype]
        elif (declared := container_type(tensor)) is not None:
            tensor.type = _retyped(declared, numbers)
            changed.update([tensor.name] if tensor.type != declared else [])
    for node in walk(context.graph):
        if not node.domain and any(tensor.name in changed for tensor in node.outputs):
            context.changed(node)
            for name, value in node.attrs.items():
                if isinstance(value, np.ndarray) and value.dtype in carriers:
                    node.attrs[name] = convert(node.name, value)
                elif name in _TYPE_ATTRIBUTES:
                    node.attrs[name] = (carriers if isinstance(value, np.dtype) else numbers).get(value, value)
                elif isinstance(value, onnx.AttributeProto) and value.HasField("tp"):
                    node.attrs[name] = helper.make_attribute(name, _retyped(value.tp, numbers))
    return len(changed)


def _retyped(declared: onnx.TypeProto, numbers: Mapping[int, int]) -> onnx.TypeProto:
    copy, inner = copy_container(declared)
    if inner.tensor_type.elem_type in numbers:
        inner.tensor_type.elem_type = numbers[inner.tensor_type.elem_type]
    return copy


class _Border:
    """A tensor that is already behind a Cast is left alone, so that a second run finds nothing to do."""

    def __init__(self, fixed: Fixed, outputs: Container[str], main: Graph) -> None:
        self.fixed, self.outputs, self.main = fixed, outputs, main
        self.inputs = {tensor.name for tensor in main.inputs}
        self.kept: set[str] = set()

    def enter(self, node: Node, index: int, op: Emitter) -> None:
        tensor = node.inputs[index]
        if tensor.name in self.kept:
            return
        private = tensor.name not in self.outputs and all(map(self.fixed, tensor.outputs))
        if isinstance(tensor, Constant):
            node.inputs[index] = tensor if private else op.const(tensor.values)
        elif not (private and (tensor.name in self.inputs or producer(tensor, "Cast"))):
            node.inputs[index] = op.Cast(tensor, to=tensor.dtype)
        self.kept.add(node.inputs[index].name)

    def leave(self, tensor: Tensor, op: Emitter) -> None:
        self.kept.add(tensor.name)
        readers = [node for node in dict.fromkeys(tensor.outputs) if node.operator != "Cast" and not self.fixed(node)]
        places = [node.inputs for node in readers]
        if tensor.name in self.outputs:
            bodies = (body for body in graphs(self.main) if body is not self.main)
            places += [body.outputs for body in bodies if any(other is tensor for other in body.outputs)]
        if places:
            carried = op.Cast(tensor, to=tensor.dtype)
            for place in places:
                for index, other in enumerate(place):
                    if other is tensor:
                        place[index] = carried
