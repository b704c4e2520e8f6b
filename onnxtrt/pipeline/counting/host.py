"""Counting a call of a model whose Python stays: what the Python computes, and each call that it makes to a part."""

from __future__ import annotations

import collections
import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from onnxtrt.core.network import Feed, Shape, cast_feed
from onnxtrt.core.program import Host
from onnxtrt.core.segments import TORCH
from onnxtrt.core.tensors import to_numpy
from onnxtrt.fx.dispatch import without_dispatch_modes
from onnxtrt.fx.flops import FlopCounter
from onnxtrt.partition.schedule import Schedule
from onnxtrt.partition.tensor_info import TensorInfo
from onnxtrt.pipeline.counting.graph import node_flops
from onnxtrt.pipeline.job import Job
from onnxtrt.report.data import NodeNote, SegmentInfo
from onnxtrt.runtime.part import PartRunner


def count_host(job: Job, host: Host, runners: Sequence[PartRunner], sample: Any, home: torch.device) -> None:
    """Add the host's segment to the report, and give every segment the arithmetic that it does for the sample.

    The host must be attached to its runners again afterwards.
    """
    from onnxtrt.capture.arguments import as_arguments  # ONNX files do without this slow import

    note = NodeNote("host", "Python", source=host.source, reason=host.reason)
    python = SegmentInfo(TORCH, reason=f"{host.reason} ({host.source})", nodes=[note])
    job.report.segments.insert(0, python)
    tallies = {runner.part.name: _Tally(runner) for runner in runners}
    host.attach(tallies)
    counter = FlopCounter()
    with job.step("validate"), torch.random.fork_rng([home] if home.type == "cuda" else []):
        try:
            moved = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(home), as_arguments(sample))
            args, kwargs = copy.deepcopy(moved)
            with counter:
                host(*args, **kwargs)
            counts = {name: tally.segment_flops() for name, tally in tallies.items()}
        except Exception as error:  # the model's own code runs here, and must not fail the conversion for a count
            job.note(f"The fraction in TensorRT is overstated: the Python's FLOPs could not be counted ({error}).")
            return
    python.flops = counter.flops
    for name, figures in counts.items():
        for info, figure in zip((info for info in job.report.segments if info.part == name), figures, strict=True):
            info.flops = figure
    if idle := [name for name, tally in tallies.items() if not tally.counts]:
        job.note(f"The sample does not run these engines, so they count for no arithmetic: {', '.join(idle)}.")


class _Tally:
    """Calls a part, and notes how often it ran on which shapes."""

    def __init__(self, runner: PartRunner) -> None:
        self._runner, self._part = runner, runner.part
        self._feeds: dict[tuple[Shape, ...], Feed] = {}
        self.counts = collections.Counter[tuple[Shape, ...]]()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with without_dispatch_modes():
            tensors = self._part.convention.bind(args, kwargs)
            shapes = tuple(tuple(tensor.shape) for tensor in tensors.values())
            feed = self._feeds.get(shapes) or {name: to_numpy(item.detach()).copy() for name, item in tensors.items()}
            result = self._runner(*args, **kwargs)
        self._feeds[shapes] = feed
        self.counts[shapes] += 1
        return result

    def segment_flops(self) -> list[float]:
        part = self._part
        feeds = [cast_feed(part.network, self._feeds[shapes]) for shapes in self.counts]
        tensor_info = TensorInfo(part.network, part.signature, feeds, part.calls)
        in_engines = {node.name for segment in part.reported_segments if segment.plan for node in segment.network.nodes}
        floating = Schedule(part.network, {node.name for node in part.network.nodes} - in_engines).floating
        totals: dict[str, float] = collections.defaultdict(float)
        for trial, (feed, times) in enumerate(zip(feeds, self.counts.values(), strict=True)):
            figures = node_flops(part.network, tensor_info.shapes_on(trial), feed, part.calls)
            for index, node in enumerate(part.network.nodes):
                totals[node.name] += 0 if index in floating else times * figures[index]
        return [sum(totals[node.name] for node in segment.network.nodes) for segment in part.reported_segments]
