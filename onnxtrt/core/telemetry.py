"""Turning ONNX Runtime's telemetry off, unless the user has chosen."""

import os
import sys

TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"


def opt_out() -> None:
    """ONNX Runtime reads the variable when it starts. After that, only its further events can be stopped."""
    if TELEMETRY_VARIABLE in os.environ:
        return
    os.environ[TELEMETRY_VARIABLE] = "1"
    if (onnxruntime := sys.modules.get("onnxruntime")) is not None:
        onnxruntime.disable_telemetry_events()
