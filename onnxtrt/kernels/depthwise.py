"""A depthwise convolution in Triton. Importing this module needs Triton, which is optional."""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

_ROWS = 7, 8  # of the output for each program, which then reads most pixels once for several of them
_PLACES, _CHANNELS = 16, 32  # of each of those rows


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
    strip = min(_ROWS, key=lambda count: -rows % count)
    places = batch * triton.cdiv(rows, strip) * columns
    _convolve[triton.cdiv(places, _PLACES) * triton.cdiv(channels, _CHANNELS),](
        *(x, weight, weight if bias is None else bias, y, places, channels, height, width, rows, columns),
        *(*weight.shape[:2], *strides, *pads, bias is not None, relu, strip, _PLACES, _CHANNELS),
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
    ROWS: tl.constexpr,
    PLACES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A place is one column of a strip of `ROWS` rows of the output."""
    blocks, strips = (channels + CHANNELS - 1) // CHANNELS, (rows + ROWS - 1) // ROWS
    place = (tl.program_id(0) // blocks * PLACES + tl.arange(0, PLACES))[:, None]
    channel = (tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    column, row, image = place % columns, place // columns % strips * ROWS, place // (columns * strips)
    is_channel, top = channel < channels, row * ROW_STRIDE - ROW_PAD
    is_real = (place < places) & is_channel
    start = tl.full((PLACES, CHANNELS), 0.0, tl.float32)
    if HAS_BIAS:
        start += tl.load(bias + channel, is_channel, 0.0).to(tl.float32)
    totals: tl.tuple = ()
    for _ in tl.static_range(ROWS):
        totals += (start,)
    for across in range(WINDOW_WIDTH):
        source_column = column * COLUMN_STRIDE - COLUMN_PAD + across
        is_inside = is_real & (source_column >= 0) & (source_column < width)
        source = x + ((image * height + top) * width + source_column) * channels + channel
        pixels: tl.tuple = ()
        for down in tl.static_range((ROWS - 1) * ROW_STRIDE + WINDOW_HEIGHT):
            exists = is_inside & (top + down >= 0) & (top + down < height)
            pixels += (tl.load(source + down * width * channels, exists, 0.0).to(tl.float32),)
        for down in tl.static_range(WINDOW_HEIGHT):
            tap = tl.load(weight + (down * WINDOW_WIDTH + across) * channels + channel, is_channel, 0.0).to(tl.float32)
            sums: tl.tuple = ()
            for index in tl.static_range(ROWS):
                sums += (totals[index] + pixels[index * ROW_STRIDE + down] * tap,)
            totals = sums
    target = y + ((image * rows + row) * columns + column) * channels + channel
    for index in tl.static_range(ROWS):
        total = tl.where(totals[index] < 0, 0.0, totals[index]) if RELU else totals[index]
        tl.store(target + index * columns * channels, total.to(y.dtype.element_ty), is_real & (row + index < rows))
