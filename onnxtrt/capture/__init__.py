"""A user's PyTorch model -> functional programs, their signatures, and the calls to validate them on."""

from onnxtrt.capture.entry import Capture, capture, model_device
from onnxtrt.capture.formats.loading import load_model
from onnxtrt.capture.formats.samples import sample_from_arrays, sample_from_shapes

__all__ = ["Capture", "capture", "load_model", "model_device", "sample_from_arrays", "sample_from_shapes"]
