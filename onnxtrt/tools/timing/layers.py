"""Where an engine's time goes, in terms of the user's modules."""

from __future__ import annotations

import collections
import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

import torch

from onnxtrt.build import Builder, Refusal
from onnxtrt.core.network import Origin, all_nodes
from onnxtrt.core.segments import Segment
from onnxtrt.errors import ConversionError
from onnxtrt.runtime.context import Engine, ExecutionContext, Scratch
from onnxtrt.runtime.runner import Buffers
from onnxtrt.tensorrt_api import Target, library

_RUNS = 10


@dataclasses.dataclass(frozen=True)
class Layer:
    """One kernel, and the modules (or, for a graph without them, the nodes) that were fused into it."""

    name: str
    milliseconds: float
    modules: tuple[str, ...]


def time_layers(segment: Segment, values: Mapping[str, torch.Tensor], target: Target) -> list[Layer]:
    """In the order they run. The engine is built again, with the record of each layer's nodes that plans leave out."""
    detailed = dataclasses.replace(target.settings, verbosity="DETAILED")
    with Builder(dataclasses.replace(target, settings=detailed)) as builder:
        plan = builder.build(segment.network, *segment.profiles)
    if isinstance(plan, Refusal):
        raise ConversionError(f"the engine cannot be built for profiling: {plan.message}")
    api = library(target.flavour)
    engine = Engine(api, plan.data, torch.device("cuda", target.device or 0), target.has_host_code)
    scratch, profile = Scratch(engine.scratch_bytes, engine.device), segment.profile_for(values) or 0
    context = ExecutionContext(engine, scratch, plan.kernels, specialise=False, profile=profile)
    enqueue, stream = context.bind(Buffers(dict(values), engine.device)), torch.cuda.current_stream().cuda_stream
    enqueue(stream)
    totals: dict[str, float] = collections.defaultdict(float)
    context.handle.profiler = profiler = _profiler(api.trt.IProfiler, totals)
    for _ in range(_RUNS):
        enqueue(stream)
    torch.cuda.synchronize()
    del profiler
    places = {node.name: Origin.of(node).module or node.name for node in all_nodes(segment.network.nodes)}
    fused = _fused_nodes(api.trt, engine.handle)
    return [
        Layer(name, total / _RUNS, tuple(dict.fromkeys(places[node] for node in fused.get(name, ()) if node in places)))
        for name, total in totals.items()
    ]


def _profiler(base: Any, totals: dict[str, float]) -> Any:
    class Profiler(base):
        def __init__(self) -> None:
            base.__init__(self)

        def report_layer_time(self, name: str, milliseconds: float) -> None:
            totals[name] += milliseconds

    return Profiler()


def _fused_nodes(trt: Any, engine: Any) -> dict[str, list[str]]:
    text = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    layers = [layer for layer in json.loads(text, strict=False)["Layers"] if isinstance(layer, dict)]
    return {layer["Name"]: re.findall(r"\[ONNX Layer: (.*?)\]", layer.get("Metadata", "")) for layer in layers}
