"""The last check calls the converted model as its user does."""

import numpy as np
import pytest
import torch
from torch import nn

import onnxtrt
from onnxtrt.runtime.part import PartRunner
from tests.graphs import proto


class Summing(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, x):
        self.total += super().forward(x)
        return self.total * 2


def test_a_model_with_state_is_called_several_times_and_comes_back_in_its_first_state():
    model, x = Summing().eval(), torch.randn(2, 4)
    fast = onnxtrt.convert(model, x)
    assert fast.report.stages[-1].name == "call" and len(fast.report.stages[-1].trials) >= 4
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x), rtol=0, atol=1e-2)


def test_state_that_is_not_carried_between_calls_is_caught(monkeypatch):
    monkeypatch.setattr(PartRunner, "_advance", lambda self, outputs: None)
    with pytest.raises(onnxtrt.AccuracyError, match="call check failed"):
        onnxtrt.convert(Summing().eval(), torch.randn(2, 4))


def test_results_that_a_later_call_overwrites_are_caught(monkeypatch):
    call, reused = PartRunner.__call__, torch.empty(8)
    monkeypatch.setattr(PartRunner, "__call__", lambda self, x: {"y": reused.copy_(call(self, x)["y"])})
    with pytest.raises(onnxtrt.AccuracyError, match="call check failed"):
        onnxtrt.convert(proto("(float[8] x) => (float[8] y) { y = Neg(x) }"))


class Sampling(nn.Linear):
    def forward(self, x):
        mean = super().forward(x).tanh()
        return mean, mean + torch.randn_like(mean)


def test_a_random_output_leaves_the_others_compared_with_pytorch(monkeypatch):
    from onnxscript import opset20

    from onnxtrt.symbolic import registry

    assert onnxtrt.convert(Sampling(4, 4).eval(), torch.randn(2, 4)).report.passed
    monkeypatch.setattr(registry.registered, "functions", {})
    onnxtrt.register_symbolic("aten::tanh", lambda x: opset20.Sin(x * 2.0))
    with pytest.raises(onnxtrt.AccuracyError, match="export check failed"):
        onnxtrt.convert(Sampling(4, 4).eval(), torch.randn(2, 4))


def test_a_model_that_gives_nothing_but_nan_is_refused():
    model = proto("(float[8] x) => (float[8] y) { a = Exp(x) n = Neg(a) y = Log(n) }")
    with pytest.raises(onnxtrt.InputError, match="all NaN on every trial"):
        onnxtrt.convert(model, np.ones(8, "f"))
