"""What Triton's Python backend runs. Repositories import `TritonPythonModel` from here, so it keeps this name.

Tensors come and go through DLPack. With NumPy 2, the backend's own NumPy arrays hold wrong values in some releases.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from onnxtrt.errors import GpuError
from onnxtrt.runtime.loading import load
from onnxtrt.runtime.model import ConvertedModel

SAVED_MODEL = "model.onnxtrt"
Tensors = dict[str, torch.Tensor]


def call_by_name(model: ConvertedModel, inputs: Tensors) -> Tensors:
    """A user's call, with all of its checks, between tensors that have the graph's names."""
    convention = model._only_part().convention
    args, kwargs = convention.arguments({name: tensor.clone() for name, tensor in inputs.items()})  # it may write them
    return convention.outputs(model(*args, **kwargs), args, kwargs)


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        import triton_python_backend_utils  # it exists only inside the server

        self._triton = triton_python_backend_utils
        self._is_batched = json.loads(args["model_config"])["max_batch_size"] > 0
        device = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None
        self._model = load(Path(args["model_repository"], args["model_version"], SAVED_MODEL), device)
        self._scalars = {spec.name for spec in self._model._only_part().signature.inputs if not spec.low}

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        return list(map(self._response, requests, self._results(list(map(self._inputs, requests)))))

    def _inputs(self, request: Any) -> Tensors:
        inputs = {tensor.name(): torch.from_dlpack(tensor.to_dlpack()) for tensor in request.inputs()}
        return inputs | {name: inputs[name].reshape(()) for name in self._scalars}

    def _results(self, calls: Sequence[Tensors]) -> Sequence[Tensors | Exception]:
        """If a batch fails, each request runs alone, so that only a bad one gets the error."""
        try:
            if len(calls) == 1:
                return [call_by_name(self._model, calls[0])]
            if self._is_batched:
                return self._together(calls)
        except GpuError:
            raise
        except Exception as error:  # one that left `execute` would fail every request of the batch
            if len(calls) == 1:
                return [error]
        return [result for call in calls for result in self._results([call])]

    def _together(self, calls: Sequence[Tensors]) -> list[Tensors]:
        whole = call_by_name(self._model, {name: torch.cat([call[name] for call in calls]) for name in calls[0]})
        rows = [len(next(iter(call.values()))) for call in calls]
        parts = zip(*(tensor.split(rows) for tensor in whole.values()), strict=True)
        return [dict(zip(whole, each, strict=True)) for each in parts]

    def _response(self, request: Any, result: Tensors | Exception) -> Any:
        triton = self._triton
        if isinstance(result, Exception):
            return triton.InferenceResponse(error=triton.TritonError(str(result)))
        # The backend wants the strides of a new tensor, even on axes of one element.
        wanted = {name: torch.atleast_1d(result[name]) for name in request.requested_output_names()}
        copies = {name: torch.empty(x.shape, dtype=x.dtype).copy_(x) for name, x in wanted.items()}
        return triton.InferenceResponse([triton.Tensor.from_dlpack(n, torch.to_dlpack(x)) for n, x in copies.items()])
