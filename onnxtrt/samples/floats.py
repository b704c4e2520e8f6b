"""New real numbers with the sample's distribution, and with its structure where it shows one."""

from __future__ import annotations

import numpy as np

from onnxtrt.core.signature import Shape
from onnxtrt.samples.integers import RECORD, are_boxes, resize

_MOST_INSPECTED = 1 << 16


def vary_floats(sample: np.ndarray, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Independent random values where the sample looks like noise, else the sample itself, moved about and rescaled."""
    if sample.size < 2 or not np.isfinite(sample).all():
        return nudge(sample, shape, rng)
    if sample.min() >= 0 and sample.shape[-1] > 1 and np.allclose(sample.sum(-1), 1, atol=1e-3):
        weights = _resample(sample, shape, rng) + 1e-6
        return weights / weights.sum(-1, keepdims=True)
    if _is_matrix(sample):
        return nudge(sample, shape, rng)
    for sign in (1, -1):
        if sample.shape[-1] > 2 and sample.size > 4 and (sign * np.diff(sample) >= 0).all():
            return sign * np.sort(sign * _resample(sample, shape, rng))
    if _is_records(sample):
        return _mix_records(sample, shape, rng)
    patch = resize(sample, _cropped(sample.shape)).astype(np.float64)
    uneven = [axis for axis in range(sample.ndim) if _differs_along(patch, axis)]
    if uneven or _is_smooth(patch):
        even = tuple(axis for axis in range(sample.ndim) if axis not in uneven)
        moved = np.flip(sample, even or -1) if even or _is_smooth(patch) else sample
        return nudge(moved, shape, rng)
    return _resample(sample, shape, rng)


def nudge(sample: np.ndarray, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """The sample, a little smaller and without the ties that repeating it makes. Zeros, ones and the like stay."""
    values = resize(sample, shape)
    noise = rng.uniform(0.98, 1, shape)
    if sample.ndim >= 2 and shape[-1] == shape[-2]:
        noise = (noise + noise.swapaxes(-1, -2)) / 2
    return np.where(values == np.round(values), values, values * noise * rng.uniform(0.8, 0.95))


def _resample(sample: np.ndarray, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Random values from the sample's quantiles, interpolated so that values do not repeat."""
    flat = sample.reshape(-1)
    quantiles = np.sort(flat if flat.size <= _MOST_INSPECTED else rng.choice(flat, _MOST_INSPECTED)).astype(np.float64)
    places = rng.uniform(0, quantiles.size - 1, shape)
    below = places.astype(np.intp)
    return quantiles[below] + (places - below) * np.diff(quantiles)[below]


def _mix_records(sample: np.ndarray, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Weighted means of two records meet every linear inequality that all records do, such as x1 < x2."""
    rows = sample.reshape(-1, sample.shape[-1])
    count = int(np.prod(shape[:-1]))
    first, second = (rows[rng.permutation(max(count, len(rows)))[:count] % len(rows)] for _ in range(2))
    mixed = (first + rng.uniform(0.05, 0.35, (count, 1)) * (second - first)) * rng.uniform(0.9, 1, (count, 1))
    whole = (rows == np.round(rows)).all(0)
    return resize(np.where(whole, first, mixed).reshape(*shape[:-1], rows.shape[1]), shape)


def _is_records(sample: np.ndarray) -> bool:
    if not 2 <= sample.shape[-1] <= RECORD:
        return False
    rows = sample.reshape(-1, sample.shape[-1])[:256]
    if (rows == np.round(rows)).all(0).any():
        return True
    ordered = (rows[:, :, None] < rows[:, None, :]).all(0)
    return are_boxes(rows) or bool(len(rows) >= 12 and ordered.any())


def _is_matrix(sample: np.ndarray) -> bool:
    """Symmetric, triangular or with a heavy diagonal: something that the model may invert or factorise."""
    if sample.ndim < 2 or sample.shape[-1] != sample.shape[-2] or sample.shape[-1] < 2:
        return False
    square = sample.reshape(-1, *sample.shape[-2:])[:8]
    diagonal = np.eye(square.shape[-1], dtype=bool)
    heavy = np.abs(square[:, diagonal]).mean() > 2.5 * np.abs(square[:, ~diagonal]).mean()
    triangular = not np.triu(square, 1).any() or not np.tril(square, -1).any()
    return bool(heavy or triangular or np.allclose(square, square.swapaxes(1, 2)))


def _cropped(shape: Shape) -> Shape:
    sizes = list(shape)
    while np.prod(sizes) > _MOST_INSPECTED:
        sizes[int(np.argmax(sizes))] //= 2
    return tuple(sizes)


def _differs_along(sample: np.ndarray, axis: int) -> bool:
    """Whether the slices along an axis have their own levels or spreads, as features and colour channels do."""
    slices = np.moveaxis(sample, axis, 0).reshape(sample.shape[axis], -1)
    if len(slices) < 2 or slices.shape[1] < 4:
        return False
    spreads = slices.std(1)
    levels = slices.mean(1).var() * slices.shape[1] > 12 * np.mean(spreads**2)
    return bool(levels or spreads.max() > 8 * np.quantile(spreads, 0.25))


def _is_smooth(sample: np.ndarray) -> bool:
    """Whether neighbours are alike, as in an image or a sound."""
    axis = int(np.argmax(sample.shape))
    return sample.shape[axis] >= 16 and bool(np.mean(np.diff(sample, axis=axis) ** 2) < 0.5 * sample.var())
