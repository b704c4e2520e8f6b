"""Running a CUDA graph on a call's tensors: the copies into its buffers, which also pad, and out, which also trim."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from onnxtrt.runtime.cuda_graph import CudaGraph, DriverCalls, failure
from onnxtrt.runtime.padded import PaddedCall, corner, margin

# The allocation in the code that torch.compile writes. It takes a third of the time of `torch.empty`.
_empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_is_capturing = torch._C._cuda_isCurrentStreamCapturing


@dataclasses.dataclass(frozen=True, eq=False)
class Recording:
    """A CUDA graph, and the buffers that it reads and writes. `needs` is all else that must live as long as it does."""

    graph: CudaGraph
    inputs: Mapping[str, torch.Tensor]
    outputs: Mapping[str, torch.Tensor]
    needs: Sequence[object]


class Replay:
    """A recording, prepared for calls that have its shapes, or that are padded to them as `call` says.

    `dtypes` has the types that outputs are to be given in.
    """

    @torch.inference_mode(False)  # the views must take writes in any mode
    def __init__(
        self,
        recording: Recording,
        driver: DriverCalls,
        dtypes: Mapping[str, torch.dtype],
        call: PaddedCall | None = None,
    ) -> None:
        self._recording, self._graph = recording, recording.graph.handle
        self._copy, self._launch = driver.copy, driver.launch
        self._margins: list[tuple[torch.Tensor, float]] = []
        self._inputs, self._outputs = [], []
        for name, buffer in recording.inputs.items():
            view = corner(buffer, call.real_shape(name, buffer)) if call else buffer
            if call and view.shape != buffer.shape:  # other graphs use the same memory, so it is filled in every call
                self._margins.append((margin(buffer, view.shape), call.padding.fill.get(name, 0)))
            self._inputs.append((name, view, view.dtype, view.get_device(), _address(view), view.nbytes))
        for name, buffer in recording.outputs.items():
            view = corner(buffer, call.real_shape(name, buffer)) if call else buffer
            dtype = dtypes.get(name, buffer.dtype)
            layout = tuple(view.shape), torch.empty(view.shape, device="meta").stride(), dtype
            self._outputs.append((name, view, layout, _address(view) if dtype == view.dtype else 0, view.nbytes))

    def run(self, values: Mapping[str, Any], stream: int) -> dict[str, torch.Tensor]:
        """The outputs, in memory that no later call touches."""
        for view, value in self._margins:
            view.fill_(value)
        for name, view, dtype, device, address, size in self._inputs:
            tensor = values[name]
            if not (
                address
                and type(tensor) is torch.Tensor
                and tensor.dtype is dtype
                and tensor.get_device() == device
                and tensor.is_contiguous()
                and not tensor.is_neg()
            ):
                view.copy_(tensor)
            elif code := self._copy(address, tensor.data_ptr(), size, stream):
                raise failure(code)
        if stream and _is_capturing():
            self._recording.graph.join_capture(stream)
        elif code := self._launch(self._graph, stream):
            raise failure(code)
        results = {}
        for name, view, layout, address, size in self._outputs:
            result = results[name] = _empty(*layout)
            if not address:
                result.copy_(view)
            elif code := self._copy(result.data_ptr(), address, size, stream):
                raise failure(code)
        return results


def _address(view: torch.Tensor) -> int:
    """Zero unless the view is one block of the GPU's memory, which the driver can copy."""
    return view.data_ptr() if view.is_cuda and view.numel() and view.is_contiguous() else 0
