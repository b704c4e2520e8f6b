"""Deciding whether one trial's results are right, and if not, whether rounding alone accounts for them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxtrt.core.dtypes import is_float
from onnxtrt.core.network import Feed
from onnxtrt.validating.excuses.evidence import RUNS, Evidence, Nearness
from onnxtrt.validating.excuses.matching import is_hopeless, match, varying_outputs
from onnxtrt.validating.levels import FINEST_NOISE, Noise, excuse_tipped_levels
from onnxtrt.validating.limits import FINEST, Limits, Rounding
from onnxtrt.validating.measure import Measure, as_array, distance, measure, mismatch, scale_of, second_gate
from onnxtrt.validating.scales import Scale

_SMALL_VALUE_MARGIN = 4
_FEW_VALUES = 8
_SENSITIVE_MARGIN = 2
_MOST_GROUPS = 16  # of channels that share a scale
# An output below this fraction of the inputs' size may be what is left of a cancellation.
_CANCELLED, _CANCELLED_DOUBLE = 1e-4, 1e-12
_SMALL_VALUES = "values that are small by chance or cancellation are off by no more than rounding"
_LITTLE_VARIATION = "values that vary little about their mean are off by no more than rounding"


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """One trial. The `evidence` comes from the side that gave `want`, or if `mirrored`, from the candidate's."""

    label: str
    feed: Feed
    want: Feed
    evidence: Evidence | None = None
    given: bool = True
    mirrored: bool = False
    scales: dict[str, Scale] = dataclasses.field(default_factory=dict)

    def scale(self, name: str) -> Scale:
        if name not in self.scales:
            self.scales[name] = scale_of(self.want[name])
        return self.scales[name]

    def movement(self, name: str, like: Any, rounding: Rounding, thorough: bool = False) -> np.ndarray | None:
        """How far rounding moves each element of an output, if there is evidence about an array `like` this one."""
        if self.evidence is None or mismatch(self.evidence.plain.get(name), like):
            return None
        return self.evidence.movement(rounding, thorough)[name]


@dataclasses.dataclass(frozen=True, eq=False)
class Judge:
    """The plain comparison comes first and is cheap. Only a result that fails it asks for the costly evidence."""

    stage: str
    limits: Limits
    cases: list[Case]
    _noise: dict[tuple[str, bool], list[Noise]] = dataclasses.field(default_factory=dict)

    def __call__(self, case: Case, got: Mapping[str, Any]) -> dict[str, Measure]:
        found = {name: self._assess(case, name, got.get(name), want) for name, want in case.want.items()}
        found = {name: self._excuse_tipped_levels(case, name, result) for name, result in found.items()}
        if not all(result.passed for result in found.values()):
            found |= self._excuse_near_ties(case, found)
        return found

    def is_sensitive(self, case: Case, name: str, result: Measure) -> bool:
        """Whether rounding-sized noise moves the reference itself about as far."""
        if case.evidence is None or result.got is None or name not in case.evidence.plain:
            return False
        moved = case.evidence.movement(self.limits.rounding(name))[name]
        if mismatch(result.got, result.want):
            same_type = as_array(result.got).dtype == as_array(result.want).dtype
            return same_type and moved.size > 0 and bool(np.isinf(moved).all())
        if not math.isfinite(result.error) or mismatch(case.evidence.plain[name], result.want):
            return False
        if result.limit is None or result.relative is None:
            return bool(result.error <= _SENSITIVE_MARGIN * (moved > 0).mean())
        scales = np.broadcast_to(case.scale(name).channels, moved.shape)
        failing = result.relative > result.limit
        groups = [scales == scale for scale in np.unique(scales[failing])[-_MOST_GROUPS:]]
        return bool(groups) and all(
            result.relative[at].max() <= _SENSITIVE_MARGIN * (moved[at] / scales[at]).max() for at in groups
        )

    def _assess(self, case: Case, name: str, got: Any, want: Any) -> Measure:
        """Both gates, each with the excuse that rounding can give it."""
        limit = self.limits.limit(name, want)
        if limit is None or not is_float(as_array(want).dtype):  # whole numbers are off by 1 however small they are
            return measure(got, want, limit, None if limit is None else np.asarray(scale_of(want).top))
        scale = case.scale(name) if want is case.want[name] else scale_of(want)
        first = self._excuse_small_values(case, name, measure(got, want, limit, scale), scale)
        both, count = second_gate(first, scale)
        if both.passed or not first.passed or (noise := case.movement(name, want, self._coarse(name))) is None:
            return both
        explained, _ = second_gate(first, scale, noise)
        return explained.excusing(both, count, _LITTLE_VARIATION) if explained.passed else explained

    def _excuse_tipped_levels(self, case: Case, name: str, result: Measure) -> Measure:
        if result.passed or name not in self.limits.quantised or self.limits.is_given(name):
            return result
        size = max(self._coarse(name).matrix, FINEST_NOISE)
        widest = max(other.scale(name).top for other in self.cases if name in other.want)
        movement = functools.partial(case.movement, name, result.want, Rounding(size, size))
        earlier = self._noise.setdefault((name, case.given), [])
        return excuse_tipped_levels(result, case.scale(name), widest, movement, earlier)

    def _coarse(self, name: str) -> Rounding:
        size = self.limits.rounding(name).matrix
        return Rounding(size, size)

    def _excuse_small_values(self, case: Case, name: str, result: Measure, scale: Scale) -> Measure:
        """Values that are small by chance or by cancellation carry the rounding of the larger ones they came from."""
        if result.passed or result.limit is None or result.relative is None or not math.isfinite(result.error):
            return result
        wider = measure(result.got, result.want, result.limit, self._wider_scale(case, name, scale))
        if not wider.passed:
            return result
        failing = result.relative > result.limit
        got, want = as_array(result.got)[failing], as_array(result.want)[failing]
        # A few runs may happen to move a few values little, and behind a ReLU only one in three moves any off zero.
        needs_more_runs = len(got) < _FEW_VALUES or (np.abs(want) < np.abs(got) / 2).all()
        for thorough in (False, True) if needs_more_runs else (False,):
            moved = case.movement(name, result.want, self._coarse(name), thorough)
            if moved is not None and distance(got, want).max() <= _SMALL_VALUE_MARGIN * moved[failing].max() < math.inf:
                return wider.excusing(result, len(got), _SMALL_VALUES)
        return result

    def _wider_scale(self, case: Case, name: str, scale: Scale) -> np.ndarray:
        if scale.sure.ndim:
            return scale.sure
        others = [] if case.given else [other.scale(name).top for other in self.cases if name in other.want]
        return np.asarray(max(scale.top, self._cancelled_terms(case, name), *others))

    def _cancelled_terms(self, case: Case, name: str) -> float:
        """The size of the inputs, if the reference's output is nothing but what rounding leaves of them; else 0."""
        want = as_array(case.want[name])
        inputs = [value for value in case.feed.values() if isinstance(value, np.ndarray) and is_float(value.dtype)]
        largest = max((scale_of(value).top for value in inputs), default=0)
        top = case.scale(name).top if want.any() else 0
        if not largest or top > (_CANCELLED_DOUBLE if want.dtype == np.float64 else _CANCELLED) * largest:
            return 0
        moved = case.movement(name, case.want[name], FINEST)
        return largest if moved is not None and moved.max() >= top else 0

    def _excuse_near_ties(self, case: Case, found: Mapping[str, Measure]) -> dict[str, Measure]:
        """The outputs that near-ties can change pass together, if they match what the near-ties really allow."""
        if case.evidence is None:
            return {}
        plain = case.evidence.plain
        other = {
            name: result.want if case.mirrored else result.got
            for name, result in found.items()
            if all(isinstance(x, np.ndarray) and x.dtype.kind not in "OSUc" for x in (result.got, plain.get(name)))
            and result.got.dtype == result.want.dtype
        }
        if not (failed := {name for name in other if not found[name].passed}):
            return {}
        # ONNX says how exact ties and halves go. On the user's own data, integers that break the rule are a fault.
        strict = case.given and self.stage in ("surgery", "engine") and any(found[n].limit is None for n in failed)
        nearness = Nearness(self.limits.rounding(*failed), self.limits.widest_tie(*failed), exact_too=not strict)
        excused: dict[str, Measure] = {}
        for alternatives in case.evidence.alternatives(nearness, other, failed):
            varying = varying_outputs(plain, alternatives.runs, {name: found[name].limit for name in other})
            if failed.isdisjoint(varying):
                if len(alternatives.runs) > RUNS[1]:
                    break
            elif matched := match(other, plain, alternatives, {name: found[name].limit for name in varying}):
                pairs = {
                    name: (expected, other[name]) if case.mirrored else (other[name], expected)
                    for name, expected in matched.expected.items()
                }
                again = {name: self._assess(case, name, *pairs[name]) for name in varying}
                if all(result.passed for result in again.values()):
                    for name in failed.intersection(varying):
                        excused[name] = again[name].excusing(found[name], matched.changed[name], alternatives.reason)
            left = {name: found[name].limit for name in failed - excused.keys()}
            if not left or (len(alternatives.runs) >= RUNS[0] and is_hopeless(other, plain, alternatives, left)):
                break
        return excused
