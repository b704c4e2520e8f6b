import ml_dtypes
import numpy as np
import pytest

from onnxtrt.build import Builder
from onnxtrt.surgery import operate
from onnxtrt.surgery.quantised import qdq
from onnxtrt.surgery.quantised.round_trips import skip_integer_round_trip
from tests.graphs import integers, network, normal
from tests.surgery.contrib.models import single
from tests.surgery.support import assert_declines, assert_fires, assert_same, operators, profile_of

FEEDS = [{"x": normal(n, 6) * 3} for n in (2, 5)]
SCALE = np.float32(0.02)


def pair(attributes="", zero=", z", between="", domain="", **constants):
    text = f"""(float[n,6] x) => (float[a,b] y) {{ q = {domain}QuantizeLinear{attributes}(x, s{zero}) {between}
        y = {domain}DequantizeLinear{attributes}({"m" if between else "q"}, s{zero}) }}"""
    return network(text, opset=21, **constants)


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(131), np.int8(-7), np.int16(0), np.uint16(40000)], ids=repr)
def test_a_pair_that_tensorrt_lacks_rounds_and_saturates_in_floats(zero):
    ties = {"x": np.float32([[0.5, 1.5, 2.5, -0.5, 1e9, -1e9]]) / 4}
    after = assert_fires(qdq.expand_unsupported_qdq, pair(s=np.float32(0.25), z=zero), ties, *FEEDS, tolerance=0)
    assert "QuantizeLinear" not in operators(after)


def test_no_zero_point_means_uint8():
    assert_fires(qdq.expand_unsupported_qdq, pair(zero="", s=SCALE), *FEEDS, tolerance=0)


@pytest.mark.parametrize(
    ("attributes", "shape", "dtype"),
    [("<axis=-1>", (6,), np.uint8), ("<axis=1, block_size=4>", (2, 2), np.int8), ("<axis=0>", (2,), ml_dtypes.uint4)],
)
def test_scales_may_differ_by_place_and_by_block(attributes, shape, dtype):
    scale, zero = np.abs(normal(*shape)) / 4, integers(1, 9, *shape).astype(dtype)
    assert_fires(qdq.expand_unsupported_qdq, pair(attributes, s=scale, z=zero), FEEDS[0], tolerance=0)


def test_the_pair_of_onnx_runtimes_own_domain_is_expanded():
    assert_fires(qdq.expand_unsupported_qdq, pair(domain="com.microsoft.", s=SCALE, z=np.int16(3)), *FEEDS, tolerance=0)


def test_a_symmetric_int8_pair_stays():
    after = assert_declines(qdq.expand_unsupported_qdq, pair(s=SCALE, z=np.int8(0)))
    assert operators(after) == ["QuantizeLinear", "DequantizeLinear"]
    with Builder() as builder:  # RTX 1.4 needs a GPU to build any Q or DQ
        assert builder.parse(after, profile_of(FEEDS)) is None


def test_int8_that_passes_through_another_operator_is_expanded():
    assert_fires(
        qdq.expand_unsupported_qdq, pair(between="m = Transpose(q)", s=SCALE, z=np.int8(0)), *FEEDS, tolerance=0
    )


def test_a_refused_pair_is_expanded():
    assert_fires(qdq.expand_rejected_qdq, pair(s=SCALE, z=np.int8(0)), *FEEDS, tolerance=0)


def test_a_refused_fp8_pair_is_rounded_in_floats():
    levels = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    edges = {"x": np.concatenate([levels[1:], -(levels[1:] + levels[:-1]) / 2, 1.1 * levels[1:]]).reshape(-1, 6) / 4}
    before = pair(s=np.float32(0.25), z=np.zeros((), ml_dtypes.float8_e4m3fn))
    after = assert_fires(qdq.expand_rejected_qdq, before, edges, *FEEDS, tolerance=0)
    assert "QuantizeLinear" not in operators(after)


def test_a_refused_pair_of_another_float8_is_declined():
    before = pair(s=SCALE, z=np.zeros((), ml_dtypes.float8_e5m2))
    assert_declines(qdq.expand_rejected_qdq, before, reason="cannot round to float8_e5m2")


def layers():
    layer = (
        """q{0} = QuantizeLinear(h{0}, s, z) d{0} = DequantizeLinear(q{0}, s, z) [conv{0}] h{1} = Conv(d{0}, wf, bf)"""
    )
    text = f"""(float[1,4,3,3] h0) => (float[1,4,3,3] y) {{ wf = DequantizeLinear(w, s, z) bf = DequantizeLinear(b, s)
        {layer.format(0, 1)} {layer.format(1, 2)} r = Relu(h2) q = QuantizeLinear(r, s, z) d = DequantizeLinear(q, s, z)
        y = MatMul(d, m) }}"""
    weights = {"w": integers(-40, 40, 4, 4, 1, 1, dtype=np.int8), "b": integers(-9, 9, 4, dtype=np.int32)}
    return network(text, s=np.float32(1 / 64), z=np.int8(0), m=normal(3, 3), **weights)


def test_one_refused_convolution_frees_them_all_and_nothing_else():
    feed = {"h0": normal(1, 4, 3, 3)}
    after = operate(layers(), rejected={"conv1"}).network
    assert (operators(after).count("QuantizeLinear"), operators(after).count("DequantizeLinear")) == (1, 2)
    assert_same(layers(), after, [feed])


def test_convolutions_keep_their_pairs_until_one_is_refused():
    assert operators(operate(layers(), rejected={"other"}).network).count("QuantizeLinear") == 3


@pytest.mark.parametrize("x", [normal(4, 5), np.abs(normal(4, 5)), -np.abs(normal(4, 5)), 0 * normal(4, 5)])
def test_dynamic_quantisation_finds_the_same_levels(x):
    before = single("DynamicQuantizeLinear", "x", [{"x": x}], outputs="y,scale,zero")
    assert_fires(qdq.expand_dynamic_quantise, before, {"x": x}, tolerance=0)


def test_a_dynamically_quantised_layer_stays_in_float_throughout():
    text = """(float[n,6] x) => (float[n,4] y) { q, s, z = DynamicQuantizeLinear(x) m = Flatten(q)
        sums = MatMulInteger(m, w, z) f = Cast<to=1>(sums) y = Mul(f, s) }"""
    before = network(text, w=integers(0, 256, 6, 4, dtype=np.uint8))
    assert not {"Cast", "Where"} & set(operators(assert_fires(skip_integer_round_trip, before, *FEEDS, tolerance=0)))


@pytest.mark.parametrize(
    "nodes", ["a = Add(r, half) i = Cast<to=6>(a)", "i = Cast<to=2>(r)"], ids=["truncates", "wraps"]
)
def test_a_round_trip_that_changes_values_stays(nodes):
    text = f"(float[6] x) => (float[6] y) {{ r = Round(x) {nodes} y = Cast<to=1>(i) }}"
    assert_declines(skip_integer_round_trip, network(text, half=np.float32(0.5)))
