"""Models whose Python stays, and makes much of the engines' rounding."""

import numpy as np
import pytest
import torch
from torch import nn

import onnxtrt
from onnxtrt.accuracy.reordering import shared_rows
from tests.graphs import normal


class Ranking(nn.Module):
    """Returns the boxes in the order of scores that differ by less than half precision can tell."""

    def __init__(self):
        super().__init__()
        self.score = nn.Linear(4, 1)
        with torch.no_grad():
            self.score.weight.mul_(0.01)
            self.score.bias.fill_(1)

    def forward(self, boxes):
        scores = self.score(boxes)[:, 0]
        return boxes[scores.argsort(stable=True)] if scores.max() > 0 else boxes


class Magnifying(Ranking):
    def forward(self, boxes):
        scores = self.score(boxes)
        return (scores - scores.mean()) if scores.max() > 0 else scores


def convert(kind):
    torch.manual_seed(0)
    return onnxtrt.convert(kind().eval(), torch.randn(40, 4) / 4, precision="fp16")


def test_another_order_of_near_equal_scores_passes_and_is_reported():
    report = convert(Ranking).report
    assert report.passed and any("another order" in note and "100%" in note for note in report.notes)


def test_magnified_rounding_does_not_pass_and_is_called_sensitive():
    with pytest.raises(onnxtrt.AccuracyError) as caught:
        convert(Magnifying)
    assert [(stage.name, stage.verdict) for stage in caught.value.report.stages if stage.verdict] == [
        ("host", "sensitive")
    ]


def test_only_moved_rows_are_excused():
    boxes = normal(20, 4)
    spoilt = boxes + (np.arange(20) < 2)[:, None].astype(np.float32)
    assert shared_rows({"boxes": boxes[::-1]}, {"boxes": boxes}, 1e-2) == 1
    assert shared_rows({"boxes": boxes[:18]}, {"boxes": boxes}, 1e-2) == 0.9
    assert shared_rows({"boxes": spoilt}, {"boxes": boxes}, 1e-2) is None
    assert shared_rows({"boxes": boxes[::-1] * 2}, {"boxes": boxes}, 1e-2) is None
    assert shared_rows({"boxes": boxes[:0]}, {"boxes": boxes}, 1e-2) is None
