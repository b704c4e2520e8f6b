"""Checking that calls which are padded up to each fixed profile give the original's results."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch

from onnxtrt.core.network import Feed, Shape, cast_feed
from onnxtrt.core.padding import Padding
from onnxtrt.core.program import Computed, Trial
from onnxtrt.core.tensors import as_tensors
from onnxtrt.errors import ConversionError
from onnxtrt.pipeline.checking import REPEATS
from onnxtrt.pipeline.profiles.dimensions import Dimensions
from onnxtrt.pipeline.profiles.proposal import Proposal
from onnxtrt.pipeline.task import Task
from onnxtrt.reference import open_reference
from onnxtrt.reference.fast import open_fast_reference
from onnxtrt.report.data import StageInfo
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.packing import Packer
from onnxtrt.runtime.padded import Padder
from onnxtrt.samples import feeds_of, is_meaningful
from onnxtrt.samples.choosing import label_for, shapes_of
from onnxtrt.samples.sizes import Sizes, Space
from onnxtrt.validate import Validator
from onnxtrt.validating.measure import excess

_SHORTFALLS = 0.85, 0.95  # of a fixed size, for a trial that is padded up to it


def routing(dimensions: Dimensions, proposal: Proposal) -> Callable[[Feed], Mapping[str, Shape]]:
    """A function that gives the shapes at which the executor runs a feed."""
    padding = proposal.padding
    packer = Packer(padding, torch.device("cpu")) if padding and padding.packing else None
    names = [*dimensions.axes, *([packer.slots] if packer else [])]
    padder = padding and Padder(padding, names, proposal.segments)

    def served_at(feed: Feed) -> Mapping[str, Shape]:
        values, may_pad = packer(as_tensors(feed)) if packer else (as_tensors(feed), True)
        shapes = {name: tuple(values[name].shape) for name in names}
        call = padder(tuple(shapes.values()), values) if padder and may_pad else None
        return call.shapes if call else shapes

    return served_at


def trials_for(task: Task, dimensions: Dimensions, proposal: Proposal) -> list[Trial]:
    """A trial for each fixed profile that the part's own trials do not reach with padding. Raises ConversionError."""
    served_at = routing(dimensions, proposal)

    def feeds(sizes: Sizes) -> Iterator[Feed]:
        shapes, padded = dimensions.shapes(sizes), set(proposal.padding.sizes[0]) if proposal.padding else set()
        smaller = ({name: _below(sizes[name], dimensions.ranges[name][0], x) for name in padded} for x in _SHORTFALLS)
        one_smaller = ({name: max(sizes[name] - 1, dimensions.ranges[name][0])} for name in sorted(padded))
        for change in [*smaller, *one_smaller, {}]:
            if dimensions.allows(real := sizes | change):
                candidates = (first_visible(feed, proposal.padding) for feed in made_up(task, dimensions, real))
                yield from itertools.takewhile(lambda feed: served_at(feed) == shapes, candidates)

    def is_reached(sizes: Sizes) -> bool:
        landed = [feed for feed in task.validator.feeds if served_at(feed) == dimensions.shapes(sizes)]
        return any(dimensions.sizes_in(feed) != sizes for feed in landed) if proposal.padding else bool(landed)

    return with_references(task, [feeds(sizes) for sizes in proposal.sizes if not is_reached(sizes)])


def _below(size: int, low: int, fraction: float) -> int:
    return max(min(int(size * fraction), size - 1), low, 1)


def made_up(task: Task, dimensions: Dimensions, sizes: Sizes) -> Iterator[Feed]:
    """Inputs of these sizes, from the most demanding values to the sample's own."""
    sample, shapes = task.validator.feeds[0], dimensions.shapes(sizes)
    wanted = Space(task.part.signature, shapes).sample
    yield from feeds_of(Space(task.part.signature, shapes_of(sample)), sample, label_for(shapes), [wanted])
    yield from (feed for feed in task.validator.feeds if shapes.items() <= shapes_of(feed).items())


def first_visible(feed: Feed, padding: Padding | None) -> Feed:
    """The feed, changed to meet the condition under which it is padded."""
    for name, (axis, low, high) in padding.first.items() if padding else ():
        feed = feed | {name: feed[name].copy()}
        firsts = np.moveaxis(feed[name], axis, 0)[:1]
        firsts[(firsts < low) | (firsts > high)] = low
    return feed


def with_references(task: Task, choices: Sequence[Iterator[Feed]]) -> list[Trial]:
    """From each choice, the first feed that the original graph makes sense of, with its results."""
    part, sample, trials = task.part, task.part.trials[0], list[Trial]()
    if not choices:
        return trials
    # The kernels on the GPU answer only for a graph on which they have been compared with PyTorch.
    opener = open_fast_reference if sample.expected is not None else open_reference
    reference = opener(part.network, part.calls)
    usual = sample.expected or (sample.computed.results if sample.computed else {})
    for feeds in choices:
        for feed in feeds:
            try:
                results = reference.run(cast_feed(part.network, feed))
            except ConversionError:
                continue
            if is_meaningful(results, usual):
                label = f"{label_for(shapes_of(feed))}, for fixed profile {len(trials) + 1}"
                trials.append(Trial(label, feed, computed=Computed(results, reference.method)))
                break
        else:
            raise ConversionError("no input could be made up to check one of them on")
    return trials


def check_on(
    task: Task, executor: Executor, trials: Sequence[Trial], description: str, precision: str | None
) -> StageInfo:
    """The executor on these trials alone."""
    validator = Validator(dataclasses.replace(task.part, trials=trials), task.job.options.tolerance)
    return validator.check("engine", executor.run_feed, description, precision=precision, repeats=REPEATS)


def check(
    task: Task, executor: Executor, trials: Sequence[Trial], description: str, precision: str | None
) -> StageInfo:
    """The executor on the part's own trials and on these, as one stage."""
    stage = task.validator.check("engine", executor.run_feed, description, precision=precision, repeats=REPEATS)
    if not (stage.passed and trials):
        return stage
    more = check_on(task, executor, trials, description, precision)
    if not more.passed:
        return more
    rows = sorted([*stage.outputs, *more.outputs], key=lambda row: (row.excused, excess(row.error, row.tolerance)))
    worst = {row.output: row for row in rows}
    outputs = [worst[row.output] for row in stage.outputs]
    return dataclasses.replace(stage, trials=[*stage.trials, *more.trials], outputs=outputs)
