"""Finding the operators that nothing here knows how to run."""

import functools

import onnx
from onnxruntime.capi import _pybind_state

from onnxtrt.core.network import Network, all_nodes
from onnxtrt.core.subgraph import ancestors


def unknown_nodes(network: Network) -> list[onnx.NodeProto]:
    """The nodes in use whose operator is not ONNX's, ONNX Runtime's or one of the model's own functions."""
    functions = {(function.domain, function.name): function for function in network.model.functions}
    nodes, called, unknown = list(all_nodes(ancestors(network, network.output_names))), set(), []
    for node in nodes:  # grows by the body of each function that is called
        key = ("" if node.domain == "ai.onnx" else node.domain, node.op_type)
        if key in functions and key not in called:
            called.add(key)
            nodes += all_nodes(functions[key].node)
        elif key not in functions and not onnx.defs.has(key[1], key[0]) and key not in _runtime_operators():
            unknown.append(node)
    return unknown


@functools.cache
def _runtime_operators() -> set[tuple[str, str]]:
    """ONNX Runtime also has schemas, but no kernels, for some of TensorRT's plugins."""
    schemas = _pybind_state.get_all_operator_schema()
    return {(schema.domain, schema.name) for schema in schemas if not schema.name.endswith("_TRT")}
