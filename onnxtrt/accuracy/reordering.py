"""Recognising a list of results, such as detections, that is the same but for its order and a few marginal entries."""

import numpy as np

from onnxtrt.accuracy.kinds import is_float
from onnxtrt.network import Feed

_LEAST_SHARED = 0.75
_COLUMNS, _ROWS = 64, 2000  # that are compared, at most


def shared_rows(got: Feed, want: Feed, tolerance: float) -> float | None:
    """The least share of rows that an output has in common with the reference, if rows have moved and most are shared.

    None for any other difference: one that leaves each row in its place is an error in the values.
    """
    if got.keys() != want.keys():
        return None
    least, moved = 1.0, False
    for name, theirs in want.items():
        ours = got[name]
        if (ours.shape[1:], ours.ndim, ours.dtype) != (theirs.shape[1:], theirs.ndim, theirs.dtype):
            return None
        if not (ours.size and theirs.size):
            least = min(least, float(ours.size == theirs.size))
            continue
        close = _closeness(np.atleast_1d(ours), np.atleast_1d(theirs), tolerance)
        least = min(least, close.any(0).mean(), close.any(1).mean())
        steps = min(close.shape)
        moved |= close.shape[0] != close.shape[1] or bool((close[:, :steps].any(0) & ~close.diagonal()).any())
    return least if moved and least >= _LEAST_SHARED else None


def _closeness(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> np.ndarray:
    """Whether our row i is their row j."""
    a, b = (array[:_ROWS].reshape(min(len(array), _ROWS), -1) for array in (ours, theirs))
    columns = np.unique(np.linspace(0, a.shape[1] - 1, _COLUMNS).astype(int))
    a, b = a[:, columns].astype(np.float64), b[:, columns].astype(np.float64)
    limit = tolerance * np.abs(theirs[np.isfinite(theirs)]).max(initial=0) if is_float(theirs.dtype) else 0
    return np.stack([(np.abs(b - row) <= limit).all(1) for row in a])
