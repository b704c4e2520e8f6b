"""Opsets that are newer than TensorRT or ONNX Runtime. TensorRT ignores an attribute that it does not know."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node
from onnxtrt.ir.passes import Context, Kind, Replacement, graph_pass, rewrite
from onnxtrt.ir.shapes import schema, schema_of
from onnxtrt.surgery.structure.functions import function_body

NEWEST_COMMON = 26  # that every supported release of ONNX Runtime loads


@rewrite("HammingWindow", "MeanVarianceNormalization", kind=Kind.ALWAYS, accuracy="rounding")
def inline_new_attributes(node: Node, op: Emitter) -> Replacement:
    """Uses the standard's function body for a node with an attribute that is newer than TensorRT's parser."""
    older = schema(node.op, "", min(op.context.graph.opset, NEWEST_COMMON))
    return function_body(node, op) if older and any(name not in older.attributes for name in node.attrs) else None


@graph_pass(kind=Kind.ALWAYS)
def lower_opset(context: Context) -> int:
    """Declares opset 26 for a newer graph whose nodes all mean the same there, so that ONNX Runtime loads it."""
    graph = context.graph
    if graph.opset <= NEWEST_COMMON or graph.header.functions:
        return 0
    if not all(node.domain or _means_the_same(node, context) for node in context.find()):
        return 0
    graph.opset = NEWEST_COMMON
    return 1


def _means_the_same(node: Node, context: Context) -> bool:
    new, old = schema_of(node, context.graph), schema(node.op, "", NEWEST_COMMON)
    if new is None or old is None:
        return False
    if new.since_version == old.since_version:
        return True
    if node.op in ("BitShift", "Mod") or any(name not in old.attributes for name in node.attrs):
        return False  # those two define more cases than they did, with no attribute to show it
    for tensors, formals in ((node.inputs, old.inputs), (node.outputs, old.outputs)):
        for index, tensor in enumerate(tensors):
            allowed = formals[min(index, len(formals) - 1)].types
            if tensor.dtype is not None and _type_name(tensor.dtype) not in allowed:
                return False
    return len(node.inputs) <= old.max_input and len(node.outputs) <= old.max_output


def _type_name(dtype: np.dtype) -> str:
    return f"tensor({TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})"
