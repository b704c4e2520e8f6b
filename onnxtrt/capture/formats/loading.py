"""PyTorch models from files."""

from __future__ import annotations

import contextlib
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from onnxtrt.capture.arguments import describe_call
from onnxtrt.capture.entry import Shapes
from onnxtrt.capture.formats.exported import ExportedModule
from onnxtrt.capture.source import first_line
from onnxtrt.core.quiet import quiet
from onnxtrt.errors import InputError

_EXPORT_IT = "Save the model with torch.export.save or torch.jit.save."


def load_model(path: str | os.PathLike[str]) -> tuple[Any, Any, Shapes | None]:
    """(model, sample, shapes) from a `.pt2` or a TorchScript file. Only a `.pt2` has a sample, and ranges."""
    path = Path(path)
    names = _members(path)
    is_exported = any(name in ("archive_format", "serialized_exported_program.json") for name in names)
    if not is_exported and "constants.pkl" not in names:
        kind = "a state dict or another file from torch.save, which holds no graph" if "data.pkl" in names else None
        raise InputError(f"{path} is {kind or 'not a PyTorch model'}. {_EXPORT_IT}")
    try:
        with path.open("rb") as file, quiet():
            model = torch.export.load(file) if is_exported else torch.jit.load(file, map_location="cpu")
    except Exception as error:
        raise _unreadable(path, error) from error
    if not is_exported or not model.example_inputs:
        return model, None, None
    module = ExportedModule(model)
    parameters, tensors = describe_call(module, model.example_inputs)
    return model, parameters.build(tensors), _ranges(model, tensors) or None


def _members(path: Path) -> set[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.partition("/")[2] or name for name in archive.namelist()}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}.") from None
    except zipfile.BadZipFile:
        raise InputError(f"{path} is empty, cut short, or not an exported or a scripted model. {_EXPORT_IT}") from None


def _unreadable(path: Path, error: Exception) -> InputError:
    if name := next(_unregistered(path, error), None):
        return InputError(
            f"{path} uses the operator {name}, which is not registered. "
            f"Import the module that defines it, for example with --import {name.partition('::')[0]}."
        )
    return InputError(f"{path} is damaged, or from another release of PyTorch ({first_line(error)}). {_EXPORT_IT}")


def _unregistered(path: Path, error: Exception) -> Iterator[str]:
    """TorchScript's error names the operator. `torch.export.load` only logs it, so its graph is searched."""
    yield from re.findall(r"Unknown builtin op: (\w+::\w+)", str(error))
    with contextlib.suppress(zipfile.BadZipFile, zlib.error), zipfile.ZipFile(path) as archive:
        for member in (name for name in archive.namelist() if name.endswith(".json")):
            for space, name in re.findall(r'"torch\.ops\.(\w+)\.(\w+)', archive.read(member).decode(errors="replace")):
                if not hasattr(getattr(torch.ops, space), name):
                    yield f"{space}::{name}"


def _ranges(program: torch.export.ExportedProgram, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """The program's own ranges. A dimension without an upper bound stays at the example's size."""
    nodes = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    values = [node.meta["val"] for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)]
    found = {}
    for (name, tensor), value in zip(tensors.items(), values, strict=True):
        shape = tuple(tensor.shape[: value.dim()])
        low, high = list(shape), list(shape)
        for axis, size in enumerate(value.shape):
            bounds = program.range_constraints.get(size.node.expr) if isinstance(size, torch.SymInt) else None
            if bounds is not None and bounds.upper.is_Integer:
                low[axis], high[axis] = min(max(int(bounds.lower), 1), shape[axis]), int(bounds.upper)
        if low != high:
            found[name] = tuple(low), shape, tuple(high)
    return found
