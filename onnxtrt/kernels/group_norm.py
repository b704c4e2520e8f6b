"""A group norm with its activation in Triton. Importing this module needs Triton, which is optional.

Each tile gives its channels' means and the squares around them, and those are then combined. Sums of plain squares
would lose a small variance beside a large mean.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

_PIXELS, _CHANNELS, _WARPS = 256, 32, 8  # of a tile
_MOMENTS = 1024  # that are combined at a time


def normalize(x: Tensor, affine: Tensor, groups: int, epsilon: float, activation: str) -> Tensor:
    """`x` and the result are [batch, height, width, channel]. `affine` has the scales, and then the shifts."""
    if x.numel() >= 2**30:
        raise NotImplementedError("its offsets have 32 bits")
    x, (batch, height, width, channels) = x.contiguous(), x.shape
    y, pixels, members = torch.empty_like(x), height * width, channels // groups
    tiles = triton.cdiv(pixels, _PIXELS)
    means, squares = (x.new_empty(batch, channels, tiles, dtype=torch.float32) for _ in range(2))
    statistics = x.new_empty(batch, groups, 2, dtype=torch.float32)
    grid = (batch * tiles * triton.cdiv(channels, _CHANNELS),)
    _measure[grid](x, means, squares, pixels, channels, _PIXELS, _CHANNELS, num_warps=_WARPS)
    rounds = triton.cdiv(members * tiles, _MOMENTS)
    _combine[batch * groups,](means, squares, statistics, pixels, members, epsilon, _PIXELS, _MOMENTS, rounds)
    sizes = pixels, channels, members
    _apply[grid](x, y, statistics, affine.contiguous(), *sizes, activation, _PIXELS, _CHANNELS, num_warps=_WARPS)
    return y


@triton.jit
def _tile(
    pixels: tl.tensor, channels: tl.tensor, PIXELS: tl.constexpr, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's image, its tile there, its channels, the offsets of its elements, and which of those exist."""
    blocks, tiles = tl.cdiv(channels, CHANNELS), tl.cdiv(pixels, PIXELS)
    image, tile = tl.program_id(0) // (blocks * tiles), tl.program_id(0) // blocks % tiles
    pixel = (tile * PIXELS + tl.arange(0, PIXELS))[:, None]
    channel = (tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    return image, tile, channel, (image * pixels + pixel) * channels + channel, (pixel < pixels) & (channel < channels)


@triton.jit(do_not_specialize=["pixels"])  # so that layers share one compilation
def _measure(
    x: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    pixels: tl.int32,
    channels: tl.tensor,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    image, tile, channel, offsets, exists = _tile(pixels, channels, PIXELS, CHANNELS)
    values = tl.load(x + offsets, exists, 0.0).to(tl.float32)
    mean = tl.sum(values, 0, keep_dims=True) / tl.minimum(pixels - tile * PIXELS, PIXELS)
    centred = tl.where(exists, values - mean, 0.0)
    place = (image * channels + channel) * tl.cdiv(pixels, PIXELS) + tile
    tl.store(means + place, mean, channel < channels)
    tl.store(squares + place, tl.sum(centred * centred, 0, keep_dims=True), channel < channels)


@triton.jit(do_not_specialize=["pixels", "members"])
def _combine(
    means: tl.tensor,
    squares: tl.tensor,
    statistics: tl.tensor,
    pixels: tl.int32,
    members: tl.int32,
    epsilon: tl.float32,
    PIXELS: tl.constexpr,
    MOMENTS: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    """Gives one group of one image its mean, and the reciprocal of its standard deviation."""
    tiles = tl.cdiv(pixels, PIXELS)
    count, first = members * tiles, tl.program_id(0) * members * tiles
    total, spread = tl.full((MOMENTS,), 0.0, tl.float32), tl.full((MOMENTS,), 0.0, tl.float32)
    for done in range(ROUNDS):
        index = done * MOMENTS + tl.arange(0, MOMENTS)
        weight = tl.minimum(pixels - index % tiles * PIXELS, PIXELS)
        total += weight * tl.load(means + first + index, index < count, 0.0)
    mean = tl.sum(total, 0) / (members * pixels)
    for done in range(ROUNDS):
        index = done * MOMENTS + tl.arange(0, MOMENTS)
        weight = tl.minimum(pixels - index % tiles * PIXELS, PIXELS)
        distance = tl.where(index < count, tl.load(means + first + index, index < count, 0.0) - mean, 0.0)
        spread += tl.load(squares + first + index, index < count, 0.0) + weight * distance * distance
    tl.store(statistics + 2 * tl.program_id(0), mean)
    tl.store(statistics + 2 * tl.program_id(0) + 1, tl.rsqrt(tl.sum(spread, 0) / (members * pixels) + epsilon))


@triton.jit(do_not_specialize=["pixels", "members"])
def _apply(
    x: tl.tensor,
    y: tl.tensor,
    statistics: tl.tensor,
    affine: tl.tensor,
    pixels: tl.int32,
    channels: tl.tensor,
    members: tl.int32,
    ACTIVATION: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    image, _, channel, offsets, exists = _tile(pixels, channels, PIXELS, CHANNELS)
    group, is_channel = statistics + (image * channels + channel) // members * 2, channel < channels
    scale = tl.load(group + 1, is_channel, 0.0) * tl.load(affine + channel, is_channel, 0.0)
    centred = tl.load(x + offsets, exists, 0.0).to(tl.float32) - tl.load(group, is_channel, 0.0)
    result = centred * scale + tl.load(affine + channels + channel, is_channel, 0.0)
    if ACTIVATION == "relu":
        result = tl.where(result < 0, 0.0, result)
    if ACTIVATION == "silu":
        result *= tl.sigmoid(result)
    tl.store(y + offsets, result.to(y.dtype.element_ty), exists)
