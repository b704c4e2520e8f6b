"""How a run of segments is started: as one CUDA graph for planned and recurring shapes, else segment by segment.

A graph that is captured in the warm-up gets execution contexts of its own. Making those takes too long for a later
call, so a later graph is captured on the contexts that serve all other shapes. TensorRT does not promise that such a
graph outlasts a change of its context, so it is on trial until it has repeated the segments' own results after one.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from onnxtrt.core.padding import Shape
from onnxtrt.core.tolerances import TOLERANCES, is_close
from onnxtrt.runtime.callers import callers
from onnxtrt.runtime.runner import Bind, Buffers, SegmentRunner

if TYPE_CHECKING:
    from onnxtrt.runtime.lane import Lane
    from onnxtrt.runtime.replay import Recording, Replay

CALLS_BEFORE_CAPTURE = 2  # of one shape that has no fixed profile
MAX_GRAPHS = 64
_CALLS_BEFORE_RETRY = 10_000
_SHAPES_COUNTED = 1024

Shapes = tuple[Shape, ...]


@dataclasses.dataclass(frozen=True)
class _OnTrial:
    """`runs` is how often the segments had run without a graph when it was captured."""

    recording: Recording
    replay: Replay
    runs: int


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
        self._on_trial: dict[Shapes, _OnTrial] = {}
        self._shared: list[Shapes] = []  # of the graphs that passed their trial
        self._may_share, self._runs = True, 0
        # The smallest and the largest inputs that no graph served in the warm-up.
        self._unplanned: list[dict[str, Any]] = []

    def run(self, values: dict[str, Any], stream: int, planned: bool = False) -> None:
        """Add the outputs to `values`, in memory that no later call touches. `planned` shapes are known to recur."""
        if not self._may_capture:
            for piece in self._pieces:
                piece.run(values, stream, planned)
            if not self._pieces:
                self._run_segments(values, stream)
        elif (replay := self._replays.get(shapes := self.shapes(values))) is not None:
            values.update(replay.run(values, stream))
        elif shapes in self._on_trial:
            self._run_on_trial(shapes, values, stream)
        else:
            self._run_without_graph(shapes, values, stream, planned)

    def shapes(self, values: Mapping[str, Any]) -> Shapes:
        return tuple([values[name].shape for name in self.inputs])

    def end_warm_up(self, stream: int) -> bool:
        """Put graphs for the two most different shapes on trial. Returns whether any shape was left without a graph."""
        extremes, self._unplanned = self._unplanned[::-1], []
        for inputs in extremes if len(extremes) > 1 else ():
            self._run_segments(dict(inputs), stream)
            self._capture_on_trial(inputs)
        for inputs in extremes:
            self.run(results := dict(inputs), stream)
            for tensor in (results[name].reshape(-1)[:8] for name in self._outputs):
                is_close(tensor, tensor)  # CUDA loads each kernel at its first use
        return sum(piece.end_warm_up(stream) for piece in self._pieces) > 0 or bool(extremes)

    def _run_segments(self, values: dict[str, Any], stream: int) -> None:
        self._runs += 1
        _enqueue([runner.bind for runner in self.runners], self._last_uses, Buffers(values, self._lane.device), stream)

    def _run_without_graph(self, shapes: Shapes, values: dict[str, Any], stream: int, planned: bool) -> None:
        inputs = {name: values[name] for name in self.inputs}
        self._run_segments(values, stream)
        if not all(runner.capturable for runner in self.runners):  # it turned out that sizes depend on data, say
            if not self.recordings:
                self._split()
        elif not self._can_capture_now():
            return
        elif not self._lane.is_warming_up:
            if self._may_share and self._count(shapes) >= CALLS_BEFORE_CAPTURE and callers.is_alone():
                self._capture_on_trial(inputs)
        elif planned or not self.recordings or any(runner.used_fixed_profile for runner in self.runners):
            self._capture_for_good(inputs)
        else:
            every = {self.shapes(each): each for each in (*self._unplanned, inputs)}
            self._unplanned = sorted(every.values(), key=lambda each: sum(tensor.numel() for tensor in each.values()))
            del self._unplanned[1:-1]
        if self._lane.is_warming_up and (self._pieces or shapes in self._replays):
            values.update(inputs)
            self.run(values, stream, planned)  # so that validation sees the results of the graphs

    def _run_on_trial(self, shapes: Shapes, values: dict[str, Any], stream: int) -> None:
        trial = self._on_trial[shapes]
        # Inside the caller's own graph nothing can be compared, so the trial in the warm-up has to do.
        if trial.runs == self._runs or torch.cuda.is_current_stream_capturing():
            return values.update(trial.replay.run(values, stream))
        for buffer in trial.recording.outputs.values():  # what an earlier launch left there must not count
            if buffer.is_cuda and buffer.numel():
                buffer.view(-1).view(torch.uint8).fill_(0xFF)
        replayed = trial.replay.run(values, stream)
        self._run_segments(values, stream)
        pairs = [(result, values[name].to(result.device)) for name, result in replayed.items()]
        if all(torch.equal(*pair) or is_close(*pair, TOLERANCES["fp32"]) for pair in pairs):  # atomic sums vary
            self.recordings[shapes], self._replays[shapes] = trial.recording, self._on_trial.pop(shapes).replay
            self._shared.append(shapes)
        else:
            self._stop_sharing()

    def _stop_sharing(self) -> None:
        self._may_share = False
        self._on_trial.clear()
        self._lane.replays.clear()
        for shapes in self._shared:
            del self.recordings[shapes], self._replays[shapes]
        self._shared.clear()

    def _can_capture_now(self) -> bool:
        if len(self.recordings) + len(self._on_trial) >= MAX_GRAPHS or torch.cuda.is_current_stream_capturing():
            return False
        return all(runner.ran_on_gpu for runner in self.runners)

    def _count(self, shapes: Shapes) -> int:
        if len(self._calls) >= _SHAPES_COUNTED:
            self._calls.clear()
        self._calls[shapes] += 1
        return self._calls[shapes]

    def _capture_for_good(self, inputs: Mapping[str, torch.Tensor]) -> None:
        shapes = self.shapes(inputs)
        if captured := self._capture(inputs):
            self.recordings[shapes], self._replays[shapes] = captured
            for runner in self.runners:
                runner.retire_last_binding()
        elif not self.recordings:
            self._split()

    def _capture_on_trial(self, inputs: Mapping[str, torch.Tensor]) -> None:
        if captured := self._capture(inputs):
            self._on_trial[self.shapes(inputs)] = _OnTrial(*captured, self._runs)
        else:  # the cause may pass, as a lack of memory does
            self._calls[self.shapes(inputs)] = -_CALLS_BEFORE_RETRY

    def _capture(self, inputs: Mapping[str, torch.Tensor]) -> tuple[Recording, Replay] | None:
        """Follows a run on these inputs, which did the work that cannot be captured, such as loading kernels."""
        from onnxtrt.runtime.replay import Recording, Replay  # it loads the CUDA driver's bindings

        binds, device = [runner.last_binding() for runner in self.runners], self._lane.device
        freed, outputs = self._last_uses, self._outputs

        def work(values: dict[str, Any], stream: int) -> dict[str, torch.Tensor]:
            _enqueue(binds, freed, Buffers(values, device), stream)
            return {name: values[name] for name in outputs}

        forms = {name: (tensor.shape, self.inputs[name] or tensor.dtype) for name, tensor in inputs.items()}
        recording = Recording.capture(self._lane.recorder, forms, work)
        return None if recording is None else (recording, Replay(recording, self._lane.driver, {}))

    def _split(self) -> None:
        """The segments cannot be captured together, but some may be alone."""
        self._may_capture, self._unplanned = False, []
        if len(self.runners) > 1:
            self._pieces = launchers_for([[runner] for runner in self.runners], self._needed, self._lane)


def _enqueue(binds: Sequence[Bind], freed: Sequence[Sequence[str]], buffers: Buffers, stream: int) -> None:
    for bind, no_longer_needed in zip(binds, freed, strict=True):
        bind(buffers)(stream)
        for name in no_longer_needed:
            del buffers.values[name]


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
