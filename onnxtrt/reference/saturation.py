"""Keeping ONNX Runtime's 8-bit products exact.

On an x86 CPU without VNNI it adds products of uint8 and int8 values in 16 bits, which saturates. Products of two uint8
values are exact. Its own setting for this, `session.x64quantprecision`, works only with graph optimisations on.
"""

import numpy as np
from onnx import TensorProto

from onnxtrt.core.network import Network, declared_types, initializer

# Operator: the positions of its activation's zero point, its weight and the weight's zero point.
_PRODUCTS = {
    "DynamicQuantizeMatMul": (0, 1, 3),
    "MatMulInteger": (2, 1, 3),
    "MatMulIntegerToFloat": (4, 1, 5),
    "QAttention": (6, 1, 7),
    "QGemm": (2, 3, 5),
    "QLinearConv": (2, 3, 5),
    "QLinearMatMul": (2, 3, 5),
}


def with_unsigned_weights(network: Network) -> Network:
    """A copy in which each int8 weight that meets uint8 activations is shifted to uint8, with its zero point."""
    result = network.copy()
    graph = result.model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    types = declared_types(graph)
    for number, node in enumerate(node for node in graph.node if node.op_type in _PRODUCTS):
        offset, weight, zero = _PRODUCTS[node.op_type]
        names = [*node.input, *[""] * (zero + 1 - len(node.input))]
        is_signed = TensorProto.INT8 in (types.get(names[0]), types.get(names[offset]))
        is_constant = all(names[place] in constants for place in (weight, zero) if names[place])
        if is_signed or not is_constant or types[names[weight]] != TensorProto.INT8:
            continue
        for place in (weight, zero):
            signed = network.constant(constants[names[place]]) if names[place] else np.zeros((), np.int8)
            names[place] = f"onnxtrt.unsigned.{number}.{place}"
            shifted = np.asarray(signed.view(np.uint8) ^ np.uint8(128))
            graph.initializer.append(initializer(names[place], shifted, result.weights))
        node.input[:] = names
    return result
