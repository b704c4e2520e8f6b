import numpy as np
import pytest

from onnxtrt.surgery.indexing.masked_update import replace_masked_sum, replace_masked_update
from tests.graphs import network, normal
from tests.surgery.support import apply, assert_declines, assert_fires, assert_same, operators

CONSTANTS = {"zero": np.float32(0), "flat": [-1], "first": [0], "second": [1], "three": [3], "w": normal(3, 3)}
FEEDS = [{"x": normal(6, 3)}, {"x": np.abs(normal(1, 3))}, {"x": -np.abs(normal(4, 3))}]
ELEMENTS = "mask = Less(x, zero)  found = NonZero(mask)  at = Transpose(found)"
ROWS = """column = ReduceMin<keepdims=0>(x, second)  mask = Less(column, zero)
    found = NonZero(mask)  at = Transpose(found)"""
COUNT = "ones = Cast<to=7>(mask)  line = Reshape(ones, flat)  count = ReduceSum(line)"


def graph(*lines):
    return network(f"(float[n,3] x) => (y) {{ {' '.join(lines)} }}", **CONSTANTS)


@pytest.mark.parametrize(
    "lines",
    [
        (ELEMENTS, "old = GatherND(x, at)  up = Neg(old)  new = Log(up)  y = ScatterND(x, at, new)"),
        (ROWS, "old = GatherND(x, at)  mixed = MatMul(old, w)  new = Add(mixed, old)  y = ScatterND(x, at, new)"),
        (ELEMENTS, COUNT, "new = Expand(zero, count)  y = ScatterND(x, at, new)"),
        (
            ELEMENTS,
            COUNT,
            "old = GatherND(x, at)  e = Exp(old)  wide = Expand(e, count)  new = Reshape(wide, flat)",
            "y = ScatterND(x, at, new)",
        ),
        (
            ROWS,
            COUNT,
            "list = Squeeze(at, second)  top = Max(list)  size = Shape(top)  same = Expand(list, size)",
            "again = Unsqueeze(same, flat)  old = GatherND(x, again)  e = Exp(old)",
            "whole = Shape(x)  tall = Unsqueeze(mask, flat)  every = Expand(tall, whole)",
            "cells = NonZero(every)  places = Transpose(cells)  block = Concat<axis=0>(count, three)",
            "wide = Expand(e, block)  new = Reshape(wide, flat)  y = ScatterND(x, places, new)",
        ),
        (
            ELEMENTS,
            "source = Reshape(x, flat)  size = Shape<end=1>(at)  new = Slice(source, first, size, first)",
            "y = ScatterND(x, at, new)",
        ),
    ],
    ids=["elements", "rows through a layer", "one value", "exported elements", "exported rows", "masked_scatter"],
)
def test_no_size_depends_on_the_mask_afterwards(lines):
    assert "NonZero" not in operators(assert_fires(replace_masked_update, graph(*lines), *FEEDS))


def test_a_sum_over_the_chosen_elements_sees_only_those():
    before = graph(
        ELEMENTS, "old = GatherND(x, at)  all = ReduceSum(old)  new = Sub(old, all)  y = ScatterND(x, at, new)"
    )
    assert_same(before, apply(replace_masked_update, before, FEEDS).network, FEEDS)


def test_a_running_sum_is_not_taken_for_element_wise():
    before = graph(ELEMENTS, "old = GatherND(x, at)  new = CumSum(old, first)  y = ScatterND(x, at, new)")
    assert_same(before, apply(replace_masked_update, before, FEEDS).network, FEEDS)


def test_other_indices_are_left():
    plain = network("(float[4] x, int64[2,1] at, float[2] new) => (y) { y = ScatterND(x, at, new) }")
    assert_declines(replace_masked_update, plain)


def test_a_mask_of_part_of_the_tensor_is_declined():
    partial = network(
        "(float[4] x, bool[2] m, float[k] new) => (y) { f = NonZero(m)  at = Transpose(f)  y = ScatterND(x, at, new) }"
    )
    assert_declines(replace_masked_update, partial, reason="smaller")


def summed(reduction):
    text = f"""(float[n,3] x, bool[n] mask) => (y) {{
        found = NonZero(mask)  at = Transpose(found)  rows = GatherND(x, at)
        logs = Log(rows)  half = Mul(logs, scale)  y = {reduction} }}"""
    return network(text, scale=np.float32(0.5), down=[0], across=[1])


@pytest.mark.parametrize("reduction", ["ReduceSum", "ReduceMean"])
@pytest.mark.parametrize("operands", ["(half)", "<keepdims=0>(half, down)"])
def test_a_sum_of_picked_rows_leaves_out_the_others_even_if_they_are_nan(reduction, operands):
    x = np.float32([[1, 2, 3], [-1, 0, -3], [4, 5, 6]])
    feeds = {"x": x[1:2], "mask": np.array([False])}, {"x": x, "mask": np.array([True, False, True])}
    assert "NonZero" not in operators(assert_fires(replace_masked_sum, summed(reduction + operands), *feeds))


@pytest.mark.parametrize("reduction", ["ReduceSum(half, across)", "ReduceSum<noop_with_empty_axes=1>(half)"])
def test_a_sum_that_keeps_the_picked_rows_is_left(reduction):
    assert_declines(replace_masked_sum, summed(reduction))
