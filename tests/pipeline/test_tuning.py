"""Rewrites for speed that can also hurt. The times are made up, and all else is real."""

import pytest
import torch
from torch import nn

import onnxtrt
from onnxtrt.pipeline import converting, tuning

MARKS = {"pack_strided_stem": "SpaceToDepth", "unfold_small_image": "Concat"}


@pytest.mark.parametrize("slower", [set(), {"pack_strided_stem"}, {"unfold_small_image"}, set(MARKS)])
def test_each_contested_rewrite_is_timed_and_dropped_on_its_own(slower, monkeypatch):
    timed = []

    def seconds_of(job, segments):
        with_it, without = ({node.op_type for node in segment.network.nodes} for segment in segments)
        (name,) = (name for name, mark in MARKS.items() if mark in with_it - without)
        timed.append(name)
        return [2.0 if name in slower else 0.5, 1.0]

    monkeypatch.setenv("ONNXTRT_CACHE", "off")
    monkeypatch.setattr(converting, "for_speed", lambda task, plain, timed: tuning.for_speed(task, plain, True))
    monkeypatch.setattr(tuning, "seconds_of", seconds_of)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.Conv2d(8, 512, 1, 6), nn.ReLU(), nn.Conv2d(512, 8, 3)).eval()
    fast = onnxtrt.convert(model, x := torch.randn(1, 3, 64, 64))
    assert timed == list(MARKS)
    assert {entry.name for entry in fast.report.rewrites} & set(MARKS) == set(MARKS) - slower
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=2e-3)
