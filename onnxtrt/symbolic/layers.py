"""Layers whose stock translation is slow to make, or is for an older opset."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from onnxtrt.errors import Untranslatable
from onnxtrt.symbolic.pad import padded
from onnxtrt.symbolic.registry import Site, symbolic, while_tracing
from onnxtrt.symbolic.toolkit import (
    Size,
    Value,
    all_fixed,
    along,
    constant,
    filled,
    is_value,
    op,
    quotient,
    rank,
    reshaped,
    size,
    sizes,
    spread,
    with_rank,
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


@symbolic("native_batch_norm", "_native_batch_norm_legit.default", "_native_batch_norm_legit_no_training")
@symbolic("_batch_norm_no_update", "_batch_norm_impl_index", "cudnn_batch_norm")
def batch_norm_with_statistics(*args: Any, site: Site) -> Any:
    """The statistics that they also return are for training."""
    if "_no_" in site.name:
        args = (*args[:5], False, *args[5:])
    result = batch_norm(*args)
    return result if result is NotImplemented else [result, *[None] * (len(site.result) - 1)]


@symbolic("convolution.default", "_convolution")
def convolution(
    x: Value,
    weight: Value,
    bias: Any,
    strides: Any,
    pads: Any,
    dilations: Any,
    transposed: bool,
    extra: Any,
    groups: Size,
    *_: Any,
) -> Value:
    count = rank(weight) - 2
    strides, pads, dilations, extra = (spread(item, count) for item in (strides, pads, dilations, extra))
    inputs = with_rank(x, count + 2), weight, bias
    options = {"strides": strides, "pads": pads * 2, "dilations": dilations, "group": groups}
    if transposed and any(amount >= stride for amount, stride in zip(extra, strides, strict=True)):
        raise Untranslatable("ONNX Runtime takes no output padding as large as the stride")
    if transposed:
        options["output_padding"] = extra
    if is_value(groups):
        result = _with_dynamic_groups(*inputs, transposed, **options)
    else:
        result = (op.ConvTranspose if transposed else op.Conv)(*inputs, **options)
    return result if rank(x) == count + 2 else op.Squeeze(result, [0])


def _with_dynamic_groups(x: Value, weight: Value, bias: Any, transposed: bool, group: Size, **options: Any) -> Value:
    """ONNX fixes the number of groups. So one product mixes each group's channels, for every tap of the kernel.

    A convolution of single channels with unit vectors collects the taps before it, or spreads them out after it.
    """
    batch, _, *image = sizes(x)
    rows, columns, *kernel = sizes(weight)
    if not all_fixed(*kernel):
        raise Untranslatable("the size of its kernel varies")
    taps, rows = math.prod(kernel), quotient(rows, group)
    units = constant(np.eye(taps).reshape(taps, 1, *kernel), x.dtype)
    matrices = reshaped(weight, [group, rows, columns * taps])
    if transposed:
        mixed = op.MatMul(op.Transpose(matrices, perm=[0, 2, 1]), reshaped(x, [batch, group, rows, math.prod(image)]))
        result = op.ConvTranspose(reshaped(mixed, [batch * group * columns, taps, *image]), units, **options)
        channels, image = group * columns, sizes(result)[2:]
    else:
        patches = op.Conv(reshaped(x, [batch * group * columns, 1, *image]), units, **options)
        channels, image = size(weight, 0), sizes(patches)[2:]
        result = op.MatMul(matrices, reshaped(patches, [batch, group, columns * taps, math.prod(image)]))
    result = reshaped(result, [batch, channels, *image])
    return result if bias is None else result + along(bias, 1, rank(x))


@symbolic("conv1d.default", "conv2d.default", "conv3d.default")
def plain_convolution(
    x: Value, weight: Value, bias: Any, strides: Any, pads: Any, dilations: Any, groups: int
) -> Value:
    return convolution(x, weight, bias, strides, pads, dilations, False, 0, groups)


@symbolic("conv1d.padding", "conv2d.padding", "conv3d.padding", "_convolution_mode")
def named_padding(x: Value, weight: Value, bias: Any, strides: Any, padding: str, dilations: Any, groups: int) -> Value:
    """With "same", an odd amount has its extra element at the end."""
    kernel = sizes(weight)[2:]
    if not all_fixed(*kernel):
        raise Untranslatable("the size of its kernel varies")
    spans = (dilation * (length - 1) for dilation, length in zip(spread(dilations, len(kernel)), kernel, strict=True))
    totals = [span if padding == "same" else 0 for span in spans]
    if any(total % 2 for total in totals):
        x = padded(x, range(rank(x) - len(kernel), rank(x)), [end for total in totals for end in (0, total % 2)])
    return plain_convolution(x, weight, bias, strides, [total // 2 for total in totals], dilations, groups)


@symbolic("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def transposed_convolution(
    x: Value, weight: Value, bias: Any, strides: Any, pads: Any, extra: Any, groups: int, dilations: Any
) -> Value:
    return convolution(x, weight, bias, strides, pads, dilations, True, extra, groups)


@symbolic("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(x: Value, probability: float, training: bool) -> Any:
    return NotImplemented if training and probability else x


@while_tracing(F.dropout)
def idle_dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """It returns its argument, where PyTorch 2.11 traces a copy that later writes in place would miss."""
    return NotImplemented if training and p else x


@symbolic("gelu")
def gelu(x: Value, *, approximate: str) -> Value:
    return op.Gelu(x, approximate=approximate)


@symbolic("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Value, grid: Value, mode: int, border: int, align: bool) -> Value:
    return op.GridSample(x, grid, mode=_SAMPLING[mode], padding_mode=_BORDERS[border], align_corners=int(align))
