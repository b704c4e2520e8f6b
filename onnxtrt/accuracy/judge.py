"""Deciding whether one trial's results are right, and if not, whether rounding alone accounts for them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxtrt.accuracy.closest import Closest
from onnxtrt.accuracy.edges import Reach, alternatives
from onnxtrt.accuracy.kinds import is_float
from onnxtrt.accuracy.limits import FINEST, Limits, Rounding
from onnxtrt.accuracy.measure import Measure, as_array, distance, measure, mismatch, scale_of
from onnxtrt.accuracy.probe import Probe
from onnxtrt.accuracy.scales import Scale
from onnxtrt.network import Feed

_SMALL_VALUE_MARGIN = 4
_SENSITIVE_MARGIN = 2
_MOST_GROUPS = 16  # of channels that share a scale
# An output below this share of the inputs' size may be what is left of a cancellation.
_CANCELLED, _CANCELLED_DOUBLE = 1e-4, 1e-12
_NEAR_IN_A_DIFF = 0.1  # of the tolerance: two files need not round alike


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """One trial. `plain` is what the probe's network gives for `feed`: usually `want`, but `got` in the export link."""

    label: str
    feed: Feed
    want: Feed
    plain: Feed | None = None
    given: bool = True
    scales: dict[str, Scale] = dataclasses.field(default_factory=dict)

    def scale(self, name: str) -> Scale:
        if name not in self.scales:
            self.scales[name] = scale_of(self.want[name])
        return self.scales[name]


@dataclasses.dataclass(frozen=True, eq=False)
class Judge:
    """The plain comparison comes first and is cheap. Only a result that fails it makes `probe` run the network."""

    stage: str
    limits: Limits
    probe: Probe | None
    cases: list[Case]

    def __call__(self, case: Case, got: Mapping[str, Any]) -> dict[str, Measure]:
        found = {name: self._measure(case, name, got.get(name)) for name in case.want}
        found = {name: self._excuse_small_values(case, name, result) for name, result in found.items()}
        if failed := {name: result for name, result in found.items() if not result.passed}:
            found |= self._excuse_edges(case, failed)
        return found

    def is_sensitive(self, case: Case, name: str, result: Measure) -> bool:
        """Whether rounding-sized noise moves the reference itself about as far."""
        if self.probe is None or case.plain is None or result.got is None:
            return False
        moved = self.probe.movement(case.feed, self.limits.rounding, case.plain)[name]
        if mismatch(result.got, result.want):
            same_type = as_array(result.got).dtype == as_array(result.want).dtype
            return same_type and moved.size > 0 and bool(np.isinf(moved).all())
        if not math.isfinite(result.error) or mismatch(case.plain[name], result.want):
            return False
        if result.limit is None or result.shares is None:
            return bool(result.error <= _SENSITIVE_MARGIN * (moved > 0).mean())
        scales = np.broadcast_to(case.scale(name).channels, moved.shape)
        failing = result.shares > result.limit
        groups = (scales == scale for scale in np.unique(scales[failing])[-_MOST_GROUPS:])
        return all(result.shares[at].max() <= _SENSITIVE_MARGIN * (moved[at] / scales[at]).max() for at in groups)

    def _measure(self, case: Case, name: str, got: Any) -> Measure:
        limit = self.limits.limit(name, case.want[name])
        return measure(got, case.want[name], limit, None if limit is None else case.scale(name))

    def _excuse_small_values(self, case: Case, name: str, result: Measure) -> Measure:
        """Values that are small by chance or by cancellation carry the rounding of the larger ones they came from."""
        if result.passed or result.limit is None or result.shares is None or not math.isfinite(result.error):
            return result
        wider = measure(result.got, result.want, result.limit, self._wider_scale(case, name))
        if not wider.passed:
            return result
        if self.probe is None or case.plain is None:
            return wider
        coarse = Rounding(self.limits.rounding.matrix, self.limits.rounding.matrix)
        failing = result.shares > result.limit
        got, want = as_array(result.got)[failing], as_array(result.want)[failing]
        # Behind a ReLU only about one draw in three moves a value off zero, so that takes more of them.
        for thorough in (False, True) if (np.abs(want) < np.abs(got) / 2).all() else (False,):
            moved = self.probe.movement(case.feed, coarse, case.plain, thorough)[name][failing].max()
            if distance(got, want).max() <= _SMALL_VALUE_MARGIN * moved:
                return wider.noting("values that are small by chance or cancellation are off by no more than rounding")
        return result

    def _wider_scale(self, case: Case, name: str) -> np.ndarray:
        scale = case.scale(name)
        if self.probe is None or case.plain is None or scale.sure.ndim:
            return scale.sure
        others = [] if case.given else [other.scale(name).top for other in self.cases if name in other.want]
        return np.asarray(max(scale.top, self._cancelled_terms(case, name), *others))

    def _cancelled_terms(self, case: Case, name: str) -> float:
        """The size of the inputs, if the reference's output is nothing but what rounding leaves of them; else 0."""
        assert self.probe is not None and case.plain is not None
        want = as_array(case.want[name])
        inputs = [value for value in case.feed.values() if isinstance(value, np.ndarray) and is_float(value.dtype)]
        largest = max((scale_of(value).top for value in inputs), default=0)
        top = case.scale(name).top if want.any() else 0
        if top > (_CANCELLED_DOUBLE if want.dtype == np.float64 else _CANCELLED) * largest:
            return 0
        moved = self.probe.movement(case.feed, FINEST, case.plain)[name]
        return largest if moved.max() >= top else 0

    def _excuse_edges(self, case: Case, failed: dict[str, Measure]) -> dict[str, Measure]:
        if self.probe is None or case.plain is None:
            return {}
        mirrored = case.plain is not case.want
        other = {
            name: result.want if mirrored else result.got
            for name, result in failed.items()
            if all(isinstance(x, np.ndarray) and x.dtype.kind not in "OSUc" for x in (result.got, result.want))
            and result.got.dtype == result.want.dtype
        }
        searches = {name: Closest(case.plain[name], value, failed[name].limit) for name, value in other.items()}
        found: dict[str, Measure] = {}
        for alternative in alternatives(self.probe, case.feed, self._reach(case, failed), other):
            for name in [name for name in searches if name in alternative.results]:
                searches[name].add(alternative.results[name], alternative.between)
                best, result = searches[name].best, failed[name]
                got, want = (best, result.want) if mirrored else (result.got, best)
                again = measure(got, want, result.limit)
                if not mismatch(case.plain[name], again.want):
                    again = self._excuse_small_values(case, name, again)
                if again.passed:
                    found[name] = again.noting(alternative.reason)
                    del searches[name]
            if not searches:
                break
        return found

    def _reach(self, case: Case, failed: dict[str, Measure]) -> Reach:
        # ONNX says how exact ties and halves go. On the user's own data, integers that break the rule are a fault.
        strict = case.given and self.stage in ("surgery", "engine") and any(x.limit is None for x in failed.values())
        least = _NEAR_IN_A_DIFF * self.limits.default if self.stage == "diff" else 0
        return Reach(self.limits.rounding, least, self.limits.default, exact_too=not strict)
