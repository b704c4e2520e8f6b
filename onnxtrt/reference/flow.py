"""What flows where in a main graph: which tensors depend on which, and of what type they are."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import onnx
from onnx import TensorProto

from onnxtrt.core.network import Network, declared_types, reads
from onnxtrt.core.subgraph import untyped
from onnxtrt.reference.sessions import open_session

# Begins the names of the tensors that simulate rounding, whose random numbers need not be ONNX Runtime's.
NOISE = "onnxtrt.noise."
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_READ_ONLY_SHAPES = {"Shape", "Size"}


def tainted(network: Network, sources: Iterable[str], by_value: bool = False) -> set[str]:
    """These tensors and all that depend on them; with `by_value`, on their values and not just their shapes."""
    found = set(sources)
    for node in network.nodes:
        if not (by_value and node.op_type in _READ_ONLY_SHAPES) and not found.isdisjoint(reads(node)):
            found.update(name for name in node.output if name)
    return found


def data_tensors(network: Network) -> set[str]:
    """The tensors that depend on the inputs' values."""
    return tainted(network, network.input_names, by_value=True)


def element_types(network: Network) -> dict[str, int]:
    """ONNX's element type of every tensor for which it can be found."""
    model = network.model
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    types = declared_types(graph)
    if unknown := [name for node in graph.node for name in node.output if name and not types.get(name)]:
        types |= _runtime_types(network, unknown)
    return {name: number for name, number in types.items() if number}


def _runtime_types(network: Network, names: list[str]) -> dict[str, int]:
    """ONNX Runtime knows the types that its own operators make."""
    try:
        outputs = open_session(network.with_outputs(map(untyped, names))).get_outputs()
    except Exception:  # its exceptions have no common base; without types a tensor merely gets no noise
        return {}
    numbers = {f"tensor({name.lower()})": number for name, number in TensorProto.DataType.items()}
    return {output.name: numbers.get(output.type, 0) for output in outputs}
