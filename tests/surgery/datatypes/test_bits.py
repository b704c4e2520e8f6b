import numpy as np
import pytest

from onnxtrt.surgery.datatypes.bitwise import bitwise_by_table, bitwise_not, bitwise_with_mask
from onnxtrt.surgery.datatypes.shifts import shift_by_arithmetic
from tests.graphs import network
from tests.surgery.datatypes.values import INTEGERS, assert_computes, spread
from tests.surgery.support import assert_declines, operators

ALL_THREE = "p = BitwiseAnd(a, b) q = BitwiseOr(b, a) r = BitwiseXor(a, b)"


@pytest.mark.parametrize("t", INTEGERS)
def test_not_flips_every_bit(t):
    before = network(f"({t}[n] x) => ({t}[n] y) {{ y = BitwiseNot(x) }}")
    assert_computes(bitwise_not, before, {"x": spread(t)}, ~spread(t))


@pytest.mark.parametrize("t", ["int8", "uint16", "int32", "uint64"])
def test_two_tensors_are_combined_with_broadcasting(t):
    a, b = spread(t)[:, None], spread(t, seed=1)
    before = network(f"({t}[n,1] a, {t}[m] b) => ({t}[n,m] p, {t}[n,m] q, {t}[n,m] r) {{ {ALL_THREE} }}")
    assert_computes(bitwise_by_table, before, {"a": a, "b": b}, a & b, a | b, a ^ b)


@pytest.mark.parametrize(
    ("t", "mask"),
    [
        *(("int32", mask) for mask in (0, -1, 15, 0xF0F0, -8, 2**31 - 1, -(2**31))),
        ("uint8", 0x81),
        ("int64", 2**62),
        ("uint64", 2**63 + 1),
    ],
)
def test_a_simple_mask_needs_no_table(t, mask):
    a, b = spread(t), np.array(mask, t)
    before = network(f"({t}[n] a) => ({t}[n] p, {t}[n] q, {t}[n] r) {{ {ALL_THREE} }}", b=b)
    assert "Gather" not in operators(assert_computes(bitwise_with_mask, before, {"a": a}, a & b, a | b, a ^ b))


def test_an_intricate_mask_is_left_to_the_table():
    before = network("(int32[4] a) => (int32[4] y) { y = BitwiseAnd(a, b) }", b=np.int32(0x55555555))
    assert "Gather" in operators(assert_declines(bitwise_with_mask, before))


def shifts(t, inputs, **constants):
    nodes = 'l = BitShift<direction="LEFT">(x, by) r = BitShift<direction="RIGHT">(x, by)'
    return network(f"({inputs}) => ({t}[n,m] l, {t}[n,m] r) {{ {nodes} }}", **constants)


@pytest.mark.parametrize("t", INTEGERS)
@pytest.mark.parametrize("constant", [False, True])
def test_shifts_by_any_amount_agree_with_numpy(t, constant):
    x, by = spread(t)[:, None], np.arange(-2, np.iinfo(t).bits + 3).astype(t)
    before = shifts(t, f"{t}[n,1] x", by=by) if constant else shifts(t, f"{t}[n,1] x, {t}[m] by")
    assert_computes(shift_by_arithmetic, before, {"x": x} if constant else {"x": x, "by": by}, x << by, x >> by)


def test_a_constant_shift_divides_once():
    x = spread("int32")[None]
    after = assert_computes(
        shift_by_arithmetic, shifts("int32", "int32[n,m] x", by=np.int32(4)), {"x": x}, x << 4, x >> 4
    )
    assert operators(after).count("Div") == 1 and "Gather" not in operators(after)
