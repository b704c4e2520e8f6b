"""A wrong translation is traced to its operator, which can then run in PyTorch."""

import pytest
import torch
from onnxscript import opset20

import onnxtrt
from onnxtrt.symbolic import registry
from tests.exporting.support import noise


@torch.library.custom_op("mistranslation_tests::tanh", mutates_args=())
def wrapped_tanh(x: torch.Tensor) -> torch.Tensor:
    return x.tanh()


wrapped_tanh.register_fake(torch.empty_like)


class Deep(torch.nn.Module):
    def __init__(self, activation=torch.tanh):
        super().__init__()
        torch.manual_seed(0)
        self.activation, self.linear = activation, torch.nn.Linear(8, 8)

    def forward(self, x):
        for _ in range(40):
            x = x.roll(1, 1) + 0.01
        hidden = self.activation(self.linear(x))
        values, indices = hidden.view(x.shape[0], -1).max(1, keepdim=True)
        return self.activation(hidden + values) + x, x.cos() + torch.empty_like(x).fill_(1), indices


@pytest.fixture(autouse=True)
def wrong_tanh(monkeypatch):
    monkeypatch.setattr(registry.registered, "functions", {})
    monkeypatch.setitem(registry.symbolic.functions, "aten::tanh", lambda x: opset20.Sin(x))


def refusal(model, **options):
    with pytest.raises(onnxtrt.AccuracyError) as caught:
        onnxtrt.convert(model.eval(), noise(3, 8), fallback=False, **options)
    return str(caught.value)


def test_the_first_wrong_operator_is_named_with_its_line():
    message = refusal(Deep(), shapes={"x": ((1, 8), (3, 8), (5, 8))})
    assert "aten::tanh (test_mistranslations.py" in message
    assert "hidden = self.activation(self.linear(x))" in message
    assert "where PyTorch gives" in message
    assert "symbolic" not in message


def test_the_way_out_that_the_message_gives_works():
    assert onnxtrt.convert(Deep(wrapped_tanh).eval(), noise(3, 8)).report.passed


def test_users_are_told_to_correct_only_their_own_function():
    onnxtrt.register_symbolic("aten::cos", lambda x: x)
    message = refusal(Deep(torch.relu))
    assert "aten::cos" in message
    assert "the function that you gave onnxtrt.register_symbolic" in message


def test_a_translation_that_cannot_run_is_named(monkeypatch):
    def out_of_bounds(x):
        return x + opset20.Gather(x, opset20.ArgMax(x, axis=0, keepdims=0) * 0 + 99, axis=1)

    monkeypatch.setitem(registry.symbolic.functions, "aten::tanh", out_of_bounds)
    message = refusal(Deep())
    assert "aten::tanh" in message
    assert "fails to run" in message


def test_only_the_wrong_operators_are_left_to_pytorch():
    report = onnxtrt.convert(Deep().eval(), noise(3, 8)).report
    assert [node.op for segment in report.segments if segment.backend == "torch" for node in segment.nodes] == [
        "aten::tanh",
        "aten::tanh#2",
    ]
    assert sum("aten::tanh" in note and "runs in PyTorch" in note for note in report.notes) == 2


def test_a_registered_function_is_never_passed_over():
    onnxtrt.register_symbolic("aten::tanh", lambda x: x)
    with pytest.raises(onnxtrt.AccuracyError, match="register_symbolic"):
        onnxtrt.convert(Deep().eval(), noise(3, 8))
