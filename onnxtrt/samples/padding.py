"""Masks as later calls bring them: padded on the left, and with rows that see nothing."""

from __future__ import annotations

import numpy as np

from onnxtrt.core.dtypes import is_float

_HIDING = -1e3  # an additive mask hides a position with this value or less


def left_padded(name: str, sample: np.ndarray, empty_row: bool) -> np.ndarray | None:
    """None for what is not a mask. With `empty_row`, the last of several rows is hidden altogether."""
    if sample.ndim < 2 or sample.shape[-1] < 2 or not sample.size or (values := _values(name, sample)) is None:
        return None
    shown, hidden = values
    width, visible = sample.shape[-1], sample == shown
    rows = visible.reshape(-1, width).copy()
    if _is_padded(rows) and not _is_causal(visible):
        lengths = np.linspace((width + 1) // 2, width - 1, len(rows)).round()
        rows = np.arange(width) >= width - lengths[:, None]
    else:  # in a causal mask, this leaves the first rows nothing to see
        rows[:, : max(width // 3, 1)] = False
    if empty_row and len(rows) > 1:
        rows[-1] = False
    return np.where(rows, shown, hidden).astype(sample.dtype).reshape(sample.shape)


def _values(name: str, sample: np.ndarray) -> tuple[float, float] | None:
    """The value for a position that is seen, and for one that is not."""
    if sample.dtype.kind not in "biu" and not is_float(sample.dtype):
        return None
    least, most = float(sample.min()), float(sample.max())
    if not ((sample == least) | (sample == most)).all():
        return None
    if most == 0 and least <= _HIDING:
        return most, least
    is_named = sample.dtype == bool or "mask" in name.lower() or "pad" in name.lower()
    if not {least, most} <= {0, 1} or (most == 0 and (is_float(sample.dtype) or not is_named)):
        return None
    rows = (sample == 1).reshape(-1, sample.shape[-1])
    if not is_named and not (_is_padded(rows) or _is_padded(~rows)):
        return None
    if least == most == 1 and not is_named and (is_float(sample.dtype) or sample.ndim > 2):
        return None  # a stand-in for data
    # A causal mask shows its diagonal. A padded batch shows the whole of its longest row, and more than it hides.
    if _is_causal(sample == 1) or _is_causal(sample == 0):
        shown = float(sample.flat[-1])
    elif rows.all(1).any() != (~rows).all(1).any():
        shown = float(rows.all(1).any())
    else:
        shown = float(rows.mean() >= 0.5)
    return shown, 1 - shown


def _is_padded(visible: np.ndarray) -> bool:
    return bool((visible[:, :-1] >= visible[:, 1:]).all() or (visible[:, :-1] <= visible[:, 1:]).all())


def _is_causal(visible: np.ndarray) -> bool:
    height, width = visible.shape[-2:]
    return height > 1 and bool((visible == np.tri(height, width, width - height, bool)).all())
