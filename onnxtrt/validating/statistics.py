"""Holding a quantised model to its original. Single values may be far off, so all calls are judged together."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence

import numpy as np

from onnxtrt.core.dtypes import is_float
from onnxtrt.core.network import Feed, raw_bytes
from onnxtrt.core.options import Tolerance
from onnxtrt.core.program import Trial
from onnxtrt.report.data import OutputError, StageInfo
from onnxtrt.report.wording import counted
from onnxtrt.validating.judge import Case
from onnxtrt.validating.measure import Measure, as_array, distance, mismatch, numeric

RELATIVE_L2 = 0.15  # which is a cosine of 0.989
_WIDE = 0.25
_UNEQUAL = 0.05  # of the values of an output that holds integers
_CLEAR_LEAD = 3  # times the error that is allowed; with less, the runner-up may rightly win
_LOST_LEADS = 0.02  # of the rows
_HELD_OUT = 4  # one call in this many
_FEWEST_VALUES = 8  # with fewer, a spread says nothing
_LEAST_SPREAD = 1 / 16  # of the values' own size


def split(trials: Sequence[Trial]) -> tuple[list[Trial], list[Trial]]:
    """The user's own calls, each once: those to calibrate on, and those held out to check on. Both or neither.

    A sample is often made up, so it serves only if there is a single call besides it.
    """
    distinct: dict[bytes, Trial] = {}
    for trial in (trial for trial in trials[1:] if trial.given):
        distinct.setdefault(_digest(trial.feed), trial)
    if len(distinct) == 1 and trials[0].given:
        distinct.setdefault(_digest(trials[0].feed), trials[0])
    if len(real := list(distinct.values())) < 2:
        return [], []
    held_out = real[_HELD_OUT - 1 :: _HELD_OUT] or real[-1:]
    return [trial for trial in real if trial not in held_out], held_out


def tolerance_for_engines(tolerance: Tolerance) -> Tolerance:
    """The user's is for the quantisation. It holds for the engines too only if it is so wide that it admits a model
    which rounding moves further than any excuse covers."""
    if isinstance(tolerance, Mapping):
        return {name: value for name, value in tolerance.items() if value > _WIDE} or None
    return tolerance if tolerance is not None and tolerance > _WIDE else None


def _digest(feed: Feed) -> bytes:
    return b"".join(hashlib.sha256(raw_bytes(array)).digest() for array in feed.values())


def compare(info: StageInfo, results: Mapping[Case, Feed], tolerance: Tolerance) -> StageInfo:
    """Fill in `info`, with one row for each output."""
    info.trials = [case.label for case in results]
    names = dict.fromkeys(name for case in results for name in case.want)
    info.outputs = [
        _row(name, {case: got.get(name) for case, got in results.items() if name in case.want}, tolerance)
        for name in names
    ]
    info.passed = all(row.passed for row in info.outputs)
    info.verdict = "" if info.passed else "inexact"
    return info


def _row(name: str, results: Mapping[Case, np.ndarray | None], tolerance: Tolerance) -> OutputError:
    is_real = is_float(as_array(next(iter(results)).want[name]).dtype)
    given = tolerance.get(name) if isinstance(tolerance, Mapping) else tolerance if is_real else None
    limit = (RELATIVE_L2 if is_real else _UNEQUAL) if given is None else float(given)
    for case, result in results.items():
        if problem := mismatch(result, case.want[name]):
            return Measure(result, case.want[name], limit, math.inf, problem).row(name, case.label)
    got, want = _joined(list(results.values())), _joined([case.want[name] for case in results])
    label = f"{counted(len(results), 'call')} together"
    if not is_real:
        unequal = got != want
        note = f"{np.count_nonzero(unequal)} of {unequal.size} values differ"
        return Measure(got, want, limit, float(unequal.mean()) if unequal.size else 0.0, note, unequal).row(name, label)
    gap = distance(got, want)
    if count := np.count_nonzero(np.isinf(gap)):
        note = f"{count} of {gap.size} values are NaN or infinite on one side only"
        return Measure(got, want, limit, math.inf, note).row(name, label)
    # Channels that are far smaller than the rest, such as scores beside boxes, are enlarged and judged apart.
    scales = [(case.scale(name), as_array(case.want[name]).shape) for case in results]
    sizes = _joined([np.broadcast_to(scale.sure / np.asarray(scale.top, scale.sure.dtype), s) for scale, s in scales])
    ordinary = _joined([np.ones(shape, bool) if scale.ordinary is None else scale.ordinary for scale, shape in scales])
    gap, values = gap / sizes, numeric(want) / sizes
    groups = [at for at in (ordinary & (sizes == 1), ordinary & (sizes < 1)) if at.any()]
    spreads = [_spread(values[at]) for at in groups]
    l2 = max((_root_mean_square(gap[at]) / spread for at, spread in zip(groups, spreads, strict=True)), default=0.0)
    leads = _lost_leads(results, name) if len(groups) == 1 else None
    lead = 0.0 if leads is None else float(np.quantile(leads, 1 - _LOST_LEADS, method="higher")) / spreads[0]
    error = max(l2, lead / _CLEAR_LEAD)
    note = f"a value with a clear lead, of {lead:.2g} times the spread, is no longer the largest" if error > l2 else ""
    relative = gap / max(spreads, default=1.0)
    row = Measure(got, want, limit, error, note, relative if relative.size else None, relative_l2=l2).row(name, label)
    row.top1 = None if leads is None else float((leads == 0).mean())
    return row


def _joined(values: Sequence[object]) -> np.ndarray:
    return np.concatenate([as_array(value).reshape(-1) for value in values])


def _root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).mean())


def _spread(values: np.ndarray) -> float:
    """About the mean, because an offset that all values share would hide any error in how they vary."""
    size = _root_mean_square(values)
    spread = size if values.size < _FEWEST_VALUES else max(float(values.std(dtype=np.float64)), _LEAST_SPREAD * size)
    return spread or 1.0


def _lost_leads(results: Mapping[Case, np.ndarray | None], name: str) -> np.ndarray | None:
    """For what may be rows of scores: by how much, in the original, each row's largest value leads our largest."""
    leads = []
    for case, result in results.items():
        got, want = numeric(as_array(result)), numeric(as_array(case.want[name]))
        if want.ndim not in (2, 3) or want.shape[-1] < 2:
            return None
        leads.append(distance(np.take_along_axis(want, got.argmax(-1)[..., None], -1)[..., 0], want.max(-1)))
    return _joined(leads)
