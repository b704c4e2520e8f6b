import numpy as np
import pytest

from onnxtrt.surgery.spatial.affine_grid import expand_affine_grid
from onnxtrt.surgery.spatial.deform_conv import expand_deform_conv
from onnxtrt.surgery.spatial.grid_sample import expand_cubic_grid_sample, expand_grid_sample, omit_linear_grid_mode
from onnxtrt.surgery.spatial.roi_align import expand_roi_align
from onnxtrt.surgery.spatial.roi_pool import expand_max_roi_pool
from tests.graphs import integers, network, normal
from tests.surgery.one_node import Fixed, ints, normals, one_node
from tests.surgery.support import assert_declines, assert_fires

PADDINGS = ["zeros", "border", "reflection"]
BOXES = np.float32(
    [[1, 2, 9, 13], [4.5, 0, 15, 5], [-9, -30, 55, 41], [3, 3, 3.2, 3.1], [40, 40, 50, 50], [0, 0, 6, 8]]
)


def test_linear_grid_sample_loses_only_its_mode():
    case = one_node("GridSample", normal(1, 2, 4, 5), normal(1, 3, 3, 2), mode="linear", align_corners=1)
    (node,) = assert_fires(omit_linear_grid_mode, *case).nodes
    assert [attribute.name for attribute in node.attribute] == ["align_corners"]


@pytest.mark.parametrize("step", [omit_linear_grid_mode, expand_cubic_grid_sample], ids=lambda step: step.name)
def test_nearest_grid_sample_stays_native(step):
    assert_declines(step, *one_node("GridSample", normal(1, 2, 4, 5), normal(1, 3, 3, 2), mode="nearest"))


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("padding", PADDINGS)
def test_cubic_grid_sample_is_right_inside_and_outside(padding, aligned):
    x, grid = normal(2, 2, 4, 5), normal(2, 5, 6, 2) * 1.5
    case = one_node("GridSample", x, grid, mode="cubic", padding_mode=padding, align_corners=aligned)
    assert_fires(expand_cubic_grid_sample, *case)


@pytest.mark.parametrize(("mode", "aligned"), [(None, 0), (None, 1), ("nearest", 0), ("nearest", 1)])
@pytest.mark.parametrize("padding", PADDINGS)
def test_volumes_of_any_size_are_sampled(padding, mode, aligned):
    x, grid = normals((1, 2, 2, 3, 3), (2, 2, 3, 4, 5)), normals((1, 1, 2, 3, 3), (2, 3, 4, 3, 3), seed=1)
    case = one_node("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=aligned)
    assert_fires(expand_grid_sample, *case)


def test_sampling_integers_is_declined():
    case = one_node("GridSample", integers(0, 9, 1, 1, 2, 2, 2, dtype=np.int32), normal(1, 1, 1, 1, 3))
    assert_declines(expand_grid_sample, *case, reason="floating-point")


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("size", [(2, 1, 4, 5), (2, 1, 3, 2, 4)])
def test_affine_grid_in_two_and_three_dimensions(size, aligned):
    theta = normal(2, len(size) - 2, len(size) - 1)
    assert_fires(expand_affine_grid, *one_node("AffineGrid", theta, ints(*size), align_corners=aligned))


def test_affine_grid_follows_the_size_of_an_image():
    graph = network("(float[n,2,3] t, float[n,1,h,w] x) => (y) { size = Shape(x)  y = AffineGrid(t, size) }")
    feeds = [{"t": normal(n, 2, 3), "x": normal(n, 1, h, w)} for n, h, w in [(1, 2, 2), (3, 5, 4)]]
    assert_fires(expand_affine_grid, graph, *feeds)


@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize(("mode", "ratio"), [("avg", 0), ("avg", 2), ("max", 2)])
def test_roi_align_takes_boxes_of_any_size_anywhere(mode, ratio, coordinates):
    inputs = normals((1, 3, 5, 6), (2, 3, 8, 7)), [BOXES[:1], BOXES], [np.int64([0]), np.int64([1, 0, 1, 0, 0, 1])]
    options = {"mode": mode, "sampling_ratio": ratio, "coordinate_transformation_mode": coordinates}
    case = one_node("RoiAlign", *inputs, output_height=3, output_width=2, spatial_scale=0.5, **options)
    assert_fires(expand_roi_align, *case)


def test_adaptive_maximum_is_declined():
    case = one_node("RoiAlign", normal(1, 1, 4, 4), BOXES[:1], ints(0), mode="max")
    assert_declines(expand_roi_align, *case, reason="depends on the box")


def test_roi_align_over_the_memory_budget_is_declined():
    graph = network(
        "(float[1,256,200,300] x, float[1000,4] r, int64[1000] b) => (y) { y = RoiAlign<output_height=7>(x, r, b) }"
    )
    assert_declines(expand_roi_align, graph, reason="the limit is")


def test_roi_pool_gives_zero_for_a_bin_outside_the_image():
    boxes = np.concatenate([np.float32([[1], [0], [1], [0], [0], [1]]), BOXES], axis=1)
    inputs = normals((2, 3, 5, 6), (2, 3, 8, 7)), [boxes[:1], boxes]
    assert_fires(
        expand_max_roi_pool, *one_node("MaxRoiPool", *inputs, pooled_shape=[3, 2], spatial_scale=0.5), tolerance=0
    )


def test_roi_pool_over_the_memory_budget_is_declined():
    graph = network("(float[1,256,50,50] x, float[300,5] r) => (y) { y = MaxRoiPool<pooled_shape=[7,7]>(x, r) }")
    assert_declines(expand_max_roi_pool, graph, reason="the limit is")


def test_deformable_convolution_with_groups_strides_and_a_mask():
    x = normals((1, 4, 5, 5), (2, 4, 7, 6))
    offsets, mask = normals((1, 24, 3, 4), (2, 24, 4, 5), seed=1), normals((1, 12, 3, 4), (2, 12, 4, 5), seed=2)
    options = {"group": 2, "offset_group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    case = one_node("DeformConv", x, Fixed(normal(6, 2, 3, 2)), offsets, Fixed(normal(6)), mask, opset=22, **options)
    assert_fires(expand_deform_conv, *case)


def test_deformable_convolution_with_a_kernel_of_varying_size_is_declined():
    graph = network("(float[1,1,4,4] x, float[1,1,k,k] w, float[1,c,h,h] o) => (y) { y = DeformConv(x, w, o) }")
    assert_declines(expand_deform_conv, graph, reason="not fixed")
