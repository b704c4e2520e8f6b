"""Running the segments that are not engines."""

from __future__ import annotations

import abc
import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from onnxtrt.core.failures import is_out_of_memory
from onnxtrt.core.network import Network, call_key, is_call, reads
from onnxtrt.core.program import Call
from onnxtrt.core.segments import ONNXRUNTIME, Segment
from onnxtrt.core.subgraph import extract, free_inputs, untyped
from onnxtrt.core.tensors import declared_dtype, to_numpy, to_torch
from onnxtrt.reference import open_reference
from onnxtrt.reference.sessions import CPU, CUDA, open_session, quiet_run
from onnxtrt.runtime.runner import Buffers, Enqueue, SegmentRunner


class DirectRunner(SegmentRunner):
    """For a library that takes its inputs and makes its results in one call, so that there is nothing to bind early."""

    def bind(self, buffers: Buffers) -> Enqueue:
        return functools.partial(self.run, buffers)

    @abc.abstractmethod
    def run(self, buffers: Buffers, stream: int) -> None: ...


class CpuRunner(DirectRunner):
    """ONNX Runtime on the CPU. Sequences and strings stay as ONNX Runtime gives them."""

    def __init__(self, network: Network, calls: Mapping[str, Call] | None = None) -> None:
        super().__init__(network)
        self._reference = open_reference(network, calls)
        measuring = ("Shape", "Size")
        self._read = {name for node in network.nodes if node.op_type not in measuring for name in reads(node)}

    def run(self, buffers: Buffers, stream: int) -> None:
        feed = {name: self._fetch(name, buffers.values[name]) for name in self.inputs}
        for name, value in self._reference.run(feed).items():
            if isinstance(value, np.ndarray) and value.dtype != object:
                buffers.store(name, to_torch(value))  # it may be an input or a weight
            else:
                buffers.values[name] = value

    def _fetch(self, name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        dtype = self.inputs[name] or value.dtype
        # Only its shape is used, so it need not come from the GPU.
        return to_numpy(value.to(dtype) if name in self._read else torch.empty(value.shape, dtype=dtype))


class GpuRunner(DirectRunner):
    """ONNX Runtime's CUDA provider, on the stream that is current when it is made. Tensors stay on the GPU."""

    def __init__(self, network: Network, device: torch.device) -> None:
        super().__init__(network)
        self._device, self._stream = device, torch.cuda.current_stream(device)
        self._declared = network.inputs
        settings = {"device_id": str(device.index), "user_compute_stream": str(self._stream.cuda_stream)}
        self._session = open_session(network, [(CUDA, settings), CPU])
        if CUDA not in self._session.get_providers():
            raise RuntimeError("ONNX Runtime's CUDA provider did not load")

    def run(self, buffers: Buffers, stream: int) -> None:
        binding, index = self._session.io_binding(), self._device.index
        tensors = [buffers.values[name].to(self._device, dtype).contiguous() for name, dtype in self.inputs.items()]
        for value, tensor in zip(self._declared, tensors, strict=True):
            element_type = value.type.tensor_type.elem_type
            binding.bind_input(value.name, "cuda", index, element_type, list(tensor.shape), tensor.data_ptr())
        for name in self.outputs:
            binding.bind_output(name, "cuda", index)
        if stream != self._stream.cuda_stream or not stream:  # it takes stream 0 to mean a stream of its own
            torch.cuda.current_stream(self._device).synchronize()
        self._session.run_with_iobinding(binding, quiet_run())  # returns when the work is done
        for name, value in zip(self.outputs, binding.get_outputs(), strict=True):
            buffers.store(name, torch.from_dlpack(value))
        torch.cuda.current_stream(self._device).synchronize()  # before ONNX Runtime takes its memory back


def has_cuda_provider() -> bool:
    return CUDA in onnxruntime.get_available_providers()


def cpu_notice(segments: Iterable[Segment]) -> str:
    """What to tell a user who has a GPU, if some of these segments cannot use it. Otherwise it is empty."""
    if has_cuda_provider() or all(segment.backend != ONNXRUNTIME for segment in segments):
        return ""
    return (
        "The segments in ONNX Runtime run on the CPU, with copies to and from the GPU, because this ONNX Runtime "
        "has no CUDA provider. Install onnxruntime-gpu in its place to keep them on the GPU."
    )


class OnnxRuntimeRunner(DirectRunner):
    """On the GPU if the installed ONNX Runtime can run this graph there, else on the CPU.

    A call that fails on the GPU runs on the CPU with a warning. The next tries the GPU again, unless the graph cannot
    be opened there at all.
    """

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._network = network
        self._gpu: GpuRunner | None = None
        plain = all(map(declared_dtype, (*network.inputs, *network.model.graph.output)))
        self._try_gpu = plain and has_cuda_provider()
        self._cause = ""

    @functools.cached_property
    def _cpu(self) -> CpuRunner:
        return CpuRunner(self._network)

    def run(self, buffers: Buffers, stream: int) -> None:
        cause = self._cause
        if self._try_gpu:
            try:
                self._gpu = self._gpu or GpuRunner(self._network, buffers.device)
                return self._gpu.run(buffers, stream)
            except Exception as error:  # ONNX Runtime's exceptions have no common base
                cause = " ".join(str(error).split()) or type(error).__name__
                if self._gpu is None and not is_out_of_memory(cause):
                    self._try_gpu, self._cause = False, cause
        self._cpu.run(buffers, stream)  # if the input is at fault, this raises, and in better words
        if cause:
            self._cause = self._cause or cause  # Python shows a warning once for each text
            message = f"onnxtrt: a segment in ONNX Runtime ran on the CPU, because it failed on the GPU: {self._cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


class TorchRunner(DirectRunner):
    """One placeholder node, after the arithmetic on sizes and constants that makes some of its arguments."""

    def __init__(self, network: Network, calls: Mapping[str, Call], device: torch.device) -> None:
        super().__init__(network)
        (self._node,) = filter(is_call, network.nodes)
        self._call = calls[call_key(self._node)]
        self._constants = {
            tensor.name: to_torch(network.constant(tensor)).to(device)
            for tensor in network.model.graph.initializer
            if tensor.name in self._node.input
        }
        before = [node for node in network.nodes if not is_call(node)]
        self._before = CpuRunner(self._prelude(network, before)) if before else None

    def _prelude(self, network: Network, nodes: Sequence[onnx.NodeProto]) -> Network:
        needed = free_inputs(network, nodes)
        made = [untyped(name) for node in nodes for name in node.output if name in self._node.input]
        return extract(network, nodes, [value for value in network.inputs if value.name in needed], made)

    def run(self, buffers: Buffers, stream: int) -> None:
        known = {name: buffers.values[name].to(buffers.device, dtype) for name, dtype in self.inputs.items()}
        if self._before:
            sizes = Buffers(dict(buffers.values), buffers.device)
            self._before.run(sizes, stream)
            known |= {name: sizes.values[name] for name in self._before.outputs}
        known |= self._constants
        with torch.no_grad():
            results = dict(zip(self._node.output, self._call(*(known[name] for name in self._node.input)), strict=True))
        for name in self.outputs:
            buffers.store(name, results[name])  # an operator may return a view of an argument, or memory that it reuses
