"""The size against which each element of an output is judged."""

from __future__ import annotations

import functools

import numpy as np

_GAP = 16  # between two groups of channels that hold different kinds of quantity
SMALLEST_CHANNEL = 2.0**-13  # of the output's scale; enough for scores beside the boxes of an 8K image
_RECORD = 16  # an axis up to this size may hold fields whose scales fall off without one wide gap
_MANY = 16  # a channel needs this many values for its scale to mean something
_SCORE = 0.1  # a channel at least this large is not small by cancellation
_ZERO = 1e-4  # the scale of an output that is all zeros
_BOX, _WIDEST_DETECTION = 4, 64  # columns; a detection may also have key points or the weights of a mask
_LABEL, _LARGEST_LABEL = 8, 2048  # the scale of a class number, at which no default tolerance reaches the next one
_MASKED = 9e3  # masks hide a position with -1e4 or less


class Scale:
    """`top` is the largest magnitude, leaving out infinities and the constants that stand for them in masks.

    `channels` has the scale of each element, where channels that are far smaller than the rest go by their own.
    `sure` is the same, without the channels that may be small by chance or by cancellation. Both broadcast.
    """

    def __init__(self, want: np.ndarray) -> None:
        self._want = want

    @property
    def top(self) -> float:
        return self._scales[0]

    @property
    def channels(self) -> np.ndarray:
        return self._scales[1]

    @property
    def sure(self) -> np.ndarray:
        return self._scales[2]

    @property
    def ordinary(self) -> np.ndarray | None:
        """Where the values are finite and no mask constants; None if that is everywhere."""
        return self._scales[3]

    @functools.cached_property
    def _scales(self) -> tuple[float, np.ndarray, np.ndarray, np.ndarray | None]:
        sizes, ordinary = np.abs(self._want), None
        if not np.isfinite(sizes.max(initial=0)):
            ordinary = np.isfinite(sizes)
            sizes = np.where(ordinary, sizes, 0)
        masked = _mask_constants(self._want, sizes)
        plain = sizes if masked is None else np.where(masked, 0, sizes)
        top = float(plain.max(initial=0)) or _ZERO
        channels = sure = np.asarray(top, sizes.dtype)
        for axis in (axis for axis, size in enumerate(plain.shape) if size > 1 and plain.size):
            if found := _along(plain, axis, top):
                channels, sure = np.minimum(channels, found[0]), np.minimum(sure, found[1])
        if top > _LABEL and (labels := _label_columns(self._want)).any():
            channels, sure = (np.where(labels, np.minimum(each, _LABEL), each) for each in (channels, sure))
        if masked is not None:
            channels, sure = np.where(masked, sizes, channels), np.where(masked, sizes, sure)
            ordinary = ~masked if ordinary is None else ordinary & ~masked
        return top, channels, sure, ordinary


def _label_columns(want: np.ndarray) -> np.ndarray:
    """In rows of a box, a score and a class, the one or two columns of whole numbers among those of real ones."""
    if want.ndim < 2 or want.dtype.kind == "c" or not want.size or not _BOX < want.shape[-1] <= _WIDEST_DETECTION:
        return np.zeros((), bool)
    rows = want.reshape(-1, want.shape[-1])
    whole = (rows == np.floor(rows)).all(0)
    labels = whole & rows.any(0) & (rows >= 0).all(0) & (rows <= _LARGEST_LABEL).all(0)
    return labels & (np.count_nonzero(whole) <= 2)


def _mask_constants(want: np.ndarray, sizes: np.ndarray) -> np.ndarray | None:
    """Where masked logits hold -1e4 or the lowest float, beside which any error would look small."""
    top = sizes.max(initial=0)
    if top < _MASKED or want.dtype.kind == "c":
        return None
    masked = (sizes > 0.9 * top) & ((want < 0) | (top >= 1e9))
    rest = np.where(masked, 0, sizes).max()
    return masked if masked.any() and 0 < rest < top / 100 else None


def _along(sizes: np.ndarray, axis: int, top: float) -> tuple[np.ndarray, np.ndarray] | None:
    """(`channels`, `sure`) for one axis, or None if its channels are of one scale."""
    others = tuple(other for other in range(sizes.ndim) if other != axis)
    peaks = sizes.max(others)
    levels = np.unique(peaks[peaks > 0])[::-1]
    if len(levels) < 2 or levels[-1] * _GAP > top:
        return None
    gaps = levels[1:][levels[1:] <= levels[:-1] / _GAP].tolist()
    starts = set(gaps)
    if len(peaks) <= _RECORD and sizes.size >= _MANY * len(peaks):
        head = top
        for level in levels.tolist():
            if level in starts or level * _GAP <= head:
                starts.add(head := level)
    if not starts:
        return None
    channels, sure = np.full_like(peaks, top), np.full_like(peaks, top)
    for start in sorted(starts, reverse=True):
        members = peaks <= start
        channels[members] = max(start, top * SMALLEST_CHANNEL)
        if start in gaps and start >= _SCORE and _is_dense(sizes.compress(members & (peaks > 0), axis)):
            sure[members] = channels[members]
    shape = [-1 if other == axis else 1 for other in range(sizes.ndim)]
    return channels.reshape(shape), sure.reshape(shape)


def _is_dense(sizes: np.ndarray) -> bool:
    """A channel that a ReLU has all but switched off is not."""
    return bool(np.count_nonzero(sizes) >= max(_MANY, 0.75 * sizes.size))
