"""Converting the graphs of a model that generates."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from onnxtrt.capture.arguments import describe_call
from onnxtrt.capture.checks import check_training_mode
from onnxtrt.capture.graph import Captured, CaptureRequest, capture_graph
from onnxtrt.capture.source import NeedsHost, Place, first_line, place_of_error
from onnxtrt.core.program import Part
from onnxtrt.core.signature import ShapeRange
from onnxtrt.generation.examples import Examples, usual_prompt
from onnxtrt.generation.graphs import graph_modules
from onnxtrt.generation.planning import plan
from onnxtrt.generation.recording import Recording
from onnxtrt.generation.sizes import Sizes, part_names
from onnxtrt.pipeline.job import Job
from onnxtrt.pipeline.parts import export_graph, planned_part, sandbox_for
from onnxtrt.report.wording import counted
from onnxtrt.samples.choosing import shapes_of


def decoder_parts(job: Job, model: Any, name: str, recording: Recording) -> tuple[Sizes, list[Part]]:
    """Raises NeedsHost if the model's step cannot be one graph."""
    if recording.prompt is None:
        reason = recording.refusal or "the job only goes on from a cache that it was given"
        raise NeedsHost(reason, Place(), "")
    sizes = plan(model, recording, job.options.precision)
    (step_name, step), *others = graph_modules(model, sizes, name).items()
    with job.step("capture"), torch.no_grad():
        try:
            examples = Examples(step, others[0][1] if others else None, recording)
            is_right = examples.step_agrees_with(model)
        except Exception as error:  # the model's own code runs here
            reason = f"it cannot decode from a cache of fixed size ({first_line(error)})"
            raise NeedsHost(reason, place_of_error(error), "") from error
        if not is_right:
            raise NeedsHost("it gives other results from a cache of fixed size", Place(), "")
        graph = _captured(job, step_name, step, examples.calls())
    feeds = [trial.feed for trial in graph.trials if trial.given and trial.feed["tokens"].shape[1] == 1]
    parts = [planned_part(job, graph, list(map(shapes_of, feeds)))]
    for other_name, projection in others:
        assert recording.prompt.encoded is not None
        encoded = recording.prompt.encoded
        shortest, width = 1 if sizes.takes_source_mask else sizes.source, encoded.shape[2]
        ranges = {"encoded": ((1, shortest, width), tuple(encoded.shape), (sizes.batches[-1], sizes.source, width))}
        with job.step("capture"):
            graph = _captured(job, other_name, projection, [{"encoded": encoded}], ranges)
        parts.append(export_graph(job, graph))
    return sizes, parts


def describe(job: Job, name: str, sizes: Sizes, recording: Recording) -> None:
    """Say what the decoder takes, and scale its arithmetic from one usual call to the job's."""
    source = f", after an encoder's result of up to {sizes.source}" if sizes.source else ""
    job.note(
        f"'{name}' generates up to {counted(sizes.batches[-1], 'sequence')} of {sizes.capacities[-1]} tokens{source}. "
        "Other calls run in PyTorch."
    )
    usual = math.prod(usual_prompt(recording, sizes))
    for segment in job.report.segments:
        if segment.part == part_names(name, sizes)[0]:
            segment.flops *= recording.token_count / usual


def _captured(
    job: Job,
    name: str,
    module: torch.nn.Module,
    calls: Sequence[Mapping[str, Any]],
    ranges: Mapping[str, ShapeRange] | None = None,
) -> Captured:
    """The default ranges are those that the calls span."""
    start = sandbox_for(job, module)
    described = [describe_call(module, ((), dict(call))) for call in calls]
    parameters, tensors = described[0][0], [each for _, each in described]
    check_training_mode(start, parameters, tensors[0])
    axes = {key: list(zip(*(each[key].shape for each in tensors), strict=True)) for key in tensors[0]}
    spans = {key: (tuple(map(min, x)), tuple(tensors[0][key].shape), tuple(map(max, x))) for key, x in axes.items()}
    return capture_graph(CaptureRequest(name, start, parameters, tensors, len(tensors), ranges or spans))
