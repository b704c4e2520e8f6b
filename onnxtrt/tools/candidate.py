"""A plan or a saved model, opened so that it can be compared with a reference."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch

from onnxtrt.core.network import Feed
from onnxtrt.core.signature import ShapeRange
from onnxtrt.core.tensors import to_numpy, to_torch
from onnxtrt.errors import InputError
from onnxtrt.report import Report, environment
from onnxtrt.report.data import StageInfo
from onnxtrt.runtime import archive
from onnxtrt.runtime.context import Engine, ExecutionContext, Scratch
from onnxtrt.runtime.devices import find_target
from onnxtrt.runtime.loading import restore
from onnxtrt.runtime.runner import Buffers
from onnxtrt.tensorrt_api import Target, library
from onnxtrt.tools.sides import Side

_PLAN_MAGIC = b"trt"


def compiled_side(path: Path, report: Report) -> Side:
    target = find_target()
    side = _saved_model(path, target) if path.suffix.lower() == ".onnxtrt" else _bare_plan(path, target)
    report.environment = environment.describe(target.flavour, target.gpu if side.on_gpu else None)
    if not side.on_gpu:
        note = "There is no GPU: the saved graphs were compared, but not the engines."
        report.stages.append(StageInfo("engine", "reference", "TensorRT", checked=False, passed=False, note=note))
    return side


def _saved_model(path: Path, target: Target) -> Side:
    runner, report, _ = restore(archive.read(path))
    part = runner.part
    ranges = {spec.name: (spec.low, spec.opt, spec.high) for spec in part.signature.inputs}
    on_gpu = target.device is not None
    description = f"{path.name}, {'on ' + target.gpu if on_gpu else 'its graphs on ONNX Runtime'}"
    precision = report.precision[0].requested if report.precision else None

    def run(feed: Feed) -> Feed:
        _require_inputs(path, ranges, feed)
        part.signature.check({name: array.shape for name, array in feed.items()})
        return runner.run_feed(feed)

    return Side(run, description, precision, None if part.calls else part.original or part.network, on_gpu, ranges)


def _bare_plan(path: Path, target: Target) -> Side:
    try:
        plan = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    if plan[1:4] != _PLAN_MAGIC:
        raise InputError(f"{path} is not a TensorRT plan. Give a file written by onnxtrt-build or trtexec.")
    if target.device is None:
        raise InputError(f"{path} is a bare plan, which needs a GPU to run. Compare a .onnxtrt or .onnx file instead.")
    device = torch.device("cuda", target.device)
    engine = Engine(library(target.flavour), plan, device)
    context = ExecutionContext(engine, Scratch(engine.scratch_bytes, device), None, specialise=False)

    def run(feed: Feed) -> Feed:
        _require_inputs(path, engine.ranges, feed)
        buffers = Buffers({port.source: to_torch(feed[port.source]) for port in engine.inputs}, device)
        context.bind(buffers)(torch.cuda.current_stream().cuda_stream)
        torch.cuda.synchronize()
        return {port.name: to_numpy(buffers.values[port.name]) for port in engine.outputs}

    return Side(run, f"{path.name}, on {target.gpu}", None, None, on_gpu=True, ranges=engine.ranges)


def _require_inputs(path: Path, names: Mapping[str, ShapeRange], feed: Feed) -> None:
    if not names.keys() <= feed.keys():
        raise InputError(f"{path.name} takes {list(names)}, but the reference takes {list(feed)}. Check the files.")
