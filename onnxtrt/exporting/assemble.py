"""From recorded nodes to a Network: dead nodes dropped, everything named, the weights held apart."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass, RemoveUnusedNodesPass

import onnxtrt
from onnxtrt.core.names import Names
from onnxtrt.core.network import INLINE_BYTES, Feed, Network, initializer
from onnxtrt.symbolic.recorder import Recorder
from onnxtrt.symbolic.toolkit import OPSET, Value

_IR_VERSION = 10


def assemble(
    recorder: Recorder,
    inputs: Mapping[str, Value],
    outputs: Mapping[str, Value],
    weights: Mapping[Value, tuple[str, np.ndarray]],
) -> Network:
    """Each of `outputs` is a different value that a node makes."""
    graph = ir.Graph(list(inputs.values()), list(outputs.values()), nodes=recorder.nodes, name="main")
    used: list[Any] = list(recorder.functions.values())
    functions = [ir.serde.deserialize_function(function.to_function_proto()) for function in used]
    model = ir.Model(
        graph,
        ir_version=_IR_VERSION,
        functions=functions,
        producer_name="onnxtrt",
        producer_version=onnxtrt.__version__,
    )
    graph.opset_imports[""] = OPSET
    RemoveUnusedNodesPass()(model)
    RemoveUnusedFunctionsPass()(model)
    graph.opset_imports.update({node.domain: 1 for node in graph.all_nodes() if node.domain})
    for function in model.functions.values():
        function.opset_imports[""] = OPSET

    stored = {value: entry for value, entry in weights.items() if value.uses()} | _lift_large_constants(graph)
    _name(graph, {value: name for name, value in (*inputs.items(), *outputs.items())}, stored)
    proto, arrays = ir.serde.serialize_model(model), Feed()
    proto.graph.initializer.extend(initializer(value.name, array, arrays) for value, (_, array) in stored.items())
    _drop_made_up_dimensions(proto.graph)
    return Network(proto, arrays)


def _lift_large_constants(graph: ir.Graph) -> dict[Value, tuple[str, np.ndarray]]:
    lifted = {}
    for node in list(graph):
        value = node.outputs[0]
        if value.const_value is not None and value.const_value.nbytes > INLINE_BYTES and not value.is_graph_output():
            lifted[value] = node.meta["source"], value.const_value.numpy()
            graph.remove(node)
    return lifted


def _name(graph: ir.Graph, given: Mapping[Value, str], stored: Mapping[Value, tuple[str, np.ndarray]]) -> None:
    """The last node for an FX node, which makes its result, gets the FX node's name without a number."""
    tensors, nodes = Names(given.values(), separator="."), Names(separator=".")
    for value, (name, _) in stored.items():
        value.name = tensors.fresh(name)
    for value, name in given.items():
        value.name = name
    for node in reversed(list(graph.all_nodes())):
        node.name = nodes.fresh(node.meta["source"])
        for value in node.outputs:
            if value.name and value not in given:
                value.name = tensors.fresh(node.name)
    for number, body in enumerate(graph.subgraphs()):
        body.name = f"body_{number}"
        for value in body.inputs:
            value.name = tensors.fresh("carried")


def _drop_made_up_dimensions(graph: onnx.GraphProto) -> None:
    """Inference names the sizes that it does not know, and starts counting anew at each node."""
    for value in graph.value_info:
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param.startswith("unk__"):
                dimension.ClearField("dim_param")
