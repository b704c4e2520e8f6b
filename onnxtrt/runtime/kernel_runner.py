"""Running a segment's ONNX nodes in PyTorch, on the caller's stream."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor

from onnxtrt.core.flops import MATRIX_OPERATORS
from onnxtrt.core.network import Network, describe, is_random
from onnxtrt.core.tensors import to_torch
from onnxtrt.kernels import Kernel, kernel_for
from onnxtrt.kernels.hot_layers import LINEAR, LINEAR_GELU
from onnxtrt.kernels.registry import unbroadcast
from onnxtrt.runtime.fallback import CpuRunner, DirectRunner, OnnxRuntimeRunner
from onnxtrt.runtime.runner import Buffers, SegmentRunner

_MEASURING = ("Shape", "Size")
_MADE_ON_HOST = (*_MEASURING, "Constant", "ConstantOfShape")
_PRODUCTS = {*MATRIX_OPERATORS, LINEAR, LINEAR_GELU}
_SHAPES_REMEMBERED = 64
_LARGEST_RANK = 8

# A tensor's name, and whether this is its copy on the host.
Slot = tuple[str, bool]


class _Step(NamedTuple):
    node: onnx.NodeProto
    function: Callable[..., Sequence[Tensor]]
    inputs: list[Slot]
    outputs: list[Slot]


def open_kernels(network: Network, device: torch.device) -> SegmentRunner:
    """A saved model may come from a machine with more kernels, as with torchvision. ONNX Runtime then takes over."""
    kernels = [kernel_for(node, network.opset, checked=False, device=device) for node in network.nodes]
    if None not in kernels:
        return KernelRunner(network, list(filter(None, kernels)), device)
    lacking = describe(network.nodes[kernels.index(None)])
    message = f"a segment runs in ONNX Runtime, perhaps on the CPU, because PyTorch has no kernel here for {lacking}"
    warnings.warn(f"onnxtrt: {message}. RoiAlign and DeformConv need torchvision.", RuntimeWarning, stacklevel=1)
    return OnnxRuntimeRunner(network)


class KernelRunner(DirectRunner):
    """Sizes that follow from shapes are worked out on the host, and all else on the device, so neither waits.

    Indices are not checked here. The graph's guards have replaced the bad ones, and void the results of such a call.
    """

    def __init__(self, network: Network, kernels: Sequence[Kernel], device: torch.device) -> None:
        super().__init__(network)
        self._network, self._device = network, device
        self.capturable, self._cause = True, ""
        self.uses_cublas = any(node.op_type in _PRODUCTS for node in network.nodes)
        self._steps: list[_Step] = []
        needed = self._plan(kernels)
        self._constants: dict[Slot, Any] = {("", False): None}
        for tensor in network.model.graph.initializer:
            for on_host in (True, False):
                if (tensor.name, on_host) in needed:
                    value = to_torch(network.constant(tensor)).reshape(tuple(tensor.dims))
                    self._constants[tensor.name, on_host] = value if on_host else value.to(device)
        self._weights = {_memory(value) for value in self._constants.values() if value is not None}

    def _plan(self, kernels: Sequence[Kernel]) -> set[Slot]:
        """Go back from the outputs, and run each node where its result is needed. Returns all that is needed."""
        nodes = self._network.nodes
        from_shapes = {tensor.name for tensor in self._network.model.graph.initializer}
        for node in nodes:
            if node.op_type in _MEASURING or (from_shapes.issuperset(filter(None, node.input)) and not is_random(node)):
                from_shapes.update(filter(None, node.output))
        needed = {(name, False) for name in self.outputs}

        def add(node: onnx.NodeProto, function: Callable[..., Any], inputs: list[Slot], on_host: bool) -> None:
            self._steps.insert(0, _Step(node, function, inputs, [(name or "unused", on_host) for name in node.output]))
            needed.update(inputs)

        for node, kernel in reversed(list(zip(nodes, kernels, strict=True))):
            if any((name, False) in needed for name in node.output if name):
                if node.op_type in _MADE_ON_HOST and node.output[0] in from_shapes:
                    add(node, self._send, [(node.output[0], True)], on_host=False)
                else:
                    slots = [(name, i in kernel.numbers and name in from_shapes) for i, name in enumerate(node.input)]
                    add(node, kernel, slots, on_host=False)
                    waits = any(slots[i][0] and not slots[i][1] for i in kernel.numbers)
                    self.capturable &= kernel.capturable and not waits
            if any((name, True) in needed for name in node.output):
                if node.op_type in _MEASURING:
                    add(node, _measuring(kernel), [(node.input[0], False)], on_host=True)
                else:  # tensors are keys by identity, and a shape that recurs is the same tensor
                    slots = [(name, bool(name)) for name in node.input]
                    add(node, functools.lru_cache(_SHAPES_REMEMBERED)(kernel), slots, on_host=True)
        return needed

    def _send(self, value: Tensor) -> list[Tensor]:
        """A shape or a repeated number goes as the arguments of kernels, since a copy from the host would wait."""
        distinct = unbroadcast(value)
        if distinct.numel() > _LARGEST_RANK:
            self.capturable = False
            return [value.to(self._device)]
        result = torch.empty(distinct.shape, dtype=value.dtype, device=self._device)
        for element, number in zip(result.view(-1), distinct.reshape(-1).tolist(), strict=True):
            element.fill_(number)
        return [result.expand(value.shape)]

    def run(self, buffers: Buffers, stream: int) -> None:
        if torch.is_autocast_enabled(self._device.type):  # the caller's setting must not change the checked precision
            with torch.autocast(self._device.type, enabled=False):
                return self.run(buffers, stream)
        values, taken = self._constants.copy(), self._weights.copy()
        for name, dtype in self.inputs.items():
            values[name, False] = tensor = buffers.values[name].detach().to(self._device, dtype)
            taken.add(_memory(tensor))
        for step in self._steps:
            try:
                values.update(zip(step.outputs, step.function(*[values[slot] for slot in step.inputs]), strict=False))
            except Exception as error:
                if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                    raise
                return self._run_on_cpu(buffers, stream, step.node, error)
        for name in self.outputs:
            result = values[name, False]
            whole = result.is_contiguous() and not result.storage_offset() and result.device == self._device
            if whole and (memory := _memory(result)) not in taken:
                buffers.values[name] = result
                taken.add(memory)
            else:
                buffers.store(name, result)

    def _run_on_cpu(self, buffers: Buffers, stream: int, node: onnx.NodeProto, error: Exception) -> None:
        self._spare.run(buffers, stream)  # if the input is at fault, this raises, and in better words
        self.capturable = False
        self._cause = self._cause or " ".join(str(error).split())  # Python shows a warning once for each text
        message = f"a segment ran in ONNX Runtime on the CPU, because PyTorch failed on {describe(node)}: {self._cause}"
        warnings.warn(f"onnxtrt: {message}", RuntimeWarning, stacklevel=1)

    @functools.cached_property
    def _spare(self) -> CpuRunner:
        return CpuRunner(self._network)


def _measuring(kernel: Kernel) -> Callable[[Tensor], Sequence[Tensor]]:
    of_shape = functools.lru_cache(_SHAPES_REMEMBERED)(lambda shape: kernel(torch.empty(()).expand(shape)))
    return lambda x: of_shape(x.shape)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
