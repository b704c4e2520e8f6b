"""Finding, among the results that a network may rightly give, the one that is closest to a result in question."""

from __future__ import annotations

import numpy as np

from onnxtrt.accuracy.measure import distance, mismatch, numeric, scale_of

_MOST_PAIRS = 1 << 24


class Closest:
    """`best` starts as `plain`, and with each alternative comes as near to `other` as the evidence allows."""

    def __init__(self, plain: np.ndarray, other: np.ndarray, limit: float | None) -> None:
        self.best, self._plain, self._other, self._limit = plain, plain, other, limit
        self._seen = [plain]

    def add(self, value: np.ndarray, between: bool) -> None:
        if value.shape != self._plain.shape or self._other.shape != self._plain.shape:
            self._seen.append(value)
            if self._has_the_right_rows():
                self.best = self._other
            return
        if between and value.dtype != bool:
            value = self._other.clip(np.minimum(value, self._plain), np.maximum(value, self._plain))
        self.best = np.where(distance(value, self._other) < distance(self.best, self._other), value, self.best)

    def _has_the_right_rows(self) -> bool:
        """For a list whose length depends on thresholds: each row is possible, each certain one is there, in order."""
        arrays = [self._other, *self._seen]
        if len({array.ndim for array in arrays}) > 1 or self._other.dtype != self._plain.dtype:
            return False
        varying = [axis for axis in range(self._plain.ndim) if len({array.shape[axis] for array in arrays}) > 1]
        if len(varying) != 1:
            return False
        width = int(np.prod(np.delete(self._plain.shape, varying[0])))
        rows, *lists = (np.moveaxis(array, varying[0], 0).reshape(array.shape[varying[0]], width) for array in arrays)
        lengths = [len(found) for found in lists]
        if not min(lengths) <= len(rows) <= max(lengths) or len(rows) * max(lengths) * width > _MOST_PAIRS:
            return any(not mismatch(value, self._other) and np.array_equal(value, self._other) for value in self._seen)
        allowed = self._allowed(np.concatenate(lists))
        if not _matches(rows, np.concatenate(lists), allowed).any(1).all():
            return False
        certain = np.logical_and.reduce([_matches(lists[0], found, allowed).any(1) for found in lists])
        return _in_order(_matches(lists[0][certain], rows, allowed))

    def _allowed(self, rows: np.ndarray) -> np.ndarray:
        scale = scale_of(rows)
        return (self._limit or 0) * np.broadcast_to(scale.channels, rows.shape).max(0, initial=0)


def _matches(rows: np.ndarray, others: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    return (np.abs(numeric(rows)[:, None] - numeric(others)[None]) <= allowed).all(-1)


def _in_order(matches: np.ndarray) -> bool:
    """Whether each row of a table of matches has one to the right of the row before's."""
    start = 0
    for row in matches:
        if not row[start:].any():
            return False
        start += int(row[start:].argmax()) + 1
    return True
