"""The integer rewrites rely on TensorRT being exact over the whole range, which only a running engine shows."""

import numpy as np
import pytest

import onnxtrt
from tests.graphs import network, normal
from tests.surgery.datatypes.values import divisors, spread

pytestmark = pytest.mark.gpu


def results(text, feed, **constants):
    fast = onnxtrt.convert(network(text, **constants).to_proto(), feed, fallback=False)
    return {name: np.asarray(value).tolist() for name, value in fast(**feed).items()}


@pytest.mark.parametrize("t", ["int8", "uint8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integer_arithmetic_is_exact_over_the_whole_range(t):
    a, b, mask = spread(t), divisors(t), np.array(0x3C, t)
    wanted = {"Add": a + b, "Mul": a * b, "Mod": a % b, "BitwiseXor": a ^ b}
    nodes = " ".join(f"{operator}_ = {operator}(a, b)" for operator in wanted)
    outputs = ", ".join(f"{t}[48] {name}_" for name in (*wanted, "masked", "inverse"))
    text = f"({t}[48] a, {t}[48] b) => ({outputs}) {{ {nodes} masked_ = BitwiseAnd(a, mask) inverse_ = BitwiseNot(a) }}"
    wanted |= {"masked": a & mask, "inverse": ~a}
    assert results(text, {"a": a, "b": b}, mask=mask) == {f"{name}_": v.tolist() for name, v in wanted.items()}


@pytest.mark.parametrize("t", ["uint8", "uint32", "uint64"])
def test_shifts_and_unsigned_division_are_exact(t):
    a, b, by = spread(t), divisors(t), np.linspace(0, np.iinfo(t).bits - 1, 48).astype(t)
    text = f"""({t}[48] a, {t}[48] b, {t}[48] by) => ({t}[48] l, {t}[48] r, {t}[48] q) {{
        l = BitShift<direction="LEFT">(a, by) r = BitShift<direction="RIGHT">(a, by) q = Div(a, b) }}"""
    wanted = {"l": (a << by).tolist(), "r": (a >> by).tolist(), "q": (a // b).tolist()}
    assert results(text, {"a": a, "b": b, "by": by}) == wanted


def test_float_mod_is_right_next_to_a_multiple():
    a, b = np.float32([*np.arange(32) * 0.1, *normal(32) * 1000]), np.full(64, 0.1, np.float32)
    got = results("(float[64] a, float[64] b) => (float[64] y) { y = Mod<fmod=1>(a, b) }", {"a": a, "b": b})
    np.testing.assert_allclose(got["y"], np.fmod(a, b), atol=1e-6)


def test_uint64_is_ordered_over_the_whole_range():
    a, b = spread("uint64"), divisors("uint64")
    text = "(uint64[48] a, uint64[48] b) => (bool[48] less, uint64[48] most) { less = Less(a, b) most = Max(a, b) }"
    assert results(text, {"a": a, "b": b}) == {"less": (a < b).tolist(), "most": np.maximum(a, b).tolist()}
