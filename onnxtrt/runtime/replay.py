"""Running a CUDA graph on a call's tensors: the copies into its buffers, which also pad, and out, which also trim."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from onnxtrt.runtime.copy_nodes import ALIGNMENT, CopyNode
from onnxtrt.runtime.cuda_graph import CudaGraph, Recorder, borrowed
from onnxtrt.runtime.driver import DriverCalls, failure
from onnxtrt.runtime.padded import PaddedCall, corner, margin

# The allocation in the code that torch.compile writes. It takes a third of the time of `torch.empty`.
_empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_is_capturing = torch._C._cuda_isCurrentStreamCapturing
_NO_COPY = 0, 0, 0


@dataclasses.dataclass(frozen=True, eq=False)
class Recording:
    """A CUDA graph, the buffers that it reads and writes, and its nodes that can copy into and out of each of them.

    `needs` is all else that must live as long as it does.
    """

    graph: CudaGraph
    inputs: Mapping[str, torch.Tensor]
    outputs: Mapping[str, torch.Tensor]
    copies: Sequence[CopyNode]
    needs: object

    @classmethod
    @torch.inference_mode(False)  # the buffers must take writes in any mode
    def capture(
        cls,
        recorder: Recorder,
        inputs: Mapping[str, tuple[Sequence[int], torch.dtype]],
        work: Callable[[dict[str, torch.Tensor], int], Mapping[str, torch.Tensor]],
    ) -> Recording | None:
        """`work` enqueues on a stream all that makes the outputs from inputs of these shapes and types."""
        reads: dict[str, torch.Tensor] = {}
        writes: dict[str, torch.Tensor] = {}
        copies: list[CopyNode] = []

        def enqueue(stream: int) -> None:
            for name, (shape, dtype) in inputs.items():
                reads[name] = torch.empty(shape, dtype=dtype, device="cuda")
                copies.append(recorder.add_copy())
            writes.update({name: tensor.contiguous() for name, tensor in work(dict(reads), stream).items()})
            copies.extend(recorder.add_copy() for _ in writes)

        if (graph := recorder.capture(enqueue)) is None:
            return None
        buffers = [{name: borrowed(tensor) for name, tensor in each.items()} for each in (reads, writes)]
        return cls(graph, buffers[0], buffers[1], copies, (recorder, work))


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
        self._launch, nodes = driver.launch, iter(recording.copies)
        self._margins: list[tuple[torch.Tensor, float]] = []
        self._inputs, self._outputs = [], []
        for name, buffer in recording.inputs.items():
            view = corner(buffer, call.real_shape(name, buffer)) if call else buffer
            if call and view.shape != buffer.shape:  # other graphs use the same memory, so it is filled in every call
                self._margins.append((margin(buffer, view.shape), call.padding.fill.get(name, 0)))
            self._inputs.append((name, view, view.dtype, view.get_device(), _address(view), view.nbytes, next(nodes)))
        for name, buffer in recording.outputs.items():
            view = corner(buffer, call.real_shape(name, buffer)) if call else buffer
            dtype = dtypes.get(name, buffer.dtype)
            layout = tuple(view.shape), torch.empty(view.shape, device="meta").stride(), dtype
            address = _address(view) if dtype == view.dtype else 0
            self._outputs.append((name, view, layout, address, view.nbytes, next(nodes)))
        self._copied_after = [(name, view) for name, view, _, address, *_ in self._outputs if not address]

    def run(self, values: Mapping[str, Any], stream: int) -> dict[str, torch.Tensor]:
        """The outputs, in memory that no later call touches. PyTorch makes the copies that the graph's nodes cannot."""
        for view, value in self._margins:
            view.fill_(value)
        if stream and _is_capturing():
            return self._join_capture(values, stream)
        graph, results = self._graph, {}
        for name, view, dtype, device, address, size, node in self._inputs:
            tensor = values[name]
            if (
                address
                and type(tensor) is torch.Tensor
                and tensor.dtype is dtype
                and tensor.get_device() == device
                and tensor.is_contiguous()
                and not tensor.is_neg()
                and not (source := tensor.data_ptr()) % ALIGNMENT
            ):
                copy = address, source, size
            else:
                view.copy_(tensor)
                copy = _NO_COPY
            if copy != node.current:
                node.set(graph, copy)
        for name, _, layout, address, size, node in self._outputs:
            result = results[name] = _empty(*layout)
            if (copy := (result.data_ptr(), address, size) if address else _NO_COPY) != node.current:
                node.set(graph, copy)
        if code := self._launch(graph, stream):
            raise failure(code)
        for name, view in self._copied_after:
            results[name].copy_(view)
        return results

    def _join_capture(self, values: Mapping[str, Any], stream: int) -> dict[str, torch.Tensor]:
        """The caller's graph gets the nodes as they were captured, when they copied nothing."""
        for name, view, *_ in self._inputs:
            view.copy_(values[name])
        self._recording.graph.join_capture(stream)
        return {name: _empty(*layout).copy_(view) for name, view, layout, *_ in self._outputs}


def _address(view: torch.Tensor) -> int:
    """Zero unless the view is one block of the GPU's memory, which a node can copy."""
    is_block = view.is_cuda and view.numel() and view.is_contiguous() and not view.data_ptr() % ALIGNMENT
    return view.data_ptr() if is_block else 0
