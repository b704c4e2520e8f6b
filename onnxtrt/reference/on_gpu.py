"""Running a network on a GPU with PyTorch's kernels, which needs no CUDA provider in ONNX Runtime."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch

from onnxtrt.core.network import Feed, Network, reads
from onnxtrt.core.per_array import PerArray
from onnxtrt.core.program import Call
from onnxtrt.core.subgraph import ancestors, extract, free_inputs, typed_like, untyped
from onnxtrt.core.tensors import to_numpy, to_torch
from onnxtrt.core.true_fp32 import true_fp32
from onnxtrt.kernels import kernel_for
from onnxtrt.kernels.registry import unbroadcast
from onnxtrt.reference.flow import NOISE
from onnxtrt.reference.runner import Reference, widened

_Kernel = Callable[..., Sequence[torch.Tensor]]


class Gpu:
    """A device, with the weights that have been sent to it. The forms of one network share most of theirs."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.weights = PerArray(lambda array: _tensor(array).to(device, copy=True))


@dataclasses.dataclass
class _Step:
    """One node with its kernel, or else a run of nodes for ONNX Runtime. `last_reads` can be freed afterwards."""

    nodes: list[onnx.NodeProto]
    kernel: _Kernel | None
    last_reads: Sequence[str] = ()
    on_cpu: Reference | None = None


class KernelReference(Reference):
    """Nodes without a kernel run in ONNX Runtime. So does a whole run that fails, which gives the error its wording.

    As in ONNX Runtime, float16 is computed in float32, and only a Cast rounds.
    """

    def __init__(
        self, network: Network, calls: Mapping[str, Call] | None, outputs: Sequence[str] | None, gpu: Gpu
    ) -> None:
        super().__init__(network, calls, outputs)
        self._gpu, self.ran_on_gpu = gpu, False
        nodes = ancestors(self._network, self.outputs)
        kernels = list(map(self._kernel, nodes))
        self._plan: list[_Step] = []
        for has_kernel, run in itertools.groupby(zip(nodes, kernels, strict=True), lambda pair: pair[1] is not None):
            pairs = list(run)
            self._plan += [_Step([n], k) for n, k in pairs] if has_kernel else [_Step([n for n, _ in pairs], None)]
        self._needed = set(self.outputs)
        for step in reversed(self._plan):
            step.last_reads = list({name for node in step.nodes for name in reads(node)} - self._needed)
            self._needed.update(step.last_reads)

    @property
    def method(self) -> str:
        return f"PyTorch's kernels on {self._gpu.device}" if self.ran_on_gpu else super().method

    def run(self, feed: Mapping[str, Any]) -> Feed:
        with contextlib.suppress(Exception):
            return self._run_on_gpu(feed)
        return super().run(feed)

    def run_with_peaks(self, feed: Mapping[str, Any]) -> tuple[Feed, dict[str, float]]:
        """The results, and the largest magnitude in each float tensor. Raises whatever a kernel does."""
        peaks: dict[str, torch.Tensor] = {}

        def observe(name: str, tensor: torch.Tensor) -> None:
            if tensor.is_floating_point() and tensor.numel():
                peaks[name] = unbroadcast(tensor).abs().nan_to_num_(0, math.inf).max()

        return self._run_on_gpu(feed, observe), {name: float(peak) for name, peak in peaks.items()}

    @functools.cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator(self._gpu.device).manual_seed(0)

    def _kernel(self, node: onnx.NodeProto) -> _Kernel | None:
        if node.op_type == "RandomUniformLike" and node.output[0].startswith(NOISE):
            low, high = (onnx.helper.get_node_attr_value(node, name) for name in ("low", "high"))
            generator, device = self._generator, self._gpu.device
            return lambda x: [x.new_empty(x.shape, device=device).uniform_(low, high, generator=generator)]
        return None if node.op_type == "CastLike" else kernel_for(node, self._network.opset)

    def _run_on_gpu(self, feed: Mapping[str, Any], observe: Callable[[str, torch.Tensor], None] | None = None) -> Feed:
        """Raises whatever a kernel does. `observe` is shown each input and each result of a node."""
        if self._widened and self._calls:
            raise NotImplementedError("the calls need their arguments in bfloat16 again")
        values = _Values(observe)
        network, weights = self._network, self._gpu.weights
        for tensor in network.model.graph.initializer:
            if tensor.name in self._needed:
                array = network.constant(tensor)
                values.keep(tensor.name, weights[array] if tensor.name in network.weights else _tensor(array))
        with true_fp32(), torch.no_grad(), torch.autocast("cuda", enabled=False):
            for name, array in feed.items():
                values.add(name, _tensor(widened(array)).to(self._gpu.device))
            for step in self._plan:
                self._run_on_cpu(step, values) if step.kernel is None else values.compute(step.nodes[0], step.kernel)
                for name in step.last_reads:
                    values.tensors.pop(name, None)
        self.ran_on_gpu = True
        return self._narrowed({name: values.array(name) for name in self.outputs})

    def _run_on_cpu(self, step: _Step, values: _Values) -> None:
        feed = {name: values.array(name) for name in free_inputs(self._network, step.nodes)}
        if step.on_cpu is None:
            inputs = [typed_like(name, array) for name, array in feed.items()]
            outputs = [untyped(name) for node in step.nodes for name in node.output if name]
            step.on_cpu = Reference(extract(self._network, step.nodes, inputs, outputs), self._calls)
        for name, array in step.on_cpu.run(feed).items():
            values.add(name, _tensor(array).to(self._gpu.device))


class _Values:
    """The tensors of one run. Those in `halves` are float16 in the graph, and float32 here."""

    def __init__(self, observe: Callable[[str, torch.Tensor], None] | None) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._halves: set[str] = set()
        self._observe = observe

    def keep(self, name: str, tensor: torch.Tensor) -> None:
        self.tensors[name] = tensor
        if tensor.dtype is torch.float16:
            self._halves.add(name)

    def add(self, name: str, tensor: torch.Tensor) -> None:
        self.keep(name, tensor)
        if self._observe is not None:
            self._observe(name, tensor)

    def compute(self, node: onnx.NodeProto, kernel: _Kernel) -> None:
        inputs = [self.tensors[name] if name else None for name in node.input]
        floats = (name for name, x in zip(node.input, inputs, strict=True) if x is not None and x.is_floating_point())
        is_half = node.op_type != "Cast" and next(floats, "") in self._halves
        results = kernel(*(x.float() if x is not None and x.dtype is torch.float16 else x for x in inputs))
        for name, result in zip(node.output, results, strict=False):
            self.add(name, result)
            if is_half and result.dtype is torch.float32:
                self._halves.add(name)

    def array(self, name: str) -> np.ndarray:
        tensor = self.tensors[name]
        return to_numpy((tensor.half() if name in self._halves else tensor).contiguous())


def _tensor(array: np.ndarray) -> torch.Tensor:
    return to_torch(array).reshape(array.shape)
