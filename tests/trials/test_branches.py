import numpy as np
import pytest
import torch

import onnxtrt
from onnxtrt.onnx_source import open_onnx
from onnxtrt.tools.diff import diff
from tests.capture.support import module
from tests.graphs import normal, proto

SAMPLE = {"x": normal(2, 4), "mode": np.array(1), "level": np.array(1), "flags": np.array([True, True])}
INPUTS = "(float[n,4] x, int64 mode, int64 level, bool[2] flags) => (float[n,4] y)"
CONSTANTS = {"rate": np.int64(44100), "seven": np.int64(7), "far": np.float32(250), "zero": np.int64(0)}


def choice(condition, rare, result="y"):
    """`rare` makes `{result}_then` and runs if the condition holds."""
    return f"""{result} = If({condition}) <then_branch = a () => (float[n,4] {result}_then) {{ {rare} }},
        else_branch = b () => (float[n,4] {result}_else) {{ {result}_else = Tanh(x) }}>"""


def model(nodes):
    return proto(f"{INPUTS} {{ {nodes} }}", **CONSTANTS)


def forms(operator):
    plain, inner = choice("c", f"y_then = {operator}(x)"), choice("c", f"z_then = {operator}(x)", "z")
    return {
        "a constant": f"c = Equal(mode, rate)  {plain}",
        "two constants": f"p = Equal(mode, rate)  q = Greater(level, seven)  c = And(p, q)  {plain}",
        "a threshold": f"m = ReduceMin<keepdims=0>(x)  c = Greater(m, far)  {plain}",
        "flags": f"f = Cast<to=7>(flags)  s = ReduceSum<keepdims=0>(f)  c = Equal(s, zero)  {plain}",
        "a size": f"s = Shape<end=1>(x)  c = Equal(s, seven)  {plain}",
        "a nested If": "p = Equal(mode, rate)  " + choice("p", f"c = Equal(level, seven)  {inner}  y_then = Neg(z)"),
        "a loop": f"""y = Loop(seven, , x) <body = b (int64 i, bool go, float[n,4] h) => (bool on, float[n,4] sum) {{
            on = Identity(go)  c = Equal(mode, rate)  {inner}  sum = Add(h, z) }}>""",
    }


@pytest.mark.parametrize("form", forms(""))
def test_diff_finds_a_fault_in_a_rare_branch(form, tmp_path):
    for name in "Sigmoid", "Cos":
        (tmp_path / f"{name}.onnx").write_bytes(model(forms(name)[form]).SerializeToString())
    options = {"inputs": [SAMPLE], "shapes": {"x": ((1, 4), (2, 4), (40, 4))}}
    same, other = (diff(tmp_path / "Sigmoid.onnx", tmp_path / f"{n}.onnx", **options) for n in ("Sigmoid", "Cos"))
    assert same.passed and not same.notes
    assert not other.passed


def test_diff_takes_a_branch_that_only_the_candidate_has(tmp_path):
    (tmp_path / "a.onnx").write_bytes(model("y = Tanh(x)").SerializeToString())
    (tmp_path / "b.onnx").write_bytes(model(forms("Cos")["a constant"]).SerializeToString())
    assert not diff(tmp_path / "a.onnx", tmp_path / "b.onnx", inputs=[SAMPLE]).passed


def test_a_branch_that_no_trial_takes_is_named_until_the_user_brings_data_for_it():
    hidden = model("square = Mul(mode, mode)  c = Equal(square, rate)  " + choice("c", "y_then = Cos(x)"))
    (note,) = onnxtrt.convert(hidden, SAMPLE).report.notes
    assert "no trial takes it: the then branch of If" in note
    assert not open_onnx(hidden, SAMPLE, inputs=[SAMPLE | {"mode": np.array(210)}]).notes


def test_a_branch_that_the_shapes_rule_out_brings_no_trial_and_no_note():
    part = open_onnx(model(forms("Cos")["a size"]), SAMPLE, {"x": ((1, 4), (2, 4), (3, 4))})
    assert not part.notes and not any("branch" in trial.label for trial in part.trials)


def test_both_sides_of_torch_cond_are_compared_with_pytorch():
    net = module(lambda self, x: torch.cond(x.sum() > 500, torch.cos, torch.tanh, (x,)))
    export = onnxtrt.convert(net, torch.from_numpy(normal(2, 4))).report.stages[0]
    assert export.name == "export" and export.trials[-1].startswith("then branch of")
