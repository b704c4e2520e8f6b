"""Python's `if` and `assert`, traced into one graph."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from onnxtrt import ConversionError
from onnxtrt.capture.tracing import trace as tracing
from tests.capture.support import Converted, check, module

ROWS = {"x": ((1, 4), (3, 4), (8, 4))}


def net(forward, **attributes):
    torch.manual_seed(0)
    return module(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), **attributes)


def operators(converted):
    """Those of the main graph, without the bodies of a torch.cond."""
    assert converted.host is None, converted.host.reason
    nodes = converted.captured.program.graph.nodes
    return [node.target.__name__.partition(".")[0] for node in nodes if node.op == "call_function"]


def asserts(self, x):
    assert (x < 50).all(), f"too large: {x.max()}"
    return self.a(x)


def raises_on_either(self, x):
    if x.min() < -50 or x.max().item() > 50:
        raise ValueError("out of range")
    return self.a(x)


def raises_on_both(self, x):
    if x.min() > 10 and x.max() > 50:
        raise ValueError("out of range")
    return self.a(x)


def fail():
    raise ValueError("out of range")


def raises_in_a_helper(self, x):
    if not torch.equal(x, x.clamp(max=50)):
        fail()
    return self.a(x)


def asserts_on_one_side(self, x):
    if x.sum() > 0:
        assert x.abs().max() < 50
    return self.a(x)


def uses_the_functions_of_torch(self, x):
    torch._assert(x.min() > -50, "too small")
    torch._check(x.max().long().item() < 50)
    return self.a(x)


@pytest.mark.parametrize(
    "forward",
    [asserts, raises_on_either, raises_on_both, raises_in_a_helper, asserts_on_one_side, uses_the_functions_of_torch],
)
def test_a_side_that_only_raises_becomes_a_check(forward):
    converted = check(net(forward), torch.rand(3, 4), -torch.rand(5, 4), shapes=ROWS)
    assert operators(converted).count("linear") == 1
    with pytest.raises((AssertionError, RuntimeError)):
        converted(torch.full((3, 4), 60.0))
    assert "test_forks.py" in converted.captured.notes[-1]


def test_a_check_holds_only_on_its_own_side():
    check(net(asserts_on_one_side), torch.rand(3, 4), torch.full((3, 4), -60.0))
    check(net(raises_on_both), torch.rand(3, 4), torch.eye(3, 4) * 60)


def test_plain_checks_cost_no_further_trace(monkeypatch):
    calls, original = [], tracing._trace
    monkeypatch.setattr(tracing, "_trace", lambda *args: calls.append(1) or original(*args))
    check(nn.Sequential(*(net(raises_on_either) for _ in range(6))).eval(), torch.rand(3, 4))
    assert len(calls) == 1


def test_an_error_that_the_caller_suppresses_is_a_branch():
    def forward(self, x):
        with contextlib.suppress(ValueError):
            x = raises_on_either(self, x)
        return x * 2

    assert "cond" in operators(check(net(forward), torch.rand(3, 4), torch.full((3, 4), 60.0)))


def between_layers(self, x):
    x = self.a(x)
    if x.abs().max() > 10:
        x = x / x.abs().max()
    return self.b(x).relu_()


def counts_in_python(self, x):
    count = sum(1 for column in x.unbind(1)[:2] if column.sum() > 0)
    return x * 5 if count == 2 else x


def test_the_code_around_a_branch_runs_once():
    found = operators(check(net(between_layers), torch.rand(3, 4), torch.rand(5, 4) * 100, shapes=ROWS))
    assert (found.count("linear"), found.count("cond")) == (2, 1)


def test_layers_run_only_on_the_side_that_is_taken():
    model = net(lambda self, x: (self.a(x) if x.sum() > 0 else self.b(x)).tanh())
    assert "linear" not in operators(check(model, torch.rand(3, 4), -torch.rand(2, 4), shapes=ROWS))


def test_an_index_is_used_only_on_the_side_that_is_taken():
    model = module(lambda self, ids: self.table(ids) if ids.max() < 5 else ids[:, None] * 1.0, table=nn.Embedding(5, 1))
    assert "cond" in operators(check(model, torch.tensor([1, 2]), torch.tensor([1, 9])))


def test_branches_may_depend_on_each_other_through_python():
    calls = [torch.ones(2, 4) * torch.tensor([a, b, 1, 1]) for a in (1, -1) for b in (1, -1)]
    assert "cond" in operators(check(net(counts_in_python), *calls))


def test_state_may_change_on_one_side():
    def forward(self, x):
        self.total = self.total + x if x.sum() > 0 else self.total * 0.5
        return self.total + 1

    x = torch.rand(4)
    assert "cond" in operators(check(module(forward, total=torch.zeros(4)), x, -x, x))


def returns_early(is_empty):
    def forward(self, x):
        mask = x[:, 0] > 0
        if is_empty(mask, kept := x[mask]):
            return x.new_zeros(0, 4)
        return self.a(kept)

    return forward


@pytest.mark.parametrize(
    "is_empty", [lambda _, kept: kept.numel() == 0, lambda _, kept: not len(kept), lambda mask, _: not mask.any()]
)
def test_an_early_return_for_no_rows_is_dropped(is_empty):
    assert "cond" not in operators(check(net(returns_early(is_empty)), torch.randn(6, 4), -torch.rand(6, 4)))


def test_an_early_return_for_one_row_is_not_dropped():
    model = net(returns_early(lambda _, kept: kept.shape[0] <= 1))
    assert operators(check(model, torch.rand(6, 4), torch.eye(6, 4)))


def takes_the_best(self, x):
    if x.shape[0] > 4:
        x = x[x[:, 0].topk(4).indices]
    return self.a(x)


@pytest.mark.parametrize(
    "forward",
    [
        takes_the_best,
        lambda self, x: x * 2 if x.shape[0] == 1 else x,
        lambda self, x: x.clamp(max=1000 if x.shape[0] > 4 else 2000),
        lambda self, x: x.clamp(max=torch.tensor(1000 if x.shape[0] > 4 else 2000)),
        lambda self, x: (x.clamp(max=1000), x.clamp(max=2000))[1 if x.shape[0] > 4 else 0],
        lambda self, x: x * (2 if x.shape[0] % 2 else 3),
        lambda self, x: self.a(x) if x.shape[0] < 4 else self.b(x),
        lambda self, x: F.pad(x, (0, 0, 0, 4 - x.shape[0])) + 1 if x.shape[0] < 4 else x,
        lambda self, x: -x if x.shape[0] > 2 and x.sum() > 0 else x,
    ],
)
def test_both_sides_of_a_branch_on_a_size_stay_and_are_tried(forward):
    calls = [torch.randn(count, 4) * 3000 for count in (3, 1, 2, 4, 5, 8)]
    assert operators(check(net(forward), *calls, shapes=ROWS))


def nested(self, x):
    if x.shape[0] == 4:
        width = x.shape[1]
        if width == 6:
            return -x
    return x + 0


@pytest.mark.parametrize("forward", [nested, lambda self, x: -x if x.shape == (4, 6) else x + 0])
def test_a_branch_that_needs_two_special_sizes_at_once_is_found(forward):
    calls = [torch.randn(shape) for shape in ((7, 9), (4, 6), (4, 7), (5, 6))]
    assert operators(check(module(forward), *calls, shapes={"x": ((2, 2), (7, 9), (30, 30))}))


def test_each_side_of_a_branch_on_a_size_is_a_trial():
    found = check(net(lambda self, x: x + 1 if x.shape[0] == 6 else x), torch.rand(3, 4), shapes=ROWS).captured
    assert 6 in {len(trial.feed["x"]) for trial in found.trials}


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x[:5] if x.shape[0] > 5 else x,
        lambda x: F.pad(x, (0, 0, 0, x.shape[0] % 2)) if x.shape[0] % 2 else x,
        lambda x: torch.cat([x[2:], x]) if x.shape[0] > 2 else x,
        lambda x: F.interpolate(x.T[None], size=4, mode="linear")[0].T if x.shape[0] != 4 else x.T[None][0].T,
    ],
)
def test_a_shortcut_that_changes_nothing_is_dropped(step):
    calls = [torch.randn(count, 4) for count in (3, 1, 4, 8)]
    found = operators(check(net(lambda self, x: self.a(step(x))), *calls, shapes=ROWS))
    assert not {"cond", "where"} & set(found) and found.count("linear") == 1


def note(self):
    self.seen = True


@pytest.mark.parametrize(
    "effect",
    [note, lambda self: self.b.bias.data.mul_(2), lambda self: self.log.append(1), lambda self: random.random()],
)
def test_an_effect_on_the_side_that_the_sample_does_not_take_stays_in_python(effect):
    def forward(self, x):
        if x.max() > 1000:
            effect(self)
        return self.a(x)

    assert Converted(net(forward, seen=False, log=[]), torch.rand(3, 4)).host


def halves(self, x):
    while x.max() > 1:
        x = x / 2
    return x


@pytest.mark.parametrize(
    ("forward", "why"),
    [
        (halves, "values in a tensor at"),
        (lambda self, x: x if x.sum() > 0 else x[0], "different shapes"),
        (lambda self, x: x if x.sum() > 0 else (x, x), "different structures"),
        (lambda self, x: x if x.sum() > -1e9 else torch.rand_like(x), "random numbers"),
    ],
)
def test_a_branch_that_cannot_be_merged_is_refused_with_the_cause(forward, why):
    with pytest.raises(ConversionError, match=rf"{why}.*test_forks\.py:\d+"):
        Converted(module(forward), torch.rand(3, 4))
