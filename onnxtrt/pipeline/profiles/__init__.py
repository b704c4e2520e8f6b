"""Giving the engines of a dynamic model a few fixed profiles, whose kernels are as fast as a static engine's.

This comes after a recipe has passed. If the profiles do not build or do not pass, the general engines serve alone.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from onnxtrt.core.network import Network, is_random, take_ownership
from onnxtrt.core.program import Trial
from onnxtrt.core.segments import TENSORRT, Segment
from onnxtrt.errors import ConversionError, GpuError
from onnxtrt.ir.padding import Verdict, analysed, find_padding
from onnxtrt.partition import Partition
from onnxtrt.pipeline.engines import with_plan
from onnxtrt.pipeline.job import Job
from onnxtrt.pipeline.profiles import confirming
from onnxtrt.pipeline.profiles.dimensions import Dimensions
from onnxtrt.pipeline.profiles.packed import packed_trials, propose_packed
from onnxtrt.pipeline.profiles.proposal import Proposal, propose, propose_planned
from onnxtrt.pipeline.task import Task
from onnxtrt.report.data import ProfileInfo, StageInfo
from onnxtrt.report.wording import counted, figure
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.part import BuiltPart
from onnxtrt.surgery.packing import ROWS, WIDTH


class _Way(NamedTuple):
    """How profiles are proposed, how the trials that check them are made, and what the report says if they fail."""

    propose: Callable[[Task, Network, Sequence[Segment], Dimensions, Verdict], Proposal | None]
    trials: Callable[[Task, Dimensions, Proposal], list[Trial]]
    otherwise: str


class _Candidate(NamedTuple):
    way: _Way
    dimensions: Dimensions
    verdict: Verdict
    proposal: Proposal


_WAYS = (
    _Way(propose_packed, packed_trials, "does not pack its texts"),
    _Way(propose, confirming.trials_for, "has no fixed profiles, so its general kernels serve all shapes"),
)
_PLANNED = _WAYS[-1]._replace(propose=propose_planned)


def can_check_profiles(job: Job) -> bool:
    """Without a GPU they could not be checked. Loading a saved model on a GPU builds it again, and adds them then."""
    return job.has_gpu


class FixedProfiles:
    """The step for one part. `start` is optional, and lets a build run while the general engine is checked."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._started: tuple[Network, list[_Candidate], Iterator[_Candidate]] | None = None

    def start(self, partition: Partition) -> None:
        """For a partition that is likely to be the one that passes."""
        if partition.is_whole and self._applies(partition.network):
            with self._task.job.step("profiles"):
                candidates = self._candidates(partition.network, partition.candidates(*partition.groups[0])[:1])
                self._started = partition.network, list(itertools.islice(candidates, 1)), candidates

    def finish(self, built: BuiltPart, executor: Executor) -> tuple[BuiltPart, Executor]:
        """The part and its executor as they are to serve. The report must have the part's segments and checks."""
        task, job = self._task, self._task.job
        if not (any(segment.backend == TENSORRT for segment in built.segments) and self._applies(built.network)):
            return built, executor
        with job.step("profiles"):
            for candidate in self._resumed(built):
                dimensions, proposal = candidate.dimensions, candidate.proposal
                try:
                    served = _confirmed(task, built, proposal, candidate.way.trials(task, dimensions, proposal))
                except GpuError:
                    raise
                except (ConversionError, torch.OutOfMemoryError) as error:
                    job.builder.abandon()
                    job.note(f"{_whose(task)} {candidate.way.otherwise}: {str(error).rstrip('.')}.")
                else:
                    _describe(task, dimensions, candidate.verdict, proposal)
                    return served
        return built, executor

    def _applies(self, network: Network) -> bool:
        wanted = self._task.part.signature.is_dynamic and can_check_profiles(self._task.job)
        is_given = self._task.job.target.settings.profiles  # they take the place of these
        return wanted and not is_given and not any(map(is_random, network.nodes))

    def _resumed(self, built: BuiltPart) -> Iterator[_Candidate]:
        if self._started is not None:
            network, first, rest = self._started
            general = (candidate.proposal.segments[0].profiles[0].shapes for candidate in first)
            same_range = all(built.segments[0].profiles[0].shapes.items() <= shapes.items() for shapes in general)
            if network is built.network and len(built.segments) == 1 and same_range:
                return itertools.chain(first, rest)
            self._task.job.builder.abandon()
        return self._candidates(built.network, built.segments)

    def _candidates(self, network: Network, segments: Sequence[Segment]) -> Iterator[_Candidate]:
        """The best first. The engines of each begin to build when it is asked for."""
        task = self._task
        dimensions = Dimensions(task.part.signature, task.validator.feeds)
        verdict = Verdict((), {}, {}, {}, {})
        if not task.part.planned:
            verdict = find_padding(analysed(network, dimensions.axes, dimensions.ranges), task.validator.feeds[0])
        for way in [_PLANNED] if task.part.planned else _WAYS:
            if (proposal := way.propose(task, network, segments, dimensions, verdict)) is not None:
                for segment in proposal.segments:
                    if segment.backend == TENSORRT and segment.plan is None:
                        task.job.builder.start(segment.network, *segment.profiles)
                yield _Candidate(way, dimensions, verdict, proposal)


def _confirmed(task: Task, built: BuiltPart, proposal: Proposal, trials: Sequence[Trial]) -> tuple[BuiltPart, Executor]:
    """Raises ConversionError. Otherwise its check takes the place of the general engines' one."""
    job, report = task.job, task.job.report
    segments = [with_plan(job, segment) for segment in proposal.segments]
    take_ownership(segment.network for segment in segments)
    executor = Executor(segments, built.calls, built.outputs, job.target, job.cache, proposal.padding)
    place = max(index for index, stage in enumerate(report.stages) if stage.name == "engine")
    stage = confirming.check(task, executor, trials, report.stages[place].candidate, job.options.precision)
    if not stage.passed:
        raise ConversionError(_failure(stage))
    report.stages[place] = stage if job.has_gpu else report.stages[place]
    for info, segment in zip(report.segments[-len(segments) :], segments, strict=True):
        info.plan_bytes = len(segment.plan.data) if segment.plan else 0
    bare_plan = built.segments[0].plan if proposal.padding and proposal.padding.packing else None
    return dataclasses.replace(built, segments=segments, padding=proposal.padding, bare_plan=bare_plan), executor


def _failure(stage: StageInfo) -> str:
    for row in stage.outputs:
        if not row.passed:
            return f"in that engine '{row.output}' is off by {figure(row.error)} on {row.trial}"
    return f"that engine does not pass its check ({stage.note})"


def _whose(task: Task) -> str:
    return task.part.name or "The model"


def _describe(task: Task, dimensions: Dimensions, verdict: Verdict, proposal: Proposal) -> None:
    padded = list(verdict.exact) if proposal.padding else []
    shapes = [{name: list(shape) for name, shape in dimensions.shapes(sizes).items()} for sizes in proposal.sizes]
    packed = [[sizes[ROWS], sizes[WIDTH]] for sizes in proposal.sizes if ROWS in sizes]
    task.job.report.profiles.append(ProfileInfo(task.part.name, shapes, padded, dict(verdict.reasons), packed))
    listed = ", ".join("x".join(str(sizes[name]) for name in dimensions.ranges) for sizes in proposal.sizes)
    sentences = [
        f"{_whose(task)} has {counted(len(shapes), 'fixed profile')} of {' x '.join(dimensions.ranges)}: {listed}."
    ]
    sentences += [f"Calls are padded up to them along {' and '.join(padded)}."] if padded else []
    if packed:
        rows = ", ".join(f"{count}x{width}" for count, width in packed)
        sentences.append(f"Its layers skip the padding, and work on texts packed into rows of {rows} tokens.")
    sentences += [f"{name} is not padded, because {reason}." for name, reason in verdict.reasons.items()]
    task.job.note(" ".join(sentences))
