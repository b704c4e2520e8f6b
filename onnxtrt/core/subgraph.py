"""Cutting a smaller network out of a larger one."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxtrt.core.network import Network, reads


def extract(
    network: Network,
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
) -> Network:
    """A network of these nodes, with the initializers and declared types that they use."""
    source = network.model
    needed = {name for node in nodes for name in reads(node)} | {value.name for value in outputs}
    needed -= {value.name for value in inputs}
    inner = {name for node in nodes for name in node.output} - {value.name for value in outputs}
    graph = helper.make_graph(
        nodes,
        source.graph.name or "graph",
        inputs,
        outputs,
        [tensor for tensor in source.graph.initializer if tensor.name in needed],
        value_info=[value for value in source.graph.value_info if value.name in inner],
        sparse_initializer=[tensor for tensor in source.graph.sparse_initializer if tensor.values.name in needed],
    )
    model = helper.make_model(
        graph, opset_imports=source.opset_import, ir_version=max(source.ir_version, 4), functions=source.functions
    )
    return Network(model, {name: array for name, array in network.weights.items() if name in needed})


def free_inputs(network: Network, nodes: Iterable[onnx.NodeProto]) -> list[str]:
    """The tensors that these nodes, in order, read but neither make nor find among the initializers."""
    graph = network.model.graph
    known = {tensor.name for tensor in graph.initializer} | {tensor.values.name for tensor in graph.sparse_initializer}
    needed = []
    for node in nodes:
        fresh = [name for name in reads(node) if name not in known]
        needed += fresh
        known.update(fresh, node.output)
    return needed


def ancestors(network: Network, tensors: Iterable[str], stop: Iterable[str] = ()) -> list[onnx.NodeProto]:
    """The nodes that these tensors depend on, in the graph's order, going no further back than `stop`."""
    producer = {name: index for index, node in enumerate(network.nodes) for name in node.output if name}
    for name in stop:
        producer.pop(name, None)
    found: set[int] = set()
    waiting = list(tensors)
    while waiting:
        index = producer.get(waiting.pop())
        if index is not None and index not in found:
            found.add(index)
            waiting += reads(network.nodes[index])
    return [network.nodes[index] for index in sorted(found)]


def untyped(name: str) -> onnx.ValueInfoProto:
    return onnx.ValueInfoProto(name=name)


def typed_like(name: str, value: Any, shape: Sequence[int | str | None] | None = None) -> onnx.ValueInfoProto:
    """The declaration of an array, or of a list of arrays as a sequence."""
    if isinstance(value, list):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype if value else np.dtype(np.float32))
        return helper.make_tensor_sequence_value_info(name, element, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.asarray(value).dtype), shape)
