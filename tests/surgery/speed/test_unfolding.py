import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxtrt.surgery.speed.unfolding import unfold_small_image
from tests.graphs import network, normal
from tests.surgery.speed.support import agrees, declines, fires


def convolution(shape, kernel=(3, 3), strides=(1, 1), pads=(1, 1, 1, 1), group=1, more=""):
    return network(
        f"""(float[{",".join(map(str, shape))}] x) => (float[?,4,?,?] y) {{
        y = Conv<strides={list(strides)}, pads={list(pads)}, group={group}{more}>(x, w, b) }}""",
        w=normal(4, shape[1] // group, *kernel) / 64,
        b=normal(4),
    )


def test_a_deep_convolution_over_few_pixels_is_unfolded():
    assert "Concat" in fires(unfold_small_image, convolution((1, 512, 7, 7)))


@settings(max_examples=25)
@given(
    size=st.tuples(st.integers(3, 6), st.integers(3, 6)),
    kernel=st.sampled_from([(3, 3), (1, 3), (3, 2), (2, 2)]),
    strides=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    pads=st.tuples(*[st.integers(0, 1)] * 4),
)
def test_any_window_unfolds_to_the_same_result(size, kernel, strides, pads):
    assert agrees(unfold_small_image, convolution((2, 1400, *size), kernel, strides, pads))


@pytest.mark.parametrize(
    "net",
    [
        convolution((8, 512, 7, 7)),
        convolution(("n", 512, 7, 7)),
        convolution((1, 64, 7, 7)),
        convolution((1, 1024, 7, 7), group=2),
        convolution((1, 512, 7, 7), more=", dilations=[2,2]"),
    ],
    ids=["many pixels", "dynamic", "shallow", "grouped", "dilated"],
)
def test_other_convolutions_are_left(net):
    declines(unfold_small_image, net)
