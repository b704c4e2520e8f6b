import numpy as np
import onnx
import pytest

from onnxtrt import precision, surgery
from onnxtrt.core.network import all_nodes
from onnxtrt.reference.runner import Reference
from onnxtrt.surgery.random_numbers import pin_random_numbers
from onnxtrt.validate import Validator
from tests.graphs import from_proto, network, normal
from tests.validating.support import check, layers, part

PROBABILITIES = np.array([0.1, 0.6, 0.3], "f")
NOISY = "(float[n,8] x) => (float[n,8] y, float[n,8] z) { r = RandomNormalLike(x) y = Add(x, r) z = Relu(x) }"


def sampled(nodes, x, output="float[]", opset=20, **constants):
    pinned = pin_random_numbers(network(f"(float[] x) => ({output} y) {{ {nodes} }}", opset, **constants))
    assert not any(node.op_type.startswith("Random") for node in all_nodes(pinned.nodes))
    first, second = (Reference(pinned).run({"x": x})["y"] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    return first


def test_a_network_with_nothing_random_is_returned_as_it_is():
    inference = network("(float[2] x) => (float[2] y) { y = Dropout(x, p, off) }", p=np.float32(0.5), off=False)
    for net in (layers(1), inference):
        assert pin_random_numbers(net) is net


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize(
    ("node", "mean", "spread"),
    [
        ("RandomNormalLike<mean=3.0, scale=2.0>(x)", 3, 2),
        ("RandomNormal<shape=[30,50]>()", 0, 1),
        ("RandomUniformLike<low=2.0, high=8.0>(x)", 5, 3**0.5),
        ("RandomUniform<shape=[30,50]>()", 0.5, 12**-0.5),
    ],
)
def test_fixed_numbers_have_the_operators_distribution(node, mean, spread, opset):
    values = sampled(f"y = {node}", normal(30, 50), opset=opset)
    assert values.shape == (30, 50)
    assert values.mean() == pytest.approx(mean, abs=0.15 * spread)
    assert values.std() == pytest.approx(spread, rel=0.1)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 1, 3)])
def test_fixed_numbers_follow_any_shape_and_the_type_asked_for(shape):
    values = sampled("y = RandomUniformLike<dtype=11>(x)", np.zeros(shape, "f"), "double[]")
    assert (values.shape, values.dtype) == (shape, np.float64)


def test_two_operators_get_different_numbers():
    assert sampled("a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)", normal(500)).std() > 1


def test_bernoulli_gives_one_with_the_given_probability():
    assert sampled("y = Bernoulli(x)", np.tile(PROBABILITIES, (1000, 1))).mean(0) == pytest.approx(
        PROBABILITIES, abs=0.05
    )


def test_multinomial_picks_classes_in_proportion():
    classes = sampled("y = Multinomial<sample_size=1000>(x)", np.log(PROBABILITIES)[None], "int32[]")
    assert np.bincount(classes[0]) / 1000 == pytest.approx(PROBABILITIES, abs=0.05)


def test_dropout_in_training_drops_its_fraction_and_rescales():
    values = sampled("y = Dropout(x, p, on)", np.ones(1000, "f"), p=np.float32(0.75), on=True)
    assert set(values) == {0, 4}
    assert (values == 0).mean() == pytest.approx(0.75, abs=0.05)


def test_fixed_numbers_in_bodies_are_pinned():
    branch = "() => (float[] r) { r = RandomNormalLike(x) }"
    assert sampled(f"y = If(c) <then_branch = a {branch}, else_branch = b {branch}>", normal(99), c=True).std() > 0.5


def test_fixed_numbers_in_functions_agree_before_and_after_surgery():
    text = """<ir_version: 10, opset_import: ["": 20, "my": 1]> g (float[6] x) => (float[6] y) { y = my.Jitter(x) }
        <domain: "my", opset_import: ["": 20]> Jitter (a) => (b) { r = RandomNormalLike(a) b = Add(a, r) }"""
    net = from_proto(onnx.parser.parse_model(text))
    assert check(net, {"x": normal(6)}, pin_random_numbers(surgery.operate(net).network)).passed


def test_a_random_model_is_validated_through_surgery_and_precision_and_a_fault_still_shows():
    net, feed = network(NOISY, 13), {"x": normal(3, 8)}
    repaired = surgery.operate(net).network
    stage = check(net, feed, pin_random_numbers(repaired))
    assert stage.passed
    assert "same numbers" in stage.note
    lowered = precision.lower(repaired, precision.choose(repaired, "fp16", [feed], {}))
    assert check(net, feed, precision.simulate(pin_random_numbers(lowered)), "precision", precision="fp16").passed
    assert not check(net, feed, pin_random_numbers(network(NOISY.replace("Like", "Like<scale=2.0>"), 13))).passed


def test_the_export_comparison_checks_all_but_the_random_values():
    def export(**changes):
        x = normal(3, 8)
        results = {"y": x + normal(3, 8, seed=1), "z": np.maximum(x, 0)} | changes
        return Validator(part(network(NOISY), {"x": x}, expected=lambda feed: results)).check_export()

    assert export().passed
    assert "shape and type of y" in export().note
    assert not export(y=normal(3, 7)).passed
    assert not export(z=normal(3, 8)).passed
