"""Writing a converted model into a model repository, as its next version."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from onnxtrt.core.files import write_bytes
from onnxtrt.core.network import raw_bytes
from onnxtrt.core.segments import Plan
from onnxtrt.core.tensors import as_tensors, to_numpy
from onnxtrt.errors import ConversionError, InputError
from onnxtrt.ir.padding import analysed
from onnxtrt.ir.padding.flow import Analysed
from onnxtrt.pipeline.profiles.dimensions import Dimensions
from onnxtrt.runtime.model import ConvertedModel, trying_out
from onnxtrt.runtime.part import BuiltPart
from onnxtrt.tensorrt_api import CLASSIC
from onnxtrt.triton.batching import why_not_batched
from onnxtrt.triton.config import TYPES, Config, Tensor
from onnxtrt.triton.model import SAVED_MODEL, call_by_name

_CONFIG = "config.pbtxt"
_MODEL_PY = b'"""Serves the saved model in this folder."""\n\nfrom onnxtrt.triton.model import TritonPythonModel\n'


def write_repository(model: ConvertedModel, repository: Path, name: str) -> tuple[Path, str]:
    """Returns the version's folder, and in words how it is served. Earlier versions and their configuration stay."""
    part, folder = (
        model._only_part(),
        repository / (re.sub(r"[^\w.-]", "_", name, flags=re.ASCII).lstrip(".") or "model"),
    )
    if part.state:
        raise ConversionError(
            f"--triton cannot serve this model: it carries '{part.state[0].input}' from call to call, so clients would "
            "share it. Make the state an argument and a result."
        )
    dimensions = Dimensions(part.signature, part.feeds)
    known = analysed(part.network, dimensions.axes, dimensions.ranges)
    has_scalars = not all(tensor.shape for tensor in (*known.graph.inputs, *known.graph.outputs))  # Triton has none
    plan = _plan(part) if model._target.flavour == CLASSIC and not has_scalars else None
    obstacle = why_not_batched(known, part.signature)
    earlier = max((int(path.name) for path in folder.glob("*") if re.fullmatch("[0-9]+", path.name)), default=0)
    config = _config(model, known, folder.name, earlier + 1, plan, is_batched=obstacle is None)
    with _version(folder, earlier + 1) as draft:
        if plan is None:
            model.save(draft / SAVED_MODEL)
            write_bytes(draft / "model.py", _MODEL_PY)
        else:
            write_bytes(draft / "model.plan", plan.data)
        (folder / "warmup").mkdir(exist_ok=True)
        for array, file in config.warm_up.values():
            write_bytes(folder / "warmup" / file, raw_bytes(array))
        if (folder / _CONFIG).exists():
            shutil.copy(folder / _CONFIG, folder / f"{_CONFIG}.{earlier}")
        write_bytes(folder / _CONFIG, str(config).encode())
    backend = "Triton's TensorRT backend" if plan else "Triton's Python backend, where onnxtrt must be installed"
    batching = f"Requests are not batched, because {obstacle}" if obstacle else "Requests are batched"
    plugins = " Load the plugin libraries into the server with LD_PRELOAD." * bool(model._target.plugins)
    return folder / str(earlier + 1), f"The model '{folder.name}' runs on {backend}. {batching}.{plugins}"


def _plan(part: BuiltPart) -> Plan | None:
    """One whose first profile covers the whole range, if a plan alone does what the model does."""
    if not part.is_one_engine or part.original or part.signature.conditions:
        return None
    return part.bare_plan if part.padding and part.padding.packing else part.reported_segments[0].plan


def _config(
    model: ConvertedModel, known: Analysed, name: str, version: int, plan: Plan | None, is_batched: bool
) -> Config:
    part = model._only_part()
    sample = {spec.name: part.feeds[0][spec.name] for spec in part.signature.inputs}
    with trying_out(model):
        results = {key: to_numpy(tensor) for key, tensor in call_by_name(model, as_tensors(sample)).items()}
    types = {key: array.dtype.name for key, array in (sample | results).items()} | dict(plan.types if plan else {})
    for key, dtype in types.items():
        if dtype not in TYPES:
            raise ConversionError(
                f"--triton cannot serve '{key}', of type {dtype}. "
                "Change its type, as with --inputIOFormats=fp32:chw or --outputIOFormats=fp32:chw."
            )
    inputs = [
        Tensor(spec.name, types[spec.name], [a if a == b else -1 for a, b in zip(spec.low, spec.high, strict=True)])
        for spec in part.signature.inputs
    ]
    shapes = {tensor.name: tensor.shape for tensor in known.graph.outputs}
    outputs = [Tensor(key, types[key], _dims(shapes.get(key), array)) for key, array in results.items()]
    warm_up = {
        key: ((array[:1] if is_batched else array).astype(types[key]), f"{version}-{place}.bin")
        for place, (key, array) in enumerate(sample.items())
    }
    max_batch = min(spec.high[0] for spec in part.signature.inputs) if is_batched else 0
    return Config(name, plan is not None, max_batch, inputs, outputs, warm_up)


def _dims(inferred: Sequence[int | str] | None, example: np.ndarray) -> list[int]:
    if inferred is None or len(inferred) != example.ndim:
        return [-1] * example.ndim
    return [size if size == said and size else -1 for said, size in zip(inferred, example.shape, strict=True)]


@contextlib.contextmanager
def _version(folder: Path, number: int) -> Iterator[Path]:
    """A draft that gets its number last, so that a server which polls the repository never sees half of it."""
    is_new, draft = not folder.exists(), folder / f".onnxtrt-{secrets.token_hex(8)}"
    try:
        draft.mkdir(parents=True)
        yield draft
        os.rename(draft, folder / str(number))
    except BaseException as error:
        shutil.rmtree(folder if is_new else draft, ignore_errors=True)
        if isinstance(error, OSError):
            raise InputError(f"cannot write {folder}: {error.strerror}. Choose a writable folder.") from error
        raise
