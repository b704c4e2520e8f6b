import os
import subprocess
import sys

import pytest

from onnxtrt.core import telemetry
from onnxtrt.core.telemetry import TELEMETRY_VARIABLE


@pytest.mark.parametrize(("choice", "setting"), [(None, "1"), ("0", "0")])
def test_importing_turns_telemetry_off_unless_the_user_has_chosen(choice, setting):
    environment = {name: value for name, value in os.environ.items() if name != TELEMETRY_VARIABLE}
    environment |= {} if choice is None else {TELEMETRY_VARIABLE: choice}
    code = f"import os, sys, onnxtrt; print(os.environ['{TELEMETRY_VARIABLE}'], 'onnxruntime' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.split() == [setting, "False"]


@pytest.mark.parametrize("has_chosen", [False, True])
def test_a_runtime_that_has_started_already_is_told_to_stop(monkeypatch, has_chosen):
    import onnxruntime

    calls, stop = [], onnxruntime.disable_telemetry_events
    monkeypatch.setattr(onnxruntime, "disable_telemetry_events", lambda: calls.append(stop()))
    monkeypatch.setenv(TELEMETRY_VARIABLE, "1")
    if not has_chosen:
        monkeypatch.delenv(TELEMETRY_VARIABLE)
    telemetry.opt_out()
    assert len(calls) == (0 if has_chosen else 1)
