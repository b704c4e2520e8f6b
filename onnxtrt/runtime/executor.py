"""The one executor: it serves production, validation and machines without a GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from onnxtrt.core.cache import Cache
from onnxtrt.core.network import Feed
from onnxtrt.core.padding import Padding
from onnxtrt.core.program import Call
from onnxtrt.core.segments import TENSORRT, TORCH, Segment
from onnxtrt.core.tensors import to_numpy, to_torch
from onnxtrt.runtime.context import Engine, Scratch
from onnxtrt.runtime.engine import EngineRunner
from onnxtrt.runtime.fallback import CpuRunner, OnnxRuntimeRunner, TorchRunner
from onnxtrt.runtime.launcher import Launcher
from onnxtrt.runtime.runner import SegmentRunner
from onnxtrt.tensorrt_api import Target, library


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

    It owns every buffer and CUDA graph, through a `Launcher` for each segment. Calls must not overlap on the host;
    the executor keeps their work on different streams from overlapping on the GPU.
    """

    _stream: torch.cuda.Stream | None = None
    _stream_handle: int | None = None

    def __init__(
        self,
        segments: Sequence[Segment],
        calls: Mapping[str, Call],
        outputs: Mapping[str, torch.dtype],
        target: Target | None = None,
        cache: Cache | None = None,
        padding: Padding | None = None,
    ) -> None:
        self._padding = padding
        self._outputs = list(outputs.items())
        self._index = target.device if target else None
        self.device = torch.device("cpu") if self._index is None else torch.device("cuda", self._index)
        with contextlib.nullcontext() if self._index is None else torch.cuda.device(self._index):
            engines = {} if target is None or self._index is None else self._load(segments, target, cache or Cache())
            runners = [open_runner(segment, calls, self.device, engines) for segment in segments]
        self.launchers = [Launcher(runner, self.device) for runner in runners]
        self._steps = list(zip(self.launchers, _last_uses(segments, outputs), strict=True))
        self._passed_through = outputs.keys() - {name for segment in segments for name in segment.network.output_names}

    def __call__(self, values: dict[str, Any]) -> dict[str, torch.Tensor]:
        """The inputs come in `values`, which this changes."""
        stream = 0
        if self._index is not None:  # the public forms of these two queries cost a few percent of a small model's call
            if torch._C._cuda_getDevice() != self._index:
                with torch.cuda.device(self._index):
                    return self(values)
            stream = torch._C._cuda_getCurrentRawStream(self._index)
            if stream != self._stream_handle:
                self._change_stream()
        padding = self._padding
        sizes = padding and padding.sizes_of({name: value.shape for name, value in values.items()})
        padded = padding.holding(sizes) if padding and sizes else None
        if padding and padded:
            for name, value in values.items():
                values[name] = value.new_full(padding.resized(name, value.shape, padded), padding.fill.get(name, 0))
                values[name][tuple(map(slice, value.shape))] = value
        for launcher, no_longer_needed in self._steps:
            launcher.run(values, stream)
            for name in no_longer_needed:
                del values[name]
        for name in self._passed_through:
            values[name] = values[name].to(self.device, copy=True)
        if padding and sizes and padded:
            for name, _ in self._outputs:
                values[name] = values[name][tuple(map(slice, padding.resized(name, values[name].shape, sizes)))].clone()
        return {
            name: values[name] if values[name].dtype == dtype else values[name].to(dtype)
            for name, dtype in self._outputs
        }

    def run_feed(self, feed: Feed) -> Feed:
        results = self({name: to_torch(array) for name, array in feed.items()})
        return {name: to_numpy(tensor) for name, tensor in results.items()}

    def _change_stream(self) -> None:
        """Buffers and scratch memory are shared between calls, so the new stream waits for the last."""
        if torch.cuda.is_current_stream_capturing():
            return
        stream = torch.cuda.current_stream(self.device)
        if self._stream is not None:
            stream.wait_stream(self._stream)
        self._stream, self._stream_handle = stream, stream.cuda_stream

    def _load(self, segments: Sequence[Segment], target: Target, cache: Cache) -> dict[Segment, EngineRunner]:
        """All engines are loaded together, since they share the scratch memory that the largest needs."""
        api = library(target.flavour)
        api.load_plugins(target.plugins)
        engines = {segment: Engine(api, segment.plan.data, self.device) for segment in segments if segment.plan}
        scratch = Scratch(max((engine.scratch_bytes for engine in engines.values()), default=0), self.device)
        self._change_stream()
        return {segment: EngineRunner(engine, scratch, segment, cache) for segment, engine in engines.items()}

    def __del__(self) -> None:
        if self._stream is not None:  # its memory must not be reused while a call still runs
            with contextlib.suppress(Exception):
                self._stream.synchronize()


def _last_uses(segments: Sequence[Segment], outputs: Mapping[str, torch.dtype]) -> list[list[str]]:
    """For each segment but the last, the tensors that can be freed after it."""
    last = {name: index for index, segment in enumerate(segments) for name in segment.network.input_names}
    return [
        [name for name, use in last.items() if use == index < len(segments) - 1 and name not in outputs]
        for index in range(len(segments))
    ]
