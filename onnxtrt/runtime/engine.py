"""Running a segment that is a TensorRT engine."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import onnx
import torch

from onnxtrt.core.cache import Cache, key_of
from onnxtrt.core.network import all_nodes, is_random
from onnxtrt.core.segments import Segment
from onnxtrt.core.tolerances import TOLERANCES, is_close, own_precision
from onnxtrt.errors import InputError
from onnxtrt.runtime.context import Engine, ExecutionContext, Scratch
from onnxtrt.runtime.fallback import CpuRunner
from onnxtrt.runtime.launcher import CALLS_BEFORE_CAPTURE, MAX_GRAPHS
from onnxtrt.runtime.runner import Buffers, Enqueue, SegmentRunner

# Issued at every such call, and Python shows it once. With a flag of our own, validation would use up the one warning.
_BEYOND_RANGE = (
    "onnxtrt: the data made a tensor larger than an engine was built for, or empty; ONNX Runtime takes such calls, "
    "on the CPU. Pass such data in `inputs` to widen the range."
)


class EngineRunner(SegmentRunner):
    """Each profile has one execution context with general kernels, which serves all of its shapes.

    Each CUDA graph gets another, with kernels for its shapes: TensorRT leaves a graph undefined if its context changes.
    """

    sized_by_data = False

    def __init__(self, engine: Engine, scratch: Scratch, segment: Segment, cache: Cache) -> None:
        assert segment.plan is not None
        self.engine, self._scratch, self._segment, plan = engine, scratch, segment, segment.plan
        self.inputs = {port.source: port.dtype for port in engine.inputs}
        self.outputs = [port.name for port in engine.outputs]
        self._replayable = not any(map(_spoils_replay, all_nodes(segment.network.nodes)))
        self._cache, self._key = cache if plan.key else Cache(), key_of(plan.key, "kernels")
        self._saved = self._cache.get(self._key) or b""
        self._kernels = self._saved or plan.kernels
        self._general: dict[int, ExecutionContext] = {}

    def bind(self, buffers: Buffers) -> Enqueue:
        if torch.cuda.is_current_stream_capturing():
            raise InputError(
                "this model cannot join your CUDA graph, because it has none of its own for these shapes. "
                f"Call it {CALLS_BEFORE_CAPTURE} times first; it keeps graphs for {MAX_GRAPHS} shapes at most."
            )
        if (profile := self._segment.profile_for(buffers.values)) is None:
            warnings.warn(_BEYOND_RANGE, RuntimeWarning, stacklevel=1)
            return self._spare.bind(buffers)
        if profile in self._general:
            return self._general[profile].bind(buffers)
        context = ExecutionContext(self.engine, self._scratch, self._kernels, specialise=False, profile=profile)
        enqueue = context.bind(buffers)
        self.sized_by_data = context.sized_by_data

        def enqueue_and_keep(stream: int) -> None:
            enqueue(stream)
            self._keep_kernels(context)
            self._general[profile] = context

        return enqueue_and_keep

    def can_capture(self, values: Mapping[str, Any]) -> bool:
        return self._replayable and self._segment.profile_for(values) is not None

    def bind_for_capture(self, buffers: Buffers) -> Enqueue | None:
        """Validation cannot know which shapes will get kernels of their own, so those are checked here."""
        stream, profile = torch.cuda.current_stream(), self._segment.profile_for(buffers.values)
        assert profile is not None
        expected = Buffers(dict(buffers.values), buffers.device)
        if self.engine.is_dynamic:
            self.bind(expected)(stream.cuda_stream)
        context = ExecutionContext(self.engine, self._scratch, self._kernels, specialise=True, profile=profile)
        enqueue = context.bind(buffers)
        self.sized_by_data = context.sized_by_data
        if self.sized_by_data:
            return None
        enqueue(stream.cuda_stream)  # the first launch does work that cannot be captured
        stream.synchronize()
        self._keep_kernels(context)
        tolerance = TOLERANCES[own_precision(self._segment.network)]
        checked = self.outputs if self.engine.is_dynamic else []
        agree = all(is_close(buffers.values[name], expected.values[name], tolerance) for name in checked)
        return enqueue if agree else None

    @functools.cached_property
    def _spare(self) -> CpuRunner:
        """For the sizes that the engine was not built for: the data can ask for any."""
        return CpuRunner(self._segment.network)

    def _keep_kernels(self, context: ExecutionContext) -> None:
        kernels = context.kernels.serialize() if context.kernels else b""
        if len(kernels) > len(self._saved):
            self._kernels = self._saved = kernels
            self._cache.put(self._key, kernels)


def _spoils_replay(node: onnx.NodeProto) -> bool:
    """Control flow waits for the host, and a replay would repeat the same random numbers."""
    return node.op_type in ("If", "Loop", "Scan") or is_random(node)
