"""ONNX operators written in PyTorch, so that a graph can run on a GPU without ONNX Runtime's CUDA provider."""

from onnxtrt.kernels import (  # noqa: F401  (importing a family registers its kernels)
    attention,
    convolution,
    detection,
    elementwise,
    hot_layers,
    indexing,
    layout,
    normalization,
    products,
    reductions,
    resampling,
    sampling,
    selection,
    spectral,
)
from onnxtrt.kernels.registry import Kernel, Unsupported, kernel_for, move

__all__ = ["Kernel", "Unsupported", "kernel_for", "move"]
