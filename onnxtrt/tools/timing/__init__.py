"""`onnxtrt-build --benchmark`: a converted model against the other ways to run it, and its slowest layers."""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from onnxtrt.core.quiet import quiet
from onnxtrt.core.tensors import tensor_leaves, to_torch
from onnxtrt.errors import InputError
from onnxtrt.onnx_source import read_network
from onnxtrt.reference import open_reference
from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.model import ConvertedModel
from onnxtrt.runtime.packing import Packer
from onnxtrt.runtime.part import BuiltPart
from onnxtrt.runtime.runner import Buffers
from onnxtrt.tools.timing import rivals
from onnxtrt.tools.timing.layers import time_layers
from onnxtrt.tools.timing.race import Race, Result

_SLOWEST = 10
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_PEERS = {
    "eager PyTorch": rivals.eager,
    "torch.compile": rivals.torch_compile,
    "Torch-TensorRT": rivals.torch_tensorrt,
    "tuned plain route": rivals.tuned_plain,
}


def benchmark(converted: ConvertedModel, original: Any) -> str:
    """Two tables, at the sample's shapes. `original` is the PyTorch model or the path of the ONNX file."""
    part, target = converted._only_part(), converted._target
    if target.device is None:
        raise InputError("--benchmark needs a GPU, and there is none. Run it where there is one.")
    values = {name: to_torch(array).cuda() for name, array in part.feeds[0].items()}
    with quiet():
        results = _race(converted, part, values, original)
        slowest = _slowest(converted, part, values)
    lines = [f"{'On ' + target.gpu:<28} {'ms':>9} {'error':>9} {'prepare s':>10} {'GPU MB':>8}", *map(_row, results)]
    lines += ["", "Slowest layers, timed one by one (ms)", *(f"{ms:9.3f}  {name}" for name, ms in slowest)]
    return "\n".join(lines)


def _race(converted: ConvertedModel, part: BuiltPart, values: dict[str, torch.Tensor], original: Any) -> list[Result]:
    carried = {state.input for state in part.state}
    args = [values[spec.name] for spec in part.signature.inputs if spec.name not in carried]
    race = Race(_reference(part, args, original))

    def ours() -> rivals.Thunk:
        executor = Executor(part.segments, part.calls, part.outputs, converted._target, padding=part.padding)
        executor.warm_up(part.feeds)
        return lambda: executor(values)

    race.enter("onnxtrt", ours)
    race.results["onnxtrt"].preparation_seconds = sum(converted.report.seconds.values())
    if isinstance(original, str | os.PathLike):
        race.enter("tuned plain route, as typed", lambda: rivals.tuned_plain_file(Path(original), args))
    else:
        requested = converted.report.precision[0].requested if converted.report.precision else ""
        for name, prepare in _PEERS.items():
            race.enter(name, functools.partial(prepare, _module(original), args, _DTYPES.get(requested, torch.float32)))
    return race.run()


def _module(model: Any) -> torch.nn.Module:
    return model.module() if isinstance(model, torch.export.ExportedProgram) else model


def _reference(part: BuiltPart, args: Sequence[torch.Tensor], original: Any) -> list[torch.Tensor]:
    if isinstance(original, str | os.PathLike):
        return list(map(to_torch, open_reference(read_network(original)).run(part.feeds[0]).values()))
    with torch.no_grad():
        return tensor_leaves(_module(original)(*(arg.cpu() for arg in args)))


def _slowest(converted: ConvertedModel, part: BuiltPart, values: dict[str, torch.Tensor]) -> list[tuple[str, float]]:
    totals: dict[str, float] = collections.defaultdict(float)
    executor = Executor(part.segments, part.calls, part.outputs, converted._target)
    known = Packer(part.padding, executor.device)(values)[0] if part.padding and part.padding.packing else dict(values)
    for segment, runner in zip(part.segments, executor.lanes[0].runners, strict=True):
        for layer in time_layers(segment, known, converted._target) if segment.plan else ():
            totals[", ".join(layer.modules) or layer.name] += layer.milliseconds
        runner.bind(Buffers(known, executor.device))(torch.cuda.current_stream().cuda_stream)
    return sorted(totals.items(), key=lambda item: -item[1])[:_SLOWEST]


def _row(result: Result) -> str:
    if result.failure:
        return f"{result.name:<28} does not run: {result.failure}"
    figures = f"{result.milliseconds:9.3f} {result.error:9.1e} {result.preparation_seconds:10.1f}"
    return f"{result.name:<28} {figures} {result.gpu_megabytes:8.0f}"
