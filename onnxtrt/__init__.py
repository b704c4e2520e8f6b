"""Convert PyTorch and ONNX models to TensorRT, and check that they compute the same thing."""

import importlib
from typing import TYPE_CHECKING, Any

from onnxtrt.core import garbage, telemetry
from onnxtrt.errors import AccuracyError, ConversionError, InputError, OnnxTrtError

if TYPE_CHECKING:
    from onnxtrt.accelerating.entry import accelerate
    from onnxtrt.pipeline import convert
    from onnxtrt.runtime.loading import load
    from onnxtrt.runtime.model import ConvertedModel
    from onnxtrt.surgery import register_pass
    from onnxtrt.symbolic import register_symbolic
    from onnxtrt.tools.runner import polygraphy_runner

__version__ = "0.1.0"
__all__ = [
    "AccuracyError",
    "ConversionError",
    "ConvertedModel",
    "InputError",
    "OnnxTrtError",
    "accelerate",
    "convert",
    "load",
    "polygraphy_runner",
    "register_pass",
    "register_symbolic",
]

# Imported on first use: torch alone takes seconds, and neither `--help` nor the build worker needs it.
_HOMES = {
    "ConvertedModel": "onnxtrt.runtime.model",
    "accelerate": "onnxtrt.accelerating.entry",
    "convert": "onnxtrt.pipeline",
    "load": "onnxtrt.runtime.loading",
    "polygraphy_runner": "onnxtrt.tools.runner",
    "register_pass": "onnxtrt.surgery",
    "register_symbolic": "onnxtrt.symbolic",
}

telemetry.opt_out()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'onnxtrt' has no attribute {name!r}")
    with garbage.older_objects_frozen():
        found = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return found


def __dir__() -> list[str]:
    return list(__all__)
