"""A plan or a saved model, opened so that it can be compared with a reference."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from onnxtrt.core.files import PathLike
from onnxtrt.core.network import Feed, Network
from onnxtrt.core.signature import ShapeRange
from onnxtrt.core.tensors import to_numpy, to_torch
from onnxtrt.errors import InputError
from onnxtrt.runtime import archive
from onnxtrt.runtime.context import Engine, ExecutionContext, Scratch
from onnxtrt.runtime.devices import find_target
from onnxtrt.runtime.loading import restore
from onnxtrt.runtime.runner import Buffers
from onnxtrt.tensorrt_api import library

_PLAN_MAGIC = b"trt"


@dataclasses.dataclass(frozen=True)
class Candidate:
    """`precision` is the one that it was converted with, if that is known. `network` is its repaired graph."""

    run: Callable[[Feed], Feed]
    description: str
    precision: str | None
    on_gpu: bool
    ranges: Mapping[str, ShapeRange]
    network: Network | None


def open_candidate(path: PathLike) -> Candidate:
    return _saved_model(Path(path)) if Path(path).suffix.lower() == ".onnxtrt" else _bare_plan(Path(path))


def _saved_model(path: Path) -> Candidate:
    runner, report, target = restore(archive.read(path))
    part = runner.part
    ranges = {spec.name: (spec.low, spec.opt, spec.high) for spec in part.signature.inputs}
    on_gpu = target.device is not None
    description = f"{path.name}, {'on ' + target.gpu if on_gpu else 'its graphs on ONNX Runtime'}"
    precision = report.precision[0].requested if report.precision else None

    def run(feed: Feed) -> Feed:
        _require_inputs(path, ranges, feed)
        part.signature.check({name: array.shape for name, array in feed.items()})
        return runner.executor.run_feed(feed)

    return Candidate(run, description, precision, on_gpu, ranges, None if part.calls else part.network)


def _bare_plan(path: Path) -> Candidate:
    try:
        plan = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    if plan[1:4] != _PLAN_MAGIC:
        raise InputError(f"{path} is not a TensorRT plan. Give a file written by onnxtrt-build or trtexec.")
    target = find_target()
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

    return Candidate(run, f"{path.name}, on {target.gpu}", None, True, engine.ranges, None)


def _require_inputs(path: Path, names: Mapping[str, ShapeRange], feed: Feed) -> None:
    if not names.keys() <= feed.keys():
        raise InputError(f"{path.name} takes {list(names)}, but the reference takes {list(feed)}. Check the files.")
