"""Small float models, with data to calibrate them on."""

import functools

import numpy as np
from onnx import numpy_helper

from onnxtrt.build import Builder
from onnxtrt.core.network import Network
from tests.graphs import network, normal, proto

MLP = """(float[n,32] x) => (float[n,8] y) {
    [first] a = MatMul(x, u) b = Relu(a) [second] c = Gemm<transB=1>(b, v, k) d = Relu(c) [third] y = MatMul(d, w) }"""
RESIDUAL = """(float[2,16,6,6] x) => (float[2,16,6,6] y) {
    [first] a = Conv<pads=[1,1,1,1]>(x, u) b = Relu(a) [second] c = Conv(b, v) [shortcut] s = Conv(x, w)
    [join] j = Add(c, s) y = Relu(j) }"""


def mlp(**replaced):
    weights = {"u": normal(32, 64) / 6, "v": normal(48, 64) / 8, "k": normal(48) / 4, "w": normal(48, 8) / 7}
    return proto(MLP, **weights | replaced)


def residual():
    return proto(RESIDUAL, u=normal(16, 16, 3, 3) / 12, v=normal(16, 16, 1, 1) / 4, w=normal(16, 16, 1, 1, seed=1) / 4)


def calls(*shape, count=8):
    return [{"x": normal(*shape, seed=seed)} for seed in range(count)]


def relative_error(got, want):
    return np.linalg.norm(np.asarray(got, np.float64) - want) / np.linalg.norm(want)


def constants(model):
    if isinstance(model, Network):
        model = model.to_proto()
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


@functools.cache
def builds(operator, dtype=np.int8):
    """Whether the installed TensorRT takes such a layer on this machine. Releases and cards differ."""
    text = f"""(float[2,16,16,16] x) => (float[2,16,16,16] y) {{ q = QuantizeLinear(x, s, z)
        d = DequantizeLinear(q, s, z) v = DequantizeLinear(w, s, z) y = {operator}(d, v) }}"""
    weights = np.ones((16, 16, 1, 1) if operator == "Conv" else (16, 16), dtype)
    with Builder() as builder:
        return builder.supports(network(text, s=np.float32(0.5), z=np.zeros((), dtype), w=weights)) is None
