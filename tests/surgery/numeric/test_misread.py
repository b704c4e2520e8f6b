import numpy as np
import pytest

from onnxtrt.surgery.numeric.defaults import expand_mean, repair_crossed_clip, spell_out_upper_triangle
from onnxtrt.surgery.numeric.products import expand_gemm, promote_vector_product
from onnxtrt.surgery.numeric.reductions import expand_reduction_over_nothing, stabilise_log_sum_exp
from tests.graphs import integers, normal
from tests.surgery.one_node import Fixed, ints, normals, one_node
from tests.surgery.support import assert_declines, assert_fires, operators

X = normals((1, 3), (4, 3))


def test_trilu_says_which_triangle_it_keeps():
    (node,) = assert_fires(spell_out_upper_triangle, *one_node("Trilu", integers(1, 9, 3, 4))).nodes
    assert [(attribute.name, attribute.i) for attribute in node.attribute] == [("upper", 1)]
    assert_declines(spell_out_upper_triangle, *one_node("Trilu", X, upper=0))


def test_only_crossed_bounds_leave_clip():
    one, two = Fixed(np.float32(1)), Fixed(np.float32(2))
    assert operators(assert_fires(repair_crossed_clip, *one_node("Clip", X, two, one))) == ["Max", "Min"]
    assert_declines(repair_crossed_clip, *one_node("Clip", X, one, two))


def test_the_mean_of_halves():
    halves = (normal(*shape, dtype=np.float16) for shape in [(2, 3), (3,), (2, 1)])
    assert_fires(expand_mean, *one_node("Mean", *halves), tolerance=2e-3)


def test_a_vector_times_a_batch_of_matrices():
    assert_fires(promote_vector_product, *one_node("MatMul", normal(3), normal(1, 2, 3, 4)))
    assert_declines(promote_vector_product, *one_node("MatMul", normal(3), normal(3, 4)))


@pytest.mark.parametrize("options", [{"alpha": 0.5, "beta": 2.0, "transB": 1}, {"transA": 1, "beta": 0.0}])
def test_gemm_with_factors(options):
    assert_fires(expand_gemm, *one_node("Gemm", normal(3, 3), normal(3, 3, seed=1), normal(3), **options))


def test_gemm_that_halves_integers_is_declined():
    assert_declines(
        expand_gemm, *one_node("Gemm", integers(0, 9, 2, 2), integers(0, 9, 2, 2), alpha=0.5), reason="frac"
    )


@pytest.mark.parametrize("op", ["ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp"])
def test_a_reduction_over_no_axes_keeps_its_element_wise_part(op):
    assert_fires(expand_reduction_over_nothing, *one_node(op, X, ints(), noop_with_empty_axes=1))
    assert_declines(expand_reduction_over_nothing, *one_node(op, X, ints(1), noop_with_empty_axes=1))


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("axes", [None, ints(-1)])
def test_log_sum_exp_takes_large_values_and_masked_rows(axes, keepdims):
    x = np.float32([[500, 499, -np.inf], [-np.inf] * 3, [-300, -301, -302]])
    assert_fires(stabilise_log_sum_exp, *one_node("ReduceLogSumExp", x, axes, keepdims=keepdims))
