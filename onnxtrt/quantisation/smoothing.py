"""Moving an activation's outliers into the weights, as SmoothQuant does (Xiao et al., 2023).

A few channels of a transformer's activations are dozens of times larger than the rest, which one int8 scale then rounds
to nothing. Those channels are scaled down before the quantiser, and their weights up, so the product is the same.
"""

from __future__ import annotations

import numpy as np

# A peak that is low by chance must not set a range, so none counts as less than twice that of 90% of the channels.
_ORDINARY, _HEADROOM = 0.9, 2
_STRENGTHS = ((0.25, 0), (0.5, 0), (0.75, 0), (1, 0), (0.5, 0.5), (0.75, 0.25))  # powers of the two sides' peaks
_WORTHWHILE = 0.5  # of the squared error; smoothing costs a multiplication
_MOST = 2.0**12  # so that the multipliers are normal float16 numbers


class Channels:
    """The peak and the mean square of each channel along the last axis, over all calls."""

    def __init__(self, count: int) -> None:
        self.peaks, self._squares, self._rows = np.zeros(count), np.zeros(count), 0

    def add(self, values: np.ndarray) -> None:
        rows = np.abs(np.nan_to_num(values, posinf=0, neginf=0), dtype=np.float64).reshape(-1, len(self.peaks))
        self.peaks = np.maximum(self.peaks, rows.max(0, initial=0))
        self._squares, self._rows = self._squares + np.square(rows).sum(0), self._rows + len(rows)

    @property
    def mean_squares(self) -> np.ndarray:
        return self._squares / max(self._rows, 1)


def multipliers(channels: Channels, weights: np.ndarray) -> np.ndarray | None:
    """For the activation, or None if they would gain little. `weights` has a row for each of its channels."""
    floor = min(_HEADROOM * np.quantile(channels.peaks, _ORDINARY), channels.peaks.max())
    peaks, sizes = np.maximum(channels.peaks, floor), np.abs(weights)
    if not peaks.all() or not sizes.any():
        return None
    weight_peaks, row_squares = sizes.max(1).clip(sizes.max() / _MOST), np.square(sizes).sum(1, dtype=np.float64)

    def error(scale: np.ndarray) -> float:
        """What rounding the activation, and then the weights, is expected to add to the product's squared error."""
        steps = (sizes / scale[:, None]).max(0).astype(np.float64)
        of_activation = np.square((peaks * scale).max()) * (row_squares / np.square(scale)).sum()
        return float(of_activation + (channels.mean_squares * np.square(scale)).sum() * np.square(steps).sum())

    factors = (peaks**own / weight_peaks**other for own, other in _STRENGTHS)
    candidates = [(factor.min() / factor).clip(1 / _MOST).astype(np.float16).astype(np.float32) for factor in factors]
    best = min(candidates, key=error)
    return best if error(best) < _WORTHWHILE * error(np.ones_like(best)) else None
