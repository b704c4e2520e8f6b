"""The two comparisons of a quantised model: with its original, and of two runs of its own graph."""

import numpy as np
import pytest

from onnxtrt import precision
from onnxtrt.core.program import Trial
from onnxtrt.reference import open_reference
from onnxtrt.report.data import StageInfo
from onnxtrt.validating import statistics
from onnxtrt.validating.judge import Case
from tests.graphs import network, normal
from tests.quantisation.support import calls
from tests.quantisation.test_calibration import FP8, INT8, quantised
from tests.validating.support import check


def together(got, want, tolerance=None):
    results = {Case(str(i), {}, {"y": w}): {"y": g} for i, (g, w) in enumerate(zip(got, want, strict=True))}
    return statistics.compare(StageInfo("quantisation", "", ""), results, tolerance).outputs[0]


WANT, NOISE = normal(4, 50, 10), normal(4, 50, 10, seed=1)


def test_the_figures_are_those_of_all_calls_together():
    row = together(got := WANT + 0.05 * NOISE, WANT)
    assert row.passed and row.error == pytest.approx(0.05, rel=0.05) and row.cosine == pytest.approx(0.99875, abs=2e-4)
    assert row.top1 == (got.argmax(-1) == WANT.argmax(-1)).mean() < 1
    assert not together(got, WANT, 0.04).passed and not together(got, WANT, {"y": 0.04}).passed


def test_what_a_cosine_does_not_see_fails():
    assert not together(1.3 * WANT, WANT).passed
    assert not together(8 + NOISE, 8 + WANT).passed
    boxes = np.concatenate([600 * np.abs(normal(4, 50, 4)), np.abs(normal(4, 50, 2)) / 3], -1)
    assert together(boxes * np.float32(1.01), boxes).passed
    assert not together(boxes * np.float32([1, 1, 1, 1, 0, 0]), boxes).passed


def test_a_clear_winner_must_stay_the_winner():
    want = normal(2, 20, 1000)
    want[..., :2] = 6, 5
    got = want.copy()
    got[0, :3, :2] = 5, 6
    row = together(got, want)
    assert row.relative_l2 < 0.02 and not row.passed and "clear lead" in row.note


def test_nans_shapes_and_integers():
    assert not together(np.where(NOISE > 3, np.nan, WANT), WANT).passed
    assert not together(WANT[:, 1:], WANT).passed
    masked = np.where(NOISE > 1, -np.inf, WANT)
    assert together(masked + 0.01 * NOISE, masked).passed
    labels = np.arange(200).reshape(4, 50)
    assert together(np.maximum(labels, 5), labels).passed and not together(np.maximum(labels, 20), labels).passed


def test_no_call_is_both_calibrated_on_and_held_out():
    feeds = calls(2, count=9)
    trials = [Trial(str(i), feed, given=True) for i, feed in enumerate([*feeds, *feeds])] + [
        Trial("made up", calls(3)[0])
    ]
    calibration, held_out = ([int(trial.label) for trial in some] for some in statistics.split(trials))
    assert (calibration, held_out) == ([1, 2, 3, 5, 6, 7, 9], [4, 8])
    assert statistics.split(trials[:2]) == ([trials[1]], [trials[0]])


FEEDS = calls(32, 64, count=3)


def deep(form, **replaced):
    weights = {f"w{i}": normal(64, 64, seed=i) / 5.6 for i in range(14)} | replaced
    lines = " ".join(f"m{i} = MatMul({f'h{i}' if i else 'x'}, w{i}) h{i + 1} = Relu(m{i})" for i in range(14))
    return quantised(
        network(f"(float[32,64] x) => (float[32,64] y) {{ {lines} y = Neg(m13) }}", **weights), FEEDS, form
    )


def rounded(net):
    """As an engine computes it."""
    return open_reference(precision.simulate(precision.lower(net, precision.Assignment("fp16")))).run


@pytest.mark.parametrize("form", [INT8, FP8], ids=lambda form: form.name)
def test_levels_that_fp16_tips_are_excused_and_shown(form):
    net = deep(form)
    stage = check(net, FEEDS[0], rounded(net), "engine", precision="fp16")
    (row,) = stage.outputs
    assert stage.passed and row.excused and row.raw_error > 0.03 and "next level" in row.note
    assert not check(net, FEEDS[0], rounded(net), "engine", precision="fp16", tolerance=0.03).passed


@pytest.mark.parametrize(
    "fault",
    [lambda w: w * 1.12, lambda w: w[:, [1, 0, *range(2, 64)]], lambda w: w * (np.arange(64) > 1)[:, None]],
    ids=["a scale that is 12% off", "two channels swapped", "two channels lost"],
)
def test_a_small_fault_in_one_layer_is_not_excused(fault):
    wrong = deep(INT8, w4=fault(normal(64, 64, seed=4) / 5.6).astype(np.float32))
    assert not check(deep(INT8), FEEDS[0], rounded(wrong), "engine", precision="fp16").passed


def test_a_model_that_noise_alone_throws_off_is_not_excused():
    lines = " ".join(f"m{i} = MatMul({f'h{i}' if i else 'x'}, w{i}) h{i + 1} = Tanh(m{i})" for i in range(12))
    weights = {f"w{i}": normal(64, 64, seed=i) / 2 for i in range(12)}
    net = quantised(network(f"(float[32,64] x) => (float[32,64] y) {{ {lines} y = Neg(h12) }}", **weights), FEEDS)
    stage = check(net, FEEDS[0], rounded(net), "engine", precision="fp16")
    assert not stage.passed and stage.verdict == "sensitive"


def test_only_a_wide_tolerance_holds_for_the_engines():
    assert statistics.tolerance_for_engines({"y": 2, "z": 0.1}) == {"y": 2}
    assert [statistics.tolerance_for_engines(each) for each in (None, 0.1, 0.5)] == [None, None, 0.5]
