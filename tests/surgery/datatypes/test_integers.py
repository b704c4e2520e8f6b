import ml_dtypes
import numpy as np
import onnx
import pytest

from onnxtrt.surgery.datatypes.casts import bitcast_as_cast, widen_narrow_weights
from onnxtrt.surgery.datatypes.integers import carry_integers
from onnxtrt.surgery.datatypes.unsigned import choose_unsigned, divide_uint64, order_unsigned
from tests.graphs import from_proto, integers, network, normal, proto
from tests.surgery.datatypes.values import CARRIED, INTEGERS, assert_computes, divisors, spread
from tests.surgery.support import apply, assert_declines, assert_fires, operators


def number(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def end_types(model):
    return [value.type.tensor_type.elem_type for value in (*model.inputs, *model.model.graph.output)]


@pytest.mark.parametrize("t", CARRIED)
def test_arithmetic_wraps_round_before_it_is_compared(t):
    text = f"""({t}[n] a, {t}[n] b) => ({t}[n] s, {t}[n] d, {t}[n] p, bool[n] less, {t}[n] most) {{
        s = Add(a, b) d = Sub(a, k) p = Mul(a, b) less = Less(s, p) most = Max(d, p) }}"""
    a, b, k = spread(t), spread(t, seed=1), np.array(100, t)
    wanted = a + b, a - k, a * b, a + b < a * b, np.maximum(a - k, a * b)
    after = assert_computes(carry_integers, network(text, k=k), {"a": a, "b": b}, *wanted)
    assert_declines(carry_integers, after)


@pytest.mark.parametrize("t", ["int8", "int16"])
def test_the_lowest_value_is_its_own_negation(t):
    x = spread(t)
    before = network(f"({t}[n] x) => ({t}[n] a, {t}[n] b) {{ a = Abs(x) b = Neg(x) }}")
    assert_computes(carry_integers, before, {"x": x}, np.abs(x), -x)


@pytest.mark.parametrize("source", INTEGERS)
def test_casts_between_all_types_agree_with_numpy(source):
    targets = [*INTEGERS, "bool", "float32"]
    outputs = ", ".join(f"{t.replace('float32', 'float')}[n] to_{t}" for t in targets)
    nodes = " ".join(f"to_{t} = Cast<to={number(t)}>(x)" for t in targets)
    x = spread(source)
    if source == "uint64":
        x = x >> 40 << 40  # few enough bits for float32 to hold them
    before = network(f"({source}[n] x) => ({outputs}) {{ {nodes} }}")
    assert_computes(carry_integers, before, {"x": x}, *(x.astype(t) for t in targets))


@pytest.mark.parametrize("t", CARRIED)
def test_floats_are_truncated_up_to_the_top_of_the_range(t):
    x = np.float32([0, 0.9, 1.5, np.iinfo(t).max * 0.4, np.iinfo(t).max * 0.9, np.iinfo(t).min * 0.9])
    before = network(f"(float[6] x, {t}[6] like) => ({t}[6] y) {{ c = CastLike(x, like) y = Add(c, like) }}")
    assert_computes(carry_integers, before, {"x": x, "like": np.ones(6, t)}, x.astype(t) + 1)


def test_an_image_stays_uint8_at_both_ends():
    text = """(uint8[n,4,3] x) => (uint8[n,3,4] y, float[n,3,4] f) {
        t = Transpose<perm=[0,2,1]>(x) y = Sub(top, t) f = Cast<to=1>(y) }"""
    feeds = [{"x": integers(0, 256, n, 4, 3, dtype=np.uint8)} for n in (1, 3)]
    before = network(text, top=np.uint8(200))
    after = assert_fires(carry_integers, before, *feeds)
    assert end_types(after) == end_types(before)
    assert_declines(carry_integers, after)


def test_images_that_are_already_next_to_a_cast_are_left_alone():
    text = "(uint8[6] x) => (uint8[6] y) { f = Cast<to=1>(x) g = Mul(f, k) c = Clip(g, lo, hi) y = Cast<to=2>(c) }"
    assert_declines(carry_integers, network(text, k=np.float32(1.3), lo=np.float32(0), hi=np.float32(255)))


def test_a_loop_carries_and_wraps_its_state():
    text = """(uint8[4] x) => (uint8[4] y) { y = Loop(steps, go, x) <body = b (int64 i, bool c, uint8[4] v) =>
        (bool c2, uint8[4] v2) { c2 = Identity(c) w = Add(v, x) v2 = Div(w, two) }> }"""
    before = network(text, steps=np.int64(3), go=np.True_, two=np.uint8(2))
    assert_fires(carry_integers, before, {"x": np.uint8([0, 100, 200, 255])})


def test_a_foreign_operator_keeps_its_types():
    model = proto("(int16[3] x) => (int16[3] y) { a = Add(x, x) b = my.ops.Filter(a) y = Add(b, a) }")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("b", number("int16"), [3]))
    after = apply(carry_integers, from_proto(model)).network
    graph = onnx.shape_inference.infer_shapes(after.to_proto(), check_type=True, strict_mode=True).graph
    narrow = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == number("int16")}
    assert narrow == {"b", *next(node for node in after.nodes if node.domain).input}
    assert_declines(carry_integers, after)


@pytest.mark.parametrize("t", ["uint32", "uint64"])
def test_unsigned_values_keep_their_order_above_the_top_bit(t):
    text = f"""({t}[n,8] a, {t}[n,8] b) => (bool[n,8] g, {t}[1,1] top, int64[1,8] at) {{
        g = GreaterOrEqual(a, b) top = ReduceMax(a) at = ArgMax(a) }}"""
    a, b = spread(t).reshape(-1, 8), spread(t, seed=1).reshape(-1, 8)
    wanted = a >= b, a.max(keepdims=True), a.argmax(0, keepdims=True)
    assert_computes(order_unsigned, network(text), {"a": a, "b": b}, *wanted)


@pytest.mark.parametrize("t", ["uint32", "uint64"])
def test_the_larger_unsigned_value_is_chosen(t):
    text = f"""({t}[n] a, {t}[n] b) => ({t}[n] most, {t}[n] least, {t}[n] c, {t}[n] s) {{
        most = Max(a, b, hi) least = Min(a, b) c = Clip(a, , hi) s = Sign(a) }}"""
    a, b, hi = spread(t), spread(t, seed=1), np.array(np.iinfo(t).max // 2 + 5, t)
    wanted = np.maximum(np.maximum(a, b), hi), np.minimum(a, b), np.minimum(a, hi), np.sign(a)
    assert_computes(choose_unsigned, network(text, hi=hi), {"a": a, "b": b}, *wanted)


def test_uint64_divides_without_a_sign():
    text = """(uint64[n] a, uint64[n] b) => (uint64[n] q, uint64[n] r, uint64[n] m) {
        q = Div(a, b) r = Mod(a, b) m = Abs(a) }"""
    a, b = (values.ravel() for values in np.meshgrid(spread("uint64"), divisors("uint64")))
    assert_computes(divide_uint64, network(text), {"a": a, "b": b}, a // b, a % b, a)


@pytest.mark.parametrize("step", [choose_unsigned, order_unsigned, divide_uint64], ids=lambda step: step.name)
def test_int64_is_left_alone(step):
    assert_declines(step, network("(int64[3] a, int64[3] b) => (int64[3] y) { q = Div(a, b) y = Max(q, a) }"))


def test_an_operator_with_no_unsigned_form_keeps_its_uint64():
    after = apply(carry_integers, network("(uint64[4] x) => (uint64[1] y) { y = ReduceMean(x) }")).network
    assert operators(after) == ["ReduceMean"] and end_types(after) == [number("uint64")] * 2


@pytest.mark.parametrize(("source", "target"), [("int8", "uint8"), ("uint32", "int32"), ("int64", "uint64")])
def test_bitcast_between_integers_keeps_the_bits(source, target):
    before = network(f"({source}[n] x) => ({target}[n] y) {{ y = BitCast<to={number(target)}>(x) }}", opset=26)
    assert_computes(bitcast_as_cast, before, {"x": spread(source)}, spread(source).view(target))


def test_bitcast_of_a_float_is_declined():
    before = network("(float[3] x) => (int32[3] y) { y = BitCast<to=6>(x) }", opset=26)
    assert_declines(bitcast_as_cast, before, {"x": normal(3)}, reason="every bit of a float")


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.float8_e4m3fn])
def test_weights_of_a_few_bits_are_widened(dtype):
    x, w = normal(4), np.array([1, 2, 3, -4], dtype)
    before = network("(float[4] x) => (float[4] y) { c = Cast<to=1>(w) y = Mul(c, x) }", opset=21, w=w)
    assert_computes(widen_narrow_weights, before, {"x": x}, x * np.float32([1, 2, 3, -4]))


def test_a_cast_of_an_input_is_not_taken_for_one_of_weights():
    assert_declines(widen_narrow_weights, network("(uint8[4] x) => (float[4] y) { y = Cast<to=1>(x) }"))
