"""The one executor: it serves production, validation and machines without a GPU."""

from __future__ import annotations

import contextlib
import itertools
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from onnxtrt.core.cache import Cache
from onnxtrt.core.network import Feed, is_call
from onnxtrt.core.padding import Padding
from onnxtrt.core.program import Call
from onnxtrt.core.segments import TENSORRT, TORCH, Segment
from onnxtrt.core.tensors import as_tensors, to_numpy, to_torch
from onnxtrt.kernels.registry import OWN_DOMAIN
from onnxtrt.runtime.callers import callers
from onnxtrt.runtime.context import Scratch
from onnxtrt.runtime.engine import EngineRunner, LoadedEngine
from onnxtrt.runtime.fallback import CpuRunner, OnnxRuntimeRunner, TorchRunner
from onnxtrt.runtime.kernel_runner import open_kernels
from onnxtrt.runtime.lane import Lane
from onnxtrt.runtime.launcher import Shapes, inputs_of
from onnxtrt.runtime.packing import Packer
from onnxtrt.runtime.padded import PaddedCall, Padder, padded, trimmed
from onnxtrt.runtime.runner import SegmentRunner
from onnxtrt.tensorrt_api import Target, library

if TYPE_CHECKING:
    from onnxtrt.runtime.replay import Recording, Replay

MAX_LANES = 4
_LANE_SECONDS = 0.3  # that the warm-up may spend on more lanes
_EXTRA_FRACTION, _EXTRA_BYTES = 0.25, 16 << 20  # of the engines' memory that more lanes may take, or else this much
_SMALL_BYTES, _BRIEF_SECONDS = 32 << 20, 1.5e-4
_REPLAYS_KEPT = 4096
_STREAMS_KEPT = 256


def open_runner(
    segment: Segment, calls: Mapping[str, Call], device: torch.device, engines: Mapping[Segment, EngineRunner]
) -> SegmentRunner:
    """What runs each backend. Without a GPU, all that ONNX Runtime can run runs there."""
    if any(map(is_call, segment.network.nodes)):
        return TorchRunner(segment.network, calls, device)
    if device.type == "cpu" and all(node.domain != OWN_DOMAIN for node in segment.network.nodes):
        return CpuRunner(segment.network, calls)
    if segment.backend == TENSORRT:
        return engines[segment]
    return open_kernels(segment.network, device) if segment.backend == TORCH else OnnxRuntimeRunner(segment.network)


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
        self._segments, self._calls, self._outputs = segments, calls, outputs
        self._index = target.device if target else None
        self.device = torch.device("cpu") if self._index is None else torch.device("cuda", self._index)
        self._passed_through = outputs.keys() - {name for segment in segments for name in segment.network.output_names}
        self._shapes_seen: set[Shapes] = set()  # in the warm-up, and after any padding
        with contextlib.nullcontext() if self._index is None else torch.cuda.device(self._index):
            self._engines = {} if target is None or self._index is None else self._load(target, cache or Cache())
            self.lanes = [self._open_lane()]
            for runner in self.lanes[0].runners:
                runner.compile()
        self._inputs = [*inputs_of(self.lanes[0].runners), *self._passed_through]
        self._padder = padding and Padder(padding, self._inputs, segments)
        self._packer = Packer(padding, self.device) if padding and padding.packing else None
        self._lane_of: dict[int, Lane] = {}
        self._assignments, self._is_brief = itertools.count(), False

    def __call__(self, values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        lane, index, stream = self.lanes[0], self._index, 0
        if index is not None:  # the public forms of these two queries cost a few percent of a small model's call
            if torch._C._cuda_getDevice() != index:
                with torch.cuda.device(index):
                    return self(values)
            stream = torch._C._cuda_getCurrentRawStream(index)
            if callers.last is not callers.current.token:
                callers.change(take_turns=self._is_brief)
            callers.called = time.perf_counter()
        values, may_pad = self._packer(values) if self._packer else (values, True)
        shapes = tuple([values[name].shape for name in self._inputs])
        call = self._padder(shapes, values) if self._padder and may_pad else None
        if stream and len(self.lanes) > 1:
            other = self._lane_of.get(stream) or self._assign_lane(stream)
            if (call or shapes) in other.replays or _recording_for(other, values, call):
                lane = other
        if not lane.lock.acquire(False):
            lane.wait_for_lock()
        try:
            if lane.stream_handle != stream:
                lane.change_stream()
            if (replay := lane.replays.get(call or shapes)) is not None:
                return replay.run(values, stream)
            return self._run(lane, values, call, stream)
        finally:
            lane.lock.release()

    def run_feed(self, feed: Feed) -> Feed:
        results = self({name: to_torch(array) for name, array in feed.items()})
        return {name: to_numpy(tensor) for name, tensor in results.items()}

    def warm_up(self, feeds: Sequence[Feed], is_whole: bool = True) -> None:
        """Do all the slow work that is left, so that no later call has to. The first feed is the usual call.

        A model may have many parts, so one that is not the whole of it gets no more lanes.
        """
        lane = self.lanes[0]
        if self._index is None or not lane.is_warming_up or not feeds:
            return
        with torch.cuda.device(self._index), torch.random.fork_rng([self._index]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            stream, calls = torch.cuda.current_stream(), [as_tensors(feed) for feed in feeds]
            calls = [self._packer(values)[0] for values in calls] if self._packer else calls
            for values in calls:
                self._run_once(values)
            for blank in self._blank_calls(calls[0]):
                with contextlib.suppress(RuntimeError, ValueError):  # an operator may refuse data that is all padding
                    self._run_once(blank)
            lane.change_stream()
            for runner in lane.runners:
                runner.warm_up()
            has_unplanned_shapes = _end_warm_up(lane)
            if is_whole and (self._padder or not has_unplanned_shapes):  # else few calls would find a graph there
                self._add_lanes(calls[0])
            self._is_brief = self._has_brief_calls(calls[0])
            self._load_copy_kernels(calls[0])
            for engine in self._engines.values():
                engine.keep_kernels()
            stream.synchronize()

    def _load(self, target: Target, cache: Cache) -> dict[Segment, LoadedEngine]:
        api = library(target.flavour)
        api.load_plugins(target.plugins)
        built = [segment for segment in self._segments if segment.plan]
        return {segment: LoadedEngine(api, segment, self.device, cache, target.has_host_code) for segment in built}

    @property
    def _scratch_bytes(self) -> int:
        """The engines of a lane never run at the same time, so they share what the largest needs."""
        return max((engine.scratch_bytes for engine in self._engines.values()), default=0)

    @property
    def gpu_bytes(self) -> int:
        """What the engines hold on the GPU. A plan is nearly all weights, and each lane has scratch memory."""
        return self._engine_bytes + self._scratch_bytes * (len(self.lanes) - 1)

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
        return self._lane_of.setdefault(stream, self.lanes[next(self._assignments) % len(self.lanes)])

    def _run(
        self, lane: Lane, given: Mapping[str, Any], call: PaddedCall | None, stream: int
    ) -> dict[str, torch.Tensor]:
        """The first call of these shapes, or one that no single graph serves."""
        if replay := self._prepare_replay(lane, given, call):
            return replay.run(given, stream)
        values = call.pad(given, self.device) if call else dict(given)
        if lane.is_warming_up and self._index is not None:
            self._shapes_seen.add(self._shapes(values))
        for launcher in lane.launchers:
            launcher.run(values, stream, planned=call is not None and launcher is lane.launchers[0])
        for name in self._passed_through:
            values[name] = values[name].to(self.device, copy=True)
        if call:
            values = {name: trimmed(values[name], call.real_shape(name, values[name])) for name in self._outputs}
        return {
            name: values[name] if values[name].dtype == dtype else values[name].to(dtype)
            for name, dtype in self._outputs.items()
        }

    def _prepare_replay(self, lane: Lane, values: Mapping[str, Any], call: PaddedCall | None) -> Replay | None:
        """If one graph covers the whole call, lay out the copies into it and out of it for these shapes."""
        if self._passed_through or (recording := _recording_for(lane, values, call)) is None:
            return None
        from onnxtrt.runtime.replay import Replay  # it loads the CUDA driver's bindings

        if len(lane.replays) >= _REPLAYS_KEPT:
            lane.replays.clear()
        replay = lane.replays[call or self._shapes(values)] = Replay(recording, lane.driver, self._outputs, call)
        return replay

    def _shapes(self, values: Mapping[str, Any]) -> Shapes:
        return tuple(values[name].shape for name in self._inputs)

    def _padded_call(self, values: Mapping[str, Any]) -> PaddedCall | None:
        return self._padder(self._shapes(values), values) if self._padder else None

    def _blank_calls(self, usual: Mapping[str, torch.Tensor]) -> Iterable[Mapping[str, torch.Tensor]]:
        return filter(self._padded_call, self._padder.blank_calls(usual, self.device)) if self._padder else ()

    def _run_once(self, values: Mapping[str, torch.Tensor]) -> None:
        call = self._padded_call(values)
        shapes = tuple(call.shapes[name] for name in self._inputs) if call else self._shapes(values)
        if shapes not in self._shapes_seen:
            self(values)

    def _has_brief_calls(self, usual: Mapping[str, torch.Tensor]) -> bool:
        if self._engine_bytes >= _SMALL_BYTES or not _recording_for(self.lanes[0], usual, self._padded_call(usual)):
            return False
        values, stream = {name: tensor.to(self.device) for name, tensor in usual.items()}, torch.cuda.current_stream()

        def seconds() -> float:
            start = time.perf_counter()
            self(values)
            stream.synchronize()
            return time.perf_counter() - start

        return any(seconds() < _BRIEF_SECONDS for _ in _while_there_is_time(20, 0.02))

    def _add_lanes(self, usual: Mapping[str, torch.Tensor]) -> None:
        """More lanes have only the graphs of the usual call and the padded sizes. All else stays in the first."""
        first, stream = self.lanes[0], torch.cuda.current_stream().cuda_stream
        if len(first.launchers) != 1 or self._passed_through or not (recordings := first.launchers[0].recordings):
            return
        buffers = [[*each.inputs.values(), *each.outputs.values()] for each in recordings.values()]
        size = self._scratch_bytes + max(sum(buffer.nbytes for buffer in each) for each in buffers)
        affordable = int(max(_EXTRA_BYTES, _EXTRA_FRACTION * self._engine_bytes) // max(size, 1))
        seconds = len(recordings) * sum(engine.context_seconds for engine in self._engines.values())
        for _ in _while_there_is_time(min(MAX_LANES - 1, affordable) if seconds < _LANE_SECONDS else 0, _LANE_SECONDS):
            lane = self._open_lane()
            for values in itertools.chain([usual], self._blank_calls(usual)):
                if _recording_for(first, values, call := self._padded_call(values)):
                    self._run(lane, values, call, stream)
            _end_warm_up(lane)
            self.lanes.append(lane)

    def _load_copy_kernels(self, usual: Mapping[str, torch.Tensor]) -> None:
        """CUDA loads each of PyTorch's kernels at its first use, so use those that fill and copy parts of a buffer."""
        for dtype in {*self._outputs.values(), *(tensor.dtype for tensor in usual.values())} if self._padder else ():
            trimmed(padded(torch.empty(2, 2, dtype=dtype, device=self.device), (2, 3), 0, self.device), (2, 2))
            padded(torch.empty(2, 2, dtype=dtype, device=self.device), (3, 3), 0, self.device)


def _end_warm_up(lane: Lane) -> bool:
    """Returns whether any shape was left without a graph."""
    lane.is_warming_up = False
    return sum(launcher.end_warm_up(lane.stream_handle) for launcher in lane.launchers) > 0


def _recording_for(lane: Lane, values: Mapping[str, Any], call: PaddedCall | None) -> Recording | None:
    """The graph that covers the whole of this call, if the lane has one."""
    if len(lane.launchers) != 1 or not (launcher := lane.launchers[0]).recordings:
        return None
    shapes = tuple(call.shapes[name] for name in launcher.inputs) if call else launcher.shapes(values)
    return launcher.recordings.get(shapes)


def _while_there_is_time(most: int, seconds: float) -> Iterator[int]:
    """Counts up to `most`, and stops before a round that would overrun `seconds`."""
    start = time.perf_counter()
    for done in range(most):
        if done and (time.perf_counter() - start) * (done + 1) / done > seconds:
            return
        yield done
