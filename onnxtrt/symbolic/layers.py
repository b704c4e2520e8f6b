"""Layers whose stock translation is slow to make, or is for an older opset."""

from __future__ import annotations

from typing import Any

from onnxtrt.symbolic.registry import (
    symbolic,
)
from onnxtrt.symbolic.toolkit import (
    Value,
    filled,
    op,
    size,
)

_SAMPLING = ("linear", "nearest", "cubic")
_BORDERS = ("zeros", "border", "reflection")


@symbolic("batch_norm")
def batch_norm(
    x: Value, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, _: float, epsilon: float, *__: Any
) -> Any:
    if training:
        return NotImplemented
    channels = [size(x, 1)]
    weight = filled(channels, 1, mean.dtype) if weight is None else weight
    bias = filled(channels, 0, weight.dtype) if bias is None else bias
    return op.BatchNormalization(x, weight, bias, mean, variance, epsilon=epsilon)


@symbolic("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(x: Value, probability: float, training: bool) -> Any:
    return NotImplemented if training and probability else x


@symbolic("gelu")
def gelu(x: Value, *, approximate: str) -> Value:
    return op.Gelu(x, approximate=approximate)


@symbolic("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Value, grid: Value, mode: int, border: int, align: bool) -> Value:
    return op.GridSample(x, grid, mode=_SAMPLING[mode], padding_mode=_BORDERS[border], align_corners=int(align))
