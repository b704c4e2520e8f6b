"""A bare plan with the user's own profiles, at the indices that the user's program will select them by.

The model is converted for one range that covers them all, and that engine goes on serving calls from Python.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from onnxtrt.build import Refusal
from onnxtrt.core.segments import TENSORRT, Profile, Segment
from onnxtrt.core.signature import ShapeRange, Signature
from onnxtrt.core.wildcards import expanded
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.pipeline.profiles import confirming
from onnxtrt.pipeline.profiles.dimensions import Dimensions
from onnxtrt.pipeline.task import Task
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.part import BuiltPart


def with_given_profiles(task: Task, built: BuiltPart) -> BuiltPart:
    job = task.job
    if not job.target.settings.profiles:
        return built
    if [segment.backend for segment in built.segments] != [TENSORRT] or built.name:
        job.note("--profile has no effect: the model is not one engine, so one range covers all of the profiles.")
        return built
    profiles = [_completed(built.signature, given) for given in job.target.settings.profiles]
    network = built.segments[0].network
    with job.step("profiles"):
        if isinstance(plan := job.builder.build(network, *profiles), Refusal):
            raise ConversionError(f"TensorRT refuses these profiles ({plan.message}). Check the shapes of each.")
        if job.has_gpu:
            _check(task, built, Segment(TENSORRT, network, profiles, plan))
    for index, profile in enumerate(profiles):
        ranges = (f"'{name}' from {list(low)} to {list(high)}" for name, (low, _, high) in profile.shapes.items())
        job.note(f"The bare plan's profile {index} takes {', '.join(ranges)}.")
    return dataclasses.replace(built, bare_plan=plan)


def _completed(signature: Signature, given: Mapping[str, ShapeRange]) -> Profile:
    """An input that the profile does not name takes the sizes that its dimensions have in the other inputs."""
    given = expanded(given, [spec.name for spec in signature.inputs])
    spans = {
        symbol: span
        for spec in signature.inputs
        if spec.name in given
        for symbol, span in zip(spec.symbols, zip(*given[spec.name], strict=True), strict=True)
        if symbol
    }
    shapes = {}
    for spec in signature.inputs:
        own = zip(spec.symbols, zip(spec.low, spec.opt, spec.high, strict=True), strict=True)
        axes = [spans.get(symbol or "", span) for symbol, span in own]
        low, opt, high = (tuple(span[end] for span in axes) for end in range(3))
        shapes[spec.name] = given.get(spec.name, (low, opt, high))
    for end in range(3):
        if problem := signature.problem({name: ends[end] for name, ends in shapes.items()}):
            raise InputError(f"in one --profile, {problem}")
    return Profile(shapes)


def _check(task: Task, built: BuiltPart, segment: Segment) -> None:
    """At the smallest, usual and largest shapes of each profile."""
    job, dimensions = task.job, Dimensions(task.part.signature, task.validator.feeds)
    executor = Executor([segment], built.calls, built.outputs, job.target, job.cache)
    ends = [
        {
            axis: size
            for name, axes in dimensions.axes.items()
            for axis, size in zip(axes, profile.shapes[name][end], strict=True)
            if isinstance(axis, str)
        }
        for profile in segment.profiles
        for end in range(3)
    ]
    distinct = [sizes for place, sizes in enumerate(ends) if sizes not in ends[:place]]
    trials = confirming.with_references(task, [confirming.made_up(task, dimensions, sizes) for sizes in distinct])
    trials = [dataclasses.replace(trial, label=trial.label.partition(", for fixed")[0]) for trial in trials]
    description = "the bare plan, with the given profiles"
    job.require([confirming.check_on(task, executor, trials, description, job.options.precision)])
