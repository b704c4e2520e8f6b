"""Reading the user's model: PyTorch through capture and export, and ONNX as it is."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import onnx
import torch

from onnxtrt.core import true_fp32
from onnxtrt.core.garbage import older_objects_frozen
from onnxtrt.core.program import Program
from onnxtrt.core.tensors import tensor_leaves
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.pipeline.job import Job

if TYPE_CHECKING:
    from onnxtrt.pipeline.original import Snapshot


def _is_onnx(model: Any) -> bool:
    return isinstance(model, str | os.PathLike | onnx.ModelProto)


def model_name(model: Any) -> str:
    if _is_onnx(model):
        return model.graph.name if isinstance(model, onnx.ModelProto) else os.path.basename(model)
    if inspect.ismethod(model):
        return f"{type(model.__self__).__name__}.{model.__name__}"
    return getattr(model, "original_name", None) or type(model).__name__


def home_device(model: Any, sample: Any) -> torch.device:
    if not _is_onnx(model):
        with older_objects_frozen():
            from onnxtrt.capture import model_device

        return model_device(model, sample)
    tensors = tensor_leaves(sample)
    return tensors[0].device if tensors else torch.device("cpu")


def snapshot_of(job: Job, model: Any) -> Snapshot | None:
    if _is_onnx(model):
        return None
    from onnxtrt.pipeline.original import Snapshot  # ONNX files do without this slow import

    return Snapshot(job, model)


def _has_values(weight: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(weight)


def read_program(job: Job, model: Any, sample: Any, kwargs: Mapping[str, Any] | None) -> Program:
    options = job.options
    if not _is_onnx(model):
        return _from_pytorch(job, model, sample, kwargs)
    from onnxtrt.onnx_source import open_onnx

    if kwargs:
        raise InputError("`kwargs` is for PyTorch models. Give an ONNX model all of its inputs in `sample`.")
    with job.step("read"):
        device = "cpu" if job.target.device is None else f"cuda:{job.target.device}"
        given = model, sample, options.shapes, options.inputs
        return Program([open_onnx(*given, bool(options.plugins), device=device, boundary=options.boundary)])


def _from_pytorch(job: Job, model: Any, sample: Any, kwargs: Mapping[str, Any] | None) -> Program:
    from onnxtrt.capture import capture  # these take seconds to import, and ONNX files do without them
    from onnxtrt.pipeline.parts import export_graph

    options, will_build = job.options, job.has_gpu and not job.is_prefetching
    weights = model.parameters() if will_build and isinstance(model, torch.nn.Module) else ()
    if sum(map(torch.numel, filter(_has_values, weights))) * 4 >= true_fp32.LEAST_BYTES:
        job.builder.start_all_workers()  # so that they are ready when the graph is
    with job.step("capture"):
        captured = capture(model, sample, kwargs, options.shapes, options.inputs)
    job.report.seconds["capture"] -= captured.eager_seconds
    job.report.seconds["validate"] = captured.eager_seconds  # the model ran to give the results to compare with
    if (host := captured.host) is not None and not options.may_fall_back:
        raise ConversionError(
            f"part of this model has to stay in Python: {host.reason} ({host.source}). "
            "Allow fallback, or write the branch with torch.where or torch.cond."
        )
    parts = [export_graph(job, graph) for graph in captured.graphs]
    return Program(parts, host, captured.timer)
