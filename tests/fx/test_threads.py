"""While one thread traces, the others must find PyTorch and the user's globals as they were."""

import functools
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from onnxtrt.capture import capture
from onnxtrt.fx.fakes import is_fake
from onnxtrt.fx.patches import patch_attribute, patch_global
from tests.capture.support import module


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return torch.from_numpy(x.detach().numpy() * 2)

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


@functools.cache
def ramp(size):
    return torch.arange(size)


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def error_of(function):
    try:
        function()
    except Exception as error:
        return type(error)


def test_another_thread_sees_nothing_of_a_trace(capsys, monkeypatch):
    torch.manual_seed(0)
    other, lstm, data = nn.Sequential(nn.Sequential(nn.Linear(4, 4))), nn.LSTM(4, 4), torch.randn(2, 4)
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # Dynamo turns it off for good

    def observe():
        x = data.clone().requires_grad_()
        Twice.apply(other(x)).sum().backward()
        print("from another thread", file=sys.stderr)
        return {
            "gradient": x.grad.numpy().round(4).tolist(),
            "submodule": type(getattr(other, "0")),
            "methods": (nn.Module.__call__, nn.LSTM.check_forward_args, torch.SymInt.__repr__, Twice.forward),
            "builtins": (int, float, len, type, isinstance),
            "numpy": (np.zeros(1, dtype=int).dtype, np.add.reduce([1, 2]), np.arange),
            "functions": (math.sqrt, torch.from_numpy, ramp(3) is ramp(3), ramp.cache_info().maxsize),
            "bad scale": error_of(lambda: torch.distributions.Normal(0.0, -1.0)),
            "bad width": error_of(lambda: lstm(torch.ones(2, 3))),
        }

    expected, during, shadowed = observe(), [], set()

    @functools.lru_cache(maxsize=0)  # capture does not look inside this, so `during` is not taken for the model's state
    def probe(names, has_numpy):
        shadowed.update(names, () if has_numpy else {"np"})
        during.append(elsewhere(observe))

    def forward(self, x):
        size = int(x.shape[0]) if isinstance(x.shape[0], int) else 0
        y = self.second(self.first(x)) / math.sqrt(size) + torch.from_numpy(np.arange(size))[:, None]
        if is_fake(x):
            probe([name for name in ("int", "isinstance") if name in globals()], np is sys.modules["numpy"])
        return y

    shared = nn.Linear(4, 4)
    model = module(forward, first=shared, second=shared)
    capsys.readouterr()
    found = capture(model, torch.randn(3, 4), shapes={"x": ((2, 4), (3, 4), (8, 4))})
    assert found.host is None and shadowed == {"int", "isinstance", "np"}
    assert during and all(seen == expected for seen in during)
    assert capsys.readouterr().err.count("from another thread") == len(during)
    assert observe() == expected and "int" not in globals()


def test_a_patch_is_seen_by_its_own_thread_and_is_undone_after_an_error():
    class Base:
        def name(self):
            return "original"

    class Child(Base):
        pass

    scope = {"root": math.sqrt}

    def observe():
        return Child().name(), eval("root(4), len('ab')", scope)

    with (
        pytest.raises(KeyError),
        patch_attribute(Child, "name", lambda self: "patched"),
        patch_global(scope, "root", abs),
        patch_global(scope, "len", str.upper),
    ):
        assert observe() == ("patched", (4, "AB"))
        assert elsewhere(observe) == ("original", (2, 2))
        raise KeyError
    assert scope["root"] is math.sqrt and "len" not in scope and "name" not in vars(Child)
