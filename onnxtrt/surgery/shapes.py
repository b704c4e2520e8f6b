"""Working out the types and shapes of a node's outputs from those of its inputs."""

import functools

import onnx
from onnx import helper, numpy_helper

from onnxtrt.surgery.ir import Constant, Graph, Node, reads
from onnxtrt.surgery.serde import declare, node_proto, value_info

_DATA_ELEMENTS = 256  # constants up to this size may be shapes, axes or amounts


@functools.cache
def schema(op: str, domain: str, version: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, version, domain)
    except onnx.defs.SchemaError:
        return None


def schema_of(node: Node, graph: Graph) -> onnx.defs.OpSchema | None:
    """`graph` is the main graph, here and below."""
    return schema(node.op, node.domain, graph.opsets.get(node.domain, 1) if node.domain else graph.opset)


def infer(node: Node, graph: Graph) -> None:
    """Add what can be inferred to what the node's outputs already declare."""
    definition = schema_of(node, graph)
    declared = {tensor.name: value_info(tensor) for tensor in reads(node)}
    if definition is None or not all(value.HasField("type") for value in declared.values()):
        return
    data = {
        tensor.name: numpy_helper.from_array(tensor.values)
        for tensor in node.inputs
        if isinstance(tensor, Constant) and tensor.values.size <= _DATA_ELEMENTS
    }
    opsets = [helper.make_opsetid(*entry) for entry in (graph.opsets | {"": graph.opset}).items()]
    types = {name: value.type for name, value in declared.items()} | {"": onnx.TypeProto()}
    try:
        found = onnx.shape_inference.infer_node_outputs(definition, node_proto(node), types, data, None, opsets)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return
    for tensor in node.outputs:
        if tensor.name and tensor.name in found:
            declare(tensor, found[tensor.name])
