"""Making something that validation can run out of segments, or out of any piece of a graph.

Each has its random operators pinned, so that it gets the same random numbers as the reference.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
import torch

from onnxtrt import precision
from onnxtrt.build import Refusal
from onnxtrt.core.network import Feed, Network, all_graphs, cast_feed, declared_types, is_random
from onnxtrt.core.segments import TENSORRT, Segment
from onnxtrt.core.signature import Signature, TensorSpec
from onnxtrt.core.tensors import declared_dtype, to_numpy, to_torch
from onnxtrt.errors import ConversionError
from onnxtrt.partition import Partition
from onnxtrt.partition.tensor_info import TensorInfo
from onnxtrt.pipeline.refusals import attempt
from onnxtrt.pipeline.task import Task
from onnxtrt.reference.fast import open_fast_reference, reference_device
from onnxtrt.runtime.executor import Executor
from onnxtrt.surgery.random_numbers import pin_random_numbers

Run = Callable[[Feed], Feed]

_HALVES = frozenset({onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16})


def unbuilt(task: Task, partition: Partition, outputs: Mapping[str, torch.dtype]) -> Run:
    """The segments as graphs. Where the ranges of the same graph are to be measured, those runs serve."""
    network, calls = partition.network, task.part.calls
    segments = [partition.candidates(backend, indices)[-1] for backend, indices in partition.groups]
    types = {code for graph in all_graphs(network.model.graph) for code in declared_types(graph).values()}
    is_measured = task.job.options.precision in ("fp16", "bf16") and _HALVES.isdisjoint(types)
    if is_measured and partition.is_whole and not any(map(is_random, network.nodes)):
        steps = [(network, task.range_meter(network).results)]
    elif reference_device() is not None:
        steps = [(s.network, open_fast_reference(pin_random_numbers(s.network), calls).run) for s in segments]
    else:
        return on_cpu(task, segments, outputs)

    def run(feed: Feed) -> Feed:
        values = dict(feed)
        for graph, step in steps:
            values |= step(cast_feed(graph, values))
        return {
            name: to_numpy(to_torch(values[name]).to(dtype)).reshape(values[name].shape)
            for name, dtype in outputs.items()
        }

    is_plain = all(
        partition.tensor_info.is_plain(name) for graph, _ in steps for name in (*graph.input_names, *graph.output_names)
    )
    return run if is_plain else on_cpu(task, segments, outputs)


def on_cpu(task: Task, segments: Sequence[Segment], outputs: Mapping[str, torch.dtype], rounded: bool = False) -> Run:
    """`rounded` imitates the half types, which ONNX Runtime would compute in fp32."""
    pinned = [Segment(segment.backend, pin_random_numbers(segment.network)) for segment in segments]
    return Executor(simulated(pinned) if rounded else pinned, task.part.calls, outputs).run_feed


def on_gpu(task: Task, executor: Executor, segments: Sequence[Segment], outputs: Mapping[str, torch.dtype]) -> Run:
    """The executor that the user gets, or a copy with pinned random numbers if the model has random operators."""
    pinned = [_pinned(task, segment) for segment in segments]
    if all(copy is segment for copy, segment in zip(pinned, segments, strict=True)):
        return executor.run_feed
    task.job.note("The engines that were checked are copies of those delivered, with their random numbers pinned.")
    return Executor(pinned, task.part.calls, outputs, task.job.target, task.job.cache).run_feed


def piece_on_cpu(task: Task, network: Network, rounded: bool = False) -> Run:
    pinned = pin_random_numbers(network)
    return open_fast_reference(precision.simulate(pinned) if rounded else pinned, task.part.calls).run


def piece_on_gpu(task: Task, network: Network, outside: Mapping[str, str]) -> Run:
    """For a piece whose inputs have fixed shapes. Raises ConversionError if it cannot be built."""
    blank = {value.name: _zeros(value) for value in network.inputs}
    signature = Signature(tuple(TensorSpec.fixed(name, x.dtype.name, x.shape) for name, x in blank.items()))
    tensor_info = TensorInfo(pin_random_numbers(network), signature, [blank], task.part.calls)
    partition = Partition(tensor_info, outside)
    segments = [_built(task, partition, backend, indices) for backend, indices in partition.groups]
    outputs = {name: declared_dtype(tensor_info.declare(name)) or torch.float32 for name in network.output_names}
    return Executor(segments, task.part.calls, outputs, task.job.target).run_feed


def _built(task: Task, partition: Partition, backend: str, indices: Sequence[int]) -> Segment:
    if backend != TENSORRT:
        return partition.candidates(backend, indices)[0]
    if isinstance(result := attempt(task.job.builder, partition, indices, build=True), Refusal):
        raise ConversionError(f"this piece of the graph cannot be built: {result.message}")
    return result


def _pinned(task: Task, segment: Segment) -> Segment:
    if (network := pin_random_numbers(segment.network)) is segment.network:
        return segment
    plan = task.job.builder.build(network, *segment.profiles) if segment.plan else None
    if isinstance(plan, Refusal):
        raise ConversionError(f"the engine cannot be checked: with its random numbers pinned, {plan.message}")
    return Segment(segment.backend, network, segment.profiles, plan)


def simulated(segments: Sequence[Segment]) -> list[Segment]:
    """With the engines' rounding imitated, since ONNX Runtime computes the half types in fp32."""
    return [Segment(s.backend, precision.simulate(s.network)) if s.backend == TENSORRT else s for s in segments]


def _zeros(value: onnx.ValueInfoProto) -> np.ndarray:
    declared = value.type.tensor_type
    shape = [dim.dim_value for dim in declared.shape.dim]
    return np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type))
