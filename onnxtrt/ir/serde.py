"""Between a Network and a GraphSurgeon graph.

GraphSurgeon's own importer and exporter lose metadata, scalar shapes, sequence types and 4-bit weights.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from onnxtrt.core.names import Names
from onnxtrt.core.network import MAX_NESTING, Feed, Network, Origin, all_nodes, initializer, subgraphs
from onnxtrt.core.threads import map_in_threads
from onnxtrt.errors import InputError
from onnxtrt.ir.graph import Constant, Graph, Node, Tensor, Variable, graphs, sort, walk

_OLDEST_IR = 10  # the first with metadata on nodes

Dims = Sequence[int | str | None]


def to_graph(network: Network) -> Graph:
    """A sorted graph in which node names and tensor names are unique, and Constant nodes are constants.

    Tensors of the main graph keep their names, and so do nodes whose names were unique. Besides GraphSurgeon's fields
    the graph has `opsets` ({domain: version}), `names` (a Names), `header` (the model without its graph) and `memo`
    (what the analysis has worked out before).
    """
    model = network.model
    reader = _Reader(network)
    graph = reader.graph(model.graph, ChainMap(), main=True)
    graph.memo = {}
    graph.opsets = {domain_of(entry.domain): entry.version for entry in model.opset_import}
    graph.opset = graph.opsets.get("", 0)
    graph.names = reader.names
    graph.header = network.copy().model
    graph.header.ClearField("graph")
    sort(graph)
    return graph


def read_fragment(proto: onnx.GraphProto, given: dict[str, Tensor], graph: Graph, prefix: str) -> Graph:
    """A sorted graph that reads the `given` tensors, ready to go into `graph`. Its names start with `prefix`."""
    fragment = _FragmentReader(graph.names, prefix).graph(proto, ChainMap(given))
    sort(fragment)
    return fragment


def check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise InputError(f"If, Loop and Scan are nested more than {MAX_NESTING} deep. Flatten the control flow.")


def to_network(graph: Graph) -> Network:
    weights = Feed()
    model = onnx.ModelProto()
    model.CopyFrom(graph.header)
    model.ClearField("opset_import")
    opsets = graph.opsets | ({"": graph.opset} if graph.opset else {})
    model.opset_import.extend(helper.make_opsetid(domain, version) for domain, version in opsets.items())
    model.ir_version = max(model.ir_version, _OLDEST_IR)
    model.graph.CopyFrom(graph_proto(graph))
    used = [tensor for node in walk(graph) for tensor in node.inputs]
    used += [tensor for body in graphs(graph) for tensor in body.outputs]
    constants = {tensor.name: tensor.values for tensor in used if isinstance(tensor, Constant)}
    strided = [name for name, values in constants.items() if not values.flags.c_contiguous]
    copies = map_in_threads(lambda name: constants[name].copy(), strided)  # a large model's take seconds
    constants |= zip(strided, copies, strict=True)
    model.graph.initializer.extend(initializer(name, values, weights) for name, values in constants.items())
    return Network(model, weights)


def graph_proto(graph: Graph) -> onnx.GraphProto:
    """The graph as a protocol buffer, without its constants, which are all stored in the main graph."""
    outputs = {tensor.name for tensor in graph.outputs}
    inner = [tensor for node in graph.nodes for tensor in node.outputs if tensor.name and tensor.name not in outputs]
    return helper.make_graph(
        [node_proto(node) for node in graph.nodes],
        graph.name,
        [value_info(tensor) for tensor in graph.inputs],
        [value_info(tensor) for tensor in graph.outputs],
        value_info=[value for value in map(value_info, inner) if value.HasField("type")],
    )


def node_proto(node: Node) -> onnx.NodeProto:
    proto = onnx.NodeProto(op_type=node.op, name=node.name, domain=node.domain or None, overload=node.overload or None)
    proto.input.extend(tensor.name for tensor in node.inputs)
    proto.output.extend(tensor.name for tensor in node.outputs)
    proto.attribute.extend(_attribute_proto(name, value) for name, value in node.attrs.items())
    for key, text in node.origin.metadata().items():
        proto.metadata_props.add(key=key, value=text)
    return proto


def container_type(tensor: Tensor) -> onnx.TypeProto | None:
    """The type of a sequence, optional or map."""
    declared = getattr(tensor, "type", None)
    return declared if isinstance(declared, onnx.TypeProto) else None


def copy_container(declared: onnx.TypeProto) -> tuple[onnx.TypeProto, onnx.TypeProto]:
    """A copy of the type of a sequence or optional, and within that copy the type of its innermost elements."""
    copy = inner = onnx.TypeProto()
    copy.CopyFrom(declared)
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    return copy, inner


def value_info(tensor: Tensor) -> onnx.ValueInfoProto:
    if container_type(tensor) is not None:
        return helper.make_value_info(tensor.name, tensor.type)
    if tensor.dtype is None:
        return onnx.ValueInfoProto(name=tensor.name)
    return helper.make_tensor_value_info(tensor.name, helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape)


def declare(tensor: Variable, declared: onnx.TypeProto) -> None:
    """Add what `declared` knows to what the tensor knows. A sequence, optional or map keeps it whole in `type`."""
    if not declared.HasField("tensor_type"):
        if declared.WhichOneof("value"):
            tensor.type = declared
        return
    if declared.tensor_type.elem_type:
        tensor.dtype = helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type)
    if declared.tensor_type.HasField("shape"):
        tensor.shape = merged(tensor.shape, [_size(dim) for dim in declared.tensor_type.shape.dim])


def merged(old: Dims | None, new: Dims | None) -> Dims | None:
    """Two descriptions of one shape, combined. Where they disagree, the new one wins."""
    if old is None or new is None or len(old) != len(new):
        return old if new is None else list(new)
    return [b if a is None or isinstance(b, int) else a for a, b in zip(old, new, strict=True)]


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _attribute_proto(name: str, value: Any) -> AttributeProto:
    if isinstance(value, AttributeProto):
        return value
    if isinstance(value, Graph):
        return helper.make_attribute(name, graph_proto(value))
    if isinstance(value, np.ndarray):
        return helper.make_attribute(name, numpy_helper.from_array(value))
    if isinstance(value, np.dtype):
        return helper.make_attribute(name, helper.np_dtype_to_tensor_dtype(value))
    if isinstance(value, list | tuple) and not value:
        return helper.make_attribute(name, value, attr_type=AttributeProto.INTS)
    return helper.make_attribute(name, value)


def _dense(sparse: onnx.SparseTensorProto) -> np.ndarray:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    array = np.zeros(tuple(sparse.dims), values.dtype)
    array[np.unravel_index(indices, array.shape) if indices.ndim == 1 else tuple(indices.T)] = values
    return array


def _constant_values(attribute: AttributeProto) -> np.ndarray:
    if attribute.name == "value":
        return numpy_helper.to_array(attribute.t)
    if attribute.name == "sparse_value":
        return _dense(attribute.sparse_tensor)
    dtype = np.float32 if "float" in attribute.name else np.int64 if "int" in attribute.name else object
    return np.array(helper.get_attribute_value(attribute), dtype)


class _Reader:
    def __init__(self, network: Network) -> None:
        self.network = network
        nodes = list(all_nodes(network.nodes))
        bodies = [network.model.graph, *(body for node in nodes for body in subgraphs(node))]
        seen = {name for node in nodes for name in (node.name, *node.output)}
        seen.update(value.name for body in bodies for value in (*body.input, *body.initializer))
        seen.update(sparse.values.name for body in bodies for sparse in body.sparse_initializer)
        self.names = Names(seen)
        self.tensor_names: set[str] = set()
        self.node_names: set[str] = set()

    def unique(self, name: str, used: set[str], hint: str = "") -> str:
        if not name or name in used:
            name = self.names.fresh(name or hint)
        used.add(name)
        return name

    def graph(self, proto: onnx.GraphProto, outer: ChainMap[str, Tensor], main: bool = False) -> Graph:
        check_depth(len(outer.maps) - 1)
        scope = outer.new_child()
        local: MutableMapping[str, Tensor] = scope.maps[0]
        arrays = {t.name: self.network.constant(t) if main else numpy_helper.to_array(t) for t in proto.initializer}
        arrays |= {sparse.values.name: _dense(sparse) for sparse in proto.sparse_initializer}
        nodes = []
        for node in proto.node:
            if node.op_type == "Constant" and not domain_of(node.domain):
                arrays[node.output[0]] = _constant_values(node.attribute[0])
            else:
                nodes.append(node)
        inputs = [value.name for value in proto.input if not (main and value.name in arrays)]
        for name, array in arrays.items():
            if name not in inputs:
                local[name] = Constant(self.unique(name, self.tensor_names), array)
        for name in (*inputs, *(name for node in nodes for name in node.output if name)):
            if name in local:
                raise InputError(f"the graph defines the tensor '{name}' twice. Export the model again.")
            local[name] = Variable(self.unique(name, self.tensor_names))
        for value in (*proto.input, *proto.value_info, *proto.output):
            if isinstance(local.get(value.name), Variable):
                declare(local[value.name], value.type)
        graph = Graph(
            [self.node(node, scope) for node in nodes],
            [local[name] for name in inputs],
            [self.find(value.name, scope) for value in proto.output],
            name=proto.name or "graph",
        )
        self.produce_outputs(graph, main)
        return graph

    def produce_outputs(self, graph: Graph, main: bool) -> None:
        """Give each output a node of its own in this graph, which every pass and runtime can then count on."""
        made = {tensor.name for node in graph.nodes for tensor in node.outputs}
        for index, tensor in enumerate(graph.outputs):
            if tensor.name in made or (main and not isinstance(tensor, Constant)):
                made.discard(tensor.name)
                continue
            output = Variable(self.names.fresh(tensor.name), tensor.dtype, tensor.shape and list(tensor.shape))
            if main:
                output.name, tensor.name = tensor.name, output.name
            graph.nodes.append(Node("Identity", self.names.fresh(f"{output.name}~Identity"), {}, [tensor], [output]))
            graph.outputs[index] = output

    def node(self, proto: onnx.NodeProto, scope: ChainMap[str, Tensor]) -> Node:
        node = Node(
            proto.op_type,
            self.unique(proto.name, self.node_names, proto.op_type),
            {attribute.name: self.attribute(attribute, scope) for attribute in proto.attribute},
            [self.find(name, scope) for name in proto.input],
            [self.find(name, scope) for name in proto.output],
            domain_of(proto.domain),
            Origin.of(proto),
        )
        node.overload = proto.overload
        return node

    def attribute(self, proto: AttributeProto, scope: ChainMap[str, Tensor]) -> Any:
        """A plain value; the attribute itself where that would not come back the same."""
        value = helper.get_attribute_value(proto)
        try:
            match proto.type:
                case AttributeProto.GRAPH:
                    return self.graph(value, scope)
                case AttributeProto.TENSOR:
                    return numpy_helper.to_array(value)
                case AttributeProto.STRING:
                    return value.decode()
                case AttributeProto.STRINGS if value:
                    return [item.decode() for item in value]
                case AttributeProto.INT | AttributeProto.FLOAT | AttributeProto.INTS:
                    return value
                case AttributeProto.FLOATS if value:
                    return value
        except UnicodeDecodeError:
            pass
        return proto

    @staticmethod
    def find(name: str, scope: ChainMap[str, Tensor]) -> Tensor:
        if not name:
            return Variable.empty()
        if name not in scope:
            raise InputError(f"the graph uses the tensor '{name}', which nothing defines. Export the model again.")
        return scope[name]


class _FragmentReader(_Reader):
    def __init__(self, names: Names, prefix: str) -> None:
        self.names, self.prefix = names, prefix
        self.tensor_names, self.node_names = set(), set()

    def unique(self, name: str, used: set[str], hint: str = "") -> str:
        return self.names.fresh(f"{self.prefix}~{(name or hint).rpartition('~')[2]}")
