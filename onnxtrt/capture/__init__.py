"""A user's PyTorch model -> functional programs, their signatures, and the calls to validate them on."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxtrt.capture.entry import Capture, capture, model_device
    from onnxtrt.capture.graph import Captured
    from onnxtrt.capture.loading import load_model, sample_from_arrays, sample_from_shapes

__all__ = ["Capture", "Captured", "capture", "load_model", "model_device", "sample_from_arrays", "sample_from_shapes"]

# Imported on first use: loading a saved model needs `convention`, and should not wait for the tracer.
_HOMES = {"Capture": "entry", "capture": "entry", "model_device": "entry", "Captured": "graph"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'loading')}"), name)
