"""Timing quantised engines against the same layers in fp16, since on many cards 8 bits are slower."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

import torch

from onnxtrt import precision
from onnxtrt.build import Refusal
from onnxtrt.core.segments import TENSORRT, Segment
from onnxtrt.core.tensors import as_tensors
from onnxtrt.errors import ConversionError, GpuError
from onnxtrt.pipeline.job import Job
from onnxtrt.quantisation.removal import without_quantisers
from onnxtrt.report.data import QuantisationInfo
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.part import BuiltPart
from onnxtrt.runtime.timing import time_in_turns

_CALLS = 20


def time_against_fp16(job: Job, info: QuantisationInfo, built: BuiltPart) -> None:
    """Both sides get an executor of their own, with the same profiles and padding, so that neither has a head start."""
    with job.step("time"), torch.cuda.device(job.target.device):
        try:
            sides = [built.segments, [in_fp16(job, segment) for segment in built.segments]]
            executors = [Executor(s, built.calls, built.outputs, job.target, job.cache, built.padding) for s in sides]
            values = {name: tensor.to(executors[0].device) for name, tensor in as_tensors(built.feeds[0]).items()}
            for executor in executors:
                executor.warm_up(built.feeds[:1], is_whole=False)
            calls = [functools.partial(_call, executor, values) for executor in executors]
            seconds = time_in_turns(calls, _CALLS, warm_up=1)
        except GpuError:
            raise
        except (ConversionError, IndexError, torch.OutOfMemoryError) as error:
            job.note(f"The speed was not compared with that of fp16: {' '.join(str(error).split())}")
            return
    info.quantised_ms, info.fp16_ms = (1e3 * min(times) for times in seconds)


def _call(executor: Executor, values: Mapping[str, torch.Tensor]) -> None:
    executor(dict(values))


def in_fp16(job: Job, segment: Segment) -> Segment:
    """Built without its quantisers. Raises ConversionError."""
    if segment.backend != TENSORRT:
        return segment
    network = without_quantisers(segment.network)
    assignment = precision.choose(network, "fp16", feeds=[])
    network = precision.lower(network, assignment)
    if isinstance(plan := job.builder.build(network, *segment.profiles), Refusal):
        raise ConversionError(f"TensorRT does not build that engine ({plan.message})")
    return dataclasses.replace(segment, network=network, plan=plan)
