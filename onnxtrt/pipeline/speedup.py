"""Timing the converted model against the original on the sample, so that a loss of speed never goes unsaid."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import json
import math
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from onnxtrt.core.cache import key_of
from onnxtrt.core.program import Contender, Part, Program
from onnxtrt.core.segments import TENSORRT
from onnxtrt.core.tensors import as_tensors
from onnxtrt.pipeline.job import Job
from onnxtrt.reference.sessions import CPU, CUDA, open_session, quiet_run
from onnxtrt.report import Report, wording
from onnxtrt.report.data import SpeedInfo
from onnxtrt.runtime.fallback import has_cuda_provider
from onnxtrt.runtime.model import ConvertedModel, trying_out

Thunk = Callable[[], object]

_SECONDS, _MOST_ROUNDS = 0.15, 30
_NEGLIGIBLE_MS = 1.0  # a smaller loss, as a toy model has from going to the GPU at all, is only in the report
_NEGLIGIBLE_AGAINST_FP16_MS = 0.05  # there both sides are engines
_HOPELESS_ON_CPU = 32 << 20  # bytes of weights; with more, the CPU is no match for one engine, and slow to try


def compare_speed(job: Job, converted: ConvertedModel, program: Program, sample: Any) -> None:
    """Put both times into the report. They come from the cache if all the engines did."""
    if job.target.device is None:
        return
    device, part = torch.device("cuda", job.target.device), program.parts[0]
    plans = [segment.plan.key for runner in converted._runners for segment in runner.part.segments if segment.plan]
    key = key_of("speed", repr([part.source is None, [x.shape for x in part.trials[0].feed.values()]]), *plans)
    if plans and not job.builder.builds and (known := job.cache.get(key)):
        job.report.speed = SpeedInfo(**json.loads(known))
        return
    with job.step("time"), torch.cuda.device(device), trying_out(converted), contextlib.ExitStack() as entered:
        try:
            ours = _hosted(converted, sample, device) if program.host else _whole(converted, part, device)
            if part.source is None:
                name, theirs = _onnx_runtime(job.report, part)
            else:
                name, theirs = "PyTorch on the GPU", entered.enter_context(program.timer()) if program.timer else None
            seconds = _best_seconds([ours] if theirs is None else [ours, theirs])
        except Exception as error:  # the model's own code runs here, and must not fail the conversion for a figure
            job.note(f"The speed was not compared with the original's: {' '.join(str(error).split())}")
            return
    job.report.speed = info = SpeedInfo(1e3 * seconds[0])
    info.gpu_bytes = sum(runner.executor.gpu_bytes for runner in converted._runners)
    if theirs is not None:
        info.original, info.original_ms, info.speedup = name, 1e3 * seconds[1], seconds[1] / seconds[0]
    job.cache.put(key, json.dumps(dataclasses.asdict(info)).encode())


def warn_if_slower(report: Report) -> None:
    """To be called once the conversion no longer hides warnings."""
    info, message = report.speed, wording.slowdown(report)
    if message and info and info.converted_ms - (info.original_ms or 0) > _NEGLIGIBLE_MS:
        warnings.warn(f"onnxtrt: {message}", RuntimeWarning, stacklevel=4)
    loss = sum((each.quantised_ms or 0) - (each.fp16_ms or 0) for each in report.quantisation)
    if loss > _NEGLIGIBLE_AGAINST_FP16_MS and (message := wording.slower_than_fp16(report)):
        warnings.warn(f"onnxtrt: {message}", RuntimeWarning, stacklevel=4)


def _whole(converted: ConvertedModel, part: Part, device: torch.device) -> Contender:
    carried = {state.input for state in part.state}
    inputs = {name: x.to(device) for name, x in as_tensors(part.trials[0].feed).items() if name not in carried}

    def prepare() -> Thunk:  # the containers are made anew, since a call may change them
        args, kwargs = part.convention.arguments(inputs)
        return functools.partial(converted, *args, **kwargs)

    return prepare


def _hosted(converted: ConvertedModel, sample: Any, device: torch.device) -> Contender:
    from onnxtrt.capture.arguments import as_arguments  # ONNX files do without this slow import

    moved = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device), as_arguments(sample))

    def prepare() -> Thunk:
        args, kwargs = copy.deepcopy(moved)
        return functools.partial(converted, *args, **kwargs)

    return prepare


def _onnx_runtime(report: Report, part: Part) -> tuple[str, Contender | None]:
    on_gpu, backends = has_cuda_provider(), [segment.backend for segment in report.segments]
    if not on_gpu and backends == [TENSORRT] and part.network.weight_bytes > _HOPELESS_ON_CPU:
        return "", None
    session = open_session(part.network, [CUDA, CPU] if on_gpu else [CPU])
    name = f"unoptimised ONNX Runtime on the {'GPU' if CUDA in session.get_providers() else 'CPU'}"
    return name, lambda: functools.partial(session.run, None, dict(part.trials[0].feed), quiet_run())


def _best_seconds(contenders: Sequence[Contender]) -> list[float]:
    """They take turns, and other work on the GPU only ever adds time. There are at least two rounds."""
    best, stream, deadline = [math.inf] * len(contenders), torch.cuda.current_stream(), math.inf
    for _ in range(_MOST_ROUNDS):
        for index, prepare in enumerate(contenders):
            call = prepare()
            stream.synchronize()
            start = time.perf_counter()
            call()
            stream.synchronize()
            best[index] = min(best[index], time.perf_counter() - start)
        if time.perf_counter() > deadline:
            break
        deadline = min(deadline, time.perf_counter() + _SECONDS)
    return best
