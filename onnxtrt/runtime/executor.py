"""The one executor: it serves production, validation and machines without a GPU."""

from __future__ import annotations

import contextlib
import itertools
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from onnxtrt.core.cache import Cache
from onnxtrt.core.network import Feed
from onnxtrt.core.padding import Padding
from onnxtrt.core.program import Call
from onnxtrt.core.segments import TENSORRT, TORCH, Segment
from onnxtrt.core.tensors import as_tensors, to_numpy, to_torch
from onnxtrt.runtime.callers import callers
from onnxtrt.runtime.context import Scratch
from onnxtrt.runtime.engine import EngineRunner, LoadedEngine
from onnxtrt.runtime.fallback import CpuRunner, OnnxRuntimeRunner, TorchRunner
from onnxtrt.runtime.lane import Lane
from onnxtrt.runtime.launcher import Shapes, inputs_of
from onnxtrt.runtime.padded import padded, trimmed
from onnxtrt.runtime.runner import SegmentRunner
from onnxtrt.tensorrt_api import Target, library

SPARE_GRAPHS = 16  # for shapes that have no fixed profile
MAX_LANES = 4
_EXTRA_SECONDS = 0.5  # that the warm-up may spend on each of those two
_EXTRA_FRACTION, _EXTRA_BYTES = 0.25, 16 << 20  # of the engines' memory that more lanes may take, or else this much
_SMALL_BYTES = 32 << 20
_REPLAYS_KEPT = 4096
_STREAMS_KEPT = 256


def open_runner(
    segment: Segment, calls: Mapping[str, Call], device: torch.device, engines: Mapping[Segment, EngineRunner]
) -> SegmentRunner:
    """What runs each backend. Without a GPU, an engine's graph runs in ONNX Runtime."""
    if segment.backend == TORCH:
        return TorchRunner(segment.network, calls, device)
    if device.type == "cpu":
        return CpuRunner(segment.network, calls)
    if segment.backend == TENSORRT:
        return engines[segment]
    return OnnxRuntimeRunner(segment.network)


class Executor:
    """Runs segments in order, on the target's GPU and the caller's stream, and gives the `outputs` in these types.

    Any thread may make it or call it. The constructor compiles the kernels, and runs nothing. Until `warm_up` has
    ended, a call may take long to prepare for later calls of its shapes.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        calls: Mapping[str, Call],
        outputs: Mapping[str, torch.dtype],
        target: Target | None = None,
        cache: Cache | None = None,
        padding: Padding | None = None,
    ) -> None:
        self._segments, self._calls, self._outputs, self._padding = segments, calls, outputs, padding
        self._index = target.device if target else None
        self.device = torch.device("cpu") if self._index is None else torch.device("cuda", self._index)
        self._passed_through = outputs.keys() - {name for segment in segments for name in segment.network.output_names}
        self._sizes_seen: list[Mapping[str, int]] = []
        self._shapes_seen: set[Shapes] = set()
        with contextlib.nullcontext() if self._index is None else torch.cuda.device(self._index):
            self._engines = {} if target is None or self._index is None else self._load(target, cache or Cache())
            self.lanes = [self._open_lane()]
            for runner in self.lanes[0].runners:
                runner.compile()
        self._inputs = [*inputs_of(self.lanes[0].runners), *self._passed_through]
        self._lane_of: dict[int, Lane] = {}
        self._turns = itertools.count()

    def __call__(self, values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        lane, index, stream = self.lanes[0], self._index, 0
        if index is not None:  # the public forms of these two queries cost a few percent of a small model's call
            if torch._C._cuda_getDevice() != index:
                with torch.cuda.device(index):
                    return self(values)
            stream = torch._C._cuda_getCurrentRawStream(index)
            if callers.last is not callers.current.token:
                callers.change()
        shapes = tuple([values[name].shape for name in self._inputs])
        if stream and len(self.lanes) > 1:
            other = self._lane_of.get(stream) or self._assign_lane(stream)
            if shapes in other.replays or (self._padding and self._is_padded_in(other, values)):
                lane = other
        if not lane.lock.acquire(False):
            lane.wait_for_lock()
        try:
            if lane.stream_handle != stream:
                lane.change_stream()
            if (replay := lane.replays.get(shapes)) is not None:
                return replay.run(values, stream)
            return self._run(lane, values, shapes, stream)
        finally:
            lane.lock.release()

    def run_feed(self, feed: Feed) -> Feed:
        results = self({name: to_torch(array) for name, array in feed.items()})
        return {name: to_numpy(tensor) for name, tensor in results.items()}

    def warm_up(self, feeds: Sequence[Feed]) -> None:
        """Do all the slow work that is left, so that no later call has to. The first feed is the usual call."""
        lane = self.lanes[0]
        if self._index is None or not lane.is_warming_up or not feeds:
            return
        with torch.cuda.device(self._index), torch.random.fork_rng([self._index]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            stream, calls = torch.cuda.current_stream(), [as_tensors(feed) for feed in feeds]
            for values in calls:
                if tuple(values[name].shape for name in self._inputs) not in self._shapes_seen:
                    self(values)
            for values in self._padded_calls(calls[0], leave_out=self._sizes_seen):
                with contextlib.suppress(RuntimeError, ValueError):  # an operator may refuse data that is all padding
                    self(values)
            lane.change_stream()
            for runner in lane.runners:
                runner.warm_up()
            for _ in _while_there_is_time(SPARE_GRAPHS):
                if not sum(launcher.add_spare_contexts(stream.cuda_stream) for launcher in lane.launchers):
                    break
            self._add_lanes(calls[0])
            self._end_warm_up(calls[0])
            stream.synchronize()

    def _load(self, target: Target, cache: Cache) -> dict[Segment, LoadedEngine]:
        api = library(target.flavour)
        api.load_plugins(target.plugins)
        return {segment: LoadedEngine(api, segment, self.device, cache) for segment in self._segments if segment.plan}

    @property
    def _scratch_bytes(self) -> int:
        """The engines of a lane never run at the same time, so they share what the largest needs."""
        return max((engine.scratch_bytes for engine in self._engines.values()), default=0)

    @property
    def _engine_bytes(self) -> int:
        return self._scratch_bytes + sum(len(segment.plan.data) for segment in self._segments if segment.plan)

    def _open_lane(self) -> Lane:
        scratch = Scratch(self._scratch_bytes, self.device)
        engines = {segment: EngineRunner(engine, scratch) for segment, engine in self._engines.items()}
        runners = [open_runner(segment, self._calls, self.device, engines) for segment in self._segments]
        return Lane(runners, self._outputs, self.device, is_small=self._engine_bytes < _SMALL_BYTES)

    def _assign_lane(self, stream: int) -> Lane:
        """Work on one stream runs in order, so only calls on different streams gain from different lanes."""
        if len(self._lane_of) >= _STREAMS_KEPT:
            self._lane_of.clear()
        return self._lane_of.setdefault(stream, self.lanes[next(self._turns) % len(self.lanes)])

    def _sizes_for(self, values: Mapping[str, Any]) -> tuple[Mapping[str, int], Mapping[str, int]] | None:
        """The sizes of this call, and those that it is padded to, if it is."""
        if self._padding is None:
            return None
        sizes = self._padding.sizes_of({name: value.shape for name, value in values.items()})
        return (sizes, larger) if sizes and (larger := self._padding.holding(sizes)) else None

    def _is_padded_in(self, lane: Lane, values: Mapping[str, Any]) -> bool:
        return self._recorded_shapes(lane, values) in lane.launchers[0].recordings

    def _recorded_shapes(self, lane: Lane, values: Mapping[str, Any]) -> Shapes:
        """Those of the graph that serves this call, if the first launcher has it."""
        if not (self._padding and (sizes := self._sizes_for(values))):
            return lane.launchers[0].shapes(values)
        resized = self._padding.resized
        return tuple(torch.Size(resized(name, values[name].shape, sizes[1])) for name in lane.launchers[0].inputs)

    def _run(self, lane: Lane, given: Mapping[str, Any], shapes: Shapes, stream: int) -> dict[str, torch.Tensor]:
        """The first call of these shapes, or one that no single graph serves."""
        if self._prepare_replay(lane, given, shapes):
            return lane.replays[shapes].run(given, stream)
        padding, sizes, values = self._padding, self._sizes_for(given), dict(given)
        if padding and sizes:
            for name in padding.axes.keys() & given.keys():
                shape = padding.resized(name, given[name].shape, sizes[1])
                values[name] = padded(given[name], shape, padding.fill.get(name, 0), self.device)
        for launcher in lane.launchers:
            launcher.run(values, stream, planned=sizes is not None and launcher is lane.launchers[0])
        for name in self._passed_through:
            values[name] = values[name].to(self.device, copy=True)
        if padding and sizes:
            for name in padding.axes.keys() & self._outputs.keys():
                values[name] = trimmed(values[name], padding.resized(name, values[name].shape, sizes[0]))
        if lane.is_warming_up and self._index is not None:
            self._shapes_seen.add(shapes)
            self._sizes_seen += [sizes[1]] if sizes else []
        return {
            name: values[name] if values[name].dtype == dtype else values[name].to(dtype)
            for name, dtype in self._outputs.items()
        }

    def _prepare_replay(self, lane: Lane, values: Mapping[str, Any], shapes: Shapes) -> bool:
        """If one graph covers the whole call, lay out the copies into it and out of it for these shapes."""
        if len(lane.launchers) != 1 or self._passed_through or not lane.launchers[0].recordings:
            return False
        if (recording := lane.launchers[0].recordings.get(self._recorded_shapes(lane, values))) is None:
            return False
        from onnxtrt.runtime.replay import Replay  # it loads the CUDA driver's bindings

        real, fill = {}, None
        if (padding := self._padding) and (sizes := self._sizes_for(values)):
            buffers, fill = {**recording.inputs, **recording.outputs}, padding.fill
            real = {name: padding.resized(name, buffer.shape, sizes[0]) for name, buffer in buffers.items()}
        if len(lane.replays) >= _REPLAYS_KEPT:
            lane.replays.clear()
        lane.replays[shapes] = Replay(recording, lane.driver, self._outputs, real, fill)
        return True

    def _padded_calls(
        self, usual: Mapping[str, torch.Tensor], leave_out: Sequence[Mapping[str, int]] = ()
    ) -> Iterator[dict[str, torch.Tensor]]:
        """A call of each size that calls are padded to, with nothing but padding in the padded inputs."""
        if (padding := self._padding) is None:
            return
        for sizes in reversed(padding.sizes):  # the largest first, whose memory then serves the rest
            if sizes not in leave_out:
                values = dict(usual)
                for name in padding.axes.keys() & usual.keys():
                    shape, fill = padding.resized(name, usual[name].shape, sizes), padding.fill.get(name, 0)
                    values[name] = torch.empty(shape, dtype=usual[name].dtype, device=self.device).fill_(fill)
                yield values

    def _add_lanes(self, usual: Mapping[str, torch.Tensor]) -> None:
        """More lanes have only the graphs of the usual call and the padded sizes. All else stays in the first."""
        first, stream = self.lanes[0], torch.cuda.current_stream().cuda_stream
        if len(first.launchers) != 1 or self._passed_through or not (recordings := first.launchers[0].recordings):
            return
        buffers = [[*each.inputs.values(), *each.outputs.values()] for each in recordings.values()]
        size = self._scratch_bytes + max(sum(buffer.nbytes for buffer in each) for each in buffers)
        affordable = int(max(_EXTRA_BYTES, _EXTRA_FRACTION * self._engine_bytes) // max(size, 1))
        seconds = len(recordings) * sum(engine.context_seconds for engine in self._engines.values())
        for _ in _while_there_is_time(min(MAX_LANES - 1, affordable) if seconds < _EXTRA_SECONDS else 0):
            lane = self._open_lane()
            for values in (usual, *self._padded_calls(usual)):
                if self._recorded_shapes(first, values) in recordings:
                    shapes = tuple(values[name].shape for name in self._inputs)
                    self._run(lane, values, shapes, stream)
                    self._prepare_replay(lane, values, shapes)
            self.lanes.append(lane)

    def _end_warm_up(self, usual: Mapping[str, torch.Tensor]) -> None:
        for lane in self.lanes:
            lane.is_warming_up = False
            for launcher in lane.launchers:
                launcher.end_warm_up()
        for engine in self._engines.values():
            engine.keep_kernels()
        self._shapes_seen.clear()
        # CUDA loads each of PyTorch's kernels at its first use, so use those that fill and copy parts of a buffer.
        for dtype in {*self._outputs.values(), *(tensor.dtype for tensor in usual.values())} if self._padding else ():
            trimmed(padded(torch.empty(2, 2, dtype=dtype, device=self.device), (2, 3), 0, self.device), (2, 2))
            padded(torch.empty(2, 2, dtype=dtype, device=self.device), (3, 3), 0, self.device)


def _while_there_is_time(most: int) -> Iterator[int]:
    """Counts up to `most`, and stops before a round that would overrun the time for extras."""
    start = time.perf_counter()
    for done in range(most):
        if done and (time.perf_counter() - start) * (done + 1) / done > _EXTRA_SECONDS:
            return
        yield done
