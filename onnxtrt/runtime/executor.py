"""The one executor: it serves production, validation and machines without a GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch

from onnxtrt.core.cache import Cache
from onnxtrt.core.network import Feed
from onnxtrt.core.program import Call
from onnxtrt.core.segments import TENSORRT, TORCH, Segment
from onnxtrt.core.tensors import to_numpy, to_torch
from onnxtrt.runtime.context import Engine, Scratch
from onnxtrt.runtime.fallback import CpuRunner, OnnxRuntimeRunner, TorchRunner
from onnxtrt.tensorrt_api import Target, library


class Runner(Protocol):
    def run(self, values: Mapping[str, Any], stream: int) -> dict[str, Any]:
        """The segment's outputs, in memory of their own. It casts and moves its inputs itself."""


class Executor:
    """Runs segments in order, on the target's GPU and the caller's stream, and gives the `outputs` in these types.

    Without a GPU in `target`, engines' graphs run in ONNX Runtime. Callers take turns; the executor sees to it that
    their work on different streams does too.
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
    ) -> None:
        self._outputs = list(outputs.items())
        self._index = target.device if target else None
        self.device = torch.device("cpu") if self._index is None else torch.device("cuda", self._index)
        with contextlib.nullcontext() if self._index is None else torch.cuda.device(self._index):
            self.engines = {} if target is None or self._index is None else self._load(segments, target, cache)
            self.runners = [self._runner(index, segment, calls) for index, segment in enumerate(segments)]
        self._spent = _last_uses(segments, outputs)
        self._passed_through = outputs.keys() - {name for segment in segments for name in segment.network.output_names}

    def __call__(self, values: dict[str, Any]) -> dict[str, torch.Tensor]:
        """Takes over `values`."""
        stream = 0
        if self._index is not None:  # the public forms of these two queries cost a few percent of a small model's call
            if torch._C._cuda_getDevice() != self._index:
                with torch.cuda.device(self._index):
                    return self(values)
            stream = torch._C._cuda_getCurrentRawStream(self._index)
            if stream != self._stream_handle:
                self._change_stream()
        for runner, spent in zip(self.runners, self._spent, strict=False):
            values.update(runner.run(values, stream))
            for name in spent:
                del values[name]
        for name in self._passed_through:
            values[name] = values[name].to(self.device, copy=True)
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

    def _load(self, segments: Sequence[Segment], target: Target, cache: Cache | None) -> dict[int, Any]:
        from onnxtrt.runtime.engine import EngineRunner  # it loads the CUDA driver's bindings

        api = library(target.flavour)
        api.load_plugins(target.plugins)
        plans = {index: segment.plan for index, segment in enumerate(segments) if segment.plan}
        engines = {index: Engine(api, plan.data, self.device) for index, plan in plans.items()}
        scratch = Scratch(max((engine.scratch_bytes for engine in engines.values()), default=0), self.device)
        self._change_stream()
        return {
            index: EngineRunner(engine, scratch, segments[index], cache or Cache()) for index, engine in engines.items()
        }

    def _runner(self, index: int, segment: Segment, calls: Mapping[str, Call]) -> Runner:
        if segment.backend == TORCH:
            return TorchRunner(segment.network, calls, self.device)
        if self._index is None:
            return CpuRunner(segment.network, self.device, calls)
        return self.engines[index] if segment.backend == TENSORRT else OnnxRuntimeRunner(segment.network, self.device)

    def __del__(self) -> None:
        if self._stream is not None:  # its memory must not be reused while a call still runs
            with contextlib.suppress(Exception):
                self._stream.synchronize()


def _last_uses(segments: Sequence[Segment], outputs: Mapping[str, torch.dtype]) -> list[list[str]]:
    last = {name: index for index, segment in enumerate(segments) for name in segment.network.input_names}
    return [
        [name for name, use in last.items() if use == index < len(segments) - 1 and name not in outputs]
        for index in range(len(segments))
    ]
