"""Running the segments that are not engines."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from onnxtrt.core.failures import is_out_of_memory
from onnxtrt.core.network import Network, call_key, is_call, reads
from onnxtrt.core.program import Call
from onnxtrt.core.subgraph import extract, free_inputs, untyped
from onnxtrt.core.tensors import declared_dtype, to_numpy, to_torch
from onnxtrt.reference import open_reference
from onnxtrt.reference.sessions import CPU, open_session, quiet_run

_CUDA = "CUDAExecutionProvider"


class CpuRunner:
    """ONNX Runtime on the CPU. Results go to `device`; sequences and strings stay as ONNX Runtime gives them."""

    def __init__(self, network: Network, device: torch.device, calls: Mapping[str, Call] | None = None) -> None:
        self._reference, self._device = open_reference(network, calls), device
        self._types = {value.name: declared_dtype(value) for value in network.inputs}
        measuring = ("Shape", "Size")
        self._read = {name for node in network.nodes if node.op_type not in measuring for name in reads(node)}

    def run(self, values: Mapping[str, Any], stream: int) -> dict[str, Any]:
        results = self._reference.run({name: self._fetch(name, values[name]) for name in self._types})
        return {name: self._deliver(value) for name, value in results.items()}

    def _deliver(self, value: Any) -> Any:
        is_tensor = isinstance(value, np.ndarray) and value.dtype != object
        return to_torch(value).to(self._device, copy=True) if is_tensor else value  # it may be an input or a weight

    def _fetch(self, name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        dtype = self._types[name] or value.dtype
        # Only its shape is used, so it need not come from the GPU.
        return to_numpy(value.to(dtype) if name in self._read else torch.empty(value.shape, dtype=dtype))


class GpuRunner:
    """ONNX Runtime's CUDA provider, on the stream that is current when it is made. Tensors stay on the GPU."""

    def __init__(self, network: Network, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.current_stream(device)
        self._inputs, self._outputs = network.inputs, network.output_names
        settings = {"device_id": str(device.index), "user_compute_stream": str(self._stream.cuda_stream)}
        self._session = open_session(network, [(_CUDA, settings), CPU])
        if _CUDA not in self._session.get_providers():
            raise RuntimeError("ONNX Runtime's CUDA provider did not load")

    def run(self, values: Mapping[str, Any], stream: int) -> dict[str, Any]:
        binding, index = self._session.io_binding(), self._device.index
        tensors = [values[value.name].to(self._device, declared_dtype(value)).contiguous() for value in self._inputs]
        for value, tensor in zip(self._inputs, tensors, strict=True):
            element_type = value.type.tensor_type.elem_type
            binding.bind_input(value.name, "cuda", index, element_type, list(tensor.shape), tensor.data_ptr())
        for name in self._outputs:
            binding.bind_output(name, "cuda", index)
        if stream != self._stream.cuda_stream or not stream:  # it takes stream 0 to mean a stream of its own
            torch.cuda.current_stream(self._device).synchronize()
        self._session.run_with_iobinding(binding, quiet_run())  # returns when the work is done
        results = [torch.from_dlpack(value).clone() for value in binding.get_outputs()]
        torch.cuda.current_stream(self._device).synchronize()  # before ONNX Runtime takes its memory back
        return dict(zip(self._outputs, results, strict=True))


def has_cuda_provider() -> bool:
    return _CUDA in onnxruntime.get_available_providers()


class OnnxRuntimeRunner:
    """On the GPU if the installed ONNX Runtime can run this graph there, else on the CPU.

    A call that fails on the GPU runs on the CPU with a warning. The next tries the GPU again, unless the graph cannot
    be opened there at all.
    """

    def __init__(self, network: Network, device: torch.device) -> None:
        self._network, self._device = network, device
        self._gpu: GpuRunner | None = None
        plain = all(map(declared_dtype, (*network.inputs, *network.model.graph.output)))
        self._try_gpu = plain and has_cuda_provider()
        self._cause = ""

    @functools.cached_property
    def _cpu(self) -> CpuRunner:
        return CpuRunner(self._network, self._device)

    def run(self, values: Mapping[str, Any], stream: int) -> dict[str, Any]:
        cause = self._cause
        if self._try_gpu:
            try:
                self._gpu = self._gpu or GpuRunner(self._network, self._device)
                return self._gpu.run(values, stream)
            except Exception as error:  # ONNX Runtime's exceptions have no common base
                cause = " ".join(str(error).split()) or type(error).__name__
                if self._gpu is None and not is_out_of_memory(cause):
                    self._try_gpu, self._cause = False, cause
        results = self._cpu.run(values, stream)  # if the input is at fault, this raises, and in better words
        if cause:
            self._cause = self._cause or cause  # Python shows a warning once for each text
            message = f"onnxtrt: a segment in ONNX Runtime ran on the CPU, because it failed on the GPU: {self._cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return results


class TorchRunner:
    """One placeholder node, after the arithmetic on sizes and constants that makes some of its arguments."""

    def __init__(self, network: Network, calls: Mapping[str, Call], device: torch.device) -> None:
        (self._node,) = filter(is_call, network.nodes)
        self._call, self._device = calls[call_key(self._node)], device
        self._outputs = network.output_names
        self._types = {value.name: declared_dtype(value) for value in network.inputs}
        self._constants = {
            tensor.name: to_torch(network.constant(tensor)).to(device)
            for tensor in network.model.graph.initializer
            if tensor.name in self._node.input
        }
        before = [node for node in network.nodes if not is_call(node)]
        self._before = CpuRunner(self._prelude(network, before), device) if before else None

    def _prelude(self, network: Network, nodes: Sequence[onnx.NodeProto]) -> Network:
        needed = free_inputs(network, nodes)
        made = [untyped(name) for node in nodes for name in node.output if name in self._node.input]
        return extract(network, nodes, [value for value in network.inputs if value.name in needed], made)

    def run(self, values: Mapping[str, Any], stream: int) -> dict[str, Any]:
        known = {name: values[name].to(self._device, dtype) for name, dtype in self._types.items()} | self._constants
        if self._before:
            known |= self._before.run(values, stream)
        arguments = [known[name] for name in self._node.input]
        with torch.no_grad():
            results = dict(zip(self._node.output, self._call(*arguments), strict=True))
        # An operator may return a view of an argument, or memory that it reuses.
        return {name: results[name].to(self._device, copy=True) for name in self._outputs}
