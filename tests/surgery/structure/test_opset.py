import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from onnxtrt import InputError
from onnxtrt.reference.runner import Reference
from onnxtrt.surgery import operate
from onnxtrt.surgery.structure import newest
from tests.graphs import integers, network, normal
from tests.surgery.structure.common import ints, repaired
from tests.surgery.support import assert_declines, operators

CONSTANTS = {
    "up": np.float32([1, 1, 1.5, 2.5]),
    "mixed": np.float32([1, 1, 0.6, 1.7]),
    "nothing": np.float32([]),
    "size": ints(2, 3, 7, 3),
    "at": integers(0, 4, 2, 3, 1, 5),
    "new": normal(2, 3, 1, 5),
    "each": np.abs(normal(3, 4, 5)) + 1,
    "channel": np.abs(normal(3)) + 1,
    "grid": normal(2, 2, 2, 2),
    "boxes": np.float32([[0.5, 1, 3, 2.5]]),
    "batch": ints(1),
}


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis=-2>(x)"),
        (11, "y = Hardmax<axis=2>(x)"),
        (7, "y = Clip<min=-0.5>(x)"),
        (10, "y = Pad<pads=[0,0,1,2,0,0,0,1], value=1.5>(x)"),
        (9, "y = Slice<starts=[1,-3], ends=[9,-1], axes=[1,3]>(x)"),
        (9, "y, i = TopK<k=2, axis=2>(x)"),
        (11, "a, y = Split<axis=1, split=[1,2]>(x)"),
        (13, "a, y = Split<axis=2>(x)"),
        (11, "a = Unsqueeze<axes=[0,3]>(x) y = Squeeze<axes=[3]>(a)"),
        (12, "y = ReduceSum<axes=[1,-1], keepdims=0>(x)"),
        (17, "a = ReduceMax<axes=[1]>(x) y = ReduceMean(a)"),
        (7, 'y = Upsample<mode="nearest", scales=[1.0,1.0,2.0,3.0]>(x)'),
        (9, 'y = Upsample<mode="linear">(x, up)'),
        (9, "y = Upsample(x, up)"),
        (10, "y = Resize(x, mixed)"),
        (10, 'y = Resize<mode="linear">(x, mixed)'),
        (11, "y = Resize(x, nothing, nothing, size)"),
        (11, "y = Resize(x, nothing, up)"),
        (9, "y = Scatter<axis=2>(x, at, new)"),
        (7, "y = BatchNormalization<spatial=0>(x, each, each, each, each)"),
        (7, "y = BatchNormalization<spatial=1>(x, channel, channel, channel, channel)"),
        (7, "y, mask = Dropout<ratio=0.3>(x)"),
        (16, 'y = GridSample<mode="bicubic">(x, grid)'),
        (10, "y = RoiAlign<output_height=2, output_width=2, sampling_ratio=2>(x, boxes, batch)"),
        (17, "a = Unsqueeze(x, last) y = DFT(a)"),
        (8, "y = ImageScaler<scale=0.5, bias=[1.0,2.0,3.0]>(x)"),
        (8, "y = Affine<alpha=0.5, beta=2.0>(x)"),
    ],
)
def test_an_old_operator_means_the_same_at_opset_20(opset, nodes):
    before = network(f"(float[2,3,4,5] x) => (y) {{ {nodes} }}", opset, last=ints(-1), **CONSTANTS)
    assert repaired(before, {"x": normal(2, 3, 4, 5)}).opset >= 20


def test_an_old_softmax_on_the_last_axis_stays_one_node():
    before = network("(float[n,5] x) => (y) { y = Softmax(x) }", 9)
    assert operators(repaired(before, {"x": normal(2, 5)})) == ["Softmax"]


def test_bodies_are_raised_and_foreign_nodes_left():
    text = """(float[2,3] x, bool c) => (y, float[2,3] z) {
        z = my.ops.Clip<min=1.0>(x)
        y = If(c) <then_branch = a () => (t) { t = Clip<min=1.0>(x) }, else_branch = b () => (e) { e = Neg(x) }> }"""
    foreign, choice = operate(network(text, 9)).network.nodes
    clip = onnx.helper.get_node_attr_value(choice, "then_branch").node[0]
    assert (len(foreign.input), len(foreign.attribute), len(clip.input), len(clip.attribute)) == (1, 1, 2, 0)


def test_the_batch_axis_of_an_old_scan_becomes_an_outer_scan():
    text = """(float[2,3] h, float[2,4,3] x) => (y, s) { y, s = Scan("", h, x) <num_scan_inputs=1, directions=[1],
        body = b (float[3] a, float[3] e) => (float[3] sum, float[3] out) { sum = Add(a, e) out = Tanh(sum) }> }"""
    repaired(network(text, 8), {"h": normal(2, 3), "x": normal(2, 4, 3)})


def test_before_opset_7_only_operators_that_have_not_changed_are_taken():
    assert operate(network("(bool[3] x) => (y) { y = Not(x) }", 1)).network.opset == 20
    with pytest.raises(InputError, match=r"opset 6.*Add"):
        operate(network("(float[3] x) => (y) { y = Add(x, x) }", 6))


def test_a_newer_opset_is_lowered_only_if_every_node_means_the_same():
    latest = onnx.defs.onnx_opset_version()
    assert operate(network("(float[3] x) => (y) { a = Relu(x) y = Cast<to=10>(a) }", latest)).network.opset == 26
    unknown = network("(float[3] x) => (y) { y = NotYetInvented(x) }", latest)
    assert assert_declines(newest.lower_opset, unknown).opset == latest


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="the attribute came with opset 29")
def test_an_attribute_that_tensorrt_would_ignore_is_written_out():
    text = "(float[2,3] x) => (y) { y = MeanVarianceNormalization<axes=[1], epsilon=4.0>(x) }"
    after, x = operate(network(text, 29)).network, normal(2, 3)
    assert "MeanVarianceNormalization" not in operators(after)
    want = ReferenceEvaluator(network(text, 29).to_proto()).run(None, {"x": x})[0]
    np.testing.assert_allclose(Reference(after).run({"x": x})["y"], want, rtol=1e-5)
