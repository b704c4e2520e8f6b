"""Reading a tensor between its elements, with Gather."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from onnxtrt.core.filters import cubic_kernel
from onnxtrt.ir.emit import Emitter, Size
from onnxtrt.ir.graph import Tensor
from onnxtrt.surgery.indexing.idioms import move_axis, reshape


@dataclasses.dataclass(frozen=True)
class Tap:
    """One neighbour of each point along one axis. `index` is always in range; where not `valid`, zero is read."""

    index: Tensor
    weight: Tensor
    valid: Tensor | None = None


def neighbours(op: Emitter, position: Tensor, *, cubic: bool = False) -> list[tuple[Tensor, Tensor]]:
    """The index and weight of each element that contributes to float32 positions. The indices may be out of range."""
    floor = op.Floor(position)
    base, fraction = op.cast(floor, np.int64), op.Sub(position, floor)
    if cubic:
        return [(op.Add(base, step), cubic_kernel(op, op.Sub(fraction, step))) for step in (-1, 0, 1, 2)]
    return [(base, op.Sub(1, fraction)), (op.Add(base, 1), fraction)]


def corners(op: Emitter, x: Tensor, image: Tensor, taps: Sequence[Sequence[Tap]]) -> Iterator[Tensor]:
    """The weighted value at each combination of one tap an axis, with the channels last.

    `x` is [images, channels, *sizes]. `image` and the taps broadcast against each other to the shape of the points.
    """
    count, channels, *sizes = op.dims(x)
    rows = reshape(op, move_axis(op, x, 1, -1), [op.size("Mul", count, *sizes), channels])
    for corner in itertools.product(*taps):
        values = op.Gather(rows, _row(op, image, corner, sizes), axis=0)
        weight = functools.reduce(op.Mul, [tap.weight for tap in corner])
        values = op.Mul(values, op.Unsqueeze(op.cast(weight, op.dtype(x)), [-1]))
        masks = [tap.valid for tap in corner if tap.valid is not None]
        yield op.Where(op.Unsqueeze(functools.reduce(op.And, masks), [-1]), values, 0) if masks else values


def interpolate(op: Emitter, x: Tensor, image: Tensor, taps: Sequence[Sequence[Tap]]) -> Tensor:
    """The sum of `corners`."""
    return functools.reduce(op.Add, corners(op, x, image, taps))


def _row(op: Emitter, image: Tensor, corner: Sequence[Tap], sizes: Sequence[Size]) -> Tensor:
    row = image
    for tap, size in zip(corner, sizes, strict=True):
        row = op.Add(op.Mul(row, size), tap.index)
    return row
