"""Running a graph on buffers that stay where they are, such as a KV cache. Nothing is copied in or out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

from onnxtrt.runtime.executor import Executor
from onnxtrt.runtime.runner import Bind, Buffers

Tensors = Mapping[str, torch.Tensor]


class BoundCall:
    """The executor's segments on `inputs`, followed by `then`, which gets the outputs and keeps what it needs of them.

    The executor must have no padding and no other user. Calls must not overlap, and its device must be current.
    """

    def __init__(self, executor: Executor, inputs: Tensors, then: Callable[[Tensors], None]) -> None:
        self._executor, self._lane, self._inputs, self._then = executor, executor.lanes[0], inputs, then
        self._binds: Sequence[Bind] = [runner.bind for runner in self._lane.runners]
        self.graph_handle = 0

    def __call__(self) -> None:
        lane = self._lane
        if not self.graph_handle:
            self._enqueue(lane.stream_handle)
        elif code := lane.driver.launch(self.graph_handle, lane.stream_handle):
            from onnxtrt.runtime.driver import failure  # it loads the CUDA driver's bindings

            raise failure(code)

    def capture(self) -> None:
        """Make the call once, and from then on as one CUDA graph, if there is a GPU and the segments allow it."""
        self()
        lane, runners = self._lane, self._lane.runners
        if not (lane.may_capture and all(runner.capturable and runner.ran_on_gpu for runner in runners)):
            return
        plain, self._binds = self._binds, [runner.last_binding() for runner in runners]
        self._graph = lane.recorder.capture(self._enqueue)
        if self._graph is None:
            self._binds = plain
            return
        self.graph_handle = self._graph.handle
        for runner in runners:
            runner.retire_last_binding()

    def _enqueue(self, stream: int) -> None:
        buffers = Buffers(dict(self._inputs), self._lane.device)
        for bind in self._binds:
            bind(buffers)(stream)
        self._then(buffers.values)
