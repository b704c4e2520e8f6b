"""A depthwise convolution in Triton. Importing this module needs Triton, which is optional."""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

_ROWS = 4  # of the output for each program, which then reads most pixels once for several of them
_ELEMENTS, _CHANNELS = 1024, 32  # of each of those rows


def depthwise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    pads: Sequence[int],
    relu: bool = False,
) -> Tensor:
    """`x` and the result are [batch, height, width, channel], and `weight` is [height, width, channel].

    Each axis is padded with as many zeros on both sides.
    """
    x, weight = x.contiguous(), weight.contiguous()
    batch, height, width, channels = x.shape
    sides = zip(x.shape[1:3], weight.shape[:2], strides, pads, strict=True)
    rows, columns = ((size + 2 * pad - window) // stride + 1 for size, window, stride, pad in sides)
    y = x.new_empty(batch, rows, columns, channels)
    if max(x.numel(), y.numel()) >= 2**30:
        raise NotImplementedError("its offsets have 32 bits")
    places = batch * triton.cdiv(rows, _ROWS) * columns
    along = _ELEMENTS // _CHANNELS
    _convolve[triton.cdiv(places, along) * triton.cdiv(channels, _CHANNELS),](
        *(x, weight, weight if bias is None else bias, y, places, channels, height, width, rows, columns),
        *(*weight.shape[:2], *strides, *pads, bias is not None, relu, along, _CHANNELS),
    )
    return y


@triton.jit(do_not_specialize=["places", "height", "width", "rows", "columns"])  # so that layers share one compilation
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    places: tl.int32,
    channels: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    WINDOW_HEIGHT: tl.constexpr,
    WINDOW_WIDTH: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    ROW_PAD: tl.constexpr,
    COLUMN_PAD: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    RELU: tl.constexpr,
    PLACES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A place is one column of a strip of four rows of the output."""
    blocks, strips = (channels + CHANNELS - 1) // CHANNELS, (rows + 3) // 4
    place = (tl.program_id(0) // blocks * PLACES + tl.arange(0, PLACES))[:, None]
    channel = (tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    column, row, image = place % columns, place // columns % strips * 4, place // (columns * strips)
    is_channel = channel < channels
    is_real = (place < places) & is_channel
    first = tl.full((PLACES, CHANNELS), 0.0, tl.float32)
    if HAS_BIAS:
        first += tl.load(bias + channel, is_channel, 0.0).to(tl.float32)
    second, third, fourth = first, first, first
    for across in range(WINDOW_WIDTH):
        source_column = column * COLUMN_STRIDE - COLUMN_PAD + across
        is_inside = is_real & (source_column >= 0) & (source_column < width)
        taps, step = weight + across * channels + channel, WINDOW_WIDTH * channels
        for down in tl.static_range(3 * ROW_STRIDE + WINDOW_HEIGHT):
            source_row = row * ROW_STRIDE - ROW_PAD + down
            source = x + ((image * height + source_row) * width + source_column) * channels + channel
            pixel = tl.load(source, is_inside & (source_row >= 0) & (source_row < height), 0.0).to(tl.float32)
            first = _tapped(first, pixel, taps, step, is_channel, down, WINDOW_HEIGHT)
            second = _tapped(second, pixel, taps, step, is_channel, down - ROW_STRIDE, WINDOW_HEIGHT)
            third = _tapped(third, pixel, taps, step, is_channel, down - 2 * ROW_STRIDE, WINDOW_HEIGHT)
            fourth = _tapped(fourth, pixel, taps, step, is_channel, down - 3 * ROW_STRIDE, WINDOW_HEIGHT)
    target = y + ((image * rows + row) * columns + column) * channels + channel
    _store(target, first, is_real, RELU)
    _store(target + columns * channels, second, is_real & (row + 1 < rows), RELU)
    _store(target + 2 * columns * channels, third, is_real & (row + 2 < rows), RELU)
    _store(target + 3 * columns * channels, fourth, is_real & (row + 3 < rows), RELU)


@triton.jit
def _tapped(
    total: tl.tensor,
    pixel: tl.tensor,
    taps: tl.tensor,
    step: tl.tensor,
    is_channel: tl.tensor,
    TAP: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    if TAP >= 0:  # noqa: SIM102 (the two tests are made while compiling)
        if TAP < COUNT:
            total += pixel * tl.load(taps + TAP * step, is_channel, 0.0).to(tl.float32)
    return total


@triton.jit
def _store(target: tl.tensor, total: tl.tensor, is_real: tl.tensor, RELU: tl.constexpr) -> None:
    if RELU:
        total = tl.where(total < 0, 0.0, total)
    tl.store(target, total.to(target.dtype.element_ty), is_real)
