import numpy as np
import pytest

from onnxtrt.surgery.spatial.ceil_mode import replace_ceil_mode_with_padding
from onnxtrt.surgery.spatial.pooling import (
    expand_average_pool,
    expand_global_lp_pool,
    expand_lp_pool,
    expand_lrn,
    expand_max_pool,
)
from onnxtrt.surgery.spatial.unpooling import expand_col2im, expand_max_unpool
from tests.graphs import integers, network, normal
from tests.surgery.one_node import ints, normals, one_node
from tests.surgery.support import assert_declines, assert_fires

IMAGES = normals((1, 2, 5, 5), (2, 2, 6, 7), (2, 2, 7, 8), (3, 2, 8, 9))
WINDOWS = [
    {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 1, 1, 1]},
    {"kernel_shape": [3, 2], "strides": [2, 3]},
    {"kernel_shape": [3, 4], "strides": [3, 2], "pads": [1, 0, 1, 2]},
]
DILATED = [
    {"kernel_shape": [2, 3], "dilations": [2, 2]},
    {"kernel_shape": [3, 2], "dilations": [2, 3], "strides": [2, 3], "pads": [2, 0, 1, 1], "ceil_mode": 1},
]
POOLS = [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1}), ("LpPool", {})]


@pytest.mark.parametrize("x", [IMAGES, IMAGES[0]], ids=["dynamic", "fixed"])
@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(("op", "options"), POOLS)
def test_ceil_mode_becomes_padding(op, options, window, x):
    assert_fires(replace_ceil_mode_with_padding, *one_node(op, x, opset=22, ceil_mode=1, **window, **options))


def test_rounding_down_is_left_alone():
    assert_declines(replace_ceil_mode_with_padding, *one_node("MaxPool", IMAGES[0], **WINDOWS[0]))


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("window", [*DILATED, {"kernel_shape": [3, 2], "strides": [2, 1], "auto_pad": "SAME_LOWER"}])
def test_max_pool_reports_the_first_of_equal_maxima(window, order):
    x = [np.round(image) for image in IMAGES]
    assert_fires(expand_max_pool, *one_node("MaxPool", x, outputs=2, storage_order=order, **window), tolerance=0)


@pytest.mark.parametrize("shape", [(2, 2, 7), (1, 2, 4, 5, 4)])
def test_max_pool_indices_in_one_and_three_dimensions(shape):
    case = one_node("MaxPool", normal(*shape), outputs=2, kernel_shape=[2] * (len(shape) - 2), storage_order=1)
    assert_fires(expand_max_pool, *case, tolerance=0)


def test_max_pool_of_bytes_ignores_the_padding():
    x = integers(-128, -100, 1, 1, 5, 5, dtype=np.int8)
    assert_fires(expand_max_pool, *one_node("MaxPool", x, **DILATED[1]))


@pytest.mark.parametrize("counted", [0, 1])
@pytest.mark.parametrize("window", DILATED)
def test_dilated_average(window, counted):
    assert_fires(expand_average_pool, *one_node("AveragePool", IMAGES, count_include_pad=counted, **window))


@pytest.mark.parametrize("window", [*DILATED, {"kernel_shape": [2, 3], "auto_pad": "SAME_UPPER"}])
def test_lp_pool_of_any_power(window):
    assert_fires(expand_lp_pool, *one_node("LpPool", IMAGES, p=3, **window))


def test_global_lp_pool_takes_absolute_values():
    assert_fires(expand_global_lp_pool, *one_node("GlobalLpPool", IMAGES, p=1))


def test_dilation_with_automatic_padding_is_declined():
    case = one_node("MaxPool", IMAGES, auto_pad="SAME_UPPER", **DILATED[0])
    assert_declines(expand_max_pool, *case, reason="disagree")


def test_pooling_of_an_unknown_rank_is_declined():
    graph = network("(float[4] x) => (y) { t = my.Op(x)  y = MaxPool<kernel_shape=[2], dilations=[2]>(t) }")
    assert_declines(expand_max_pool, graph, reason="rank")


def test_lrn_with_a_wide_window():
    assert_fires(expand_lrn, *one_node("LRN", normal(2, 20, 2, 3), size=17, alpha=0.5, beta=0.6, bias=2.0))


@pytest.mark.parametrize("shape", ["", ", size"])
def test_unpooling_puts_the_maxima_back(shape):
    window = "kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0]"
    graph = network(
        f"""(float[n,2,h,w] x) => (y) {{
            size = Shape(x)
            top, at = MaxPool<{window}>(x)
            y = MaxUnpool<{window}>(top, at{shape}) }}"""
    )
    assert_fires(expand_max_unpool, graph, {"x": normal(1, 2, 3, 4)}, {"x": normal(2, 2, 7, 6)}, tolerance=0)


@pytest.mark.parametrize(
    ("image", "block", "blocks", "options"),
    [
        ((6, 8), (3, 3), 12, {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((7, 7), (2, 2), 12, {"strides": [1, 3], "dilations": [2, 1], "pads": [0, 0, 1, 0]}),
        ((3, 4, 4), (2, 1, 3), 16, {}),
    ],
)
def test_col2im_adds_up_overlapping_blocks(image, block, blocks, options):
    x = normals(*((n, 2 * int(np.prod(block)), blocks) for n in (1, 3)))
    assert_fires(expand_col2im, *one_node("Col2Im", x, ints(*image), ints(*block), **options))


def test_col2im_follows_the_size_of_an_image():
    graph = network(
        "(float[1,4,l] x, float[h,w] like) => (y) { size = Shape(like)  y = Col2Im(x, size, block) }", block=[2, 2]
    )
    feeds = [{"x": normal(1, 4, (h - 1) * (w - 1)), "like": normal(h, w)} for h, w in [(2, 3), (5, 4)]]
    assert_fires(expand_col2im, graph, *feeds)


def test_col2im_needs_a_constant_block():
    case = one_node("Col2Im", normal(1, 4, 4), ints(3, 3), np.int64([2, 2]))
    assert_declines(expand_col2im, *case, reason="block shape")
