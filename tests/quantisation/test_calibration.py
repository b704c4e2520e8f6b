import numpy as np
import pytest

from onnxtrt.core.deadline import NEVER, Deadline
from onnxtrt.quantisation.calibration import best_range, calibrate, histogram
from onnxtrt.quantisation.formats import FORMATS
from onnxtrt.quantisation.layers import find_layers
from onnxtrt.quantisation.placement import Quantiser
from onnxtrt.quantisation.selection import most_that_pass, sensitivities
from onnxtrt.reference import open_reference
from onnxtrt.surgery import operate
from tests.graphs import from_proto, network, normal
from tests.quantisation.support import calls, constants, mlp, relative_error, residual

INT8, FP8 = FORMATS.values()


def quantised(net, feeds, form=INT8):
    net = operate(net).network
    layers = find_layers(net)
    return Quantiser(net, form, calibrate(net, layers, feeds, {}, form))(layers)


def error(net, feeds, form=INT8):
    got, want = (open_reference(each).run(feeds[-1])["y"] for each in (quantised(net, feeds[:-1], form), net))
    return relative_error(got, want)


def test_int8_clips_a_rare_outlier_and_fp8_does_not():
    counts = histogram(np.float32([*normal(1_000_000), 40, np.inf, np.nan]))
    assert 4 < best_range(counts, INT8) < 20
    assert best_range(counts, FP8) == pytest.approx(40, rel=0.01)
    assert best_range(histogram(np.zeros(4, np.float32)), INT8) == 0


@pytest.mark.parametrize("peak", [0, 1e-9, 3e-4, 0.7, 1e4])
def test_a_scale_is_a_positive_float16_number_that_reaches_the_peak(peak):
    scale = INT8.scale(peak)
    assert scale > 0 and scale == scale.astype(np.float16) and 127 * scale >= np.float32(peak)


@pytest.mark.parametrize(("form", "limit"), [(INT8, 0.03), (FP8, 0.1)])
def test_the_quantised_graph_is_near_the_float_one(form, limit):
    assert limit / 10 < error(from_proto(mlp()), calls(16, 32), form) < limit


@pytest.mark.parametrize(
    ("layer", "x", "w", "axis"),
    [
        ("MatMul", (8, 16), (16, 12), 1),
        ("Gemm<transB=1>", (8, 16), (12, 16), 0),
        ("Gemm<transA=1>", (16, 8), (16, 12), 1),
        ("Conv<group=2>", (2, 8, 9), (12, 4, 3), 0),
        ("ConvTranspose", (2, 8, 5, 5), (8, 12, 2, 2), 1),
    ],
)
def test_each_output_channel_has_its_own_scale(layer, x, w, axis):
    sizes = np.expand_dims(np.geomspace(1, 1000, 12, dtype=np.float32), [a for a in range(len(w)) if a != axis])
    text = f"(float{list(x)} x) => (float[{','.join('?' * len(x))}] y) {{ y = {layer}(x, w) }}"
    net, feeds = network(text, w=normal(*w) * sizes), calls(*x)
    after = quantised(net, feeds)
    got, want = (open_reference(each).run(feeds[0])["y"] for each in (after, net))
    assert relative_error(got[:, 0], want[:, 0]) < 0.03  # the smallest channel
    zeros = [constants(after)[node.input[2]] for node in after.nodes if node.op_type.endswith("Linear")]
    assert len(zeros) == 3 and all(zero.dtype == np.int8 and not zero.any() for zero in zeros)


def test_one_side_of_a_residual_add_is_quantised_and_the_other_is_left_to_fuse():
    after = quantised(from_proto(residual()), calls(2, 16, 6, 6))
    makers = {name: node.op_type for node in after.nodes for name in node.output}
    (join,) = (node for node in after.nodes if node.name == "join")
    assert [makers[name] for name in join.input] == ["Conv", "DequantizeLinear"]


def test_channels_with_outliers_do_not_drown_the_others():
    sizes = np.float32([200, 150, *[1] * 62])
    net = network("(float[64,64] x) => (float[64,16] y) { y = MatMul(x, w) }", w=normal(64, 16) / sizes[:, None])
    assert error(net, [{"x": feed["x"] * sizes} for feed in calls(64, 64)]) < 0.03
    assert "Mul" not in {node.op_type for node in quantised(from_proto(mlp()), calls(64, 32)).nodes}


def test_layers_that_share_weights_still_do():
    text = "(float[64,16] x) => (float[64,16] y) { h = MatMul(x, w) y = MatMul(h, w) }"
    after = quantised(network(text, w=np.linalg.qr(normal(16, 16))[0]), calls(64, 16))
    assert sum(array.shape == (16, 16) for array in constants(after).values()) == 1


@pytest.mark.parametrize("needed", [0, 1, 2, 3, 7, 30, 63, 64])
def test_the_fewest_layers_go_back(needed):
    tried = []
    kept = most_that_pass(range(64), lambda rest: tried.append(rest) or rest[0] >= needed, NEVER)
    assert list(kept) == list(range(needed, 64)) and len(tried) <= 12


def test_without_time_the_search_settles_for_the_first_set_that_passes():
    tried = []
    kept = most_that_pass(range(64), lambda rest: tried.append(rest) or rest[0] >= 5, Deadline(-1))
    assert kept[0] >= 5 and len(tried) <= 2


def test_with_few_runs_neighbours_share_a_sensitivity():
    found = sensitivities(range(8), lambda block: 2.0 if 5 in block else 0.0, runs=2)
    assert list(found.values()) == [0] * 4 + [1] * 4
