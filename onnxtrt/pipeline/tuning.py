"""Letting the GPU choose, where a rewrite for speed helps one model and hurts another."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

import torch

from onnxtrt import precision, surgery
from onnxtrt.network import Feed
from onnxtrt.pipeline.fitting import Fit, Fitter
from onnxtrt.pipeline.job import Job
from onnxtrt.runtime.executor import Executor
from onnxtrt.surgery import speed
from onnxtrt.surgery.passes import Kind, Pass
from onnxtrt.tensors import to_torch

_CALLS = 30
_TOO_SHORT_TO_MATTER = 2e-4  # seconds a call
_CLEAR_WIN = 0.97


def passes_for_speed(job: Job) -> list[Pass]:
    half = job.options.precision in ("fp16", "bf16")
    passes = (step for step in surgery.all_passes() if step.kind is Kind.FOR_SPEED)
    return [step for step in passes if half or step.accuracy != "approximate"]


def tuned(job: Job, fitter: Fitter) -> tuple[Fitter, Fit]:
    """Fit with the rewrites for speed; if contested ones fired, also without those, and keep the faster."""
    passes = passes_for_speed(job)
    eager = fitter.with_passes(passes)
    fit = eager.fit()
    contested = [step.name for step in speed.CONTESTED if step.name in eager.rewrites]
    if not (job.has_gpu and contested):
        return eager, fit
    with job.step("tune"):
        feed, first = eager.usual_feed, _executor(job, eager, fit)
        if _seconds([first], feed)[0] < _TOO_SHORT_TO_MATTER:
            return eager, fit
        wary = fitter.with_passes([step for step in passes if step not in speed.CONTESTED])
        borrowed = fit.assignment and precision.Assignment(fit.assignment.precision, fit.assignment.kept)
        with_them, without = _seconds([first, _executor(job, wary, wary.fit(borrowed))], feed)
        kept = without >= _CLEAR_WIN * with_them
        job.note(
            f"Timed on the GPU, {', '.join(contested)} {'stayed' if kept else 'went'}: "
            f"{1e3 * with_them:.3f} ms with, {1e3 * without:.3f} ms without."
        )
        return (eager, fit) if kept else (wary, wary.fit())


def _executor(job: Job, fitter: Fitter, fit: Fit) -> Executor:
    return Executor(fit.segments, fitter.part.calls, {}, job.target, job.cache)


def _seconds(executors: Sequence[Executor], feed: Feed) -> list[float]:
    """The best of several calls each, in turns, since other work on the GPU only ever adds time."""
    values = {name: to_torch(array).to(executors[0].device) for name, array in feed.items()}
    best = [math.inf] * len(executors)
    for _ in range(_CALLS):
        for index, executor in enumerate(executors):
            start = time.perf_counter()
            executor(dict(values))
            torch.cuda.synchronize(executor.device)
            best[index] = min(best[index], time.perf_counter() - start)
    return best
