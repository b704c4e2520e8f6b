"""Running a segment that is a TensorRT engine."""

from __future__ import annotations

import contextlib
import functools
import time
import warnings

import onnx
import torch

from onnxtrt.core.cache import Cache, key_of
from onnxtrt.core.network import all_nodes, is_random
from onnxtrt.core.segments import Segment
from onnxtrt.errors import EngineError, InputError
from onnxtrt.runtime.context import Engine, ExecutionContext, Scratch
from onnxtrt.runtime.fallback import CpuRunner
from onnxtrt.runtime.runner import Bind, Buffers, Enqueue, SegmentRunner
from onnxtrt.tensorrt_api import Kernels, Library

# Issued at every such call, and Python shows it once. With a flag of our own, validation would use up the one warning.
_BEYOND_RANGE = (
    "onnxtrt: the data made a tensor larger than an engine was built for, or empty; ONNX Runtime takes such calls, "
    "on the CPU. Pass such data in `inputs` to widen the range."
)
_SHAPES_KEPT = 1024


class LoadedEngine(Engine):
    """A segment's engine, with the kernels that have been compiled for it. All of its contexts share those."""

    def __init__(
        self, api: Library, segment: Segment, device: torch.device, cache: Cache, has_host_code: bool = False
    ) -> None:
        assert segment.plan is not None
        super().__init__(api, segment.plan.data, device, has_host_code)
        self.segment, self.context_seconds = segment, 0.0
        self._cache, self._key = cache if segment.plan.key else Cache(), key_of(segment.plan.key, "kernels")
        saved = self._cache.get(self._key)
        self._saved_bytes = len(saved or b"")
        self._kernels: Kernels | bytes | None = saved or segment.plan.kernels

    def open_context(self, scratch: Scratch, profile: int) -> ExecutionContext:
        """Kernels for each new shape would stall a call for seconds, and a fixed profile has its own anyway."""
        start = time.perf_counter()
        context = ExecutionContext(self, scratch, self._kernels, specialise=False, profile=profile)
        self._kernels, self.context_seconds = context.kernels, time.perf_counter() - start
        return context

    def keep_kernels(self) -> None:
        kernels = self._kernels.serialize() if isinstance(self._kernels, Kernels) else b""
        if len(kernels) > self._saved_bytes:
            self._saved_bytes = len(kernels)
            self._cache.put(self._key, kernels)


class EngineRunner(SegmentRunner):
    """Has an execution context for each profile. One that is left to a CUDA graph is replaced when it is needed."""

    def __init__(self, engine: LoadedEngine, scratch: Scratch) -> None:
        self.engine, self._scratch, self._segment = engine, scratch, engine.segment
        self.inputs = {port.source: port.dtype for port in engine.inputs}
        self.outputs = [port.name for port in engine.outputs]
        self.capturable = not any(map(_spoils_replay, all_nodes(self._segment.network.nodes)))
        self._contexts: dict[int, ExecutionContext] = {}
        self._profiles: dict[tuple[torch.Size, ...], int | None] = {}
        self._used: int | None = None  # the profile of the last binding
        self._is_warm = False

    def compile(self) -> None:
        for profile in range(len(self._segment.profiles) if self.engine.is_dynamic else 1):
            self._contexts[profile] = self.engine.open_context(self._scratch, profile)
        self.engine.keep_kernels()

    def warm_up(self) -> None:
        """A context's first run is slow, so those that no call has reached run on zeros, unless they could loop."""
        self._is_warm = True
        if 0 not in self._contexts and not self._segment.profiles[0].is_fixed:
            self._contexts[0] = self.engine.open_context(self._scratch, 0)
        for profile, context in self._contexts.items():
            if not context.has_run and self.capturable and self.engine.is_dynamic:
                ranges, buffers = self._segment.profiles[profile].shapes, Buffers({}, self.engine.device)
                for name, dtype in self.inputs.items():
                    shape = ranges[name][1] if name in ranges else self.engine.ranges[name][1]
                    buffers.allocate(name, shape, dtype or torch.float32).zero_()
                with contextlib.suppress(EngineError):  # the usual shapes of an inner segment need not go together
                    context.bind(buffers)(torch.cuda.current_stream().cuda_stream)

    def bind(self, buffers: Buffers) -> Enqueue:
        if torch.cuda.is_current_stream_capturing():
            raise InputError(
                "this model cannot join your CUDA graph, because it has none of its own for these shapes. "
                "Convert it with a sample of these shapes."
            )
        profile = self._used = self._profile_for(buffers)
        if profile is None:
            warnings.warn(_BEYOND_RANGE, RuntimeWarning, stacklevel=1)
            return self._on_cpu.bind(buffers)
        if self._is_warm and profile not in self._contexts and self._segment.profiles[0].holds(buffers.values):
            profile = self._used = 0  # a graph has taken the context, and making another would stall this call
        if (context := self._contexts.get(profile)) is None:
            context = self._contexts[profile] = self.engine.open_context(self._scratch, profile)
        enqueue = context.bind(buffers)
        if context.sized_by_data:
            self.capturable = False
        return enqueue

    @property
    def used_fixed_profile(self) -> bool:
        return self._used is not None and self.engine.is_dynamic and self._segment.profiles[self._used].is_fixed

    @property
    def ran_on_gpu(self) -> bool:
        return self._used is not None

    def last_binding(self) -> Bind:
        assert self._used is not None
        return self._contexts[self._used].bind

    def retire_last_binding(self) -> None:
        assert self._used is not None
        del self._contexts[self._used]

    def _profile_for(self, buffers: Buffers) -> int | None:
        shapes = tuple([buffers.values[name].shape for name in self.inputs])
        if shapes not in self._profiles:
            if len(self._profiles) >= _SHAPES_KEPT:
                self._profiles.clear()
            self._profiles[shapes] = self._segment.profile_for(buffers.values)
        return self._profiles[shapes]

    @functools.cached_property
    def _on_cpu(self) -> CpuRunner:
        """For the sizes that the engine was not built for: the data can ask for any."""
        return CpuRunner(self._segment.network)


def _spoils_replay(node: onnx.NodeProto) -> bool:
    """Control flow waits for the host, and a replay would repeat the same random numbers."""
    return node.op_type in ("If", "Loop", "Scan") or is_random(node)
