"""The second gate: the root mean square of the error, against how much the right values vary about their mean.

The first gate holds the largest error against the largest value. It cannot see a fault in values that are small, or
that vary little about a large mean. This one is applied to the whole output, and to each channel along every axis.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from onnxtrt.validating.scales import SMALLEST_CHANNEL, Scale

# Each of these multiplies the tolerance. docs/validation.md has the figures of right engines that they rest on.
WHOLE_FACTOR, CHANNEL_FACTOR = 2, 8
_FEWEST_VALUES = 8  # with fewer, a spread says nothing
_LEAST_SPREAD = 1 / 64  # of the values' own size, since even constant values are rounded
_OVER_NOISE = 2  # simulated rounding is itself about three times the real one
_OVER_OTHER_CHANNELS = 4


@dataclasses.dataclass(frozen=True)
class RelativeL2:
    """`whole` is the figure for the whole output. `error` is the worst one over its factor, to hold against the
    tolerance; `place` says where that is, and `count` is the number of values there."""

    whole: float | None = None
    error: float = 0.0
    place: str = ""
    count: int = 0


def relative_l2(
    gap: np.ndarray, want: np.ndarray, scale: Scale, limit: float, noise: np.ndarray | None = None
) -> RelativeL2:
    """`gap` is the distance of each value from `want`. Where `noise`, the distance that simulated rounding moves each
    value, accounts for the error, that does not count."""
    ordinary = scale.ordinary
    if (size := want.size if ordinary is None else int(np.count_nonzero(ordinary))) < _FEWEST_VALUES:
        return RelativeL2()

    def scaled(array: np.ndarray) -> np.ndarray:  # so that no square overflows
        return (array if ordinary is None else np.where(ordinary, array, 0)) / scale.top

    def mean(array: np.ndarray, axes: tuple[int, ...], count: np.ndarray | int) -> np.ndarray:
        return array.sum(axes, keepdims=True, where=True if ordinary is None else ordinary) / np.maximum(count, 1)

    values, squares = scaled(want), np.square(scaled(gap))
    noise_squares = None if noise is None else np.square(scaled(np.where(np.isfinite(noise), noise, 0)))
    channel_axes = [axis for axis, length in enumerate(want.shape) if 1 < length <= want.size // _FEWEST_VALUES]
    worst = RelativeL2()
    for axis in (None, *channel_axes):
        axes = tuple(other for other in range(want.ndim) if other != axis)
        count = (
            size // (1 if axis is None else want.shape[axis]) if ordinary is None else ordinary.sum(axes, keepdims=True)
        )
        centre, error = mean(values, axes, count), np.sqrt(mean(squares, axes, count))
        offsets = np.abs(values - centre) if values.dtype.kind == "c" else values - centre
        spread = np.sqrt(mean(np.square(offsets, out=offsets), axes, count))
        relative = error / np.maximum(np.maximum(spread, _LEAST_SPREAD * np.abs(centre)), SMALLEST_CHANNEL)
        figures = np.where(count >= _FEWEST_VALUES, relative / (WHOLE_FACTOR if axis is None else CHANNEL_FACTOR), 0)
        failing = figures > limit
        explained = (
            np.zeros_like(error) if noise_squares is None else _OVER_NOISE * np.sqrt(mean(noise_squares, axes, count))
        )
        if 0 < np.count_nonzero(failing) <= failing.size / 2 and (usual := error[~failing & (spread > 0)]).size:
            # A channel that happens to be small is a sum of the same terms as the others, and is rounded as they are.
            explained = np.maximum(explained, _OVER_OTHER_CHANNELS * np.median(usual))
        figures = np.where(failing & (error <= explained), 0, figures)
        if axis is None:
            worst = RelativeL2(relative.item())
        if figures.max() > worst.error:
            at = int(figures.argmax())
            where = "the whole output" if axis is None else f"channel {at} of axis {axis}"
            place = f"the relative L2 error about the mean is {relative.flat[at]:.3g} in {where}"
            worst = RelativeL2(worst.whole, float(figures.max()), place, int((count * (figures > limit)).sum()))
    return worst
