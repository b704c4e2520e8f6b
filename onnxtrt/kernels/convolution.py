"""Convolutions and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxtrt.kernels.registry import Ints, Unsupported, kernel

Pads = list[tuple[int, int]]

kernel("GlobalAveragePool")(lambda x: x.mean(list(range(2, x.ndim)), keepdim=True))
kernel("GlobalMaxPool")(lambda x: x.amax(list(range(2, x.ndim)), keepdim=True))


def _for_rank(name: str, x: Tensor) -> Callable[..., Tensor]:
    if not 3 <= x.ndim <= 5 or 0 in x.shape[1:]:
        raise Unsupported(f"PyTorch has no {name} for the shape {list(x.shape)}")
    return getattr(F, f"{name}{x.ndim - 2}d")


def _spans(kernel_shape: Sequence[int], dilations: Ints) -> Ints:
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel_shape, dilations, strict=True)]


def _pads(x: Tensor, spans: Ints, strides: Ints, pads: Ints | None, auto_pad: str) -> Pads:
    """The padding before and after each spatial axis."""
    rank = len(spans)
    if not auto_pad.startswith("SAME"):
        pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
        return list(zip(pads[:rank], pads[rank:], strict=True))
    totals = [span - 1 - (size - 1) % step for size, span, step in zip(x.shape[2:], spans, strides, strict=True)]
    if min(totals) < 0:
        raise Unsupported("the stride is longer than the window")
    halves = [(total // 2, total - total // 2) for total in totals]
    return halves if auto_pad == "SAME_UPPER" else [(after, before) for before, after in halves]


def _pad(x: Tensor, pads: Pads, value: float = 0.0) -> Tensor:
    return F.pad(x, [side for pair in reversed(pads) for side in pair], value=value) if any(map(any, pads)) else x


@kernel("Conv", floats=True)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    function, ones = _for_rank("conv", x), [1] * (x.ndim - 2)
    strides, dilations = strides or ones, dilations or ones
    sides = _pads(x, _spans(weight.shape[2:], dilations), strides, pads, auto_pad)
    both = [min(pair) for pair in sides]
    x = _pad(x, [(before - common, after - common) for (before, after), common in zip(sides, both, strict=True)])
    return function(x, weight, bias, strides, both, dilations, group)


@kernel("ConvTranspose", floats=True, auto_pad=("NOTSET",))
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    rank = x.ndim - 2
    pads, extra = pads or [0] * 2 * rank, output_padding or [0] * rank
    full = _for_rank("conv_transpose", x)(x, weight, None, strides or 1, 0, 0, group, dilations or 1)
    result = _pad(full, [(-pads[axis], extra[axis] - pads[rank + axis]) for axis in range(rank)])
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def _overhang(x: Tensor, spans: Ints, strides: Ints, pads: Pads, ceil_mode: int) -> Pads:
    """How far the last window reaches beyond the padding. One that would start in the padding is left out."""
    overhang = []
    for size, span, stride, (before, after) in zip(x.shape[2:], spans, strides, pads, strict=True):
        room = size + before + after - span
        if room < 0:
            raise Unsupported("the window is larger than the input")
        last = -(-room // stride) * stride
        overhang.append((0, last - room if ceil_mode and last < size + before else 0))
    return overhang


@kernel("MaxPool", floats=True)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
) -> Tensor:
    function, ones = _for_rank("max_pool", x), [1] * (x.ndim - 2)
    strides, dilations = strides or ones, dilations or ones
    if auto_pad.startswith("SAME") and dilations != ones:
        raise Unsupported("ONNX Runtime and the standard pad a dilated window differently")
    spans = _spans(kernel_shape, dilations)
    sides = _pads(x, spans, strides, pads, auto_pad)
    padded = _pad(_pad(x, sides, -math.inf), _overhang(x, spans, strides, sides, ceil_mode), -math.inf)
    return function(padded, kernel_shape, strides, 0, dilations)


@kernel("AveragePool", floats=True, dilations=([1], [1, 1], [1, 1, 1]))
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    function, strides = _for_rank("avg_pool", x), strides or [1] * (x.ndim - 2)
    sides = _pads(x, kernel_shape, strides, pads, auto_pad)
    overhang = _overhang(x, kernel_shape, strides, sides, ceil_mode)
    means = function(_pad(_pad(x, sides), overhang), kernel_shape, strides)
    counted = torch.ones((1, 1, *x.shape[2:]), dtype=x.dtype, device=x.device)
    return means / function(_pad(_pad(counted, sides, count_include_pad), overhang), kernel_shape, strides)
