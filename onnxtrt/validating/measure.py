"""How far one result is from another."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from onnxtrt.core.dtypes import is_float
from onnxtrt.core.network import Feed
from onnxtrt.report.data import OutputError
from onnxtrt.validating.relative_l2 import relative_l2
from onnxtrt.validating.scales import Scale

_DECADES = [10.0**power for power in range(-7, 1)]


@dataclasses.dataclass(frozen=True, eq=False)
class Measure:
    """One output on one trial. If `limit` is None, values must be equal and `error` is the fraction that differ."""

    got: Any
    want: Any
    limit: float | None
    error: float
    note: str = ""
    relative: np.ndarray | None = None
    max_abs: float | None = None
    relative_l2: float | None = None
    excused: int = 0
    raw_error: float | None = None

    @property
    def passed(self) -> bool:
        return self.error <= (self.limit or 0)

    @property
    def score(self) -> float:
        return excess(self.error, self.limit or 0)

    def excusing(self, raw: Measure, count: int, reason: str) -> Measure:
        """This result, as what is left of `raw` when `count` more elements are excused."""
        notes = "; ".join(filter(None, [reason, self.note if self.excused else ""]))
        error = max(raw.error, self.raw_error or 0)
        return dataclasses.replace(self, note=notes, excused=self.excused + max(count, 1), raw_error=error)

    def row(self, output: str, trial: str) -> OutputError:
        """The report's row. Its statistics are computed only here, because they cost more than the verdict does."""
        row = OutputError(output, trial, self.passed, self.error, self.limit or 0.0, note=self.note)
        row.relative_l2 = self.relative_l2
        if self.relative is None:
            if self.passed:
                row.histogram = [int(as_array(self.want).size)] + [0] * len(_DECADES)
            else:
                row.max_abs, row.cosine = math.inf, 0.0
            return row
        reached = [self.relative.size, *(int(np.count_nonzero(self.relative >= bound)) for bound in _DECADES), 0]
        row.histogram = [count - above for count, above in itertools.pairwise(reached)]
        got, want = as_array(self.got), as_array(self.want)
        if want.dtype.kind not in "OSU":
            row.max_abs = float(distance(got, want).max()) if self.max_abs is None else self.max_abs
            row.cosine = _cosine(numeric(got), numeric(want))
        return row


def excess(error: float, tolerance: float) -> float:
    """Error over tolerance. Where no error is allowed, any is above 1, and more is worse."""
    return error / tolerance if tolerance else 2 + 100 * error if error else 0.0


def measure(got: Any, want: Any, limit: float | None, scale: Scale | np.ndarray | None = None) -> Measure:
    """By default each channel has its own `scale`. NaNs and infinities agree where they are equal."""
    if problem := mismatch(got, want):
        return Measure(got, want, limit, math.inf, problem)
    ours, theirs = as_array(got), as_array(want)
    if np.array_equal(ours, theirs):
        return Measure(got, want, limit, 0.0)
    if limit is None:
        unequal = np.asarray(ours != theirs)
        count = int(np.count_nonzero(unequal))
        return Measure(got, want, None, count / unequal.size, f"{count} of {unequal.size} values differ", unequal)
    scale = scale_of(want) if scale is None else scale
    gap = distance(ours, theirs)
    with np.errstate(over="ignore", invalid="ignore"):
        relative = np.asarray(gap / (scale.channels if isinstance(scale, Scale) else scale))
    error, furthest, note = float(relative.max()), float(gap.max()), ""
    if error == math.inf and (count := int(np.count_nonzero(np.isinf(gap)))):
        note = f"{count} of {gap.size} values are NaN or infinite on one side only"
    elif error > limit and isinstance(scale, Scale) and furthest <= limit * scale.top:
        own = np.broadcast_to(scale.channels, relative.shape).flat[relative.argmax()]
        note = f"in channels of scale {own:.3g}, beside others of {scale.top:.3g}"
    return Measure(got, want, limit, error, note, relative, furthest)


def second_gate(first: Measure, scale: Scale, noise: np.ndarray | None = None) -> tuple[Measure, int]:
    """`first` with its relative L2 error, failed if that is too large; and the number of values that fail it."""
    if not first.passed or first.limit is None or first.relative is None:
        return first, 0
    got, want = as_array(first.got), numeric(as_array(first.want))
    found = relative_l2(distance(got, want), want, scale, first.limit, noise)
    if found.error <= first.limit:
        return dataclasses.replace(first, relative_l2=found.whole), 0
    return dataclasses.replace(first, error=found.error, note=found.place, relative_l2=found.whole), found.count


def is_within(got: np.ndarray, want: np.ndarray, limit: float | None) -> np.ndarray:
    """Whether each element is within the tolerance, as a fraction of its channel's scale."""
    return np.asarray(got == want if limit is None else distance(got, want) <= limit * scale_of(want).channels)


def mismatch(got: Any, want: Any) -> str:
    """What differs other than values, if anything."""
    if got is None:
        return "it is missing"
    ours, theirs = _layout(got), _layout(want)
    return "" if ours == theirs else f"it is {ours}, and should be {theirs}"


def scale_of(want: Any) -> Scale:
    return Scale(numeric(as_array(want)))


def distance(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """|got - want|; for NaNs and infinities, 0 where they agree and infinite where they do not."""
    got, want = numeric(got), numeric(want)
    with np.errstate(over="ignore", invalid="ignore"):
        gap = np.asarray(np.abs(got - want))
    if np.isfinite(gap.max(initial=0)):
        return gap
    agree = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(agree, 0, np.where(np.isnan(gap), np.inf, gap))


def furthest_moves(plain: Feed, runs: Iterable[Mapping[str, Any]]) -> Feed:
    """The furthest that any run takes each element from its `plain` value; infinite if more than values differ."""
    moved: Feed = {name: np.zeros(as_array(value).shape, np.float32) for name, value in plain.items()}
    for run in runs:
        for name, value in run.items():
            gap = np.inf if mismatch(value, plain[name]) else distance(as_array(value), as_array(plain[name]))
            moved[name] = np.maximum(moved[name], gap)
    return moved


def numeric(array: np.ndarray) -> np.ndarray:
    """In a type that can hold the difference of two values."""
    if array.dtype.kind in "fc" and array.itemsize >= 4:
        return array
    return array.astype(np.float32 if is_float(array.dtype) else np.float64)


def as_array(value: Any) -> np.ndarray:
    """ONNX's sequences and maps become the flat array of their values."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list):
        return np.concatenate([as_array(item).ravel() for item in value]) if value else np.zeros(0, np.float32)
    return np.asarray(value)


def _layout(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a map of {sorted(value)}"
    if isinstance(value, list):
        return f"a sequence ({', '.join(map(_layout, value))})"
    array = np.asarray(value)
    return f"{'string' if array.dtype.kind in 'OSU' else array.dtype.name}{list(array.shape)}"


def _cosine(got: np.ndarray, want: np.ndarray) -> float:
    """Over the elements that are finite on both sides."""
    with np.errstate(all="ignore"):
        norms = float(np.vdot(got, got).real) * float(np.vdot(want, want).real)
    if not 1e-30 < norms < math.inf:
        finite = np.isfinite(got) & np.isfinite(want)
        tops = [np.abs(array[finite]).max(initial=0) for array in (got, want)]
        if not all(tops):
            return float(tops[0] == tops[1])
        return _cosine(got[finite] / tops[0], want[finite] / tops[1])
    return float(np.clip(np.vdot(got, want).real / math.sqrt(norms), -1, 1))
