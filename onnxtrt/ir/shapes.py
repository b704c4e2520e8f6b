"""Working out the types and shapes of a node's outputs from those of its inputs."""

import functools
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxtrt.ir.graph import Constant, Graph, Node, reads, static_shape
from onnxtrt.ir.serde import declare, node_proto, value_info

DATA_ELEMENTS = 256  # constants up to this size may be shapes, axes or amounts
_POOLS = ("AveragePool", "LpPool", "MaxPool")
_POOLS_FIXED = 22  # before it, onnx counts a last window that starts in the padding, and no runtime does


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
    data = {t.name: t.values for t in node.inputs if isinstance(t, Constant) and t.values.size <= DATA_ELEMENTS}
    found = output_types(node, graph, data)
    for tensor in node.outputs:
        if tensor.name and tensor.name in found:
            declare(tensor, found[tensor.name])


def output_types(node: Node, graph: Graph, data: Mapping[str, np.ndarray]) -> dict[str, onnx.TypeProto]:
    """What onnx infers, given the values of some inputs. Empty if it cannot."""
    pool = node.operator in _POOLS and graph.opset < _POOLS_FIXED
    definition = schema(node.op, "", _POOLS_FIXED) if pool else schema_of(node, graph)
    declared = {tensor.name: value_info(tensor) for tensor in reads(node)}
    if definition is None or not all(value.HasField("type") for value in declared.values()):
        return {}
    tensors = {name: numpy_helper.from_array(values) for name, values in data.items()}
    opsets = [helper.make_opsetid(*entry) for entry in (graph.opsets | {"": graph.opset}).items()]
    types = {name: value.type for name, value in declared.items()} | {"": onnx.TypeProto()}
    try:
        found = onnx.shape_inference.infer_node_outputs(definition, node_proto(node), types, tensors, None, opsets)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return {}
    for name, axis in _wrongly_inferred(node):
        if name in found and len(dims := found[name].tensor_type.shape.dim) > axis:
            dims[axis].Clear()
    return found


def _wrongly_inferred(node: Node) -> list[tuple[str, int]]:
    """The outputs and axes whose size onnx is known to get wrong."""
    if node.operator == "STFT" and "onesided" not in node.attrs:
        return [(node.outputs[0].name, 2)]
    if node.operator == "Attention" and any(t.name and static_shape(t) is None for t in node.inputs[1:]):
        return [(tensor.name, 3) for tensor in node.outputs[3:]]  # it counts a symbolic length as 0
    return []
