import itertools
import re
import subprocess
import sys

import numpy as np
import pytest

from onnxtrt import ConversionError, validate
from onnxtrt.reference.runner import Reference
from onnxtrt.report.data import Divergence, NodeNote, TensorError
from onnxtrt.validate import Validator
from tests.graphs import network, normal
from tests.validating.support import check, layers, part

NET, FEED = layers(2), {"x": normal(4, 8)}
PLUGIN = network("(float[4,8] x) => (float[4,8] y) { y = my.ops.Thing(x) }")


def off_by(fraction, net=NET):
    return lambda feed: {name: y * y.dtype.type(1 + fraction) for name, y in Reference(net).run(feed).items()}


@pytest.mark.parametrize(
    ("stage", "precision", "tolerance", "limit"),
    [
        ("surgery", None, None, 1e-3),
        ("engine", None, None, 1e-2),
        ("engine", "fp32", None, 1e-2),
        ("precision", "fp16", None, 3e-2),
        ("engine", "bf16", None, 1e-1),
        ("engine", "fp16", 1e-6, 1e-6),
        ("engine", None, {"y": 0.2}, 0.2),
        ("surgery", None, 0.2, 0.2),
        ("surgery", None, 1e-9, 1e-5),
    ],
)
def test_each_check_has_its_tolerance(stage, precision, tolerance, limit):
    inside = check(NET, FEED, off_by(limit * 0.6), stage, tolerance, precision=precision)
    assert inside.passed
    assert inside.outputs[0].tolerance == limit
    assert not check(NET, FEED, off_by(limit * 1.5), stage, tolerance, precision=precision).passed


def test_a_half_model_gets_the_half_tolerance_on_the_cpu_but_half_storage_does_not():
    weight = normal(8, 8).astype(np.float16)
    half = network("(float16[4,8] x) => (float16[4,8] y) { y = MatMul(x, w) }", w=weight)
    stored = network("(float[4,8] x) => (float[4,8] y) { f = Cast<to=1>(w) y = MatMul(x, f) }", w=weight)
    assert check(half, {"x": FEED["x"].astype(np.float16)}, off_by(0.01, half)).passed
    assert not check(stored, FEED, off_by(0.01, stored)).passed


def test_doubles_narrowed_to_float_pass_unless_the_model_needs_the_digits():
    net = network("(double[8] x, double[8] z) => (double[8] y) { y = Sub(x, z) }")

    def narrowed(feed):
        return {"y": (feed["x"].astype("f") - feed["z"].astype("f")).astype("d")}

    x, z = normal(8, dtype="d"), normal(8, seed=1, dtype="d")
    assert check(net, {"x": x, "z": z}, narrowed).passed
    assert check(net, {"x": x + 1e6, "z": z + 1e6}, narrowed).verdict == "sensitive"


def test_the_worst_trial_is_the_one_reported():
    feeds = [{"x": normal(4, 8, seed=seed)} for seed in range(3)]
    validator = Validator(part(NET, *feeds))
    stage = validator.check("surgery", lambda feed: off_by(0.5 * (feed is feeds[1]))(feed), "")
    assert stage.trials == ["input 0", "input 1", "input 2"]
    assert (stage.outputs[0].trial, stage.verdict) == ("input 1", "wrong")
    assert validator.worst_feed(stage) is feeds[1]


def test_a_candidate_that_cannot_run_fails_with_its_reason():
    def refuse(feed):
        raise ConversionError("the shape is out of range")

    stage = check(NET, FEED, refuse, "engine")
    assert (stage.checked, stage.passed, validate.score(stage)) == (True, False, np.inf)
    assert "On input 0: the shape is out of range" in validate.failure_message(stage)


def test_results_that_change_between_runs_are_called_unstable():
    errors = itertools.cycle([0, 0, 0.1])
    stage = check(NET, FEED, lambda feed: off_by(next(errors))(feed), "engine", repeats=3)
    assert (stage.passed, stage.verdict) == (False, "unstable")
    assert "from run to run" in validate.failure_message(stage)


def test_harmless_changes_between_runs_pass_with_a_note():
    errors = itertools.cycle([0, 1e-5])
    stage = check(NET, FEED, lambda feed: off_by(next(errors))(feed), "engine", repeats=2)
    assert stage.passed
    assert "Repeated runs" in stage.note


def test_a_sensitive_model_fails_and_is_told_a_tolerance_that_passes():
    net = network("(float[4,8] x) => (float[4,8] y) { m = MatMul(x, w) y = Sin(m) }", w=normal(8, 8) * 30)

    def rounded(feed):
        return Reference(net).run({"x": feed["x"].astype(np.float16).astype("f")})

    stage = check(net, FEED, rounded, "engine")
    assert (stage.passed, stage.verdict) == (False, "sensitive")
    advised = float(re.search(r"tolerance=([\d.e-]+) would pass", validate.failure_message(stage))[1])
    assert advised < 3 * stage.outputs[0].error
    assert check(net, FEED, rounded, "engine", advised).passed
    assert check(net, FEED, rounded, "surgery").verdict == "wrong"


def test_the_message_names_check_output_trial_figures_and_source_line():
    node = NodeNote("mm", "MatMul", "blocks.1", "net.py:7: x = self.fc(x)")
    text = validate.failure_message(check(NET, FEED, off_by(0.5)), Divergence("surgery", TensorError(3, "m1", 1, node)))
    for words in ("surgery", "'y'", "input 0", "0.5 of its scale", "0.001", "'m1'", "blocks.1", "net.py:7", "rewrite"):
        assert words in text
    assert "\n" not in text


def test_a_file_has_no_export_check():
    assert Validator(part(NET, FEED)).check_export() is None


def test_a_part_without_pytorchs_results_has_an_unchecked_export_check():
    stage = Validator(part(NET, FEED, name="head")).check_export()
    assert (stage.checked, stage.passed, stage.part) == (False, False, "head")


def test_an_export_that_bakes_in_a_size_fails():
    net = network("(float[n] x) => (float[n] y) { y = Reshape(x, two) }", two=[2])
    stage = Validator(part(net, {"x": normal(2)}, {"x": normal(3)}, expected=lambda f: {"y": f["x"]})).check_export()
    assert (stage.checked, stage.passed) == (True, False)
    assert "On input 1: Reshape" in stage.note


def test_an_original_that_cannot_run_leaves_its_stages_unchecked():
    stage = check(PLUGIN, FEED, lambda feed: {"y": feed["x"]}, "engine")
    assert (stage.checked, stage.passed) == (False, False)
    assert "Thing" in stage.note


def test_an_engine_with_a_plugin_is_held_to_pytorch():
    validator = Validator(part(PLUGIN, FEED, expected=lambda feed: {"y": -feed["x"]}))
    assert not validator.check_export().checked
    assert validator.check("engine", lambda feed: {"y": -feed["x"]}, "").passed
    wrong = validator.check("engine", lambda feed: {"y": feed["x"]}, "")
    assert (wrong.checked, wrong.passed, wrong.reference) == (True, False, "PyTorch")


def test_an_output_that_is_always_nan_is_named_as_not_checked():
    net = network("(float[2] x) => (float[2] y, float[2] z) { y = Log(x) z = Neg(x) }")
    assert "'y' is not checked" in check(net, {"x": -np.ones(2, "f")}, net).note


def test_validation_is_quiet_and_does_not_import_torch():
    script = (
        "import sys, onnxtrt.tools.diff, onnxtrt.samples; from tests.validating.support import *;"
        "assert not check(layers(2), {'x': normal(4, 8)}, layers(3)).passed; assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
