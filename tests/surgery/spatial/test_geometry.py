"""Windows, scales and boxes drawn at random, against ONNX Runtime."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from onnxtrt.surgery.spatial.ceil_mode import replace_ceil_mode_with_padding
from onnxtrt.surgery.spatial.pooling import expand_average_pool, expand_max_pool
from onnxtrt.surgery.spatial.resize import expand_resize
from onnxtrt.surgery.spatial.roi_align import expand_roi_align
from tests.graphs import normal
from tests.surgery.one_node import ints, normals, one_node
from tests.surgery.support import apply, assert_same


def agrees(step, graph, *feeds, tolerance=1e-5):
    after = apply(step, graph, feeds)
    assert {step.name, replace_ceil_mode_with_padding.name} & {entry.name for entry in after.rewrites}
    assert_same(graph, after.network, feeds, tolerance)


@st.composite
def windows(draw):
    taps, dilation = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    pads = [draw(st.integers(0, taps - 1)) for _ in range(2)]
    shortest = (taps - 1) * dilation + 1
    x = normals(*((1, 2, shortest + more) for more in range(4)))
    options = {"strides": [draw(st.integers(1, 4))], "pads": pads, "ceil_mode": draw(st.integers(0, 1))}
    return x, {"kernel_shape": [taps], "dilations": [dilation], **options}


@given(windows())
def test_any_max_pool(window):
    agrees(expand_max_pool, *one_node("MaxPool", window[0], outputs=2, opset=22, **window[1]))


@given(windows(), st.integers(0, 1))
def test_any_average_pool(window, counted):
    agrees(expand_average_pool, *one_node("AveragePool", window[0], opset=22, count_include_pad=counted, **window[1]))


@given(
    st.sampled_from(["linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]),
    st.integers(0, 1),
    st.integers(1, 25),
)
def test_any_antialiased_size(mode, coordinates, outside, width):
    options = {"mode": mode, "coordinate_transformation_mode": coordinates, "exclude_outside": outside}
    case = one_node(
        "Resize", normals((1, 1, 3, 2), (1, 1, 7, 19)), None, None, ints(1, 1, 4, width), antialias=1, **options
    )
    agrees(expand_resize, *case, tolerance=1e-4)


@given(st.integers(0, 2**16), st.sampled_from([1.0, 6.0, 40.0]))
def test_any_box_with_adaptive_sampling(seed, reach):
    corner, extent = normal(8, 2, seed=seed) * 3, np.abs(normal(8, 2, seed=seed + 1)) * reach
    boxes = np.concatenate([corner, corner + extent], axis=1)
    case = one_node("RoiAlign", normal(1, 2, 6, 5), boxes, ints(*[0] * 8), output_height=2, output_width=3)
    agrees(expand_roi_align, *case, tolerance=1e-4)
