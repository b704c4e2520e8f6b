"""Small ONNX graphs and data for tests. Does not import torch."""

import re

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from onnxtrt.core.network import Network, initializer


def proto(text, opset=20, **constants):
    """A model from `(inputs) => (outputs) { nodes }` in ONNX's text syntax. Keywords become initializers."""
    domains = sorted(set(re.findall(r"= *([a-z_][\w.]*)\.[A-Z]\w*\s*[<(]", text)))
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> test {text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    return model


def from_proto(model):
    """A network with a copy of the model's graph, and its large weights held apart."""
    result = Network(model).copy()
    for tensor in result.model.graph.initializer:
        stub = initializer(tensor.name, numpy_helper.to_array(tensor), result.weights)
        if tensor.name in result.weights:
            tensor.CopyFrom(stub)
    return result


def network(text, opset=20, **constants):
    return from_proto(proto(text, opset, **constants))


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(low, high, *shape, seed=0, dtype=np.int64):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype=dtype)
