import numpy as np
import pytest

from onnxtrt.surgery.spatial.convolution import (
    detach_deconvolution_bias,
    fill_dilated_deconvolution,
    spell_out_deconvolution_padding,
    spread_offset_over_channels,
)
from onnxtrt.surgery.spatial.layout import crop_before_padding, expand_channel_first_space_to_depth
from tests.graphs import network, normal
from tests.surgery.one_node import Fixed, ints, needs_opset, normals, one_node
from tests.surgery.support import assert_declines, assert_fires

X, KERNEL = normal(1, 2, 3, 4), Fixed(normal(2, 3, 3, 4))


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("size", [{"output_shape": [6, 7]}, {"output_padding": [1, 1]}])
def test_automatic_padding_with_a_given_size_is_spelled_out(size, padding):
    case = one_node("ConvTranspose", X, KERNEL, strides=[2, 2], auto_pad=padding, **size)
    assert_fires(spell_out_deconvolution_padding, *case)


@pytest.mark.parametrize("length", [14, 15, 17])
def test_an_output_shape_in_one_dimension(length):
    case = one_node("ConvTranspose", normal(1, 2, 8), Fixed(normal(2, 3, 2)), strides=[2], output_shape=[length])
    assert_fires(spell_out_deconvolution_padding, *case)


def test_automatic_padding_alone_is_left():
    assert_declines(spell_out_deconvolution_padding, *one_node("ConvTranspose", X, KERNEL, auto_pad="SAME_UPPER"))


def test_only_a_computed_bias_is_detached():
    options = {"strides": [2, 2], "output_padding": [1, 1]}
    assert_fires(detach_deconvolution_bias, *one_node("ConvTranspose", X, KERNEL, normal(3), **options))
    assert_declines(detach_deconvolution_bias, *one_node("ConvTranspose", X, KERNEL, Fixed(normal(3)), **options))


def test_a_deconvolution_may_have_both_stride_and_dilation():
    options = {"strides": [2, 3], "dilations": [2, 2], "group": 2, "pads": [1, 0, 2, 1]}
    x = normals((1, 2, 2, 2), (2, 2, 3, 4))
    assert_fires(fill_dilated_deconvolution, *one_node("ConvTranspose", x, KERNEL, Fixed(normal(6)), **options))
    assert_declines(fill_dilated_deconvolution, *one_node("ConvTranspose", x, KERNEL, strides=[2, 3]))


def test_a_wrapping_pad_wraps_around_what_is_left():
    x = normals((2, 5), (3, 7))
    assert_fires(crop_before_padding, *one_node("Pad", x, ints(0, -1, 1, 2), mode="wrap"), tolerance=0)
    assert_declines(crop_before_padding, *one_node("Pad", x, ints(0, 1, 1, 2), mode="wrap"))


@needs_opset(28)
def test_space_to_depth_in_channel_first_order():
    x = normals((1, 2, 2, 4), (2, 2, 6, 4))
    assert_fires(expand_channel_first_space_to_depth, *one_node("SpaceToDepth", x, opset=28, blocksize=2, mode="CRD"))
    assert_declines(expand_channel_first_space_to_depth, *one_node("SpaceToDepth", x, blocksize=2))


def offset_convolution(tail):
    text = f"(float[1,4,t] x) => (y) {{ c = Conv<pads=[1,1]>(x, w)  size = Shape(c)  {tail} }}"
    return network(text, w=normal(8, 4, 3), one=normal(1), rows=[2, 1, 1])


@pytest.mark.parametrize(
    "tail",
    [
        "y = Add(one, c)",
        "y = Sub(c, one)",
        "z = ConstantOfShape(size)  y = Add(c, z)",
        "z = Expand(one, size)  y = Add(c, z)",
    ],
)
def test_one_number_added_to_a_convolution_is_given_for_each_channel(tail):
    feeds = {"x": normal(1, 4, 2)}, {"x": normal(1, 4, 9)}
    assert_fires(spread_offset_over_channels, offset_convolution(tail), *feeds)


@pytest.mark.parametrize("tail", ["y = Sub(one, c)", "z = Shape<start=2>(x)  f = Cast<to=1>(z)  y = Add(c, f)"])
def test_an_offset_that_is_not_taken_for_a_bias_is_left(tail):
    assert_declines(spread_offset_over_channels, offset_convolution(tail))


def test_a_fill_that_widens_the_result_is_left():
    tail = "more = Mul(size, rows)  z = Expand(one, more)  y = Add(c, z)"
    assert_declines(spread_offset_over_channels, offset_convolution(tail))


@pytest.mark.parametrize("operands", ["x, w", "x, w, b"])
def test_with_one_channel_the_number_joins_the_bias(operands):
    text = f"(float[1,4,5] x) => (y) {{ c = Conv({operands})  y = Sub(c, one) }}"
    before = network(text, w=normal(1, 4, 3), b=normal(1), one=np.float32(2))
    assert_fires(spread_offset_over_channels, before, {"x": normal(1, 4, 5)})
