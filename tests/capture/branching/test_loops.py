"""Loops over a small dynamic batch, and sides that need rows."""

import pytest
import torch
from torchvision.ops import nms

from tests.capture.branching.test_forks import net, operators
from tests.capture.support import check

BATCH = {"x": ((1, 5, 4), (2, 5, 4), (3, 5, 4))}


def assigns(self, x):
    rows = self.a(x)
    for i in range(x.shape[0]):
        rows[i] *= 2 + i
    return rows


def accumulates(self, x):
    total = 0
    for i in range(len(x)):
        total = total * 2 + x[i].sin()
    return self.a(total)


@pytest.mark.parametrize(
    "forward",
    [
        assigns,
        accumulates,
        lambda self, x: self.a(torch.cat([row[:2] + i for i, row in enumerate(x)])),
        lambda self, x: self.a(torch.cat([row.softmax(1) for row in x.split(1)])) + x,
        lambda self, x: torch.cat([row[row[:, 0] > 0] for row in self.a(x)]),
    ],
)
def test_a_loop_over_a_small_batch_is_one_graph(forward):
    calls = [torch.randn(count, 5, 4) for count in (2, 1, 3)]
    found = operators(check(net(forward), *calls, shapes=BATCH))
    assert "cond" not in found and found.count("linear") == 1


def test_a_loop_over_a_large_batch_stays_in_python():
    assert check(net(accumulates), torch.randn(2, 5, 4), shapes={"x": ((1, 5, 4), (2, 5, 4), (40, 5, 4))}).host


@pytest.mark.parametrize(
    "use",
    [
        lambda rows: rows[0] + rows[-1],
        lambda rows: rows.max(0).values / rows.min(),
        lambda rows: rows[rows[:, 1].argmax()],
        lambda rows: torch.cat([rows, rows]),
    ],
)
def test_a_side_may_rely_on_having_rows(use):
    def forward(self, x):
        rows = x[x[:, 0] > 0]
        return use(rows) if len(rows) else use(x[:1])

    assert operators(check(net(forward), torch.randn(6, 4), -torch.rand(6, 4), torch.eye(6, 4)))


def test_the_best_few_of_a_counted_number_of_rows():
    def forward(self, x):
        rows = x[x[:, 0] > 0]
        if len(rows) > 3:
            rows = rows[rows[:, 1].topk(3).indices]
        return self.a(rows)

    calls = [torch.rand(6, 4) - (torch.arange(6) >= count)[:, None].float() for count in (6, 0, 2, 3, 4)]
    assert operators(check(net(forward), *calls)).count("linear") == 1


def test_suppression_may_leave_fewer_than_two_boxes():
    def forward(self, boxes):
        return boxes + 1 if len(nms(boxes, boxes[:, 2], 0.5)) < 2 else boxes

    heap = torch.tensor([0.0, 0, 5, 5]).repeat(3, 1)
    assert operators(check(net(forward), heap + torch.arange(3)[:, None] * 9, heap))


def test_a_number_that_is_read_from_a_tensor_is_an_index_only_on_its_own_side():
    def forward(self, x):
        place = x[0].long().item()
        return self.a(x) * self.b.bias[place] if place < 4 else x

    check(net(forward), torch.ones(4), torch.full((4,), 9.0))


@pytest.mark.parametrize(
    "fill",
    [
        lambda rows: torch.cat([rows, rows.new_zeros(3 - len(rows), 4)]),
        lambda rows: torch.ones(3, 4).index_copy(0, torch.arange(len(rows)), rows),
    ],
)
def test_a_side_that_needs_few_rows_does_not_fail_on_many(fill):
    def forward(self, x):
        rows = self.a(x)[x[:, 0] > 0]
        return fill(rows) if len(rows) < 3 else rows[:3]

    check(net(forward), *(torch.rand(6, 4) - (torch.arange(6) >= count)[:, None].float() for count in (2, 0, 6)))
