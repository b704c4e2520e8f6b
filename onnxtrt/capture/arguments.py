"""From the forms in which a user gives a call to the model's named arguments."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from onnxtrt.errors import InputError
from onnxtrt.fx.memory import is_dense
from onnxtrt.runtime.calling.layout import Describer, Tensors
from onnxtrt.runtime.calling.python import Parameters

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def as_arguments(sample: Any) -> Arguments:
    """A mapping is keywords and a plain tuple is positional arguments. Anything else is the one argument."""
    if isinstance(sample, Mapping):
        return (), dict(sample)
    return (sample, {}) if type(sample) is tuple else ((sample,), {})


def signature_of(model: torch.nn.Module) -> inspect.Signature:
    return vars(model).get("call_signature") or inspect.signature(model.forward)


def describe_call(
    model: torch.nn.Module, call: Arguments, shared: Mapping[str, Any] | None = None
) -> tuple[Parameters, Tensors]:
    """The parameters that `call` shows, and its tensors. `shared` holds keywords that are the same in every call."""
    args, kwargs = call
    shared = shared or {}
    declared = signature_of(model)
    try:
        declared.bind(*args, **kwargs, **shared)
    except TypeError as error:
        names = ", ".join(declared.parameters)
        raise InputError(
            f"the sample does not match forward({names}): {str(error).rpartition('() ')[2]}. A tuple gives positional "
            "arguments and a mapping gives keywords; to pass one as a single argument, write `(sample,)`."
        ) from None
    positional = [name for name, item in declared.parameters.items() if item.kind in _POSITIONAL]
    rest = next((name for name, item in declared.parameters.items() if item.kind is item.VAR_POSITIONAL), "")
    positional += [f"{rest}.{index}" for index in range(len(args) - len(positional))]
    values = dict(zip(positional, args, strict=False)) | kwargs
    values = {name: values[name] for name in positional if name in values} | values
    describer = Describer()
    arguments = {name: describer.describe(value, name) for name, value in values.items()}
    own = set(describer.tensors)
    arguments |= {name: describer.describe(value, name) for name, value in shared.items()}
    kept = {name: tensor.detach().clone() for name, tensor in describer.tensors.items() if name not in own}
    defaults = {
        name: layout
        for name, item in declared.parameters.items()
        if item.default is not item.empty
        and (layout := (probe := Describer()).describe(item.default, name))
        and not probe.tensors
    }
    optional = {name for name, layout in arguments.items() if name in shared or defaults.get(name) == layout}
    unused = {name: layout for name, layout in defaults.items() if name not in arguments}
    parameters = Parameters(tuple(positional), len(args), arguments, unused, frozenset(optional), kept)
    return parameters, private(describer.tensors)


def tensors_in(value: Any) -> Tensors:
    """Those in a result or an argument, named by their paths."""
    describer = Describer()
    describer.describe(value, "")
    return describer.tensors


def private(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    """Contiguous copies on the CPU."""
    for name, tensor in tensors.items():
        if not is_dense(tensor) or tensor.is_meta:
            raise InputError(f"'{name}' is a sparse, nested, quantised or meta tensor. Give an ordinary dense one.")
    return {
        name: tensor.detach().as_subclass(torch.Tensor).to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
