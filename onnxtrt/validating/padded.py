"""Judging a candidate with padded outputs as its user gets it: trimmed to its counts."""

from __future__ import annotations

from collections.abc import Callable, Collection

from onnxtrt.core.counts import added_outputs, trimmed
from onnxtrt.core.network import Feed
from onnxtrt.report.data import StageInfo


class Trimming:
    """Runs `candidate`, and `original` for the calls that it says are incomplete, as the converted model does."""

    def __init__(
        self, candidate: Callable[[Feed], Feed], original: Callable[[Feed], Feed], outputs: Collection[str]
    ) -> None:
        self._candidate, self._original, self._outputs = candidate, original, outputs
        self._runs = self._incomplete = 0

    def __call__(self, feed: Feed) -> Feed:
        results = self._candidate(feed)
        added = [name for name in added_outputs(results) if name not in self._outputs]
        found = trimmed(results, {name: results[name].tolist() for name in added})
        self._runs += 1
        self._incomplete += found is None
        return self._original(feed) if found is None else found

    def noted(self, info: StageInfo) -> StageInfo:
        """An incomplete run shows nothing, so a check fails if it had no other."""
        if self._incomplete:
            note = f"{self._incomplete} of {self._runs} runs had too many boxes, and were left to the original graph."
            info.note = f"{info.note} {note}".strip()
            if self._incomplete == self._runs:
                info.passed, info.verdict = False, "wrong"
        return info
