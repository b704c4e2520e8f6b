import numpy as np
import pytest

from onnxtrt.ir.serde import to_graph
from onnxtrt.quantisation.inspection import eight_bit_type
from onnxtrt.reference.runner import Reference
from onnxtrt.surgery import operate, repairs
from onnxtrt.surgery.quantised.int8_kernels import store_quantised_weights, use_int8_kernels
from onnxtrt.surgery.speed.selection import select_rows_early
from tests.graphs import integers, network, normal
from tests.surgery.support import assert_same, operators


def rewritten(text, feed, **constants):
    before = network(text, **constants)
    after = operate(operate(before).network, [*repairs(), store_quantised_weights, use_int8_kernels]).network
    assert_same(before, after, [feed], tolerance=1e-5)
    return [eight_bit_type(node) for node in to_graph(after).nodes if node.op in ("Conv", "Gemm", "MatMul")], after


@pytest.mark.parametrize(
    "zero", [np.uint8(0), np.uint8(61), np.uint8(128), np.uint8(255), np.int8(-128), np.int8(7)], ids=repr
)
@pytest.mark.parametrize(
    ("layer", "x", "w", "axis"),
    [
        ("Conv<pads=[1,0,2,1], strides=[2,1], group=2>(d, v, b)", (2, 4, 5, 5), (6, 2, 3, 3), 0),
        ("Conv(d, v)", (2, 4, 5), (6, 4, 3), 0),
        ("Gemm<transB=1, alpha=0.5, beta=2.0>(d, v, b)", (3, 8), (6, 8), 0),
        ("Gemm<transA=1>(d, v)", (8, 3), (8, 6), 1),
        ("MatMul(d, v)", (2, 3, 8), (8, 6), 1),
    ],
)
def test_a_zero_point_is_shifted_away(layer, x, w, axis, zero):
    text = f"""(float{list(x)} x) => (float[{",".join("?" * len(x))}] y) {{ q = QuantizeLinear(x, s, z)
        d = DequantizeLinear(q, s, z) v = DequantizeLinear<axis={axis}>(w, t) y = {layer} }}"""
    constants = {"s": np.float32(0.02), "t": np.abs(normal(6)) / 50, "b": normal(6), "z": zero}
    types, _ = rewritten(text, {"x": 3 * normal(*x)}, w=integers(-128, 128, *w, dtype=np.int8), **constants)
    assert types == ["int8"]


@pytest.mark.parametrize("zero, rejected", [(np.uint8(61), ()), (np.uint8(61), ("layer",)), (np.int8(0), ("layer",))])
@pytest.mark.parametrize("scales", [np.float32(0.013), np.abs(normal(6)) / 50], ids=["one scale", "by channel"])
def test_a_layer_that_tensorrt_may_compute_in_floats_has_operands_that_tf32_holds(zero, rejected, scales):
    text = """(float[2,4,5,5] x) => (float[2,6,3,3] y) { q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        v = DequantizeLinear<axis=0>(w, t) [layer] y = Conv(d, v, b) }"""
    weights, feed = integers(-128, 128, 6, 4, 3, 3, dtype=np.int8), {"x": normal(2, 4, 5, 5)}
    before = network(text, s=np.float32(0.03), z=zero, w=weights, t=scales, b=normal(6))
    passes = repairs() if rejected else [*repairs(), use_int8_kernels]
    after = operate(operate(before).network, passes, rejected=rejected).network
    assert_same(before, after, [feed], tolerance=1e-5)
    (layer,) = (node for node in after.nodes if node.op_type == "Conv")
    for operand in Reference(after, outputs=layer.input[:2]).run(feed).values():
        assert operand.any() and np.array_equal(operand.astype(np.float16), operand)


@pytest.mark.parametrize(("layer", "w"), [("ConvInteger<pads=[1,1,1,1]>", (3, 4, 3, 3)), ("MatMulInteger", (5, 3))])
def test_a_zero_point_that_is_found_in_each_call_is_shifted_away(layer, w):
    text = f"""(float[2,4,5,5] x) => (float[2,?,5,?] y) {{ q, s, z = DynamicQuantizeLinear(x)
        sums = {layer}(q, w, z) f = Cast<to=1>(sums) y = Mul(f, s) }}"""
    assert rewritten(text, {"x": normal(2, 4, 5, 5) + 1}, w=integers(-64, 64, *w, dtype=np.int8))[0] == ["int8"]


@pytest.mark.parametrize(
    "nodes",
    [
        "r = Round(x) d = Clip(r, low, wide)",
        "d = Clip(x, low, high)",
        "r = Round(x) c = Clip(r, low, high) d = Sub(c, half)",
        "r = Round(x) c = Clip(r, low, high) d = Mul(c, channels)",
        "r = Round(x) c = Clip(r, low, high) i = Cast<to=2>(c) d = Cast<to=1>(i)",
    ],
    ids=["too many levels", "not rounded", "between the levels", "a scale for each channel", "wraps round"],
)
def test_values_that_int8_does_not_hold_are_left(nodes):
    bounds = {"low": -100, "high": 100, "wide": 200, "half": 0.5, "channels": np.arange(1, 9)}
    constants = {name: np.float32(value) for name, value in bounds.items() if name in nodes}
    before = network(
        f"(float[3,8] x) => (float[3,6] y) {{ {nodes} y = MatMul(d, w) }}", w=np.ones((8, 6), "f"), **constants
    )
    assert "QuantizeLinear" not in operators(operate(operate(before).network, [use_int8_kernels]).network)


def test_weights_that_the_graph_quantises_are_stored_as_their_layer_reads_them():
    text = """(float[3,8] x) => (float[3,6] y) { q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        l = QuantizeLinear<axis=0>(w, t, zs) v = DequantizeLinear<axis=0>(l, t, zs) u = Transpose(v)
        y = MatMul(d, u) }"""
    constants = {"s": np.float32(0.02), "z": np.int8(0), "t": np.abs(normal(6)) / 50, "zs": np.zeros(6, np.int8)}
    types, after = rewritten(text, {"x": normal(3, 8)}, w=normal(6, 8), **constants)
    assert types == ["int8"] and operators(after) == [
        "QuantizeLinear",
        "DequantizeLinear",
        "DequantizeLinear",
        "MatMul",
    ]


def test_rows_that_are_selected_early_stay_quantised():
    text = """(float[2,16,8] x) => (float[2,6] y) { q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        v = DequantizeLinear(w, s) h = MatMul(d, v) y = Gather<axis=1>(h, first) }"""
    before = network(text, s=np.float32(0.02), z=np.int8(0), w=integers(-9, 9, 8, 6, dtype=np.int8), first=np.int64(0))
    after = operate(before, [*repairs(), select_rows_early]).network
    assert_same(before, after, [{"x": normal(2, 16, 8)}])
    assert "Slice" in operators(after) and "int8" in map(eight_bit_type, to_graph(after).nodes)
