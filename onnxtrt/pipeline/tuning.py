"""Letting the GPU choose, where a rewrite for speed helps one model and hurts another."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from onnxtrt import surgery
from onnxtrt.core.network import Feed
from onnxtrt.core.tensors import to_torch
from onnxtrt.ir.passes import Kind, Pass
from onnxtrt.pipeline.engines import Build, build_engines
from onnxtrt.pipeline.job import Job
from onnxtrt.pipeline.recipe import Recipe, with_passes
from onnxtrt.pipeline.task import Task
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.timing import time_in_turns
from onnxtrt.surgery import speed

_CALLS = 30
_TOO_SHORT_TO_MATTER = 2e-4  # seconds a call
_CLEAR_WIN = 0.97  # the rewrites are dropped only if the time falls below this fraction


def passes_for_speed(job: Job) -> list[Pass]:
    half = job.options.precision in ("fp16", "bf16")
    passes = (step for step in surgery.all_passes() if step.kind is Kind.FOR_SPEED)
    return [step for step in passes if half or step.accuracy != "approximate"]


def fastest_build(task: Task, plain: Recipe, fast: Recipe) -> Build:
    """Build `fast`. If it has rewrites that can also hurt, build it without those too, and keep the faster."""
    job, build = task.job, build_engines(task, fast)
    applied = {entry.name for entry in build.recipe.rewrites}
    contested = [step.name for step in speed.CONTESTED if step.name in applied]
    if not (job.has_gpu and contested):
        return build
    with job.step("tune"):
        feed, first = task.validator.feeds[fast.tensor_info.usual], _executor(task, build)
        if _seconds([first], feed)[0] < _TOO_SHORT_TO_MATTER:
            return build
        rival = with_passes(task, plain, [step for step in passes_for_speed(job) if step not in speed.CONTESTED])
        # For timing, the first build's precisions are near enough, and spare measuring the ranges again.
        second = _executor(task, build_engines(task, rival.assigning(build.recipe.assignment)))
        with_them, without = _seconds([first, second], feed)
        kept = without >= _CLEAR_WIN * with_them
        job.note(
            f"Timed on the GPU, {', '.join(contested)} {'stayed' if kept else 'went'}: "
            f"{1e3 * with_them:.3f} ms with, {1e3 * without:.3f} ms without."
        )
        return build if kept else build_engines(task, rival)


def _executor(task: Task, build: Build) -> Executor:
    return Executor(build.segments, task.part.calls, {}, task.job.target, task.job.cache)


def _seconds(executors: Sequence[Executor], feed: Feed) -> list[float]:
    """The best of several calls each, since other work on the GPU only ever adds time."""
    device = executors[0].device
    values = {name: to_torch(array).to(device) for name, array in feed.items()}

    def call(executor: Executor) -> None:
        executor(dict(values))

    with torch.cuda.device(device):
        return list(map(min, time_in_turns([functools.partial(call, executor) for executor in executors], _CALLS)))
