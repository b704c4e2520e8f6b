import numpy as np
import pytest

from onnxtrt.reference.runner import Reference
from onnxtrt.surgery.datatypes import float_only
from onnxtrt.surgery.datatypes.modulo import float_mod, integer_mod
from onnxtrt.surgery.datatypes.power import integer_power
from tests.graphs import integers, network, normal
from tests.surgery.datatypes.values import assert_computes, divisors, spread
from tests.surgery.support import assert_builds, assert_declines, assert_fires


def binary(t, node, other=None):
    return network(f"({t}[n,1] a, {other or t}[m] b) => ({t}[n,m] y) {{ y = {node}(a, b) }}")


@pytest.mark.parametrize("t", ["int8", "uint32", "int32", "int64"])
def test_integer_mod_takes_the_sign_of_the_divisor(t):
    a, b = spread(t)[:, None], np.append(divisors(t), np.array(-1).astype(t))
    assert_computes(integer_mod, binary(t, "Mod"), {"a": a, "b": b}, a % b)


def test_integer_mod_can_still_compute_a_shape():
    text = """(float[n] x) => (float[m] y) { size = Shape(x) short = Neg(size) more = Mod(short, window)
        pads = Concat<axis=0>(zero, more) y = Pad(x, pads) }"""
    before = network(text, window=np.int64([7]), zero=np.int64([0]))
    assert_fires(integer_mod, before, *({"x": normal(n)} for n in (5, 7, 16)))


@pytest.mark.parametrize(("fmod", "function"), [(1, np.fmod), (0, np.mod)])
@pytest.mark.parametrize(("t", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_float_mod_is_exact_also_next_to_a_multiple(fmod, function, t, dtype):
    special = [0, np.inf, -np.inf, np.nan]
    a = np.array([1, -1, 0.3, 6, 60000, *special, *normal(60) * 1000, *np.arange(40) * 0.1], dtype)[:, None]
    b = np.array([0.1, -0.1, 2, 1, 2 * np.pi, 4095.9, *special, *normal(20)], dtype)
    with np.errstate(invalid="ignore", divide="ignore"):
        assert_computes(float_mod, binary(t, f"Mod<fmod={fmod}>"), {"a": a, "b": b}, function(a, b))


@pytest.mark.parametrize(
    ("step", "t", "node"),
    [
        (integer_mod, "int32", "Mod<fmod=1>"),
        (float_mod, "int32", "Mod<fmod=1>"),
        (integer_power, "float", "Pow"),
        (float_only.integer_relu, "float", "PRelu"),
    ],
    ids=["integer_mod", "float_mod", "power", "relu"],
)
def test_what_tensorrt_computes_itself_is_left_alone(step, t, node):
    assert_declines(step, binary(t, node))


@pytest.mark.parametrize("exponent", [np.int64(0), np.int64(1), np.int32(13), np.float32(2)])
def test_a_constant_power_is_exact_beyond_float(exponent):
    x = np.arange(-25, 26)
    before = network("(int64[n] x) => (int64[n] y) { y = Pow(x, e) }", e=exponent)
    assert_computes(integer_power, before, {"x": x}, x ** int(exponent))


def test_powers_by_a_tensor_cover_negative_and_huge_exponents():
    a, b = np.int64([[-3], [-1], [0], [1], [2], [3]]), np.arange(40)
    assert_computes(integer_power, binary("int64", "Pow"), {"a": a, "b": b}, a**b)
    assert_fires(integer_power, binary("int64", "Pow"), {"a": np.int64([[-1], [1], [5]]), "b": np.int64([-3, -2])})
    assert_fires(integer_power, binary("int64", "Pow"), {"a": np.int64([[-1], [0], [1]]), "b": np.int64([64, 999])})


def test_an_integer_takes_a_float_exponent():
    feed = {"a": np.int32([[1], [4], [9], [10]]), "b": np.float32([0, 0.5, 1.5, 3, 9])}
    assert_fires(integer_power, binary("int32", "Pow", "float"), feed)


@pytest.mark.parametrize("operator", ["ReduceMax", "ReduceMin"])
def test_booleans_are_reduced(operator):
    before = network(f"(bool[n,2] x) => (bool[n,1] y) {{ y = {operator}(x, axes) }}", axes=np.int64([1]))
    assert_fires(float_only.booleans_as_integers, before, {"x": np.bool([[0, 0], [0, 1], [1, 1]])})


def test_a_reduction_of_floats_is_not_taken_for_one_of_booleans():
    assert_declines(float_only.booleans_as_integers, network("(float[3] x) => (float[1] y) { y = ReduceMax(x) }"))


@pytest.mark.parametrize(
    ("t", "node"),
    [
        ("int8", "MaxPool<kernel_shape=[2,2], pads=[1,1,1,1]>(x)"),
        ("uint8", "MaxPool<kernel_shape=[2,2]>(x)"),
        ("uint8", "Resize(x, , scales)"),
        ("int32", "Resize(x, , scales)"),
    ],
)
def test_integers_are_pooled_and_resized_without_losing_bits(t, node):
    before = network(f"({t}[1,2,4,6] x) => ({t}[1,2,h,w] y) {{ y = {node} }}", scales=np.float32([1, 1, 2, 2]))
    assert_fires(float_only.select_integers_as_floats, before, {"x": spread(t).reshape(1, 2, 4, 6)})


def test_max_pool_of_int32_compares_whole_numbers():
    before = network("(int32[1,1,1,4] x) => (int32[1,1,1,3] y) { y = MaxPool<kernel_shape=[1,2]>(x) }")
    feed = {"x": np.int32([[[[65535, 65536, -70000, -65535]]]])}
    built = assert_builds(assert_declines(float_only.select_integers_as_floats, before, reason="every int32"), [feed])
    assert Reference(built).run(feed)["y"].ravel().tolist() == [65536, 65536, -65535]


def test_interpolation_of_integers_is_declined():
    text = '(uint8[1,1,2,2] x) => (uint8[1,1,4,4] y) { y = Resize<mode="linear">(x, , scales) }'
    before = network(text, scales=np.float32([1, 1, 2, 2]))
    assert_declines(float_only.select_integers_as_floats, before, reason="rounded to integers")


def test_relu_and_prelu_take_integers():
    x = spread("int32")
    before = network("(int32[n] x) => (int32[n] a, int32[n] b) { a = Relu(x) b = PRelu(x, k) }", k=np.int32([3]))
    assert_computes(float_only.integer_relu, before, {"x": x}, np.maximum(x, 0), np.where(x < 0, x * 3, x))


def matmul(left, right):
    result = np.matmul(np.zeros(left), np.zeros(right)).shape
    a, b, y = (f"int64{list(shape) or ''}" for shape in (left, right, result))
    return network(f"({a} a, {b} b) => ({y} y) {{ y = MatMul(a, b) }}")


@pytest.mark.parametrize(("left", "right"), [((2, 1, 3, 4), (5, 4, 2)), ((4,), (4, 3)), ((3, 7), (7,)), ((4,), (4,))])
def test_integer_matmul_is_exact_and_wraps_round(left, right):
    feed = {"a": integers(-(2**40), 2**40, *left), "b": integers(-(2**40), 2**40, *right, seed=1)}
    assert_fires(float_only.integer_matmul, matmul(left, right), feed)


def test_a_large_integer_matmul_is_declined():
    assert_declines(float_only.integer_matmul, matmul((512, 512), (512, 512)), reason="products in memory")
