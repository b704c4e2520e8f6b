"""Differences that are excused because a value is at a near-tie, and their look-alikes that are not."""

import ml_dtypes
import numpy as np
import pytest

from onnxtrt.reference.runner import Reference
from onnxtrt.validate import Validator
from tests.graphs import network, normal
from tests.validating.support import altered, check, part

GAIN = np.float32(1.1)
TIED = np.array([[0.1, 0.7, 0.3, 0.7000001, 0.5]], "f")
CLEAR = np.array([[0.1, 0.7, 0.3, 0.71, 0.5]], "f")


def scored(outputs, nodes, **constants):
    return network(f"(float[] x) => ({outputs}) {{ s = Mul(x, gain) {nodes} }}", gain=GAIN, **constants)


def shifted(net, by):
    """A candidate whose scores are a little off."""
    return lambda feed: Reference(net).run({"x": feed["x"] + np.asarray(by, "f")})


RANKINGS = {
    "argmax": scored("int64[] y", "y = ArgMax<axis=1, keepdims=0>(s)"),
    "argmin": scored("int32[] y", "n = Neg(s) i = ArgMin<axis=-1>(n) y = Cast<to=6>(i)"),
    "top-k": scored("float[] v, int64[] y", "v, y = TopK(s, k)", k=[3]),
    "last of top-k": scored("int64[] y", "v, y = TopK(s, k)", k=[1]),
    "label": scored("int64[] y", "i = ArgMax<axis=1>(s) y = Gather(labels, i)", labels=[50, 10, 40, 20, 30]),
    "boxes": scored("float[] y", "v, i = TopK(s, k) y = Gather(boxes, i)", k=[3], boxes=normal(5, 4)),
}


@pytest.mark.parametrize("kind", RANKINGS)
def test_indices_may_swap_between_near_equal_scores_only(kind):
    net = RANKINGS[kind]
    near = check(net, {"x": TIED}, shifted(net, [0, 3e-7, 0, 0, 0]))
    assert near.passed
    assert near.outputs[-1].excused
    assert check(net, {"x": CLEAR}, shifted(net, [0, 0.02, 0, 0, 0]), tolerance=0.05).verdict == "wrong"


@pytest.mark.parametrize("indices", [[3, 3, 4], [1, 3, 2], [1, 3, 99]])
def test_a_tie_excuses_no_repeated_lower_or_impossible_index(indices):
    net = RANKINGS["top-k"]
    assert not check(net, {"x": TIED}, altered(net, lambda results: results.update(y=np.array([indices])))).passed


def test_a_long_sort_in_half_precision_passes_and_a_shuffled_one_does_not():
    net, x = scored("int64[] y", "v, y = TopK(s, k)", k=[3000]), normal(3000)
    rounded = np.argsort(-(x * GAIN).astype(np.float16), kind="stable")
    assert check(net, {"x": x}, lambda feed: {"y": rounded}, "engine", precision="fp16").passed
    assert not check(net, {"x": x}, lambda feed: {"y": rounded}, "surgery").passed
    assert not check(net, {"x": x}, lambda feed: {"y": np.roll(rounded, 1)}, "engine", precision="fp16").passed


@pytest.mark.parametrize(("kind", "dtype", "precision"), [("float", "f", "fp16"), ("double", "d", None)])
def test_an_input_that_is_narrowed_may_come_to_tie(kind, dtype, precision):
    net = network(f"({kind}[3] x) => (int64[1] y) {{ y = ArgMax(x) }}")
    x = np.array([0.7, 0.7 + np.finfo(dtype).eps, 0.1], dtype)
    assert check(net, {"x": x}, lambda feed: {"y": np.array([0])}, "engine", precision=precision).passed
    assert not check(net, {"x": x}, lambda feed: {"y": np.array([2])}, "engine", precision=precision).passed


@pytest.mark.parametrize(("kind", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_near_ties_are_found_in_a_half_model(kind, dtype):
    net = network(f"({kind}[3] x) => (int64[1] y) {{ s = Mul(x, x) y = ArgMax(s) }}")
    x = np.array([0.75, 0.75 + float(ml_dtypes.finfo(dtype).eps) / 2, 0.1], dtype)
    assert check(net, {"x": x}, lambda feed: {"y": np.array([0])}).passed
    assert not check(net, {"x": x}, lambda feed: {"y": np.array([2])}).passed


def test_the_standards_rule_for_exact_ties_is_held_to_on_the_users_own_data():
    net = network("(float[3] x) => (int64[1] y) { y = ArgMax<select_last_index=1>(x) }")
    first, tie = network("(float[3] x) => (int64[1] y) { y = ArgMax(x) }"), {"x": np.array([2, 2, 1], "f")}
    assert not check(net, tie, first).passed
    assert Validator(part(net, {"x": normal(3)}, tie)).check("surgery", Reference(first).run, "").passed


def test_pytorch_may_break_a_tie_its_own_way():
    net = RANKINGS["top-k"]
    assert Validator(part(net, {"x": TIED}, expected=shifted(net, [0, 3e-7, 0, 0, 0]))).check_export().passed
    assert not Validator(part(net, {"x": TIED}, expected=shifted(net, [0, 0, 0.3, 0, 0]))).check_export().passed


STEPS = {
    "threshold": scored("bool[] y", "y = Greater(s, one)", one=np.float32(1)),
    "floor": scored("float[] y", "y = Floor(s)"),
    "cast": scored("uint8[] y", "y = Cast<to=2>(s)"),
    "quantise": scored(
        "float[] y", "q = QuantizeLinear(s, two, z) y = DequantizeLinear(q, two, z)", two=np.float32(2), z=np.int8(0)
    ),
    "nonzero": scored("int64[] y", "m = Greater(s, one) y = NonZero(m)", one=np.float32(1)),
    "filter": scored("float[] y", "m = Greater(s, one) y = Compress(x, m)", one=np.float32(1)),
}


@pytest.mark.parametrize("kind", STEPS)
def test_a_step_may_go_either_way_only_within_rounding_of_its_edge(kind):
    net = STEPS[kind]
    x = np.array([0.3, 0.9999995, 2.4, 1.0000005, 0.9999995, 1.6], "f") / GAIN
    near = check(net, {"x": x}, shifted(net, [0, 2e-6, 0, -2e-6, 2e-6, 0]))
    assert near.passed
    assert "near-ties" in near.outputs[0].note
    assert not check(net, {"x": x}, shifted(net, [0, 2e-6, 0, 0, 0, -0.7])).passed


@pytest.mark.parametrize("stage", ["diff", "engine"])
def test_a_cast_after_rounding_does_not_excuse_truncation(stage):
    net = scored("int64[] y", "r = Round(s) y = Cast<to=7>(r)")
    x = {"x": normal(2000) * 10}
    assert check(net, x, scored("int64[] y", "y = Cast<to=7>(s)"), stage, precision="fp16").verdict == "wrong"
    barely = {"x": x["x"] * np.float32(1.0002)}
    assert check(net, x, lambda feed: Reference(net).run(barely), stage, precision="fp16").passed


def test_a_step_on_an_untouched_input_has_no_rounding_to_blame():
    x = {"x": np.array([0.5, 1.5, 2.5, 0.3], "f")}
    net = network("(float[4] x) => (float[4] y) { y = Round(x) }")
    assert check(net, x, lambda feed: {"y": np.floor(feed["x"] + np.float32(0.5))}, "engine").verdict == "wrong"


def test_suppression_may_keep_either_of_two_boxes_with_near_equal_scores():
    boxes = np.array([[[0, 0, 2, 2], [0, 0.1, 2, 2.1], [5, 5, 6, 6]]], "f")
    nodes = "y = NonMaxSuppression(boxes, s, most, overlap)"
    net = scored("int64[] y", nodes, boxes=boxes, most=[3], overlap=np.array([0.5], "f"))
    assert check(net, {"x": np.array([[[0.7, 0.7000001, 0.2]]], "f")}, shifted(net, [3e-7, 0, 0])).passed
    assert not check(net, {"x": np.array([[[0.7, 0.72, 0.2]]], "f")}, shifted(net, [0.03, 0, 0])).passed


def test_a_quantised_operator_may_round_a_half_either_way_but_nothing_else():
    text = """(float[] x) => (float[] y) {
        q = QuantizeLinear(x, one, z)  p = com.microsoft.QLinearAveragePool<kernel_shape=[2]>(q, one, z, one, z)
        y = DequantizeLinear(p, one, z) }"""
    net, feed = network(text, one=np.float32(1), z=np.uint8(0)), {"x": np.float32([[[10, 11, 13, 16]]])}
    assert check(net, feed, lambda _: {"y": np.float32([[[11, 12, 15]]])}).passed
    assert not check(net, feed, lambda _: {"y": np.float32([[[11, 13, 15]]])}).passed


def switch(size):
    """One near-tie decides the sign of every element."""
    text = "(float[n] x, float[1] s) => (float[n] y) { g = Sigmoid(s) c = Greater(g, k) n = Neg(x) y = Where(c, x, n) }"
    return network(text, k=np.float32(0.5)), {"x": normal(size), "s": np.float32([1e-4])}


@pytest.mark.parametrize(("change", "right"), [(np.negative, True), (np.zeros_like, False), (np.abs, False)])
def test_what_hangs_on_one_near_tie_must_all_be_one_of_its_two_results(change, right):
    net, feed = switch(8)
    assert check(net, feed, lambda _: {"y": change(feed["x"])}, "engine", precision="fp16").passed == right


def test_a_near_tie_excuses_few_elements_only():
    net, feed = switch(256)
    assert not check(net, feed, lambda _: {"y": -feed["x"]}, "engine", precision="fp16").passed


def test_an_excuse_shows_with_its_count_and_raw_error():
    net, feed = switch(8)
    (row,) = check(net, feed, lambda _: {"y": -feed["x"]}, "engine", precision="fp16").outputs
    assert (row.error, row.excused, row.raw_error) == (0, 8, 2)


def test_flooring_is_not_rounding_even_where_every_value_is_near_a_threshold():
    net = network("(float[n] x) => (int64[n] y) { t = Mul(x, k) r = Round(t) y = Cast<to=7>(r) }", k=np.float32(400))
    x = np.tanh(normal(4000))
    assert not check(net, {"x": x}, lambda _: {"y": np.floor(x * 400).astype(int)}, "engine", precision="fp16").passed


def detector():
    """The best 20 of 30 boxes with their labels. Places 3, 4 and 5 tie, and so do 19 and the first one left out."""
    scores = np.linspace(1, 0.1, 30).astype("f")
    scores[4:6], scores[20] = scores[3] - np.float32([1e-7, 2e-7]), scores[19] - np.float32(1e-7)
    boxes, labels = normal(30, 4), np.arange(30) % 5
    nodes = "v, i = TopK(s, k) y = Gather(boxes, i) z = Gather(labels, i)"
    return scored("float[] y, int64[] z", nodes, k=[20], boxes=boxes, labels=labels), {"x": scores}, boxes, labels


@pytest.mark.parametrize(
    ("for_boxes", "for_labels", "right"),
    [
        ({3: 5, 4: 3, 5: 4}, None, True),
        ({3: 4, 4: 3, 19: 20}, None, True),
        ({3: 4, 4: 3}, {}, False),
        ({3: 4, 4: 3}, {4: 5, 5: 4}, False),
        ({3: 4}, None, False),
        ({5: 6, 6: 5}, None, False),
        ({19: 21}, None, False),
        ({18: 20}, None, False),
    ],
)
def test_rows_are_matched_one_to_one_across_outputs_and_only_where_scores_tie(for_boxes, for_labels, right):
    net, feed, boxes, labels = detector()
    moves = (for_boxes, for_boxes if for_labels is None else for_labels)
    first, second = ([each.get(place, place) for place in range(20)] for each in moves)
    assert check(net, feed, lambda _: {"y": boxes[first], "z": labels[second]}).passed == right


def test_each_list_of_a_batch_is_reordered_on_its_own():
    nodes = "v, i = TopK(s, k) y = Gather(boxes, i)"
    net = scored("float[] y", nodes, k=[20], boxes=normal(50, 4))
    x = np.random.default_rng(0).uniform(0.5, 0.6, (12, 50)).astype("f")
    rounded = x.astype(np.float16).astype("f")
    stage = check(net, {"x": x}, lambda _: Reference(net).run({"x": rounded}), "engine", precision="fp16")
    assert stage.passed and stage.outputs[0].excused


def test_a_wide_row_that_a_near_tie_changes_in_one_place_is_found():
    experts = np.ones((3, 200), "f")
    experts[2, 7] = 2
    nodes = "v, i = TopK(s, k) e = Gather(experts, i) y = ReduceSum<keepdims=0>(e, one)"
    net, x = scored("float[] y", nodes, k=[2], experts=experts, one=[1]), np.float32([[3, 2, 1], [3, 2, 1.9999998]])
    assert check(net, {"x": x}, shifted(net, [0, 0, 1e-6])).passed
