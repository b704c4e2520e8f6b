import numpy as np
import pytest

from onnxtrt.surgery.hot_layers.rows import on_rows
from tests.graphs import network, normal
from tests.surgery.support import assert_same, operators

CONSTANTS = {
    "mix": normal(6, 6, 1, 1),
    "window": normal(6, 6, 3, 3),
    "bias": normal(6),
    "channels": normal(6, 1, 1),
    "columns": normal(7),
    "matrix": normal(6, 6),
    "top": np.float32(0.5),
    "axes": np.int64([-1, -2]),
}


def rewritten(nodes):
    text = f"""(float[2,5,7,6] last) => (float[?,?,?,?] out) {{
        x = Transpose<perm=[0,3,1,2]>(last) {nodes} out = Transpose<perm=[0,2,3,1]>(y) }}"""
    before = network(text, **{name: value for name, value in CONSTANTS.items() if name in nodes})
    after = on_rows(before)
    assert_same(before, after, [{"last": normal(2, 5, 7, 6)}], tolerance=1e-5)
    return operators(after)


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Conv(x, mix, bias) s = Add(x, c) y = Clip(s, , top)",
        "c = Conv<strides=[2,3]>(x, mix) y = Sub(channels, c)",
        "m = ReduceMean(x, axes) c = Conv(m, mix) g = Sigmoid(c) s = Mul(g, x) y = Conv(s, mix)",
        "y = GlobalAveragePool(x)",
    ],
    ids=["residual", "strided", "squeeze and excitation", "pooled"],
)
def test_no_transposition_is_left(nodes):
    assert not {"Transpose", "Conv"}.intersection(rewritten(nodes))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Conv(x, window)",
        "y = Conv<pads=[1,0,1,0]>(x, mix)",
        "y = Add(x, columns)",
        "c = Conv<pads=[1,1,1,1]>(x, window) y = Add(x, c)",
    ],
)
def test_what_depends_on_a_pixels_place_keeps_its_image(nodes):
    assert rewritten(nodes).count("Transpose") == 2


@pytest.mark.parametrize("axis, flat", [(-1, True), (2, False)])
def test_layers_with_their_channels_last_get_two_axes(axis, flat):
    text = f"""(float[70,6] rows) => (float[2,5,7,6] y) <float[2,5,7,6] x, float[2,5,7,6] n, float[2,5,7,6] m> {{
        x = Reshape(rows, shape) n = LayerNormalization<axis={axis}>(x, bias) m = MatMul(n, matrix) y = Add(m, x) }}"""
    before = network(text, shape=np.int64([2, 5, 7, 6]), bias=CONSTANTS["bias"], matrix=CONSTANTS["matrix"])
    after = on_rows(before)
    assert_same(before, after, [{"rows": normal(70, 6)}], tolerance=1e-5)
    assert (operators(after) == ["LayerNormalization", "MatMul", "Add", "Reshape"]) == flat


@pytest.mark.parametrize("other, last", [("x", ["Add", "Reshape"]), ("first", ["Reshape", "Add"])])
def test_a_residual_follows_its_product_unless_it_is_shared_by_rows(other, last):
    text = f"""(float[10,6] rows, float[2,1,6] first) => (float[2,5,6] y) <float[2,5,6] x, float[2,5,6] m> {{
        x = Reshape(rows, shape) m = MatMul(x, matrix) y = Add(m, {other}) }}"""
    before = network(text, shape=np.int64([2, 5, 6]), matrix=CONSTANTS["matrix"])
    after = on_rows(before)
    assert_same(before, after, [{"rows": normal(10, 6), "first": normal(2, 1, 6)}], tolerance=1e-5)
    assert operators(after)[-2:] == last


@pytest.mark.parametrize("axis, shape, flat", [(-1, "2,5,1", True), (2, "2,5,1", True), (1, "2,1,6", False)])
def test_a_mean_is_taken_by_rows_only_along_the_last_axis(axis, shape, flat):
    text = f"""(float[10,6] rows) => (float[{shape}] y) <float[2,5,6] x> {{
        x = Reshape(rows, shape) y = ReduceMean(x, axes) }}"""
    before = network(text, shape=np.int64([2, 5, 6]), axes=np.int64([axis]))
    assert_same(before, after := on_rows(before), [{"rows": normal(10, 6)}], tolerance=1e-5)
    assert (operators(after)[0] == "ReduceMean") == flat
