"""Samples for a loaded model, from the command line's arrays and shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from onnxtrt import samples
from onnxtrt.capture.arguments import describe_call, signature_of
from onnxtrt.capture.entry import as_module
from onnxtrt.capture.formats.script import ScriptedModule
from onnxtrt.core.signature import TensorSpec
from onnxtrt.core.tensors import dtype_name, to_numpy, to_torch
from onnxtrt.errors import InputError
from onnxtrt.runtime.calling.layout import as_real, builder, leaves


def sample_from_arrays(model: Any, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """A sample, as keywords, from arrays that are named after the model's inputs."""
    parameters, examples = _examples(model)
    names = list(examples) or _required(model)
    if len(arrays) == 1 == len(names) and next(iter(arrays)) in ("", "arr_0"):
        arrays = {names[0]: next(iter(arrays.values()))}
    allowed = examples or signature_of(_readable(model)).parameters
    for name in [name for name in arrays if name not in allowed] + [name for name in names if name not in arrays]:
        problem = "is not an input of the model" if name in arrays else "has no value"
        raise InputError(f"'{name}' {problem}. The inputs are: {', '.join(names)}.")
    tensors = {name: _converted(name, array, examples.get(name), model) for name, array in arrays.items()}
    return parameters.build({name: as_real(item) for name, item in tensors.items()}) if parameters else tensors


def sample_from_shapes(model: Any, shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """A sample of made-up values. TorchScript does not record types, so its inputs get the type of its weights."""
    _, examples = _examples(model)
    if missing := [name for name in (() if examples else _required(model)) if name not in shapes]:
        flags = ",".join(f"{name}:1x3x224x224" for name in missing)
        raise InputError(f"TorchScript records no shapes. Give --inputs data.npz, or shapes like --opt-shapes {flags}.")
    arrays = {}
    for name in {**examples, **shapes}:
        example = examples.get(name)
        if example is not None and tuple(shapes.get(name, example.shape)) == example.shape:
            arrays[name] = to_numpy(example)
        elif example is not None and example.is_complex():
            pairs = samples.invent(TensorSpec.fixed(name, "float32", (*shapes[name], 2)), seed=0)
            arrays[name] = pairs[..., 0] + 1j * pairs[..., 1]
        elif example is not None and not example.is_floating_point() and len(shapes[name]) == example.dim():
            arrays[name] = samples.resize(to_numpy(example), tuple(shapes[name]))
        else:
            arrays[name] = samples.invent(TensorSpec.fixed(name, "float32", shapes[name]), seed=0)
    return sample_from_arrays(model, arrays)


def _readable(model: Any) -> torch.nn.Module:
    return ScriptedModule(model) if isinstance(model, torch.jit.ScriptModule) else as_module(model)


def _examples(model: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    """The parameters and the tensors of a program's own example, with complex tensors as the user sees them."""
    if not isinstance(model, torch.export.ExportedProgram) or not model.example_inputs:
        return None, {}
    parameters, tensors = describe_call(as_module(model), model.example_inputs)
    found = (leaf for layout in parameters.arguments.values() for leaf in leaves(layout))
    return parameters, tensors | {leaf.name: builder(leaf)(tensors) for leaf in found if leaf.kind == "complex"}


def _required(model: Any) -> list[str]:
    return [name for name, item in signature_of(_readable(model)).parameters.items() if item.default is item.empty]


def _converted(name: str, array: np.ndarray, example: torch.Tensor | None, model: Any) -> torch.Tensor:
    if array.dtype.kind in "OSU":
        raise InputError(f"'{name}' has type {array.dtype}. Give an array of numbers.")
    tensor = to_torch(array).reshape(array.shape)
    if example is None:
        weight = next((item for item in _readable(model).parameters() if item.is_floating_point()), None)
        return tensor.to(torch.float32 if weight is None else weight.dtype) if tensor.is_floating_point() else tensor
    if (tensor.is_floating_point() or tensor.is_complex()) and not torch.can_cast(tensor.dtype, example.dtype):
        raise InputError(f"'{name}' has type {array.dtype}, but the model takes {dtype_name(example.dtype)}.")
    return tensor.to(example.dtype)
