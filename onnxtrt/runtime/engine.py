"""Running an engine: a CUDA graph for the shapes that recur, plain launches for the rest."""

from __future__ import annotations

import collections
import dataclasses
import functools
import os
import warnings
from collections.abc import Mapping, Sequence

import onnx
import torch

from onnxtrt.core.cache import Cache, key_of
from onnxtrt.core.network import all_nodes, is_random
from onnxtrt.core.segments import Segment
from onnxtrt.core.signature import within
from onnxtrt.core.tolerances import TOLERANCES, is_close, own_precision
from onnxtrt.errors import InputError
from onnxtrt.runtime.context import Context, Engine, Scratch
from onnxtrt.runtime.cuda_graph import CudaGraph
from onnxtrt.runtime.fallback import CpuRunner

MAX_GRAPHS = 4
CALLS_BEFORE_CAPTURE = 16  # of one shape, except the first shape seen
_SHAPES_COUNTED = 1024
# Issued at every such call, for Python to show once. A flag of our own would be used up, unheard, during validation.
_BEYOND_RANGE = (
    "the data made a tensor larger than an engine was built for, or empty; ONNX Runtime takes such calls, on the CPU. "
    "Pass such data in `inputs` to widen the range."
)

Shapes = tuple[torch.Size, ...]


@dataclasses.dataclass(frozen=True)
class _Replay:
    """TensorRT leaves a graph undefined once its context changes, so each has a context of its own."""

    graph: CudaGraph
    context: Context
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]

    def run(self, tensors: Sequence[torch.Tensor], stream: int, recording: bool) -> list[torch.Tensor]:
        """While the caller is `recording` a graph, the kernels are enqueued again: a graph cannot launch another."""
        for buffer, tensor in zip(self.inputs, tensors, strict=False):
            buffer.copy_(tensor)
        if recording:
            self.context.enqueue(stream)
        else:
            self.graph.launch(stream)
        return [buffer.clone() for buffer in self.outputs]


class EngineRunner:
    """Runs a built segment. Calls must not overlap: the executor orders them."""

    def __init__(self, engine: Engine, scratch: Scratch, segment: Segment, cache: Cache) -> None:
        assert segment.plan is not None
        self.engine, self._scratch, self._segment, plan = engine, scratch, segment, segment.plan
        self._inputs = [port.source for port in engine.inputs]
        self._outputs = [port.name for port in engine.outputs]
        one_at_a_time = os.environ.get("CUDA_LAUNCH_BLOCKING", "0") != "0"  # which a graph's kernels would escape
        self._capturable = not (one_at_a_time or any(map(_spoils_replay, all_nodes(segment.network.nodes))))
        self._cache, self._key = cache if plan.key else Cache(), key_of(plan.key, "kernels")
        self._saved = self._cache.get(self._key) or b""
        self._kernels = self._saved or plan.kernels
        self._replays: dict[Shapes, _Replay | None] = {}
        self._calls = collections.Counter[Shapes]()
        self._general: Context | None = None

    @property
    def graphs(self) -> int:
        return sum(replay is not None for replay in self._replays.values())

    def run(self, values: Mapping[str, torch.Tensor], stream: int) -> dict[str, torch.Tensor]:
        tensors = [values[name] for name in self._inputs]
        shapes = tuple([tensor.shape for tensor in tensors])
        replay = self._replays.get(shapes)
        recording = torch.cuda.is_current_stream_capturing()
        if replay is None:
            if recording:
                raise InputError(
                    "this model cannot join your CUDA graph, because it has none of its own for these shapes. "
                    f"Call it {CALLS_BEFORE_CAPTURE} times first; it keeps graphs for {MAX_GRAPHS} shapes at most."
                )
            if not all(within(values[name].shape, low, high) for name, (low, _, high) in self._segment.ranges.items()):
                warnings.warn(f"onnxtrt: {_BEYOND_RANGE}", RuntimeWarning, stacklevel=1)
                return self._spare.run(values, stream)
            if self._is_due(shapes):
                replay = self._replays[shapes] = self._capture(tensors, stream)
        results = replay.run(tensors, stream, recording) if replay else self._launch(tensors, stream)
        return dict(zip(self._outputs, results, strict=False))

    @functools.cached_property
    def _spare(self) -> CpuRunner:
        """For the sizes that the engine was not built for: the data can ask for any."""
        return CpuRunner(self._segment.network, self.engine.device)

    def _launch(self, tensors: Sequence[torch.Tensor], stream: int) -> list[torch.Tensor]:
        if self._general is not None:
            return self._general.run(tensors, stream)
        context = Context(self.engine, self._scratch, self._kernels, specialise=False)
        results = context.run(tensors, stream)
        self._keep_kernels(context)
        self._general = context
        return results

    def _is_due(self, shapes: Shapes) -> bool:
        if not self._capturable or shapes in self._replays or len(self._replays) >= MAX_GRAPHS:
            return False
        if len(self._calls) >= _SHAPES_COUNTED:
            self._calls.clear()
        self._calls[shapes] += 1
        return not self._replays or self._calls[shapes] >= CALLS_BEFORE_CAPTURE

    @torch.inference_mode(False)  # the buffers must take writes in any mode
    def _capture(self, tensors: Sequence[torch.Tensor], stream: int) -> _Replay | None:
        engine = self.engine
        expected = self._launch(tensors, stream) if engine.is_dynamic else None
        context = Context(engine, self._scratch, self._kernels, specialise=True)
        inputs = [
            torch.empty(tensor.shape, dtype=port.dtype, device=engine.device).copy_(tensor)
            for port, tensor in zip(engine.inputs, tensors, strict=True)
        ]
        outputs = context.bind(inputs)
        if context.sized_by_data:
            self._capturable = False
            return None
        engine.require(context.enqueue(stream), "run the engine")  # the first launch does work that cannot be captured
        torch.cuda.current_stream().synchronize()
        self._keep_kernels(context)
        tolerance = TOLERANCES[own_precision(self._segment.network)]
        if expected is not None and not all(map(is_close, outputs, expected, [tolerance] * len(outputs))):
            return None
        if (graph := CudaGraph.capture(context.enqueue)) is None:
            engine.api.take_errors()
            self._capturable = False
            return None
        return _Replay(graph, context, inputs, outputs)

    def _keep_kernels(self, context: Context) -> None:
        kernels = context.kernels.serialize() if context.kernels else b""
        if len(kernels) > len(self._saved):
            self._kernels = self._saved = kernels
            self._cache.put(self._key, kernels)


def _spoils_replay(node: onnx.NodeProto) -> bool:
    """Control flow waits for the host, and a replay would repeat random draws."""
    return node.op_type in ("If", "Loop", "Scan") or is_random(node)
