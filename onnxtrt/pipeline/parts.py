"""From a PyTorch module to a part. Importing this takes seconds, so ONNX files do without it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import torch

from onnxtrt.capture.eager.encoders import keep_padding_zero
from onnxtrt.capture.eager.modes import WeightWritten
from onnxtrt.capture.eager.sandbox import Sandbox
from onnxtrt.capture.graph import Captured, CaptureRequest, capture_graph
from onnxtrt.capture.source import NeedsHost
from onnxtrt.core.program import Part
from onnxtrt.core.signature import Shape
from onnxtrt.core.tensors import as_tensors
from onnxtrt.errors import ConversionError
from onnxtrt.export import Source
from onnxtrt.pipeline.job import Job
from onnxtrt.runtime.calling.python import PythonConvention
from onnxtrt.runtime.part import BuiltPart
from onnxtrt.trials import with_graph_trials


def sandbox_for(job: Job, module: torch.nn.Module, share_weights: bool = True) -> Sandbox:
    gpu = job.target.device
    return Sandbox(module, share_weights, gpu=None if gpu is None else torch.device("cuda", gpu))


def export_graph(job: Job, graph: Captured, more_trials: bool = True) -> Part:
    with job.step("export"):
        source = Source(graph.program, graph.input_names, graph.output_names, graph.calls)
        exported = source.export()
        part = Part(
            graph.name,
            exported.network,
            graph.signature,
            graph.convention,
            graph.trials,
            graph.state,
            exported.calls,
            graph.notes,
            source,
            reads_weights=graph.reads_weights,
        )
        part = with_graph_trials(part, graph.attempt) if more_trials else part
        graph.leave_gpu()
    return part


def recaptured(job: Job, module: torch.nn.Module, earlier: Part | BuiltPart) -> Part:
    """A part from a new trace, for the same calls and ranges."""
    convention, carried = earlier.convention, {state.input for state in earlier.state}
    assert isinstance(convention, PythonConvention)
    feeds = (
        earlier.feeds[:1]
        if isinstance(earlier, BuiltPart)
        else [t.feed for t in earlier.trials if t.given or t is earlier.trials[0]]
    )
    calls = [as_tensors({name: x for name, x in feed.items() if name not in carried}) for feed in feeds]
    ranges = {
        spec.name: (spec.low, spec.opt, spec.high) for spec in earlier.signature.inputs if spec.name not in carried
    }
    with job.step("capture"), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        for share_weights in (True, False):
            start = sandbox_for(job, module, share_weights)
            keep_padding_zero(start.model)
            try:
                graph = capture_graph(
                    CaptureRequest(earlier.name, start, convention.parameters, calls, len(calls), ranges)
                )
                break
            except WeightWritten:
                continue
            except NeedsHost as problem:
                raise ConversionError(
                    f"the model is no longer one graph: {problem.reason}. Convert it anew."
                ) from problem
    if planned := getattr(earlier, "planned", ()):
        return planned_part(job, graph, planned)
    return export_graph(job, graph)


def planned_part(job: Job, graph: Captured, planned: Sequence[Mapping[str, Shape]]) -> Part:
    """For a graph that will only ever get calls like the given ones, so that made-up ones would show nothing."""
    graph = dataclasses.replace(graph, trials=[trial for trial in graph.trials if trial.given], notes=())
    return dataclasses.replace(export_graph(job, graph, more_trials=False), planned=planned)
