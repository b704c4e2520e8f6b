import numpy as np
import pytest

from onnxtrt.surgery.spatial.resize import expand_resize
from tests.graphs import integers, network, normal
from tests.surgery.one_node import floats, ints, normals, one_node
from tests.surgery.support import assert_declines, assert_fires, operators

IMAGES = normals((1, 2, 4, 5), (2, 2, 17, 13))


@pytest.mark.parametrize("outside", [0, 1])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("target", [(None, ints(5, 4)), (floats(0.6, 0.35), None)], ids=["sizes", "scales"])
def test_antialiasing_on_images_of_any_size(target, mode, outside):
    options = {"mode": mode, "antialias": 1, "exclude_outside": outside, "axes": [2, 3]}
    assert_fires(expand_resize, *one_node("Resize", IMAGES, None, *target, **options))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_every_coordinate_transformation(coordinates, mode):
    options = {"mode": mode, "coordinate_transformation_mode": coordinates}
    assert_fires(expand_resize, *one_node("Resize", normal(1, 2, 4, 5), None, floats(1, 1, 0.3, 1.7), **options))


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_aspect_ratio_is_kept(policy, rounding):
    options = {"keep_aspect_ratio_policy": policy, "nearest_mode": rounding, "axes": [3, 2]}
    assert_fires(expand_resize, *one_node("Resize", IMAGES, None, None, ints(7, 8), **options), tolerance=0)


@pytest.mark.parametrize("roi", [floats(0.2, -0.3, 1.2, 0.9), np.float32([0.2, -0.3, 1.2, 0.9])], ids=["fixed", "fed"])
def test_a_crop_is_extrapolated_outside_the_image(roi):
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0, "axes": [2, 3]}
    assert_fires(expand_resize, *one_node("Resize", IMAGES, roi, None, ints(3, 6), mode="linear", **options))


def test_axes_that_keep_their_size_are_not_resampled():
    graph = network(
        """(float[n,3,9,12] x) => (y) {
            lead = Shape<end=2>(x)
            size = Concat<axis=0>(lead, small)
            y = Resize<mode="linear", antialias=1>(x, , , size) }""",
        small=[4, 5],
    )
    after = assert_fires(expand_resize, graph, {"x": normal(1, 3, 9, 12)}, {"x": normal(2, 3, 9, 12)})
    assert operators(after) == ["Gather", "Mul", "ReduceSum"] * 2


def test_scales_that_arrive_at_run_time_are_declined():
    case = one_node("Resize", IMAGES[0], None, np.float32([1, 1, 0.5, 0.5]), mode="linear", antialias=1)
    assert_declines(expand_resize, *case, reason="scales")


def test_interpolating_integers_is_declined():
    x = integers(0, 99, 1, 1, 4, 4, dtype=np.int32)
    case = one_node("Resize", x, None, None, ints(1, 1, 2, 2), mode="linear", antialias=1)
    assert_declines(expand_resize, *case, reason="integers")
