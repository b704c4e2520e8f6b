"""The failures that a user can act on."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxtrt.report import Report


class OnnxTrtError(Exception):
    """A failure with a named cause and a way out. `report` holds what was known when it happened."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


class InputError(OnnxTrtError):
    """A model, file, option or argument cannot be used as given."""


class ConversionError(OnnxTrtError):
    """The model cannot be exported, built or run."""


class EngineError(ConversionError):
    """An engine failed to load or run. `names` are the words in TensorRT's log that may be names of nodes."""

    def __init__(self, message: str, names: Collection[str] = ()) -> None:
        super().__init__(message)
        self.names = names


class GpuError(ConversionError):
    """CUDA failed while an engine ran. That is no fault of the graph, so validation lets it end the conversion."""

    def __str__(self) -> str:
        return f"the GPU failed ({self.args[0]}). Check the driver and the GPU's other users, and start a new process."


class AccuracyError(OnnxTrtError):
    """The converted model does not compute what the original does."""


class Untranslatable(Exception):
    """This use of an operator has no exact ONNX form, so it stays in PyTorch. The message says why."""
