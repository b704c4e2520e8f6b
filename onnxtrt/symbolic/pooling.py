"""Adaptive pooling for any sizes, and the options of plain pooling that ONNX lacks or reads differently."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxtrt.errors import Untranslatable
from onnxtrt.symbolic.pad import padded
from onnxtrt.symbolic.registry import Site, symbolic, while_tracing
from onnxtrt.symbolic.toolkit import (
    Size,
    Value,
    all_fixed,
    cast,
    count_to,
    known,
    op,
    quotient,
    rank,
    reshaped,
    sizes,
    spread,
    with_rank,
)

_RANKS = (1, 2, 3)


def _spatial_count(site: Site) -> int:
    return next(count for count in _RANKS if f"{count}d" in site.name)


def _batched(function: Callable[[Value], Value], x: Value, count: int) -> Value:
    """ONNX's pooling needs a batch axis."""
    return with_rank(function(with_rank(x, count + 2)), rank(x))


@symbolic(*(f"{prefix}adaptive_avg_pool{count}d" for count in _RANKS for prefix in ("", "_")))
def adaptive_average(x: Value, shape: Any, *, site: Site) -> Value:
    count = _spatial_count(site)
    shape, lengths = spread(shape, count), sizes(x)[-count:]
    if all_fixed(*shape) and set(shape) == {1}:
        return op.ReduceMean(x, list(range(rank(x) - count, rank(x))), keepdims=1)
    if kernel := _even_kernel(lengths, shape):
        return _batched(lambda y: op.AveragePool(y, kernel_shape=kernel, strides=kernel), x, count)
    for axis, length, wanted in zip(range(rank(x) - count, rank(x)), lengths, shape, strict=True):
        places, inside = _windows(length, wanted)
        inside = _for_axis(inside, axis, x)
        total = op.ReduceSum(
            op.Where(inside, op.Gather(x, places, axis=axis), cast(0, x.dtype)), [axis + 1], keepdims=0
        )
        x = total / op.ReduceSum(cast(inside, x.dtype), [1], keepdims=0)
    return x


@symbolic(*(f"adaptive_max_pool{count}d" for count in _RANKS))
def adaptive_maximum(x: Value, shape: Any, *, site: Site) -> list[Value]:
    """One axis at a time, the last first, so that of equal maxima the first in memory wins."""
    count = _spatial_count(site)
    shape, lengths = spread(shape, count), sizes(x)[-count:]
    values, indices = x, op.Expand(reshaped(count_to(math.prod(lengths)), lengths), op.Shape(x))
    for offset in range(1, count + 1):
        axis = rank(x) - offset
        places, _ = _windows(lengths[-offset], shape[-offset])
        windows = op.Gather(values, places, axis=axis)
        best = op.ArgMax(windows, axis=axis + 1, keepdims=1)
        indices = op.Squeeze(op.GatherElements(op.Gather(indices, places, axis=axis), best, axis=axis + 1), [axis + 1])
        values = op.ReduceMax(windows, [axis + 1], keepdims=0)
    if all_fixed(*shape) and set(shape) == {1}:
        values = op.ReduceMax(x, list(range(rank(x) - count, rank(x))), keepdims=1)
    elif kernel := _even_kernel(lengths, shape):
        values = _batched(lambda y: op.MaxPool(y, kernel_shape=kernel, strides=kernel)[0], x, count)
    return [values, indices]


def _even_kernel(lengths: Sequence[Size], shape: Sequence[Size]) -> list[int] | None:
    pairs = list(zip(lengths, shape, strict=True))
    even = all_fixed(*lengths, *shape) and all(wanted and length % wanted == 0 for length, wanted in pairs)
    return [length // wanted for length, wanted in pairs] if even else None


def _windows(length: Size, count: Size) -> tuple[Value, Value]:
    """The indices of each window as a row, padded with its last index, and a mask that is false for that padding."""
    numbers = op.Unsqueeze(count_to(count), [1])
    starts, ends = op.Div(numbers * length, count), op.Div((numbers + 1) * length + (count - 1), count)
    places = starts + count_to(quotient(length, count) + 2)
    return op.Min(places, ends - 1), op.Less(places, ends)


def _for_axis(rows: Value, axis: int, x: Value) -> Value:
    trailing = rank(x) - axis - 1
    return op.Unsqueeze(rows, list(range(2, 2 + trailing))) if trailing else rows


@symbolic(*(f"avg_pool{count}d" for count in _RANKS))
def average_pool(
    x: Value, kernel: Any, strides: Any, pads: Any, ceil: bool, counts_pads: bool, divisor: Any = None, *, site: Site
) -> Value:
    count = _spatial_count(site)
    kernel, strides, pads = (spread(item, count) for item in (kernel, strides or kernel, pads))
    ends = _end_pads(sizes(x)[-count:], kernel, strides, pads) if ceil else pads
    pool = functools.partial(op.AveragePool, kernel_shape=kernel, strides=strides)

    def average(y: Value) -> Value:
        if divisor:
            return pool(y, pads=pads + ends, count_include_pad=1) * (math.prod(kernel) / divisor)
        if ends == pads or not counts_pads or not any(pads):
            return pool(y, pads=pads + ends, count_include_pad=int(counts_pads and ends == pads))
        # The padding counts, but not what ceil_mode adds to it.
        real = [amount for pad, end in zip(pads, ends, strict=True) for amount in (pad, min(pad, end))]
        extra = [max(end - pad, 0) for pad, end in zip(pads, ends, strict=True)]
        return pool(padded(y, range(2, 2 + count), real), pads=[0] * count + extra, count_include_pad=0)

    return _batched(average, x, count)


@symbolic(*(f"max_pool{count}d{suffix}" for count in _RANKS for suffix in ("", "_with_indices")))
def maximum_pool(x: Value, kernel: Any, strides: Any, pads: Any, dilations: Any, ceil: bool, *, site: Site) -> Any:
    count = _spatial_count(site)
    kernel, strides, pads, dilations = (spread(item, count) for item in (kernel, strides or kernel, pads, dilations))
    if not x.dtype.is_floating_point():
        raise Untranslatable("ONNX's pooling takes no wide integers")
    spans = [dilation * (length - 1) + 1 for dilation, length in zip(dilations, kernel, strict=True)]
    ends = _end_pads(sizes(x)[-count:], spans, strides, pads) if ceil else pads
    if any(max(pad, end) >= length for pad, end, length in zip(pads, ends, kernel, strict=True)):
        raise Untranslatable("its padding is as large as its window")
    batch = with_rank(x, count + 2)
    values, indices = op.MaxPool(batch, kernel_shape=kernel, strides=strides, pads=pads + ends, dilations=dilations)
    if isinstance(site.result, Tensor):
        return with_rank(values, rank(x))
    plane = math.prod(sizes(x)[-count:])  # ONNX counts through the whole tensor, PyTorch within each plane
    return [with_rank(item, rank(x)) for item in (values, indices - op.Div(indices, plane) * plane)]


def _pool_whole(reduce: Callable[..., Tensor], count: int, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`avg_pool2d(x, x.shape[2:])` or a strip of it as a reduction, before tracing fixes the window's sizes."""
    given = dict(zip(("kernel_size", "stride", "padding"), args, strict=False)) | kwargs
    kernel = spread(given["kernel_size"], count)
    changes = (
        given.get("divisor_override") or given.get("return_indices") or len(args) > 5 or given.get("dilation", 1) != 1
    )
    if all_fixed(*kernel) or changes or any(spread(given.get("padding", 0), count)):
        return NotImplemented
    strides, axes = spread(given.get("stride") or kernel, count), range(-count, 0)
    whole = [axis for axis in axes if known(kernel[axis] == x.shape[axis])]
    if not all(axis in whole or (known(kernel[axis] == 1) and known(strides[axis] == 1)) for axis in axes):
        return NotImplemented
    return reduce(x, whole, keepdim=True) if whole else x.clone()


for _count in _RANKS:
    while_tracing(getattr(F, f"avg_pool{_count}d"))(functools.partial(_pool_whole, torch.mean, _count))
    while_tracing(getattr(F, f"max_pool{_count}d"))(functools.partial(_pool_whole, torch.amax, _count))


def _end_pads(lengths: Sequence[Size], spans: list[int], strides: list[int], pads: list[int]) -> list[int]:
    """Padding that gives the windows of ceil_mode, where no window starts in the padding, without that flag.

    The flag itself will not do: at the exporter's opset, onnx's shape inference counts a window that no runtime makes.
    """
    ends = []
    for length, span, stride, pad in zip(lengths, spans, strides, pads, strict=True):
        end = min(pad + stride - 1, span - 1)
        if all_fixed(length):
            end = max(end - (length + pad + end - span) % stride, min(pad, end))
        ends.append(end)
    return ends


@while_tracing(F.max_pool1d, torch.max_pool1d)
def max_pool_as_image(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """PyTorch's own for one axis fixes every size of its input."""
    if return_indices or all_fixed(*input.shape):
        return NotImplemented
    settings = zip((1, 1, 0, 1), (kernel_size, stride or kernel_size, padding, dilation), strict=True)
    kernel, step, pad, gap = ((row, *value) if isinstance(value, Sequence) else (row, value) for row, value in settings)
    return F.max_pool2d(input.unsqueeze(-2), kernel, step, pad, gap, ceil_mode).squeeze(-2)
