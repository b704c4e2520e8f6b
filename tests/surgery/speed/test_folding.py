import numpy as np
import pytest

from onnxtrt.surgery.speed import folding
from tests.graphs import network, normal
from tests.surgery.speed.support import declines, fires

CONSTANTS = {
    "k": normal(8, 8, 3, 3),
    "w": normal(8, 8),
    "u": normal(8, 8, seed=1),
    "b": normal(8),
    "by_channel": normal(8, 1, 1) + 4,
    "tiny": np.float32(1e-6),
    "one": np.float32(1),
    "sides": [0, 0, 1, 0, 0, 0, 1, 2],
}


def graph(body):
    return network(f"(float[2,8,8,8] x) => (float[2,8,?,?] y) {{ {body} }}", **CONSTANTS)


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("c = Conv(x, k, b) y = Mul(by_channel, c)", ["Conv"]),
        ("c = Conv(x, k) d = Sub(c, by_channel) y = Div(d, by_channel)", ["Conv"]),
        ("m = MatMul(x, w) a = Add(m, b) y = Mul(a, b)", ["MatMul", "Add"]),
        ("m = MatMul(x, w) t = Transpose<perm=[0,3,1,2]>(m) y = Mul(t, by_channel)", ["MatMul", "Transpose"]),
    ],
)
def test_a_scale_by_channel_is_folded_into_the_layer_before(body, left):
    assert fires(folding.fold_output_scale, graph(body)) == left


@pytest.mark.parametrize(
    "body",
    [
        "c = Conv<pads=[1,1,1,1]>(x, k) y = Mul(c, b)",
        "m = MatMul(x, w) y = Mul(m, by_channel)",
        "c = Conv(x, k) y = Div(by_channel, c)",
        "c = Conv(x, k) y = Mul(c, tiny)",
        "c = Conv(x, k) m = Mul(c, by_channel) y = Add(m, c)",
    ],
)
def test_other_scales_after_a_layer_stay(body):
    declines(folding.fold_output_scale, graph(body))


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("s = Div(x, by_channel) y = Conv<pads=[1,1,1,1]>(s, k, b)", ["Conv"]),
        ("s = Mul(b, x) p = MatMul(s, w) q = MatMul(s, u) y = Max(p, q)", ["MatMul", "MatMul", "Max"]),
    ],
)
def test_a_scale_by_channel_is_folded_into_the_layers_after(body, left):
    assert fires(folding.fold_input_scale, graph(body)) == left


@pytest.mark.parametrize("body", ["s = Mul(x, b) y = Conv(s, k)", "s = Mul(x, b) p = MatMul(s, w) y = Add(p, s)"])
def test_other_scales_before_a_layer_stay(body):
    declines(folding.fold_input_scale, graph(body))


def test_only_zero_padding_is_folded():
    assert fires(folding.fold_padding, graph("p = Pad(x, sides) y = Conv<pads=[1,0,0,0]>(p, k)")) == ["Conv"]
    declines(folding.fold_padding, graph("p = Pad(x, sides, one) y = Conv(p, k)"))
    declines(folding.fold_padding, graph('p = Pad<mode="reflect">(x, sides) y = Conv(p, k)'))


def test_a_bias_is_dropped_only_if_nothing_but_the_norm_sees_it():
    body = "c = Conv(x, k, b) n = InstanceNormalization(c, b, b)"
    fires(folding.drop_bias_before_norm, graph(f"{body} y = Relu(n)"))
    declines(folding.drop_bias_before_norm, graph(f"{body} y = Add(n, c)"))
