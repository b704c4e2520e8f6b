import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxtrt.surgery.speed import convolutions, stems
from tests.graphs import network, normal
from tests.surgery.speed.support import agrees, declines, feed_for, fires
from tests.surgery.support import assert_fires

ROWS = st.integers(64, 71)


def convolution(channels, filters, kernel, stride=1, pads=(0, 0, 0, 0), size=(64, 72), more="", batch=2):
    return network(
        f"""(float[{batch},{channels},{size[0]},{size[1]}] x) => (float[{batch},{filters},?,?] y) {{
        y = Conv<strides=[{stride},{stride}], pads={list(pads)}{more}>(x, w, b) }}""",
        w=normal(filters, channels, *kernel),
        b=normal(filters),
    )


@pytest.mark.parametrize(
    ("step", "net", "expected"),
    [
        (stems.embed_patches_by_product, convolution(3, 8, (8, 8), 8), "MatMul"),
        (stems.embed_patches_by_product, convolution(3, 8, (14, 14), 14), "MatMul"),
        (stems.pack_strided_stem, convolution(3, 8, (7, 7), 2, [3] * 4), "SpaceToDepth"),
        (stems.pack_strided_stem, convolution(3, 8, (3, 3), 2, [0, 0, 1, 1], (65, 67)), "SpaceToDepth"),
        (convolutions.pack_narrow_head, convolution(8, 3, (9, 9), 1, [4] * 4), "DepthToSpace"),
        (convolutions.pack_narrow_head, convolution(8, 1, (5, 7)), "DepthToSpace"),
    ],
)
def test_awkward_channel_counts_are_repacked(step, net, expected):
    assert expected in fires(step, net)


@pytest.mark.parametrize(
    ("step", "kernel", "stride"),
    [(stems.embed_patches_by_product, 4, 4), (stems.pack_strided_stem, 7, 2)],
)
def test_a_stem_may_be_dynamic_in_batch_and_size(step, kernel, stride):
    net = convolution(3, 8, (kernel, kernel), stride, size="hw", batch="n")
    assert_fires(step, net, *(feed_for(net, n=n, h=h, w=w) for n, h, w in [(1, 8, 9), (2, 31, 18)]))


@pytest.mark.parametrize(
    ("step", "net"),
    [
        (stems.embed_patches_by_product, convolution(3, 8, (8, 8), 4)),
        (stems.pack_strided_stem, convolution(3, 8, (7, 7), 2, more=", dilations=[2,2]")),
        (stems.pack_strided_stem, convolution(3, 8, (7, 7), 2, size=(16, 16))),
        (stems.pack_strided_stem, convolution(16, 8, (3, 3), 2)),
        (convolutions.pack_narrow_head, convolution(8, 3, (9, 9), size=(65, 64))),
    ],
)
def test_other_convolutions_are_left(step, net):
    declines(step, net)


@settings(max_examples=40)
@given(
    st.integers(1, 4),
    st.tuples(st.integers(4, 11), st.integers(4, 11)),
    st.integers(2, 4),
    st.lists(st.integers(0, 4), min_size=4, max_size=4),
    st.tuples(ROWS, ROWS),
)
def test_any_strided_stem_is_packed_exactly(channels, kernel, stride, pads, size):
    assert agrees(stems.pack_strided_stem, convolution(channels, 2, kernel, stride, pads, size))


def upsampled(scale, pad, how='coordinate_transformation_mode="asymmetric", nearest_mode="floor"', height="5"):
    return network(
        f"""(float[2,3,{height},6] x) => (float[2,4,?,?] y) {{
        u = Resize<{how}>(x, , scales) y = Conv<pads={[pad] * 4}>(u, w, b) }}""",
        scales=np.array([1, 1, scale, scale], np.float32),
        w=normal(4, 3, 2 * pad + 1, 2 * pad + 1),
        b=normal(4),
    )


@pytest.mark.parametrize("pad", [1, 2, 3])
@pytest.mark.parametrize("scale", [2, 3, 4])
def test_upsampling_moves_behind_the_convolution(scale, pad):
    assert agrees(convolutions.convolve_before_upsampling, upsampled(scale, pad))


def test_upsampling_of_a_dynamic_image_builds():
    net = upsampled(2, 1, 'mode="nearest"', height="h")
    assert "Resize" not in fires(convolutions.convolve_before_upsampling, net, h=7)


@pytest.mark.parametrize("how", ['mode="linear"', 'coordinate_transformation_mode="asymmetric", nearest_mode="ceil"'])
def test_other_resizing_stays(how):
    declines(convolutions.convolve_before_upsampling, upsampled(2, 1, how))
