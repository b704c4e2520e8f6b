import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxtrt import InputError, validate
from onnxtrt.reference.runner import Reference
from onnxtrt.validating.judge import Case
from onnxtrt.validating.limits import Limits
from tests.graphs import network, normal
from tests.validating.support import altered, check, part

COPY = network("(float[] x) => (float[] y) { y = Identity(x) }")


def compared(got, want, stage="surgery", tolerance=None):
    limits = Limits.for_stage(stage, None, tolerance, {})
    return validate.compare_results(stage, {Case("sample", {}, {"y": want}): {} if got is None else {"y": got}}, limits)


def detections(rows):
    rng = np.random.default_rng(0)
    return np.concatenate([rng.uniform(100, 640, (1, rows, 4)), rng.uniform(0.3, 1, (1, rows, 2))], -1).astype("f")


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_the_error_is_a_fraction_of_the_outputs_scale(size):
    want = (normal(3, 50) * size).astype("f")
    top = np.abs(want).max()
    assert compared(want + 0.9e-3 * top * (np.arange(50) % 10 == 0), want).passed
    stage = compared(want + 1.1e-3 * top, want)
    assert not stage.passed
    assert validate.score(stage) == pytest.approx(1.1, rel=1e-2)
    assert stage.outputs[0].max_abs == pytest.approx(1.1e-3 * top, rel=1e-2)
    assert stage.outputs[0].histogram == [0, 0, 0, 0, 0, 150, 0, 0, 0]
    assert stage.outputs[0].cosine == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("got", "note"),
    [
        (None, "missing"),
        (np.ones((1, 3), "f"), "float32[1, 3], and should be float32[3]"),
        (np.ones(3, "d"), "float64[3], and should be float32[3]"),
        (np.array([1, np.nan, 1], "f"), "NaN"),
        (np.array([1, np.inf, 1], "f"), "infinite"),
    ],
)
def test_a_missing_output_a_changed_layout_or_a_new_nan_fails_at_any_tolerance(got, note):
    stage = compared(got, np.ones(3, "f"), "engine", 1e9)
    assert not stage.passed
    assert validate.score(stage) == math.inf
    assert note in validate.failure_message(stage)


def test_equal_nans_and_infinities_agree_and_do_not_hide_the_rest():
    want = np.array([np.nan, np.inf, -np.inf, 1], "f")
    assert compared(want.copy(), want).passed
    assert not compared(want + np.float32(0.01), want).passed
    assert not compared(want[[0, 2, 1, 3]], want).passed


@pytest.mark.parametrize("low", [-1e4, -1e9, np.finfo("f").min])
def test_a_mask_constant_does_not_hide_wrong_logits(low):
    want = np.where(np.tri(6, dtype=bool), normal(6, 6), np.float32(low))
    assert not compared(want + np.float32(0.1), want).passed
    assert compared(want * np.float32(1 - 1e-4), want).passed


@pytest.mark.parametrize("want", [np.array([2**60, 5]), np.array([True, False]), np.array([200, 5], np.uint8)])
def test_integers_and_booleans_must_be_equal_whatever_the_general_tolerance(want):
    got = want.copy()
    got[0] = int(want[0]) - 1
    stage = compared(got, want, tolerance=0.9)
    assert not stage.passed
    assert validate.score(stage) > 1
    assert "1 of 2 values differ" in validate.failure_message(stage)


def test_an_integer_output_takes_a_tolerance_that_names_it():
    want = np.array([200, 5], np.uint8)
    assert compared(want - 1, want, tolerance={"y": 0.01}).passed


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalars_and_empty_outputs_are_compared(shape):
    want = np.ones(shape, "f")
    assert compared(want.copy(), want).passed
    assert compared(np.asarray(want * 2), want).passed == (want.size == 0)


@pytest.mark.parametrize(("dtype", "limit"), [(np.float16, 3e-2), (ml_dtypes.bfloat16, 1e-1)])
def test_half_results_get_the_half_tolerance(dtype, limit):
    want = normal(40)
    assert compared((want * (1 + limit / 2)).astype(dtype), want.astype(dtype)).passed
    assert not compared((want * (1 + limit * 2)).astype(dtype), want.astype(dtype)).passed


@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize("stage", ["surgery", "engine"])
def test_wrong_scores_beside_right_boxes_fail(rows, stage):
    def spoil(results):
        results["y"][..., 4] *= 0.8

    net = network("(float[1,n,6] x) => (float[1,n,6] y) { y = Mul(x, k) }", k=np.float32(1.1))
    found = check(net, {"x": detections(rows)}, altered(net, spoil), stage)
    assert (found.passed, found.verdict) == (False, "wrong")
    assert "in channels of scale" in validate.failure_message(found)


def test_scores_are_told_from_boxes_with_no_network_to_probe():
    want = detections(50).transpose(0, 2, 1)
    boxes_off, scores_off = want.copy(), want.copy()
    boxes_off[:, :4] += 0.3
    scores_off[:, 4:] += 0.3
    assert compared(boxes_off, want).passed
    assert not compared(scores_off, want).passed


def test_fields_whose_scales_fall_off_gradually_each_have_their_own():
    def spoil(results):
        results["y"][:, 4] *= 1.2

    feed = {"x": normal(40, 5) * np.array([2000, 300, 50, 7, 1], "f")}
    assert not check(COPY, feed, altered(COPY, spoil)).passed


def tf32(array):
    return (array.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


@given(st.integers(0, 10_000), st.sampled_from(["Identity", "Relu", "Softmax", "Sigmoid"]), st.integers(1, 3))
def test_tf32_rounding_passes_on_tiny_outputs(seed, last, rows):
    text = f"(float[n,16] x, float[16,5] w) => (float[n,5] y) {{ m = MatMul(x, w) y = {last}(m) }}"
    net, feed = network(text), {"x": normal(rows, 16, seed=seed), "w": normal(16, 5, seed=seed) / 2}
    run = Reference(net).run
    assert check(net, feed, lambda feed: run({name: tf32(value) for name, value in feed.items()}), "engine").passed


def test_a_channel_that_cancels_to_nearly_nothing_carries_the_rounding_of_its_terms():
    weight = normal(16, 3)
    x = normal(20, 16)
    x -= np.outer(x @ weight[:, 2], weight[:, 2]) / (weight[:, 2] ** 2).sum()
    net = network("(float[20,16] x) => (float[20,3] y) { y = MatMul(x, w) }", w=weight)
    stage = check(net, {"x": x}, lambda feed: {"y": tf32(x) @ tf32(weight)}, "engine")
    assert stage.passed
    assert "cancellation" in stage.outputs[0].note
    assert not check(net, {"x": x}, lambda feed: {"y": x @ weight + np.array([0, 0, 0.05], "f")}, "engine").passed


@pytest.mark.parametrize("shift, passes", [(2e-6, True), (3e-5, False)])
def test_one_logit_near_zero_among_many_gets_enough_noisy_runs(shift, passes):
    for seed in range(40):
        x, weight = normal(1, 16, seed=seed), normal(16, 128, seed=seed + 1)
        weight[:, 0] -= x[0] * (x[0] @ weight[:, 0] - 2e-4) / (x**2).sum()
        net = network("(float[1,16] x) => (float[1,128] y) { y = MatMul(x, w) }", w=weight)
        got = x @ weight
        got[0, 0] += shift * np.linalg.norm(x * weight[:, 0])
        if np.partition(np.abs(x @ weight)[0], 1)[1] > 0.01:
            assert check(net, {"x": x}, lambda feed, got=got: {"y": got}).passed == passes


@given(st.integers(0, 10_000), st.sampled_from([6, 300]))
def test_a_feature_that_a_relu_holds_at_the_edge_of_zero_passes(seed, width):
    x, weight = normal(1, 32, seed=seed), normal(32, width, seed=seed)
    weight[:, 0] -= x[0] * (x[0] @ weight[:, 0] - 1e-3) / (x**2).sum()
    weight[:, 1] = x[0] / 4
    net = network("(float[1,32] x) => (float[1,n] y) { m = MatMul(x, w) y = Relu(m) }", w=weight)
    assert check(net, {"x": x}, lambda feed: {"y": np.maximum(tf32(x) @ tf32(weight), 0)}, "engine").passed


def test_a_lone_value_near_zero_by_chance_passes_on_made_up_data_but_not_on_the_users():
    weight, usual = normal(16, 1), normal(1, 16)
    unlucky = usual - (usual @ weight - 1e-3) * weight.T / (weight**2).sum()
    net = network("(float[1,16] x) => (float[1,1] y) { y = MatMul(x, w) }", w=weight)

    def engine(feed):
        return {"y": tf32(feed["x"]) @ tf32(weight)}

    def verdict(sample, made_up):
        return validate.Validator(part(net, {"x": sample}, {"x": made_up})).check("engine", engine, "").verdict

    assert (verdict(usual, unlucky), verdict(unlucky, usual)) == ("", "sensitive")


def test_an_output_that_is_nothing_but_rounding_is_judged_by_the_inputs_size():
    text = "(float[4,50] x) => (float[4,1] y) { m = ReduceMean(x, last) c = Sub(x, m) y = ReduceSum(c, last) }"
    net, x = network(text, last=[1]), normal(4, 50)
    assert check(net, {"x": x}, lambda feed: {"y": (x - x.mean(1, keepdims=True))[:, ::-1].sum(1)[:, None]}).passed
    assert not check(net, {"x": x}, lambda feed: {"y": np.full((4, 1), 1e-3, "f")}).passed


def test_a_noisy_small_value_does_not_make_a_wrong_large_one_look_like_sensitivity():
    weight, x = np.array([[1, 1, 2], [1, -0.999, 1]], "f"), np.full((1, 2), 0.7, "f")
    net = network("(float[1,2] x) => (float[1,3] y) { y = MatMul(x, w) }", w=weight)
    assert (
        check(net, {"x": x}, lambda feed: {"y": x @ weight * np.array([1.2, 1, 1], "f")}, "engine").verdict == "wrong"
    )


def test_zeros_are_not_matched_by_small_values():
    zeros = np.zeros(4, "f")
    assert not check(COPY, {"x": zeros}, lambda feed: {"y": zeros + np.float32(1e-5)}).passed


def test_a_tolerance_for_an_unknown_output_is_refused():
    with pytest.raises(InputError, match=r"'z', which is not an output.*'y'"):
        validate.Validator(part(COPY, {"x": normal(2)}), {"z": 0.1})


def test_with_no_evidence_small_values_have_no_excuse():
    want = detections(10)[0]
    got = want.copy()
    got[:, 4:] = 0
    assert not compared(got, want, "host").passed


def test_a_fault_in_values_that_vary_little_about_a_large_mean_fails_on_relative_l2():
    net, x = network("(float[] x) => (float[] y) { y = Add(x, k) }", k=np.float32(200)), normal(40, 20)
    stage = check(net, {"x": x}, lambda feed: {"y": np.full_like(x, 200)}, "engine", precision="fp16")
    assert stage.verdict == "wrong" and stage.outputs[0].relative_l2 == pytest.approx(0.32, abs=0.02)
    assert "relative L2" in validate.failure_message(stage)
    rounded = (x + 200).astype(np.float16).astype("f")
    assert check(net, {"x": x}, lambda feed: {"y": rounded}, "engine", precision="fp16").passed


@pytest.mark.parametrize(
    ("nodes", "limits"),
    [
        ("unused = Cast<to=16>(x) a = Neg(x)", [1e-3, 1e-3]),
        ("h = Cast<to=16>(x) n = Shape(h) a = Reshape(x, n)", [1e-3, 1e-3]),
        ("h = Cast<to=16>(x) c = Greater(h, h) a = Where(c, x, x)", [1e-3, 1e-3]),
        ("h = Cast<to=16>(x) a = Cast<to=1>(h)", [3e-2, 1e-3]),
        ("h = Cast<to=16>(x) m = Mul(h, h) a = Cast<to=1>(m)", [1e-1, 1e-3]),
    ],
)
def test_a_half_type_loosens_only_the_outputs_that_are_computed_in_it(nodes, limits):
    net = network(f"(float[8] x) => (float[8] a, float[8] b) {{ {nodes} b = Relu(x) }}")
    assert [row.tolerance for row in check(net, {"x": normal(8)}, net).outputs] == limits
    assert [row.tolerance for row in check(net, {"x": normal(8)}, net, tolerance=1e-4).outputs] == [1e-4, 1e-4]
