import pytest
import torch
from torch import nn

from onnxtrt import backend
from onnxtrt.backend import compile_graph


@pytest.fixture
def model():
    torch.compiler.reset()
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh()).eval()


@torch.no_grad()
def test_it_follows_new_shapes_and_changed_weights(model):
    compiled = torch.compile(model, backend=compile_graph, options={"precision": "fp32"})
    for rows in (2, 3, 3):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=5e-3)
        model[0].weight.mul_(-1)
        model[1].running_mean.add_(1)


def test_it_refuses_to_lose_gradients(model):
    with pytest.raises(Exception, match="no_grad"):
        torch.compile(model, backend=compile_graph)(torch.randn(2, 4))


def test_an_unknown_option_is_named(model):
    with pytest.raises(Exception, match="colour"):
        torch.compile(model, backend=compile_graph, options={"colour": 1})(torch.randn(2, 4))


@torch.no_grad()
def test_it_follows_writes_through_data(model):
    compiled, x = torch.compile(model, backend=compile_graph), torch.randn(2, 4)
    weight, other = model[0].weight, torch.randn(8, 4)
    for change in (lambda: None, weight.data.neg_, weight.data.neg_, lambda: setattr(weight, "data", other)):
        change()
        torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=5e-3)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(4))

    def forward(self, x):
        self.mean.data.lerp_(x.mean(0), 0.5)
        return x - self.mean


@torch.no_grad()
def test_what_the_graph_writes_to_a_weight_reaches_the_model():
    model, reference = Averaging().eval(), Averaging()
    compiled = torch.compile(model, backend=compile_graph)
    for x in torch.randn(3, 2, 4):
        torch.testing.assert_close(compiled(x), reference(x))
    torch.testing.assert_close(model.mean, reference.mean)


@torch.no_grad()
def test_one_conversion_serves_many_lengths(monkeypatch):
    torch.compiler.reset()
    conversions, convert = [], backend.convert
    monkeypatch.setattr(backend, "convert", lambda *args, **kwargs: conversions.append(1) or convert(*args, **kwargs))
    table = nn.Embedding(9, 4).eval()

    def function(ids):
        return table(ids).reshape(ids.shape[1], -1) * torch.arange(ids.shape[1])[:, None]

    compiled, counts = torch.compile(function, backend=compile_graph), []
    for length in (3, 5, 6, 40, 2, 128, 300, 301, 7):
        ids = torch.randint(9, (1, length))
        torch.testing.assert_close(compiled(ids), function(ids))
        counts.append(len(conversions))
    assert counts == [1, 2, 2, 2, 2, 2, 3, 3, 3]
