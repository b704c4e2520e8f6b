import numpy as np
import pytest

from onnxtrt.reference.runner import Reference
from onnxtrt.surgery.numeric.cumulative import expand_cumulative_product
from onnxtrt.surgery.numeric.fourier import expand_dft, expand_stft
from onnxtrt.surgery.numeric.near_zero import expand_log1p_and_expm1
from tests.graphs import integers, network, normal
from tests.surgery.one_node import Fixed, needs_opset, normals, one_node
from tests.surgery.support import assert_declines, assert_fires


def scalar(value):
    return Fixed(np.int64(value))


@pytest.mark.parametrize("length", [None, scalar(5), scalar(12)], ids=["whole", "cut", "padded"])
@pytest.mark.parametrize(
    ("parts", "options"),
    [(1, {}), (1, {"onesided": 1}), (2, {}), (2, {"inverse": 1})],
    ids=["real", "half", "complex", "inverse"],
)
def test_fourier_transforms_along_an_inner_axis(parts, options, length):
    case = one_node("DFT", normals((1, 8, 3, parts), (2, 8, 3, parts)), length, scalar(1), **options)
    assert_fires(expand_dft, *case, tolerance=1e-4)


@pytest.mark.parametrize("length", [None, scalar(8), scalar(9)])
def test_the_inverse_of_half_a_spectrum_is_real(length):
    case = one_node("DFT", normal(2, 5, 2), length, inverse=1, onesided=1)
    assert_fires(expand_dft, *case, tolerance=1e-4)


@pytest.mark.parametrize("options", [{"onesided": 1}, {"inverse": 1}])
def test_a_transform_of_varying_length(options):
    assert_fires(expand_dft, *one_node("DFT", normals((2, 4, 1), (2, 11, 1)), **options), tolerance=1e-4)


def test_a_very_long_transform_is_declined():
    assert_declines(expand_dft, network("(float[1,16000,1] x) => (y) { y = DFT(x) }"), reason="the limit is")


@pytest.mark.parametrize(("window", "onesided"), [(Fixed(normal(8)), 1), (None, 0)])
def test_short_time_transforms_of_any_signal(window, onesided):
    case = one_node("STFT", normals((1, 8, 1), (2, 30, 1)), scalar(3), window, scalar(8), onesided=onesided)
    assert_fires(expand_stft, *case, tolerance=1e-4)


def test_a_frame_step_from_the_data_is_declined():
    assert_declines(expand_stft, *one_node("STFT", normal(1, 9, 1), np.array(3), None, scalar(4)), reason="frame step")


@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize("exclusive", [0, 1])
def test_cumulative_products_with_signs_and_zeros(exclusive, reverse):
    x = [integers(-3, 4, 4, length, dtype=np.int32) for length in (1, 5, 9)]
    case = one_node("CumProd", x, scalar(-1), opset=26, exclusive=exclusive, reverse=reverse)
    assert_fires(expand_cumulative_product, *case)


def test_a_cumulative_product_of_unbounded_length_is_declined():
    graph = network("(float[n] x) => (y) { y = CumProd(x, axis) }", opset=26, axis=0)
    assert_declines(expand_cumulative_product, graph, reason="largest size")


@needs_opset(29)
@pytest.mark.parametrize(("op", "function"), [("Log1p", np.log1p), ("Expm1", np.expm1)])
def test_tiny_arguments_keep_their_digits(op, function):
    x = np.float32([1e-20, -1e-8, 1e-4, 0.124, -0.124, 0.126, -0.9, 0, 30])
    graph, feed = one_node(op, x, opset=29)
    after = assert_fires(expand_log1p_and_expm1, graph, feed)
    np.testing.assert_allclose(Reference(after).run(feed)["out0"], function(x.astype(float)), rtol=2e-6)
