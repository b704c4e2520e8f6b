"""Loops over the positions where a mask is true."""

import pytest
import torch

from tests.capture.branching.test_forks import net, operators
from tests.capture.support import check

CALLS = [torch.eye(4)[rows] * 2 - 1 for rows in ([0, 1, 2], [1, 1, 1], [3, 3, 3], [2, 0, 0])]


def used(x):
    return (x[:, :3] > 0).any(0)


def visits_experts(self, x):
    total = torch.zeros_like(x)
    for expert in used(x).nonzero():
        (rows,) = torch.where(x[:, expert[0]] > 0)
        total.index_add_(0, rows, (self.a, self.b, self.a)[expert](x[rows]))
    return total


def writes_in_every_turn(self, x):
    y = self.a(x)
    for column in torch.where(used(x))[0]:
        y[:, column] = y.sum(1)
        y *= 2
    return y


@pytest.mark.parametrize("forward", [visits_experts, writes_in_every_turn])
def test_turns_that_only_write_in_place_are_one_graph(forward):
    assert operators(check(net(forward), *CALLS))


def assigns(self, x):
    for column in used(x).nonzero():
        x = x + column
    return self.a(x)


def counts(self, x):
    seen = []
    for column in used(x).nonzero():
        seen.append(column)
    return self.a(x) * len(seen)


def numbers_the_turns(self, x):
    y = self.a(x)
    for number, _ in enumerate(used(x).nonzero()):
        y += number
    return y


def stops_at_the_first(self, x):
    y = self.a(x)
    for column in used(x).nonzero():
        y += column
        break
    return y


def writes_through_an_argument(self, x):
    y = self.a(x)
    for column in used(x).nonzero():
        torch.add(y, column, out=y)
    return y


@pytest.mark.parametrize(
    "forward", [assigns, counts, numbers_the_turns, stops_at_the_first, writes_through_an_argument]
)
def test_turns_that_leave_anything_else_behind_stay_in_python(forward):
    assert check(net(forward), *CALLS).host
