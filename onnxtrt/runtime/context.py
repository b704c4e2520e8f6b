"""A TensorRT engine and its execution contexts, in terms of torch tensors."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from onnxtrt.core.failures import is_cuda_error, is_out_of_memory
from onnxtrt.core.signature import ShapeRange
from onnxtrt.core.tensors import torch_dtype
from onnxtrt.errors import ConversionError, EngineError, GpuError
from onnxtrt.runtime.runner import Buffers, Enqueue
from onnxtrt.tensorrt_api import Kernels, Library, card_advice, names_in

_ALIGNMENT = 256
_LARGE_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class Port:
    """An engine's input or output. One that is `on_host` is in the CPU's memory, and holds sizes.

    `source` is its name in the graph, which differs for an input that is an output too.
    """

    name: str
    source: str
    dtype: torch.dtype
    on_host: bool


class Scratch:
    """Working memory, shared by the engines of one model, which never run at the same time."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        if size > _LARGE_BYTES:  # as part of a larger block in PyTorch's cache, it would hold on to all of that
            torch.cuda.empty_cache()
        self.memory = torch.empty(max(size, 1), dtype=torch.uint8, device=device)


class Engine:
    """A deserialised plan. Make it and use it with its device current."""

    def __init__(self, api: Library, plan: bytes, device: torch.device, has_host_code: bool = False) -> None:
        self.api, self.device = api, device
        api.take_errors()
        self._runtime = api.trt.Runtime(api.logger)
        if has_host_code:
            self._runtime.engine_host_code_allowed = True
        self.handle = self.require(self._runtime.deserialize_cuda_engine(plan), "load the engine")
        names = [self.handle.get_tensor_name(index) for index in range(self.handle.num_io_tensors)]
        ports = {name: self._port(name, names) for name in names}
        self.inputs = [ports[n] for n in names if self.handle.get_tensor_mode(n) == api.trt.TensorIOMode.INPUT]
        self.outputs = [port for port in ports.values() if port not in self.inputs]
        self.is_dynamic = any(-1 in tuple(self.handle.get_tensor_shape(port.name)) for port in self.inputs)
        self.scratch_bytes = api.scratch_bytes(self.handle)

    @property
    def ranges(self) -> dict[str, ShapeRange]:
        """Those of the first profile."""

        def of(name: str) -> ShapeRange:
            shape = tuple(self.handle.get_tensor_shape(name))
            low, opt, high = map(tuple, self.handle.get_tensor_profile_shape(name, 0)) if -1 in shape else [shape] * 3
            return low, opt, high

        return {port.source: of(port.name) for port in self.inputs}

    def require(self, result: Any, action: str) -> Any:
        """TensorRT reports a failure as None or False, and logs the cause."""
        if result is not None and result is not False:
            return result
        cause = self.api.take_errors() or "no cause given"
        if advice := card_advice(self.api.flavour, cause):
            raise ConversionError(f"{self.api.name} refuses {torch.cuda.get_device_name(self.device)}. {advice}")
        if is_out_of_memory(cause):
            raise torch.OutOfMemoryError(f"TensorRT cannot {action}: {cause}")
        if is_cuda_error(cause):
            raise GpuError(f"TensorRT cannot {action}: {cause}")
        raise EngineError(f"TensorRT cannot {action}: {cause}", names_in(cause))

    def _port(self, name: str, names: Sequence[str]) -> Port:
        dtype = torch_dtype(self.api.dtype_name(self.handle.get_tensor_dtype(name)))
        source = name[2:] if name.startswith("__") and name[2:] in names else name
        return Port(name, source, dtype, self.handle.get_tensor_location(name) == self.api.trt.TensorLocation.HOST)

    def __del__(self) -> None:
        self.handle = None  # before the runtime that made it


class ExecutionContext:
    """Runs an engine on shapes within the `profile` of this index.

    `specialise` asks for kernels compiled for each new shape, which takes seconds. `kernels` were compiled earlier.
    """

    def __init__(
        self, engine: Engine, scratch: Scratch, kernels: Kernels | bytes | None, specialise: bool, profile: int = 0
    ) -> None:
        self._engine, self._scratch = engine, scratch
        handle, self.kernels = engine.api.create_context(engine.handle, kernels, specialise)
        self.handle = engine.require(handle, "prepare the engine")
        if profile:
            stream = torch.cuda.current_stream().cuda_stream
            engine.require(self.handle.set_optimization_profile_async(profile, stream), f"select profile {profile}")
        engine.api.set_scratch(self.handle, scratch.memory.data_ptr(), scratch.size)
        self._allocators: dict[Port, Any] = {}
        self._input_shapes: list[torch.Size] | None = None
        self._output_shapes: list[tuple[int, ...]] = []
        self.has_run = False

    @property
    def sized_by_data(self) -> bool:
        """Known after the first `bind`."""
        return bool(self._allocators)

    def bind(self, buffers: Buffers) -> Enqueue:
        """As `SegmentRunner.bind`."""
        engine = self._engine
        inputs = [self._readable(port, buffers.values[port.source]) for port in engine.inputs]
        if (shapes := [tensor.shape for tensor in inputs]) != self._input_shapes:
            self._resize(shapes)
        for port, tensor in zip(engine.inputs, inputs, strict=True):
            self._point(port, tensor)
        for port, shape in zip(engine.outputs, self._output_shapes, strict=True):
            if -1 in shape:
                self._allocate_later(port)
            else:
                self._point(port, buffers.allocate(port.name, shape, port.dtype, port.on_host))

        def enqueue(stream: int, keep_alive: object = inputs) -> None:
            engine.require(self.handle.execute_async_v3(stream), "run the engine")
            self.has_run = True
            for port, allocator in self._allocators.items():
                buffers.store(port.name, allocator.view(port.dtype))

        return enqueue

    def _resize(self, shapes: list[torch.Size]) -> None:
        engine, handle = self._engine, self.handle
        self._input_shapes, self._output_shapes = None, []
        for port, shape in zip(engine.inputs, shapes, strict=True):
            if engine.is_dynamic and not handle.set_input_shape(port.name, tuple(shape)):
                engine.require(None, f"take '{port.name}'")
        for port in engine.outputs:
            found = handle.get_tensor_shape(port.name)
            if found.__len__() < 0:  # len() raises on TensorRT's mark for an invalid shape
                engine.require(None, "work out the shapes for these inputs")
            self._output_shapes.append(tuple(found))
        self._input_shapes = shapes

    def _readable(self, port: Port, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.to("cpu" if port.on_host else self._engine.device, port.dtype).resolve_neg().contiguous()
        return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor

    def _point(self, port: Port, tensor: torch.Tensor) -> None:
        address = tensor.data_ptr() or self._scratch.memory.data_ptr()  # even an empty tensor needs one
        if not self.handle.set_tensor_address(port.name, address):
            self._engine.require(None, f"use the memory of '{port.name}'")

    def _allocate_later(self, port: Port) -> None:
        if port not in self._allocators:
            self._allocators[port] = _allocator_type(self._engine.api)(self._engine.device)
            self.handle.set_output_allocator(port.name, self._allocators[port])

    def __del__(self) -> None:
        self.handle = None  # before the engine and the configuration that it was made from


@functools.cache
def _allocator_type(api: Library) -> type:
    base: Any = api.trt.IOutputAllocator

    class Allocator(base):
        """Memory for an output whose size TensorRT learns while it runs."""

        def __init__(self, device: torch.device) -> None:
            base.__init__(self)
            self.device, self.shape = device, tuple[int, ...]()
            self.memory = torch.empty(0, dtype=torch.uint8, device=device)

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            self.memory = torch.empty(max(size, 1), dtype=torch.uint8, device=self.device)
            return self.memory.data_ptr()

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

        def view(self, dtype: torch.dtype) -> torch.Tensor:
            return self.memory[: math.prod(self.shape) * dtype.itemsize].view(dtype).view(self.shape)

    return Allocator
