"""Matching lists of results, such as detections, whose rows a near-tie can reorder, add or drop.

Outputs whose rows move together form one table. Its rows are paired one to one with those of each real run, and:

1. every row is in some run, and every row that all runs have is there;
2. two rows are in an order that some run gives them, or for detections, the scores fall as they do in every run;
3. the number of rows is within that of the runs, and few differ from the undisturbed run's.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnxtrt.core.dtypes import is_float
from onnxtrt.core.network import Feed
from onnxtrt.validating.excuses.evidence import Alternatives
from onnxtrt.validating.measure import distance, numeric, scale_of

_FEW_ROWS = 3
_MOST_ROWS = 0.15  # of a longer table, that may be gained or lost
_LONGEST = 5000  # rows; pairing is quadratic
_KEY_COLUMNS = 16  # of each output, for pairing; the caller compares all of them afterwards
_LEVEL = 0.01  # of the tolerance; sorted scores may rise by this much if arithmetic follows the sort
_FOLLOWS = 0.9  # of the moved rows, in which an output must move with another to share its table


@dataclasses.dataclass(frozen=True, eq=False)
class _Column:
    """One output as [list, row, value]: `other` is the result in question, and `runs[0]` the undisturbed run's."""

    name: str
    axis: int
    batched: bool
    other: np.ndarray
    runs: Sequence[np.ndarray]
    allowed: np.ndarray

    @property
    def lengths(self) -> list[tuple[int, ...]]:
        return [rows.shape[:2] for rows in (self.other, *self.runs)]

    @functools.cached_property
    def _key_columns(self) -> np.ndarray:
        """Evenly spaced ones, and those in which rows differ most from the undisturbed run's."""
        length = min(self.other.shape[1], self.runs[0].shape[1])
        gaps = distance(self.other[:, :length], self.runs[0][:, :length]) / self.allowed
        telling = np.unique(gaps.argmax(-1)[gaps.max(-1) > 1])[: 2 * _KEY_COLUMNS]
        return np.union1d(telling, np.linspace(0, len(self.allowed) - 1, _KEY_COLUMNS).astype(int))

    def keys(self, rows: np.ndarray) -> np.ndarray:
        """Some values of each row, scaled so that equal rows are within 1 of each other."""
        taken = self._key_columns
        with np.errstate(all="ignore"):
            scaled = numeric(rows[..., taken]) / self.allowed[taken]
        return np.nan_to_num(scaled, nan=-2e30, posinf=1e30, neginf=-1e30)

    def restore(self, rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if self.batched:
            return rows.reshape(shape)
        return np.moveaxis(rows.reshape(shape[self.axis], *shape[: self.axis], *shape[self.axis + 1 :]), 0, self.axis)


def match_rows(
    other: Feed, runs: Sequence[Feed], limits: Mapping[str, float | None], alternatives: Alternatives
) -> tuple[Feed, dict[str, int]] | None:
    """For each output in `limits`, the runs' rows that stand for those of `other`, and how many values that moves."""
    views = {name: list(_columns(name, other[name], runs, limit, alternatives)) for name, limit in limits.items()}
    waiting = sorted(limits, key=lambda name: -max(map(_mobility, views[name]), default=0))
    expected, changed = Feed(), dict[str, int]()
    while waiting:
        for leader in views[waiting[0]]:
            moves = _moves(leader)
            followers = (
                next((view for view in views[name] if _follows(view, leader, moves)), None) for name in waiting[1:]
            )
            table = [leader, *filter(None, followers)]
            if (found := _match_table(table, alternatives)) is not None:
                break
        else:
            return None
        for column, rows in zip(table, found[0], strict=True):
            expected[column.name] = column.restore(rows, other[column.name].shape)
            changed[column.name] = found[1] * rows.shape[-1]
            waiting.remove(column.name)
    return expected, changed


def is_beyond_reordering(
    other: Feed, plain: Feed, limits: Mapping[str, float | None], alternatives: Alternatives
) -> bool:
    """Whether so many rows of some output differ from the undisturbed run's that no further run could explain it."""
    permutation_only = alternatives.opaque and not any(is_float(value.dtype) for value in other.values())

    def could_match(column: _Column) -> bool:
        lists = zip(column.keys(column.other), column.keys(column.runs[0]), strict=True)
        return all(_equal_in_place(*pair) or _few_differ(*pair, permutation_only) for pair in lists)

    views = (_columns(name, other[name], [plain], limit, alternatives) for name, limit in limits.items())
    return not all(any(map(could_match, columns)) for columns in views)


def _columns(
    name: str, other: np.ndarray, runs: Sequence[Feed], limit: float | None, alternatives: Alternatives
) -> Iterator[_Column]:
    """A view for each axis that may be the one of the rows."""
    arrays = [other, *(run[name] for run in runs)]
    if any((array.ndim, array.dtype) != (other.ndim, other.dtype) for array in arrays):
        return
    varying = [axis for axis in range(other.ndim) if len({array.shape[axis] for array in arrays}) > 1]
    for axis in (varying or range(other.ndim)) if len(varying) <= 1 else ():
        before, after = other.shape[:axis], other.shape[axis + 1 :]
        # Before the last axis there may be a batch, as in [batch, k], or the fields of a record, as in [6, k].
        ranked = other.shape in alternatives.rankings or (alternatives.opaque and limit is None)
        batched = not varying and (bool(after) or ranked)
        lists, width = (math.prod(before), math.prod(after)) if batched else (1, math.prod(before + after))
        if (
            not (lists and width and (varying or other.shape[axis] > 1))
            or max(a.shape[axis] for a in arrays) > _LONGEST
        ):
            continue
        ours, *theirs = (
            (a if batched else np.moveaxis(a, axis, 0)).reshape(lists, a.shape[axis], width) for a in arrays
        )
        allowed = np.full(width, 0.5)
        if limit is not None:
            longest = max(theirs, key=lambda rows: rows.shape[1]).reshape(-1, width)
            allowed = limit * np.broadcast_to(scale_of(longest).channels, longest.shape).max(0, initial=1e-30)
        yield _Column(name, axis, batched, ours, theirs, allowed)


def _mobility(column: _Column) -> int:
    """How many rows the runs change. The output in which most do tells its rows apart best."""
    plain, *others = map(column.keys, column.runs)
    return sum(
        int(np.count_nonzero(np.abs(keys[:, :length] - plain[:, :length]).max(-1, initial=0) > 1))
        for keys in others
        for length in [min(keys.shape[1], plain.shape[1])]
    )


def _moves(column: _Column) -> list[tuple[int, int, np.ndarray, np.ndarray]]:
    """(run, list, from, to) for the rows that the first runs put in another place."""
    plain, found = column.keys(column.runs[0]), []
    for run, rows in enumerate(column.runs[1:9], 1):
        for index, keys in enumerate(column.keys(rows)):
            if not _equal_in_place(plain[index], keys):
                places = _pair(plain[index], keys)
                moved = np.flatnonzero((places >= 0) & (places != np.arange(len(places))))
                found.append((run, index, moved, places[moved]))
    return found


def _follows(column: _Column, leader: _Column, moves: Sequence[tuple[int, int, np.ndarray, np.ndarray]]) -> bool:
    if column.lengths != leader.lengths:
        return False
    gaps = [
        np.abs(column.keys(column.runs[0][index, old]) - column.keys(column.runs[run][index, new])).max(-1)
        for run, index, old, new in moves
    ]
    return sum(int(np.count_nonzero(gap <= 1)) for gap in gaps) >= _FOLLOWS * sum(map(len, gaps))


def _match_table(table: Sequence[_Column], alternatives: Alternatives) -> tuple[list[np.ndarray], int] | None:
    """Each column's expected rows, and the number of rows that moved, came or went."""
    ours = np.concatenate([column.keys(column.other) for column in table], -1)
    runs = [
        np.concatenate([column.keys(column.runs[run]) for column in table], -1) for run in range(len(table[0].runs))
    ]
    # Whole numbers from opaque Python may be tokens, where one near-tie changes all that follows. Those never pass.
    permutation_only = alternatives.opaque and not any(is_float(column.other.dtype) for column in table)
    expected, count = [np.empty_like(column.other) for column in table], 0
    for index, keys in enumerate(ours):
        places = np.arange(len(keys))[None]
        if not _equal_in_place(keys, runs[0][index]):
            lists = [run[index] for run in runs]
            is_sorted = alternatives.detections and _is_sorted_alike(keys, lists)
            if (found := _match_list(keys, lists, permutation_only, is_sorted)) is None:
                return None
            places = found
            count += int(np.count_nonzero(places[0] != np.arange(len(keys)))) + max(0, runs[0].shape[1] - len(keys))
        sources = (places >= 0).argmax(0)
        for column, rows in zip(table, expected, strict=True):
            for run in np.unique(sources):
                rows[index, sources == run] = column.runs[run][index, places[run, sources == run]]
    # Pairing looks at some columns only, so a view with the wrong axis for its rows can get this far.
    agree = (distance(column.other, rows) <= column.allowed.max() for column, rows in zip(table, expected, strict=True))
    return (expected, count) if all(each.all() for each in agree) else None


def _is_sorted_alike(keys: np.ndarray, runs: Sequence[np.ndarray]) -> bool:
    """Whether a column, as a score does, falls in every run and in `keys` too. That settles the order of the rows."""
    steps = np.concatenate([np.diff(rows, axis=0) for rows in runs])
    falling = (steps <= _LEVEL).all(0) & (steps < -_LEVEL).any(0)
    return bool(falling.any() and (np.diff(keys[:, falling], axis=0) <= _LEVEL).all())


def _match_list(
    keys: np.ndarray, runs: Sequence[np.ndarray], permutation_only: bool, is_sorted: bool
) -> np.ndarray | None:
    """[run, row]: the place of each row in each run, or -1. None if the runs do not explain the list."""
    plain = runs[0]
    if not min(map(len, runs)) <= len(keys) <= max(map(len, runs)) or not _few_differ(keys, plain, permutation_only):
        return None
    first = _pair(keys, plain)
    lost, alike = np.setdiff1d(np.arange(len(plain)), first), _distances(keys, keys) <= 1
    places = np.stack([first, *(_pair(keys, run) for run in runs[1:])])
    if (places < 0).all(0).any():
        return None
    if len(lost) and np.all([_pair(plain, run)[lost] >= 0 for run in runs[1:]], 0).any():
        return None
    if is_sorted:
        return places
    earlier, later = np.nonzero(np.triu(~alike & ~((first[:, None] < first) & (first[:, None] >= 0)), 1))
    together = (places[:, earlier] >= 0) & (places[:, later] >= 0)
    in_order = together & (places[:, earlier] < places[:, later])
    return places if (in_order.any(0) | ~together.any(0)).all() else None


def _few_differ(keys: np.ndarray, plain: np.ndarray, permutation_only: bool) -> bool:
    differing = max(len(keys), len(plain)) - int(np.count_nonzero(_pair(keys, plain) >= 0))
    if permutation_only:
        return not differing and len(np.unique(keys, axis=0)) == len(keys)
    return differing <= max(_FEW_ROWS, _MOST_ROWS * len(plain))


def _equal_in_place(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape == theirs.shape and bool((np.abs(ours - theirs) <= 1).all())


def _pair(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """For each of our rows the place of an equal one of theirs, or -1. The closest pairs are made first."""
    places = np.full(len(ours), -1)
    distances = _distances(ours, theirs)
    for row in np.argsort(distances.min(1), kind="stable") if distances.size else ():
        if distances[row, place := distances[row].argmin()] <= 1:
            places[row], distances[:, place] = place, np.inf
    return places


def _distances(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    found = np.zeros((len(ours), len(theirs)), np.float32)
    for column in range(ours.shape[1]):
        np.maximum(found, np.abs(ours[:, column, None] - theirs[:, column]), out=found, casting="same_kind")
    return found
