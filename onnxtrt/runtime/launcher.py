"""How the executor starts a segment: as a CUDA graph for the shapes that recur, by binding it anew for the rest."""

from __future__ import annotations

import collections
import dataclasses
import os
from typing import TYPE_CHECKING, Any

import torch

from onnxtrt.runtime.runner import Buffers, Enqueue, SegmentRunner

if TYPE_CHECKING:
    from onnxtrt.runtime.cuda_graph import CudaGraph

MAX_GRAPHS = 4
CALLS_BEFORE_CAPTURE = 16  # of one shape, except the first shape seen
_SHAPES_COUNTED = 1024

Shapes = tuple[torch.Size, ...]


@dataclasses.dataclass(frozen=True)
class _Replay:
    """A CUDA graph, with the binding and the buffers that it was captured on."""

    graph: CudaGraph
    enqueue: Enqueue
    inputs: list[tuple[str, torch.Tensor]]
    outputs: list[tuple[str, torch.Tensor]]

    def run(self, values: dict[str, Any], stream: int) -> None:
        for name, buffer in self.inputs:
            buffer.copy_(values[name])
        if torch.cuda.is_current_stream_capturing():  # the caller's own graph, which cannot launch another
            self.enqueue(stream)
        else:
            self.graph.launch(stream)
        for name, buffer in self.outputs:
            values[name] = buffer.clone()


class Launcher:
    """Owns one segment's CUDA graphs and their buffers."""

    def __init__(self, runner: SegmentRunner, device: torch.device) -> None:
        self.runner, self._device = runner, device
        # A graph's kernels would run at once in spite of this variable.
        self._may_capture = os.environ.get("CUDA_LAUNCH_BLOCKING", "0") == "0"
        self._replays: dict[Shapes, _Replay | None] = {}
        self._calls = collections.Counter[Shapes]()

    def run(self, values: dict[str, Any], stream: int) -> None:
        """Add the segment's outputs to `values`, in memory that no later call touches."""
        replay = self._replays.get(self._shapes(values)) if self._replays else None
        if replay is None and self._is_due(values):
            replay = self._replays[self._shapes(values)] = self._capture(values)
        if replay is None:
            self.runner.bind(Buffers(values, self._device))(stream)
        else:
            replay.run(values, stream)

    def _shapes(self, values: dict[str, Any]) -> Shapes:
        return tuple([values[name].shape for name in self.runner.inputs])

    def _is_due(self, values: dict[str, Any]) -> bool:
        """Count this call, and say whether it is time to capture a graph for its shapes."""
        if not self._may_capture or self.runner.sized_by_data or len(self._replays) >= MAX_GRAPHS:
            return False
        if not self.runner.can_capture(values):
            return False
        if (shapes := self._shapes(values)) in self._replays or torch.cuda.is_current_stream_capturing():
            return False
        if len(self._calls) >= _SHAPES_COUNTED:
            self._calls.clear()
        self._calls[shapes] += 1
        return not self._replays or self._calls[shapes] >= CALLS_BEFORE_CAPTURE

    @torch.inference_mode(False)  # the buffers must take writes in any mode
    def _capture(self, values: dict[str, Any]) -> _Replay | None:
        from onnxtrt.runtime.cuda_graph import CudaGraph  # it loads the CUDA driver's bindings

        buffers = Buffers({}, self._device)
        for name, dtype in self.runner.inputs.items():
            buffers.allocate(name, values[name].shape, dtype or values[name].dtype).copy_(values[name])
        inputs = list(buffers.values.items())
        if (enqueue := self.runner.bind_for_capture(buffers)) is None:
            return None
        if (graph := CudaGraph.capture(enqueue)) is None:
            self._may_capture = False
            return None
        return _Replay(graph, enqueue, inputs, [(name, buffers.values[name]) for name in self.runner.outputs])
