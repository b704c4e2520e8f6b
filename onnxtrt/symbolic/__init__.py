"""Translations of PyTorch operators to ONNX, one family a module. Importing a module registers its functions."""

from onnxtrt.symbolic import (  # noqa: F401
    arange,
    arithmetic,
    assign,
    attention,
    bits,
    checks,
    complex_numbers,
    creation,
    cumulative,
    embedding,
    experts,
    exponentials,
    fourier,
    graphs,
    grids,
    indexing,
    layers,
    layout,
    linalg,
    numbers,
    order,
    pad,
    pooling,
    quantised,
    recurrent,
    reductions,
    repeat,
    resize,
    scatter,
    search,
)
from onnxtrt.symbolic.registry import register_symbolic

__all__ = ["register_symbolic"]
