"""The loop that ends in built engines: a node that the builder refuses goes back to surgery, or out to fallback."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence

from onnxtrt import precision, surgery
from onnxtrt.build import Refusal
from onnxtrt.network import Feed, Network, is_random
from onnxtrt.partition import TENSORRT, Partition, Segment, never_for_tensorrt
from onnxtrt.partition.refusals import attempt, culprits
from onnxtrt.partition.survey import Survey, cast_feed
from onnxtrt.pipeline.job import Job
from onnxtrt.program import Part, carried_outputs
from onnxtrt.report.data import RewriteInfo
from onnxtrt.surgery.indexing.guards import guard_for
from onnxtrt.surgery.passes import Kind, Pass
from onnxtrt.tensorrt_api import known_faults, library, repeats_draws

_REWRITE_ROUNDS = 40
_SAME_DRAWS = "TensorRT-RTX gives the same random draws in every call"


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    """Built segments, the `partition` of the graph with its final types, and the `assignment` that gave those."""

    partition: Partition
    segments: Sequence[Segment]
    assignment: precision.Assignment | None


class Fitter:
    """`network` is the repaired graph before precision; `outside` says why each node that is not in TensorRT is not."""

    def __init__(self, job: Job, part: Part, feeds: Sequence[Feed]) -> None:
        self._job, self.part, self._feeds = job, part, feeds
        self.outside: dict[str, str] = {}
        self.rewrites: dict[str, RewriteInfo] = {}
        self._full_precision: dict[str, str] = {}
        self._rounds = 0
        target = job.target
        card = None if target.portable else target.gpu or None
        self._faults = known_faults(target.flavour, library(target.flavour).version, card)
        self._adopt(surgery.operate(part.network, []).network)
        self._operate(surgery.repairs())
        self._operate([guard_for(part.network, carried_outputs(part.state, part.convention))])
        self._settle()

    def with_passes(self, passes: Sequence[Pass]) -> Fitter:
        """Another fitter, which goes on from here with these passes as well."""
        other = copy.copy(self)
        other.outside, other._full_precision = dict(self.outside), dict(self._full_precision)
        other.rewrites = copy.deepcopy(self.rewrites)
        if passes:
            other._operate([*surgery.repairs(), *passes])
        return other

    @property
    def usual_feed(self) -> Feed:
        return self._feeds[self.survey.usual]

    @property
    def feeds(self) -> list[Feed]:
        return [cast_feed(self.network, feed) for feed in self._feeds]

    def survey_of(self, network: Network) -> Survey:
        return Survey(network, self.part.signature, self._feeds, self.part.calls)

    def unbuilt_segments(self) -> list[Segment]:
        """The repaired graph in segments, at the model's own precision."""
        partition = Partition(self.survey, self.outside)
        return [partition.candidates(backend, indices)[-1] for backend, indices in partition.groups]

    def fit(self, assignment: precision.Assignment | None = None) -> Fit:
        """Build every engine: with this assignment of precisions, or else one chosen for the options."""
        while True:
            before = self.network
            assignment = self._assign(assignment)
            with self._job.step("precision"):
                survey = self.survey_of(precision.lower(before, assignment)) if assignment else self.survey
            partition = Partition(survey, self.outside)
            segments, refused = self._attempt(partition, build=True)
            if not refused:
                return Fit(partition, segments, assignment)
            if assignment is None or not self._widen(refused, assignment):
                self.reject(refused)
            if self.network is not before:
                assignment = None

    def choose(self, requested: str) -> precision.Assignment:
        with self._job.step("precision"):
            return precision.choose(self.network, requested, self.feeds, self.part.calls)

    def _assign(self, assignment: precision.Assignment | None) -> precision.Assignment | None:
        if assignment is None and self._job.options.precision is not None:
            assignment = self.choose(self._job.options.precision)
        if assignment is None:
            return None
        present = {node.name for node in self.network.nodes}
        forced = dict.fromkeys(self.outside, "runs outside TensorRT") | self._full_precision
        return assignment.keeping({name: reason for name, reason in forced.items() if name in present})

    def _widen(self, refused: Mapping[str, str], assignment: precision.Assignment) -> bool:
        """A node that is refused in half precision may well be taken in fp32."""
        lowered = {node.name for node in self.network.nodes if node.name not in assignment.kept}
        fresh = lowered.intersection(refused) if assignment.precision != "fp32" else ()
        self._full_precision.update(dict.fromkeys(fresh, f"TensorRT refuses it in {assignment.precision}"))
        return bool(fresh)

    def _settle(self) -> None:
        """Deal with all that the parser refuses, which is most, before anything costly is done."""
        while refused := self._attempt(Partition(self.survey, self.outside), build=False)[1]:
            self.reject(refused)

    def _attempt(self, partition: Partition, build: bool) -> tuple[list[Segment], dict[str, str]]:
        plugins, flavour = bool(self._job.options.plugins), self._job.target.flavour
        barred = never_for_tensorrt(partition.survey, self.part.calls, plugins, flavour)
        barred |= self._drawing(partition.network)
        if refused := {name: reason for name, reason in barred.items() if name not in self.outside}:
            return [], refused
        segments = []
        with self._job.step("build"):
            for backend, indices in partition.groups:
                if backend != TENSORRT:
                    segments += partition.candidates(backend, indices) if build else []
                elif isinstance(result := attempt(self._job.builder, partition, indices, build), Refusal):
                    return [], culprits(self._job.builder, partition, indices, result, build)
                else:
                    segments.append(result)
        return segments, {}

    def _drawing(self, network: Network) -> dict[str, str]:
        """Random operators, where TensorRT would make them constant and the user allows them to run elsewhere."""
        job = self._job
        names = [node.name for node in network.nodes if is_random(node)] if repeats_draws(job.target.flavour) else []
        if names and not job.options.may_fall_back:
            job.note(f"{_SAME_DRAWS}, so the engine is not random. Allow fallback to get new draws each time.")
            return {}
        return dict.fromkeys(names, _SAME_DRAWS)

    def reject(self, refused: Mapping[str, str]) -> None:
        """Rewrite these nodes if any rewrite takes them, or else leave them outside TensorRT."""
        if (declined := self.rewrite(refused)) is not None:
            for name, reason in refused.items():
                self.outside[name] = f"{reason.rstrip('.')}; {declined[name]}" if name in declined else reason

    def rewrite(self, names: Collection[str]) -> Mapping[str, str] | None:
        """Offer these nodes to the rewrites. None if any took one; else the reasons of those that declined."""
        if not names or self._rounds >= _REWRITE_ROUNDS:
            return {}
        with self._job.step("surgery"):
            outcome = surgery.operate(self.network, rejected=names, bounds=self.survey.bounds, faults=self._faults)
        if not any(entry.kind == Kind.WHEN_REJECTED.value for entry in outcome.rewrites):
            return outcome.declined
        self._rounds += 1
        self._record(outcome)
        return None

    def _operate(self, passes: Sequence[Pass]) -> None:
        with self._job.step("surgery"):
            outcome = surgery.operate(self.network, passes, bounds=self.survey.bounds, faults=self._faults)
        self._record(outcome)

    def _record(self, outcome: surgery.Outcome) -> None:
        self._adopt(outcome.network)
        merge_rewrites(self.rewrites, outcome.rewrites)

    def _adopt(self, network: Network) -> None:
        self.network, self.survey = network, self.survey_of(network)


def merge_rewrites(known: dict[str, RewriteInfo], more: Sequence[RewriteInfo]) -> None:
    for entry in more:
        if (first := known.setdefault(entry.name, entry)) is not entry:
            first.count += entry.count
            first.nodes = first.nodes or entry.nodes
            first.notes += [note for note in entry.notes if note not in first.notes]
