"""Finding where a candidate goes wrong, by bisection.

A subgraph of the candidate is fed the reference's values, and the reference computes the output from its results. The
subgraph is at fault if that output is wrong. So a difference that is harmless, or that fades and grows again, does
not mislead, and only the tensors that cross a cut become outputs, which leaves the fusions inside as they were.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onnxtrt.core.deadline import NEVER, Deadline
from onnxtrt.core.network import Feed, Network
from onnxtrt.core.options import Tolerance
from onnxtrt.core.program import Call
from onnxtrt.errors import ConversionError, GpuError
from onnxtrt.reference import open_reference
from onnxtrt.report.data import TensorError
from onnxtrt.validating.limits import Limits
from onnxtrt.validating.locating.pieces import Piece, Sides, like
from onnxtrt.validating.measure import Measure, measure, mismatch, scale_of, second_gate
from onnxtrt.validating.scales import Scale

OpenPiece = Callable[[Network], Callable[[Feed], Feed]]
_Scaling = Scale | np.ndarray | None  # an array tests each element; a `Scale` tests the relative L2 error too

_OTHER_CUTS = (0, 1, -1, 2, -2)
_AT_ONCE = 24


@dataclasses.dataclass(frozen=True, eq=False)
class Located:
    """`nodes` are the fewest that are wrong even on the reference's values, and `piece` is those as a network."""

    first: TensorError
    profile: list[TensorError]
    nodes: list[str]
    piece: Piece


def locate(
    reference: Network,
    candidate: Network,
    run: OpenPiece,
    feed: Feed,
    tolerance: Tolerance,
    calls: Mapping[str, Call] | None = None,
    budget: int = 32,
    output: str | None = None,
    deadline: Deadline = NEVER,
) -> Located | None:
    """None if no output is wrong on `feed`, which has the reference's names. `output` picks the one to follow.

    `run` is given at most `budget` pieces, all of fixed shapes, and may refuse one with a ConversionError. When the
    budget runs out or the `deadline` passes, `nodes` is what has not been cleared by then.
    """
    try:
        search = _Search(Sides(reference, candidate, feed, calls), run, Limits(True, None, tolerance), budget, deadline)
        return search.narrow() if search.choose_output(output) else None
    except ConversionError:  # the reference does not run on this feed, or the GPU has failed
        return None


def error_profile(
    reference: Network, candidate: Network, feed: Feed, calls: Mapping[str, Call] | None = None, points: int = 48
) -> list[TensorError]:
    """The error at evenly spaced tensors of a candidate that runs on the CPU, where nothing is fused."""
    sides = Sides(reference, candidate, feed, calls)
    names = sides.points[:: -math.ceil(len(sides.points) / points) or -1][::-1]
    profile = []
    for start in range(0, len(names), _AT_ONCE):
        try:
            piece = sides.piece(names[start : start + _AT_ONCE])
            results = open_reference(piece.network, calls).run(piece.feed)
        except ConversionError:
            break
        profile += [sides.error(name, results[name], want) for name, want in piece.want.items()]
    return profile


def _measure(got: Any, want: Any, limit: float | None, scaling: _Scaling) -> Measure:
    first = measure(got, want, limit, scaling)
    return second_gate(first, scaling)[0] if isinstance(scaling, Scale) else first


@dataclasses.dataclass(frozen=True, eq=False)
class _Outcome:
    """`results` is None for a piece that was built but did not run."""

    piece: Piece
    results: Feed | None


class _Search:
    def __init__(self, sides: Sides, run: OpenPiece, limits: Limits, budget: int, deadline: Deadline) -> None:
        self._sides, self._run, self._limits, self._budget = sides, run, limits, budget
        self._deadline = deadline
        self._profile: dict[str, TensorError] = {}
        self._output = ""
        self._want: Any = None
        self._scale: _Scaling = None
        self._culprit: _Outcome

    def choose_output(self, only: str | None) -> bool:
        """Follow the worst output: real numbers before indices, and a whole output before its small channels."""
        outputs = [name for name in self._sides.candidate.output_names if name in self._sides.points]
        outcome = self._run_piece(outputs, 0) if outputs else None
        if outcome is None:
            return False
        self._culprit = outcome
        options = []
        for name, want in outcome.piece.want.items():
            if only not in (None, self._sides.pairs[name]):
                continue
            limit, got = self._limit(name, want), like((outcome.results or {}).get(name), want)
            scales: list[_Scaling] = [None] if limit is None else [(own := scale_of(want)).sure, own.channels, own]
            for rank, scaling in enumerate(scales):
                if not (result := _measure(got, want, limit, scaling)).passed:
                    options.append(((limit is not None, -rank, result.score), name, want, scaling))
        if options:
            _, self._output, self._want, self._scale = max(options, key=lambda option: option[0])
            self._sides.keep_only_sources_of(self._output)
        return bool(options)

    def narrow(self) -> Located:
        points = self._sides.points
        end = self._bisect(0, len(points), lambda cut: self._is_wrong(0, cut))
        start = self._bisect(end, 0, lambda cut: self._is_wrong(cut, end))
        errors = self._errors(self._culprit)
        first = errors.get(points[end - 1]) or max(errors.values(), key=lambda error: error.error)
        # Other branches may run between the ends of the subgraph.
        wrong = [name for name in points[start:end] if name in errors and errors[name].error >= first.error / 4]
        piece = self._sides.piece(wrong, start)
        profile = sorted((self._profile | {first.tensor: first}).values(), key=lambda error: error.position)
        return Located(first, profile, [node.name for node in piece.network.nodes], piece)

    def _bisect(self, good: int, bad: int, is_wrong: Callable[[int], bool | None]) -> int:
        """The cut nearest to `good` at which the subgraph is still wrong."""
        while abs(bad - good) > 1:
            cuts = ((good + bad) // 2 + step for step in _OTHER_CUTS)
            tried = ((cut, is_wrong(cut)) for cut in cuts if min(good, bad) < cut < max(good, bad))
            cut, wrong = next(((cut, wrong) for cut, wrong in tried if wrong is not None), (None, None))
            if cut is None:
                break
            good, bad = (good, cut) if wrong else (cut, bad)
        return bad

    def _is_wrong(self, start: int, end: int) -> bool | None:
        frontier = self._sides.frontier(start, end)
        if not frontier:
            return False
        outcome = self._run_piece(frontier, start)
        if outcome is None:
            return None
        wrong = self._makes_output_wrong(outcome)
        if wrong:
            self._culprit = outcome
        return wrong

    def _makes_output_wrong(self, outcome: _Outcome) -> bool:
        results, want = outcome.results, outcome.piece.want
        if results is None or any(mismatch(like(results.get(name), want[name]), want[name]) for name in want):
            return True
        try:
            got = like(self._sides.finish(results, want, self._output), self._want)
        except ConversionError:
            return True
        return not _measure(got, self._want, self._limit(self._output, self._want), self._scale).passed

    def _run_piece(self, outputs: list[str], start: int) -> _Outcome | None:
        if self._budget <= 0 or self._deadline.has_passed:
            return None
        self._budget -= 1
        piece = self._sides.piece(outputs, start)
        try:
            runner = self._run(piece.network)
        except ConversionError:
            return None
        try:
            outcome = _Outcome(piece, runner(piece.feed))
        except GpuError:
            raise
        except ConversionError:
            return _Outcome(piece, None)
        if start == 0:
            self._profile |= self._errors(outcome)
        return outcome

    def _errors(self, outcome: _Outcome) -> dict[str, TensorError]:
        results = outcome.results or {}
        return {name: self._sides.error(name, results.get(name), want) for name, want in outcome.piece.want.items()}

    def _limit(self, name: str, want: Any) -> float | None:
        return self._limits.limit(self._sides.pairs[name], want)
