"""A fault is planted in one stage, and `convert` must refuse the model and name that stage."""

import numpy as np
import pytest
import torch
from onnxscript import opset20

import onnxtrt
from onnxtrt import surgery
from onnxtrt.symbolic import registry
from tests.graphs import normal, proto


@pytest.fixture(autouse=True)
def no_lasting_registrations(monkeypatch):
    monkeypatch.setattr(surgery, "_user_passes", [])
    monkeypatch.setattr(registry.registered, "functions", {})


class Head(torch.nn.Module):
    """Boxes in pixels beside scores."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(8, 6)

    def forward(self, x):
        raw = self.linear(x)
        boxes = 320 + 300 * raw[..., :4].tanh()
        scores = raw[..., 4:].sigmoid()
        return torch.cat([boxes, scores], -1)


def refusal(*args, **options):
    with pytest.raises(onnxtrt.AccuracyError) as caught:
        onnxtrt.convert(*args, **options)
    report = caught.value.report
    assert not report.passed
    return str(caught.value), {stage.name: stage.passed for stage in report.stages if stage.checked}, report


def sample():
    return torch.from_numpy(normal(1, 20, 8))


def test_the_model_converts_when_nothing_is_planted():
    assert onnxtrt.convert(Head().eval(), sample()).report.passed


def test_a_wrong_symbolic_function_fails_the_export_link():
    onnxtrt.register_symbolic("aten::tanh", lambda x: opset20.Sin(x))
    message, checks, _ = refusal(Head().eval(), sample())
    assert checks == {"export": False}
    assert message.startswith("export check failed")
    assert "register_symbolic" in message


def test_a_wrong_rewrite_fails_the_surgery_link_at_its_source_line():
    onnxtrt.register_pass("Tanh")(lambda node, op: op.Sin(node.inputs[0]))
    message, checks, report = refusal(Head().eval(), sample())
    assert checks == {"export": True, "surgery": False}
    assert "boxes = 320 + 300 * raw[..., :4].tanh()" in message
    assert report.divergences[0].first.node.op == "Sin"


def test_wrong_scores_are_caught_beside_right_boxes():
    onnxtrt.register_pass("Sigmoid")(lambda node, op: op.HardSigmoid(node.inputs[0]))
    message, checks, report = refusal(Head().eval(), sample())
    assert checks == {"export": True, "surgery": False}
    assert report.stages[-1].outputs[0].max_abs < 1e-3 * 320
    assert "scores = raw[..., 4:].sigmoid()" in message


def test_a_rewrite_that_is_right_only_at_the_samples_size_is_caught():
    onnxtrt.register_pass("ReduceMean")(lambda node, op: op.Div(op.ReduceSum(node.inputs[0]), np.float32(4)))
    model = proto("(float[n] x) => (float[1] y) { y = ReduceMean(x) }")
    message, checks, _ = refusal(model, normal(4), shapes={"x": ((1,), (4,), (9,))})
    assert checks == {"surgery": False}
    assert "shapes" in message


def test_a_file_with_random_operators_is_checked_rather_than_skipped():
    model = proto("(float[2,8] x) => (float[2,8] y) { r = RandomNormalLike(x) t = Tanh(x) y = Add(t, r) }")
    assert onnxtrt.convert(model, normal(2, 8)).report.stages[0].checked
    onnxtrt.register_pass("Tanh")(lambda node, op: op.Sin(node.inputs[0]))
    assert refusal(model, normal(2, 8))[2].divergences[0].first.node.op == "Sin"
