import numpy as np
import pytest

from onnxtrt.surgery.indexing.selection import (
    expand_eye_like,
    expand_hardmax,
    expand_one_hot,
    lift_vector_arg_max,
    replace_constant_compress,
    replace_non_zero_of_ones,
)
from onnxtrt.surgery.indexing.top_k import expand_large_top_k
from tests.graphs import integers, network, normal
from tests.surgery.one_node import Fixed, ints, normals, one_node
from tests.surgery.support import assert_declines, assert_fires

SORT = "(float[n] x) => (values, order) { k = Shape(x)  values, order = TopK(x, k) }"


def with_ties(*shape):
    x = np.round(normal(*shape) * 9)
    return np.where(np.abs(x) > 20, np.copysign(np.inf, x), x).astype(np.float32)


@pytest.mark.parametrize(("length", "largest"), [(3900, 1), (12000, 0)], ids=["short", "long"])
def test_a_large_top_k_is_stable(length, largest):
    case = one_node("TopK", with_ties(length, 1), ints(3850), outputs=2, axis=0, largest=largest)
    assert_fires(expand_large_top_k, *case, tolerance=0)


def test_the_smallest_integers_include_the_lowest_one():
    x = integers(-9, 9, 3900, dtype=np.int32)
    x[5] = np.iinfo(np.int32).min
    assert_fires(expand_large_top_k, *one_node("TopK", x, ints(3850), outputs=2, largest=0))


def test_a_sort_is_rewritten_only_if_it_may_be_long():
    assert_fires(expand_large_top_k, network(SORT), {"x": with_ties(1)}, {"x": with_ties(3900)}, tolerance=0)
    assert_declines(expand_large_top_k, network(SORT), {"x": normal(1)}, {"x": normal(3840)})


def test_a_very_long_sort_is_declined():
    assert_declines(expand_large_top_k, network(SORT), {"x": normal(1)}, {"x": normal(20000)}, reason="too long")


@pytest.mark.parametrize("axis", [{}, {"axis": -1}])
def test_a_constant_condition_becomes_indices(axis):
    case = one_node("Compress", normals((2, 4), (3, 4)), Fixed([True, False, True]), **axis)
    assert_fires(replace_constant_compress, *case, tolerance=0)


def test_a_condition_from_the_data_is_declined():
    case = one_node("Compress", normal(3), np.array([True, False, True]))
    assert_declines(replace_constant_compress, *case, reason="not a constant")


@pytest.mark.parametrize("options", [{}, {"k": -1, "dtype": 7}])
def test_eye_like_of_any_size(options):
    assert_fires(expand_eye_like, *one_node("EyeLike", normals((2, 1), (3, 5)), **options), tolerance=0)


@pytest.mark.parametrize("options", [{}, {"keepdims": 0, "select_last_index": 1, "axis": -1}])
def test_arg_min_of_a_vector(options):
    assert_fires(lift_vector_arg_max, *one_node("ArgMin", np.float32([3, 1, 2, 1]), **options))
    assert_declines(lift_vector_arg_max, *one_node("ArgMin", normal(2, 2), **options))


def test_hardmax_along_an_axis_of_varying_length():
    x = [np.round(x) for x in normals((1, 3), (6, 3))]
    assert_fires(expand_hardmax, *one_node("Hardmax", x, axis=0), tolerance=0)


@pytest.mark.parametrize("axis", [-1, 0])
def test_one_hot_of_varying_depth_with_negative_and_stray_indices(axis):
    graph = network(
        f"(int64[n] x) => (y) {{ depth = Shape(x)  y = OneHot<axis={axis}>(x, depth, values) }}",
        values=np.float32([2, 7]),
    )
    assert_fires(expand_one_hot, graph, {"x": np.int64([0])}, {"x": np.int64([3, -1, 9, -4])}, tolerance=0)


def test_the_places_of_ones_are_counted_off_but_not_those_of_zeros():
    def counting(value):
        return network(f"""(float[n] x) => (y) {{
            size = Shape(x)  fill = ConstantOfShape<value=float[1] {{{value}}}>(size)
            flags = Cast<to=9>(fill)  y = NonZero(flags) }}""")

    assert_fires(replace_non_zero_of_ones, counting(1), {"x": normal(1)}, {"x": normal(5)})
    assert_declines(replace_non_zero_of_ones, counting(0))
