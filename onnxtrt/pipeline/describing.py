"""Putting a built part into the report's terms."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import onnx
import torch

from onnxtrt import precision
from onnxtrt.core.flops import flops
from onnxtrt.core.program import Part
from onnxtrt.core.segments import TENSORRT
from onnxtrt.core.tensors import declared_dtype, dtype_name, torch_dtype
from onnxtrt.errors import ConversionError
from onnxtrt.partition import Partition
from onnxtrt.pipeline.anatomy import Anatomy
from onnxtrt.pipeline.counting.graph import is_opaque, node_flops
from onnxtrt.pipeline.engines import Build
from onnxtrt.pipeline.quantising.describing import describe_quantisation
from onnxtrt.pipeline.recipe import Recipe
from onnxtrt.pipeline.task import Task
from onnxtrt.report.data import Binding, NodeNote, SegmentInfo
from onnxtrt.runtime.fallback import cpu_notice
from onnxtrt.tensorrt_api import Target, has_unsteady_fp32_convolutions

_TOO_LITTLE_WORK = "too little work for an engine, between two nodes that TensorRT does not take"


def add_to_report(task: Task, recipe: Recipe, build: Build | None) -> None:
    job, part, report = task.job, task.part, task.job.report
    report.rewrites += recipe.rewrites
    if build is None:
        return
    if (quantisation := describe_quantisation(task, build)) is not None:
        report.quantisation.append(quantisation)
    anatomy = Anatomy(part, build.partition.tensor_info)
    quantised = {layer.node.name: layer.precision for layer in quantisation.layers} if quantisation else {}
    report.segments += _segment_infos(part, build, recipe.outside, anatomy, quantised)
    if recipe.assignment is not None:
        summary = precision.summarise(recipe.network, build.partition.network, recipe.assignment)
        if task.choice and quantisation:
            summary.requested, summary.matrix_share = quantisation.precision, quantisation.matrix_share
        report.precision.append(dataclasses.replace(summary, part=part.name))
    for caveat in _caveats(part, build, job.target):
        job.note(caveat)
    if not part.name:
        report.inputs, report.outputs = _bindings(part, build, anatomy)


def _segment_infos(
    part: Part, build: Build, outside: Mapping[str, str], anatomy: Anatomy, quantised: Mapping[str, str]
) -> list[SegmentInfo]:
    partition = build.partition
    counts = _node_flops(part, partition, anatomy)
    infos = []
    for (backend, indices), segment in zip(partition.groups, build.segments, strict=True):
        nodes = [partition.schedule.nodes[index] for index in indices]
        notes = [] if backend == TENSORRT else [NodeNote.of(n, outside.get(n.name, _TOO_LITTLE_WORK)) for n in nodes]
        reason = "; ".join(dict.fromkeys(f"{note.op}: {note.reason}" for note in notes if note.name in outside))
        arithmetic = sum(counts[index] for index in indices)
        size = len(segment.plan.data) if segment.plan else 0
        infos.append(SegmentInfo(backend, part.name, reason, len(segment.network.nodes), arithmetic, size, notes))
        infos[-1].modules = anatomy.modules(nodes, [counts[index] for index in indices], quantised)
        infos[-1].inputs = anatomy.bindings(segment.network.inputs)
        infos[-1].outputs = anatomy.bindings(segment.network.model.graph.output)
    return infos


def _node_flops(part: Part, partition: Partition, anatomy: Anatomy) -> list[float]:
    """At the inputs' usual size. A model that is one engine is not run for this: all its arithmetic is there."""
    tensor_info, nodes = partition.tensor_info, partition.network.nodes
    if not partition.is_whole or any(map(is_opaque, nodes)):
        with contextlib.suppress(ConversionError):  # a graph that does not run on the CPU has only its declarations
            return node_flops(
                partition.network, tensor_info.usual_shapes(measure=True), tensor_info.usual_feed, part.calls
            )
    shapes = anatomy.usual_shapes()
    return [flops(node, shapes) for node in nodes]


def _caveats(part: Part, build: Build, target: Target) -> Iterator[str]:
    """What the user must know although every check may pass."""
    for spec in part.signature.inputs if build.partition.is_whole else ():
        low, _, high = build.segments[0].profiles[0].shapes[spec.name]
        if (low, high) != (spec.low, spec.high):
            yield f"The engine takes '{spec.name}' from {list(low)} to {list(high)}: TensorRT refuses the rest."
    if target.device is not None and (notice := cpu_notice(build.segments)):
        yield notice
    nodes = (node for segment in build.segments if segment.plan for node in segment.network.nodes)
    types = {build.partition.tensor_info.element_type(node.output[0]) for node in nodes if node.op_type == "Conv"}
    if onnx.TensorProto.FLOAT in types and has_unsteady_fp32_convolutions(target.flavour, target.gpu):
        yield (
            "On this card TensorRT-RTX's fp32 convolutions can go wrong while another process uses the GPU, even if "
            "they pass now. Keep the GPU to one process, set CUDA_LAUNCH_BLOCKING=1, or convert in fp16."
        )


def _bindings(part: Part, build: Build, anatomy: Anatomy) -> tuple[list[Binding], list[Binding]]:
    types = {name: dtype for s in build.segments if s.plan for name, dtype in s.plan.types.items()}
    carried = {state.input: state.output for state in part.state}
    inputs = [
        Binding(
            spec.name,
            spec.dtype,
            spec.allowed(),
            types.get(spec.name, spec.dtype),
            carried.get(spec.name, ""),
            anatomy.dimension_names(spec.name),
        )
        for spec in part.signature.inputs
    ]
    dtypes = output_dtypes(part, build.partition)
    typed = [(value, dtype_name(dtypes[value.name])) for value in build.partition.network.model.graph.output]
    outputs = [
        Binding(value.name, dtype, anatomy.shape_text(value.name), types.get(value.name, dtype))
        for value, dtype in typed
    ]
    return inputs, outputs


def output_dtypes(part: Part, partition: Partition) -> dict[str, torch.dtype]:
    """The original's outputs, then the counts that a detector's graph has gained."""
    own = dict(zip(part.network.output_names, map(torch_dtype, _output_types(part, partition)), strict=True))
    return own | {name: torch.int32 for name in partition.network.output_names if name not in own}


def _output_types(part: Part, partition: Partition) -> Sequence[str]:
    """The original's, where it declares them."""
    tensor_info = partition.tensor_info
    dtypes = (declared_dtype(v) or declared_dtype(tensor_info.declare(v.name)) for v in part.network.model.graph.output)
    return [dtype_name(dtype) if dtype else "unknown" for dtype in dtypes]
