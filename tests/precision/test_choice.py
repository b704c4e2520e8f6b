"""Each hazard is kept in fp32, and the products around it are not."""

import numpy as np
import pytest

from onnxtrt import precision
from tests.graphs import normal
from tests.precision.support import convert, error, network, types

f32 = np.float32
X = normal(4, 64)


def between_products(body, **constants):
    """`body` makes `r` from `h`."""
    text = f"(float[4,64] x) => (float[4,64] y) {{ h = MatMul(x, u) {body} y = MatMul(r, v) }}"
    weights = {"u": normal(64, 64) / 8, "v": normal(64, 64, seed=1) / 8}
    return network(text, **weights | constants, last=[-1])


def test_a_tame_network_has_a_cast_at_each_end_and_nothing_in_fp32():
    result = convert(between_products("r = Relu(h)"), x=X)
    assert (result.kept, result.casts) == (set(), 2)
    assert 1e-5 < result.error(x=X) < 2e-3


@pytest.mark.parametrize(
    "body",
    [
        "q = Mul(h, h) s = ReduceSum(q, last) n = Sqrt(s) r = Div(h, n)",
        "q = Pow(h, two) s = ReduceMean(q, last) e = Add(s, eps) n = Sqrt(e) i = Reciprocal(n) r = Mul(h, i)",
        "m = ReduceMean(h, last) c = Sub(h, m) q = Mul(c, c) s = ReduceMean(q, last) n = Sqrt(s) r = Div(c, n)",
    ],
)
def test_a_sum_of_squares_is_kept_though_the_sample_is_tame(body):
    result = convert(between_products(body, two=f32(2), eps=f32(1e-5)), x=X / 100)
    assert {"q", "s", "n", "r"} <= result.kept and not {"h", "y"} & result.kept
    assert result.casts == 4
    assert result.error(x=X * 300) < 2e-3 < 0.1 < result.naive_error(x=X * 300)


@pytest.mark.parametrize(
    "square",
    [
        'q = Einsum<equation="bd,bd->b">(h, h) s = Unsqueeze(q, last)',
        "a = Unsqueeze(h, middle) b = Unsqueeze(h, last) q = MatMul(a, b) s = Squeeze(q, last)",
    ],
)
def test_a_sum_of_squares_may_be_written_as_a_product(square):
    result = convert(between_products(f"{square} n = Sqrt(s) r = Div(h, n)", middle=[1]), x=X / 100)
    assert result.error(x=X * 300) < 2e-3 < 0.1 < result.naive_error(x=X * 300)


@pytest.mark.parametrize(("last", "gain"), [("Sqrt", 3000), ("Log", 1e-4)])
def test_squares_that_a_product_weighs_are_kept(last, gain):
    body = f"q = Mul(h, h) s = MatMul(q, bank) r = {last}(s)"
    result = convert(between_products(body, bank=np.abs(normal(64, 64)) / 64), x=X)
    assert result.error(x=X * f32(gain)) < 2e-3 < 0.1 < result.naive_error(x=X * f32(gain))


def test_a_squared_relu_is_not_taken_for_a_sum_of_squares():
    assert convert(between_products("a = Relu(h) r = Mul(a, a)"), x=X).kept == set()


def test_the_cube_in_a_tanh_gelu_is_not_taken_for_a_variance():
    body = "c = Pow(h, three) a = Mul(c, k) b = Add(h, a) t = Tanh(b) r = Mul(h, t)"
    assert convert(between_products(body, three=f32(3), k=f32(0.044)), x=X / 10).kept == set()


def test_measured_overflow_keeps_only_the_nodes_that_touch_it():
    net = between_products("a = Relu(h) b = Mul(a, up) c = Abs(b) d = Div(c, up) r = Tanh(d)", up=f32(9000))
    result = convert(net, x=X * 4)
    assert {"b", "c", "d"} <= result.kept and not {"h", "y", "a"} & result.kept
    assert "reach" in result.assignment.kept["c"]
    assert result.error(x=X * 4) < 5e-3


def test_values_that_grow_with_the_square_of_the_input_get_that_much_headroom():
    result = convert(between_products("p = Mul(h, x) r = Div(p, k)", k=f32(100)), x=X * 12)
    assert "16 times" in result.assignment.kept["p"]
    assert result.error(x=X * 144) < 2e-3 and result.naive_error(x=X * 144) == np.inf


def test_values_that_do_not_grow_with_the_input_need_less_headroom():
    assert convert(between_products("t = Tanh(h) r = Mul(t, k)", k=f32(3000)), x=X).kept == set()


def test_small_values_that_are_scaled_up_again_are_kept():
    net = between_products("a = Mul(h, down) b = Relu(a) r = Div(b, down)", down=np.full(64, 1e-7, f32))
    result = convert(net, x=X)
    assert result.kept == {"a", "b", "r"}
    assert result.error(x=X) < 2e-3 < 0.05 < result.naive_error(x=X)


def test_small_values_that_are_added_to_large_ones_are_not():
    result = convert(between_products("a = Mul(h, down) r = Add(a, h)", down=np.full(64, 1e-6, f32)), x=X)
    assert result.kept == set() and result.error(x=X) < 2e-3


def test_a_tiny_guard_against_division_by_zero_survives():
    result = convert(between_products("a = Relu(h) d = Add(a, eps) r = Div(a, d)", eps=f32(1e-12)), x=X)
    assert {"d", "r"} <= result.kept and np.isfinite(result.error(x=X))
    assert result.naive_error(x=X) == np.inf


def test_a_handwritten_softmax_survives_larger_scores():
    result = convert(between_products("e = Exp(h) s = ReduceSum(e, last) r = Div(e, s)"), x=X / 10)
    assert result.kept == {"e", "s", "r"} and result.error(x=X * 6) < 1e-2


def test_exponentials_are_not_narrowed_for_a_product_that_comes_before_their_normalisation():
    body = "e = Exp(h) p = MatMul(e, u) s = ReduceSum(e, last) r = Div(p, s)"
    result = convert(between_products(body), x=X * 2.5)
    assert "p" in result.kept and not {"h", "y"} & result.kept
    assert result.error(x=X * 10) < 3e-2


def test_a_product_over_a_dynamic_length_has_headroom_at_its_longest():
    net = network("(float[n,4] x) => (float[4,4] y) { a = Abs(x) r = Relu(x) t = Transpose(a) y = MatMul(t, r) }")
    long = normal(4000, 4)
    assignment = precision.choose(net, "fp16", [{"x": long[:8]}, {"x": long}])
    assert error(net, precision.lower(net, assignment), {"x": long * 12}) < 2e-3


def test_the_odds_of_a_sigmoid_near_one_survive():
    body = "p = Sigmoid(h) q = Sub(one, p) d = Div(p, q) r = Log(d)"
    assert convert(between_products(body, one=f32(1)), x=X).error(x=X * 3) < 2e-3


@pytest.mark.parametrize(("factor", "kept"), [(2, False), (40, True)])
def test_the_product_behind_a_sine_is_kept_only_for_phases_of_many_turns(factor, kept):
    result = convert(between_products("p = Mul(h, k) r = Sin(p)", k=f32(factor)), x=X)
    assert ("h" in result.kept, "y" in result.kept) == (kept, False)
    assert result.error(x=X * 4) < 1e-2


def test_the_maximum_of_a_fully_masked_row_stays_finite():
    body = "g = Greater(h, low) w = Where(g, h, huge) m = ReduceMax(w, last) a = Add(m, h) b = Abs(a) r = Div(a, b)"
    result = convert(between_products(body, low=f32(-20), huge=f32(-1e9), u=np.eye(64, dtype=f32)), x=X)
    assert result.error(x=np.concatenate([X[:3], X[3:] - 30])) < 2e-3


def test_the_logarithm_of_a_softmax_does_not_underflow():
    result = convert(between_products("p = Softmax(h) r = Log(p)"), x=X)
    assert result.kept == {"p", "r"} and result.error(x=X * 8) < 2e-3


def test_a_bound_that_no_half_value_reaches_keeps_nothing():
    result = convert(between_products("r = Clip(h, low, high)", low=f32(-3e38), high=f32(3e38)), x=X)
    assert result.kept == set() and result.error(x=X) < 2e-3


@pytest.mark.parametrize(("length", "kept"), [("8", set()), ("5000", {"s"}), ("n", {"s"})])
def test_a_sum_is_kept_if_it_is_long_or_may_be(length, kept):
    text = f"(float[{length},4] x) => (float[1,4] y) {{ h = MatMul(x, w) s = ReduceSum(h, first) y = MatMul(s, w) }}"
    x = normal(5000 if length == "5000" else 8, 4) / 100
    assert convert(network(text, w=normal(4, 4), first=[0]), x=x).kept == kept


@pytest.mark.parametrize("name", ["fp16", "bf16"])
def test_rotary_phases_are_exact_at_late_positions(name):
    net = network(
        """(int64[8,1] at, float[8,16] x) => (float[8,16] y) {
        p = Cast<to=1>(at) angle = MatMul(p, speed) c = Cos(angle) h = MatMul(x, w) y = Mul(h, c) }""",
        speed=np.geomspace(1, 0.01, 16, dtype=f32)[None],
        w=normal(16, 16),
    )
    at, x = np.arange(8)[:, None], normal(8, 16)
    result = convert(net, name, at=at, x=x)
    assert result.kept == {"p", "angle"}
    assert result.error(at=at + 5001, x=x) < 2e-2 < 0.3 < result.naive_error(at=at + 5001, x=x)


def test_arithmetic_that_makes_indices_is_kept():
    net = network(
        """(float[64] x) => (float[64,4] y) {
        s = Mul(x, size) i = Cast<to=7>(s) rows = Gather(table, i) y = MatMul(rows, w) }""",
        size=f32(900),
        table=normal(900, 4),
        w=normal(4, 4),
    )
    x = np.random.default_rng(0).uniform(0, 0.99, 64).astype(f32)
    result = convert(net, x=x)
    assert result.kept == {"s"} and result.error(x=x) < 2e-3 < 0.1 < result.naive_error(x=x)


def test_a_sampling_grid_is_kept_but_not_the_convolution_that_predicts_it():
    net = network(
        """(float[1,2,8,8] x) => (float[1,2,8,8] y) {
        flow = Conv(x, w) t = Transpose<perm=[0,2,3,1]>(flow) grid = Add(t, base) y = GridSample(x, grid) }""",
        w=normal(2, 2, 1, 1) / 50,
        base=normal(1, 8, 8, 2) / 2,
    )
    found = types(convert(net, x=normal(1, 2, 8, 8)).lowered)
    assert (found["flow"], found["grid"], found["y"]) == ("float16", "float32", "float32")


def test_state_is_updated_in_fp32():
    net = network(
        "(float[4,64] x, float[4,64] old) => (float[4,64] new) { h = MatMul(x, w) d = Mul(old, k) new = Add(d, h) }",
        w=normal(64, 64),
        k=f32(0.9999),
    )
    assert convert(net, x=X, old=X).kept == {"d", "new"}


@pytest.mark.parametrize(
    ("name", "scale", "dtype"), [("fp16", 0.02, "float16"), ("fp16", 1e-7, "float32"), ("bf16", 0.02, "float32")]
)
def test_a_product_of_quantised_values_has_the_type_of_its_dequantisers(name, scale, dtype):
    net = network(
        """(float[4,64] x) => (float[4,64] y) {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) w = DequantizeLinear(levels, fine, z)
        h = MatMul(d, w) t = Add(h, x) y = MatMul(t, m) }""",
        fine=f32(scale),
        m=normal(64, 64),
        s=f32(0.02),
        z=np.int8(0),
        levels=(normal(64, 64) * 8).astype(np.int8),
    )
    result = convert(net, name, x=X)
    found = types(result.lowered)
    assert precision.summarise(net, result.lowered, result.assignment).matrix_share == 1
    assert {found["d"], found["w"], found["h"]} == {dtype} and found["y"] != "float32"


BRANCHES = """(bool c, float[4,64] x) => (float[4,64] y) {
    y = If(c) <
        then_branch = a () => (float[4,64] t) { t0 = MatMul(x, w) t1 = Mul(t0, big) t2 = Tanh(t1) t = MatMul(t2, w) },
        else_branch = b () => (float[4,64] e) { e0 = MatMul(x, w) e = Relu(e0) } > }"""


def test_branches_are_measured_and_one_that_never_ran_stays_in_fp32():
    result = convert(network(BRANCHES, w=normal(64, 64), big=f32(5000)), c=np.array(True), x=X)
    assert result.kept == {"t1", "t2", "e0", "e"}
    assert "no calibration input" in result.assignment.kept["e0"]
    assert result.error(c=np.array(False), x=X) == 0


def test_a_loop_is_measured_over_all_its_turns():
    net = network(
        """(float[4,64] x) => (float[4,64] y, float[3,4,64] all) {
        y, all = Loop(turns, , x) <body = g (int64 i, bool c, float[4,64] v) => (bool d, float[4,64] n, float[4,64] o) {
            d = Identity(c) t = Tanh(v) h = MatMul(t, w) m = Mul(v, k) r = Relu(m) n = Add(r, h)
            o = Identity(h) }> }""",
        turns=np.int64(3),
        w=normal(64, 64),
        k=f32(40),
    )
    result = convert(net, x=X)
    assert "r" in result.kept and "h" not in result.kept
    assert result.error(x=X) < 3e-3
