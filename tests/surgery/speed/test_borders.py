import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxtrt.surgery.speed.borders import pad_with_channels_last
from tests.graphs import network, normal
from tests.surgery.speed.support import agrees, declines, fires


def bordered(mode="reflect", pads=(1, 1, 1, 1), scale=1, resize="nearest", shape=(2, 8, 5, 6)):
    source = f'u = Resize<mode="{resize}">(x, , scales)' if scale > 1 else "u = Relu(x)"
    return network(
        f"""(float[{",".join(map(str, shape))}] x) => (float[?,4,?,?] y) {{
        {source} p = Pad<mode="{mode}">(u, sides) y = Conv(p, w) }}""",
        scales=np.array([1, 1, scale, scale], np.float32),
        sides=[0, 0, *pads[:2], 0, 0, *pads[2:]],
        w=normal(4, shape[1], 3, 3),
    )


@settings(max_examples=25)
@given(st.sampled_from(["reflect", "edge"]), st.tuples(*[st.integers(0, 4)] * 4).filter(any), st.integers(1, 4))
def test_any_border_has_the_same_pixels(mode, pads, scale):
    assert agrees(pad_with_channels_last, bordered(mode, pads, scale))


@pytest.mark.parametrize("resize, stays", [("nearest", False), ("linear", True)])
def test_only_nearest_upsampling_becomes_a_broadcast(resize, stays):
    net = bordered(scale=2, resize=resize, shape=("n", 8, 5, 6))
    assert ("Resize" in fires(pad_with_channels_last, net, n=3)) == stays


@pytest.mark.parametrize("net", [bordered("constant"), bordered(shape=(2, 3, 5, 6)), bordered(shape=(2, 8, "h", 6))])
def test_other_borders_are_left(net):
    declines(pad_with_channels_last, net)
