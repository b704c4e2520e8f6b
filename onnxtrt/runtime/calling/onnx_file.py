"""How a model that came as ONNX is called: by position or input name, for `{output name: value}`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxtrt.errors import InputError
from onnxtrt.runtime.calling.arrays import as_array, by_name

if TYPE_CHECKING:
    import torch


class OnnxConvention:
    """Tensors pass as they are. Anything else goes through NumPy, whose default types are seldom the model's, and is
    cast if that only rounds. A call without any tensor gets NumPy arrays back."""

    def __init__(self, inputs: Mapping[str, str], outputs: list[str]) -> None:
        self._dtypes = {name: np.dtype(dtype) for name, dtype in inputs.items()}
        self._names, self._outputs = list(inputs), outputs

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        tensors, values = _tensors(), self._values(args, kwargs)
        for name, value in values.items():
            if not isinstance(value, tensors.torch.Tensor):
                values[name] = tensors.to_torch(as_array(name, value, self._dtypes[name]))
        return values

    def finish(self, outputs: Mapping[str, torch.Tensor], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        tensors = _tensors()
        if any(isinstance(value, tensors.torch.Tensor) for value in self._values(args, kwargs).values()):
            return {name: outputs[name] for name in self._outputs}
        return {name: tensors.to_numpy(outputs[name]) for name in self._outputs}

    def arguments(self, inputs: Mapping[str, torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return tuple(inputs[name] for name in self._names), {}

    def outputs(self, result: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        return result if self._names else {name: _tensors().to_torch(array) for name, array in result.items()}

    def to_dict(self) -> dict[str, Any]:
        inputs = [{"name": name, "dtype": dtype.name} for name, dtype in self._dtypes.items()]
        return {"kind": "onnx", "inputs": inputs, "outputs": list(self._outputs)}

    def _values(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if not kwargs and len(args) == 1 and isinstance(args[0], dict):
            return by_name(self._names, (), args[0])
        if not kwargs and len(args) == len(self._names):
            return dict(zip(self._names, args, strict=True))
        return by_name(self._names, args, kwargs)


def from_dict(data: Mapping[str, Any]) -> OnnxConvention:
    try:
        inputs = {str(item["name"]): str(item["dtype"]) for item in data["inputs"]}
        return OnnxConvention(inputs, [str(name) for name in data["outputs"]])
    except (KeyError, TypeError, ValueError, SyntaxError) as error:
        raise InputError("the saved model's list of inputs and outputs is damaged. Convert it again.") from error


@functools.cache
def _tensors() -> ModuleType:
    """Imported at the first call, because it brings torch with it."""
    from onnxtrt.core import tensors

    return tensors
