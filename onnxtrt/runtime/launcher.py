"""How a run of segments is started: as one CUDA graph for planned and recurring shapes, else segment by segment."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from onnxtrt.core.padding import Shape
from onnxtrt.runtime.callers import callers
from onnxtrt.runtime.runner import Bind, Buffers, SegmentRunner

if TYPE_CHECKING:
    from onnxtrt.runtime.lane import Lane
    from onnxtrt.runtime.replay import Recording, Replay

CALLS_BEFORE_CAPTURE = 3  # of one shape that has no fixed profile
MAX_GRAPHS = 64
_CALLS_BEFORE_RETRY = 10_000
_SHAPES_COUNTED = 1024

Shapes = tuple[Shape, ...]


class Launcher:
    """Runs consecutive segments, and owns their CUDA graphs. `needed` names the tensors that are read after them."""

    def __init__(self, runners: Sequence[SegmentRunner], needed: Collection[str], lane: Lane) -> None:
        self.runners, self._lane, self._needed = runners, lane, needed
        self.inputs = inputs_of(runners)
        self._outputs = [name for runner in runners for name in runner.outputs if name in needed]
        self._last_uses = last_uses([[*runner.inputs, *runner.outputs] for runner in runners], needed)
        self._may_capture = lane.may_capture and all(runner.capturable for runner in runners)
        self.recordings: dict[Shapes, Recording] = {}
        self._replays: dict[Shapes, Replay] = {}
        self._calls = collections.Counter[Shapes]()
        self._pieces: list[Launcher] = []
        self._unplanned: dict[str, Any] | None = None  # the inputs of a call in the warm-up that no graph served

    def run(self, values: dict[str, Any], stream: int, planned: bool = False) -> None:
        """Add the outputs to `values`, in memory that no later call touches. `planned` shapes are known to recur."""
        if not self._may_capture:
            for piece in self._pieces:
                piece.run(values, stream, planned)
            if not self._pieces:
                self._enqueue([runner.bind for runner in self.runners], values, stream)
            return
        shapes = self.shapes(values)
        if (replay := self._replays.get(shapes)) is not None:
            values.update(replay.run(values, stream))
            return
        inputs = {name: values[name] for name in self.inputs}
        self._enqueue([runner.bind for runner in self.runners], values, stream)
        if not all(runner.capturable for runner in self.runners):  # it turned out that sizes depend on data, say
            if not self.recordings:
                self._split()
        elif self._is_due(shapes, planned):
            self._capture(inputs)
        elif self._lane.is_warming_up:
            self._unplanned = inputs
        if self._lane.is_warming_up and (self._pieces or shapes in self._replays):
            values.update(inputs)
            self.run(values, stream, planned)  # so that validation sees the results of the graphs

    def shapes(self, values: Mapping[str, Any]) -> Shapes:
        return tuple([values[name].shape for name in self.inputs])

    def add_spare_contexts(self, stream: int) -> bool:
        """Prepare for one more graph of a shape that no one planned for. False if none is to be expected."""
        if self._pieces:
            return sum(piece.add_spare_contexts(stream) for piece in self._pieces) > 0
        if self._unplanned is None:
            return False
        self._enqueue([runner.bind_spare for runner in self.runners], dict(self._unplanned), stream)
        return True

    def end_warm_up(self) -> None:
        self._unplanned = None
        for piece in self._pieces:
            piece.end_warm_up()

    def _enqueue(self, binds: Sequence[Bind], values: dict[str, Any], stream: int) -> None:
        buffers = Buffers(values, self._lane.device)
        for bind, no_longer_needed in zip(binds, self._last_uses, strict=True):
            bind(buffers)(stream)
            for name in no_longer_needed:
                del values[name]

    def _is_due(self, shapes: Shapes, planned: bool) -> bool:
        """Count this call, and say whether it is time to capture a graph for its shapes."""
        if len(self.recordings) >= MAX_GRAPHS or torch.cuda.is_current_stream_capturing():
            return False
        if not all(runner.can_detach(self._lane.is_warming_up) for runner in self.runners):
            return False
        if self._lane.is_warming_up:
            return planned or not self.recordings or any(runner.used_fixed_profile for runner in self.runners)
        if len(self._calls) >= _SHAPES_COUNTED:
            self._calls.clear()
        self._calls[shapes] += 1
        return self._calls[shapes] >= CALLS_BEFORE_CAPTURE and callers.is_alone()

    @torch.inference_mode(False)  # the buffers must take writes in any mode
    def _capture(self, inputs: Mapping[str, torch.Tensor]) -> None:
        """Follows a run on these inputs, which did the work that cannot be captured, such as loading kernels."""
        from onnxtrt.runtime.cuda_graph import borrowed  # they load the CUDA driver's bindings
        from onnxtrt.runtime.replay import Recording, Replay

        binds, lane = [runner.detach() for runner in self.runners], self._lane
        reads: dict[str, torch.Tensor] = {}
        writes: dict[str, torch.Tensor] = {}

        def enqueue(stream: int) -> None:
            for name, tensor in inputs.items():
                reads[name] = torch.empty(tensor.shape, dtype=self.inputs[name] or tensor.dtype, device=lane.device)
            self._enqueue(binds, values := dict(reads), stream)
            writes.update({name: values[name].contiguous() for name in self._outputs})

        shapes = self.shapes(inputs)
        if (graph := lane.recorder.capture(enqueue)) is not None:
            buffers = [{name: borrowed(tensor) for name, tensor in each.items()} for each in (reads, writes)]
            self.recordings[shapes] = Recording(graph, buffers[0], buffers[1], [*binds, lane.recorder])
            self._replays[shapes] = Replay(self.recordings[shapes], lane.driver, {})
            return
        for runner, bind in zip(self.runners, binds, strict=True):
            runner.attach(bind)
        if self.recordings:  # other shapes worked, so the cause may pass, as a lack of memory does
            self._calls[shapes] = -_CALLS_BEFORE_RETRY
        else:
            self._split()

    def _split(self) -> None:
        """The segments cannot be captured together, but some may be alone."""
        self._may_capture, self._unplanned = False, None
        if len(self.runners) > 1:
            self._pieces = launchers_for([[runner] for runner in self.runners], self._needed, self._lane)


def launchers_for(groups: Sequence[Sequence[SegmentRunner]], needed: Collection[str], lane: Lane) -> list[Launcher]:
    launchers: list[Launcher] = []
    for runners in reversed(groups):
        launchers.insert(0, Launcher(runners, needed, lane))
        needed = {*needed, *launchers[0].inputs}
    return launchers


def last_uses(steps: Sequence[Collection[str]], needed: Collection[str]) -> list[list[str]]:
    """For each step, those of its tensors that can be freed after it."""
    last = {name: index for index, names in enumerate(steps) for name in names if name not in needed}
    return [[name for name, use in last.items() if use == index] for index in range(len(steps))]


def inputs_of(runners: Sequence[SegmentRunner]) -> dict[str, torch.dtype | None]:
    """What the segments read from before the first of them, each in a type that serves all of its readers."""
    dtypes, made = collections.defaultdict[str, list[torch.dtype]](list), set[str]()
    for runner in runners:
        for name, dtype in runner.inputs.items():
            if name not in made:
                dtypes[name] += [dtype] if dtype else []
        made.update(runner.outputs)
    return {name: functools.reduce(torch.promote_types, each) if each else None for name, each in dtypes.items()}
