import json
import warnings

import pytest

from onnxtrt.pipeline.speedup import warn_if_slower
from onnxtrt.report import Report
from onnxtrt.report.data import SpeedInfo
from onnxtrt.report.page import page


def timed(speedup):
    return Report("Net", speed=SpeedInfo(2.0, "PyTorch on the GPU", 2.0 * speedup, speedup))


def test_a_gain_is_shown_and_does_not_warn():
    report = timed(3.0)
    assert "2.000 ms a call on the sample, against 6.000 ms for PyTorch on the GPU" in str(report)
    assert "3.00x" in page(report) and "slower" not in str(report)
    with warnings.catch_warnings(action="error"):
        warn_if_slower(report)


@pytest.mark.parametrize(("speedup", "shown", "count"), [(0.999, "0.99x", 0), (0.004, "0.004x", 1)])
def test_a_loss_is_said_right_below_the_verdict_and_warns_if_it_matters(speedup, shown, count):
    line = str(timed(speedup)).splitlines()[1]
    assert "slower than the original" in line and shown in line
    with warnings.catch_warnings(record=True, action="always") as caught:
        warn_if_slower(timed(speedup))
    assert sum("slower than the original" in str(each.message) for each in caught) == count


@pytest.mark.parametrize("report", [timed(0.5), Report(speed=SpeedInfo(1.5)), Report()])
def test_the_times_survive_json(report):
    assert Report.from_dict(json.loads(json.dumps(report.to_dict()))).speed == report.speed
