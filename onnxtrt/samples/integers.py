"""New whole numbers that mean what the sample's do: masks, lengths, indices, positions and token ids."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxtrt.core.signature import Shape

# How a dynamic dimension changes: its size in the sample, and now.
Change = tuple[int, int]
RECORD = 8  # a last axis up to this size may hold the fields of a box, a point or a pose


def resize(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """A copy, cropped or repeated along each axis, so that every value keeps its meaning. Empty becomes zeros."""
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = array.take(np.arange(size), axis, mode="wrap")
    return np.array(array, order="C")


def vary_mask(on: np.ndarray, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Another boolean pattern of the same kind: causal, padded at one end, or scattered. Constant counts as padded."""
    if on.ndim >= 2 and min(on.shape[-2:]) > 1:
        for flipped in (False, True):
            if ((on ^ flipped) == _causal(on.shape)).all():
                return np.broadcast_to(_causal(shape) ^ flipped, shape)
    for step in (1, -1):
        rows = on[..., ::step]
        lead = rows.flat[0]
        kept = rows == lead
        if kept[..., 0].all() and (kept[..., :-1] >= kept[..., 1:]).all():
            return (_padded(shape, rng) == lead)[..., ::step]
    mask = rng.permuted(resize(on, shape), axis=-1)
    for value in (False, True):  # a row with nothing to attend to has no meaningful result
        if (on == value).any(-1).all():
            mask[..., 0] = np.where((mask == value).any(-1), mask[..., 0], value)
    return mask


def vary_integers(sample: np.ndarray, shape: Shape, changes: Sequence[Change], rng: np.random.Generator) -> np.ndarray:
    """The sample's values in another order, which keeps counts, sums and distinctness."""
    if sample.size == 1:
        value = resize(sample, shape)
        return into_range(value - (value > 1) if not changes else value, sample, changes)
    if sample.dtype.kind == "f" and are_boxes(sample):
        values = resize(sample, shape)
        return rng.permutation(values.reshape(-1, shape[-1])).reshape(shape)
    if _counts_up(sample):
        return resize(sample[..., :1], shape) + np.arange(shape[-1], dtype=sample.dtype) + (not changes)
    if sample.shape[-1] > 2 and (sample[..., 1:] >= sample[..., :-1]).all():
        places = np.linspace(0, sample.shape[-1] - 1, shape[-1]).round().astype(int)
        return into_range(resize(sample[..., places], shape), sample, changes)
    axis = int(np.argmax(sample.shape))
    if _is_permutation(sample, axis):
        order = np.arange(shape[axis], dtype=sample.dtype).reshape([-1] + [1] * (len(shape) - axis - 1))
        return rng.permuted(np.broadcast_to(order, shape), axis=axis)
    values = into_range(resize(sample, shape), sample, changes)
    for other, size in enumerate(shape):
        if other == axis or size != sample.shape[other]:
            values = values.take(rng.permutation(size), other)
    return _distinct(values, sample, changes, rng) if changes and sample.size == max(sample.shape) else values


def into_range(
    values: np.ndarray, sample: np.ndarray, changes: Sequence[Change], as_indices: bool = False
) -> np.ndarray:
    """Bring what may be lengths of, or indices into, a dimension that has changed into its new range."""
    if sample.dtype.itemsize < 4 or not sample.size:  # pixels and audio
        return values
    least, most = sample.min().item(), sample.max().item()
    dimensions = sorted((old, new) for old, new in changes if -old <= least and most <= old)
    if not dimensions:
        return values
    if as_indices:
        return values % max(min(new for _, new in dimensions), 1)
    old, new = dimensions[0]
    if most == old and least >= 0:
        return -(-values.astype(np.int64) * new // max(old, 1))
    if new >= old:
        return values
    return np.maximum(values % max(new, 1), min(max(least, 0), 1))


def are_boxes(sample: np.ndarray) -> bool:
    """Whether short rows hold x1, y1, x2, y2 somewhere, with x1 < x2 and y1 < y2 in every row."""
    if not 4 <= sample.shape[-1] <= RECORD:
        return False
    ordered = np.asarray((sample[..., :-2] < sample[..., 2:]).reshape(-1, sample.shape[-1] - 2).all(0))
    return bool((ordered[:-1] & ordered[1:]).any())


def _distinct(
    values: np.ndarray, sample: np.ndarray, changes: Sequence[Change], rng: np.random.Generator
) -> np.ndarray:
    """Indices that do not repeat in the sample may be a scatter's, whose result is undefined if they do."""
    if sample.dtype.kind != "i" or len(np.unique(sample)) < sample.size or len(np.unique(values)) == values.size:
        return values
    dimensions = sorted((old, new) for old, new in changes if sample.max() < old)
    least, end = (0, dimensions[0][1]) if dimensions else (int(values.min()), int(values.max()) + 1)
    if not values.size <= end - least < 2**31:
        return values
    return least + rng.choice(end - least, values.shape, replace=False)


def _causal(shape: Shape) -> np.ndarray:
    return np.tri(shape[-2], shape[-1], k=shape[-1] - shape[-2], dtype=bool)


def _padded(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    width = shape[-1]
    lengths = rng.integers((width + 1) // 2, max(width, 2), (*shape[:-1], 1))
    if lengths.size > 1:
        lengths.flat[0] = width
    return np.arange(width) < lengths


def _counts_up(sample: np.ndarray) -> bool:
    return sample.shape[-1] > 2 and bool((np.diff(sample) == 1).all())


def _is_permutation(sample: np.ndarray, axis: int) -> bool:
    return bool((np.sort(np.moveaxis(sample, axis, -1)) == np.arange(sample.shape[axis])).all())
