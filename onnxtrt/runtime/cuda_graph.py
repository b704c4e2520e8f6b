"""CUDA graphs through the driver, with their memory in a pool of PyTorch's allocator.

PyTorch's own capture ties in its random generator: other threads cannot draw numbers meanwhile, and a failed capture
leaves it unusable. Its `MemPool` ends the process if it is collected during any capture, so pools are used by their id.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from cuda.bindings import driver

from onnxtrt.errors import GpuError, InputError
from onnxtrt.runtime.runner import Enqueue

_SUCCESS = driver.CUresult.CUDA_SUCCESS
_DRIVER_API = 12000  # the version of CUDA whose signatures `DriverCalls` declares


class DriverCalls:
    """The driver's functions that every call needs. Each takes plain integers, and returns zero or an error's code.

    Handing Python's global lock from thread to thread costs more than a small model's whole call, so they can keep it.
    """

    def __init__(self, keep_gil: bool) -> None:
        prototype, address = ctypes.PYFUNCTYPE if keep_gil else ctypes.CFUNCTYPE, ctypes.c_void_p

        def find(name: bytes, *arguments: Any) -> Callable[..., int]:
            return prototype(ctypes.c_int, *arguments)(int(_checked(driver.cuGetProcAddress(name, _DRIVER_API, 0))[0]))

        self.copy = find(b"cuMemcpyDtoDAsync", address, address, ctypes.c_size_t, address)
        self.launch = find(b"cuGraphLaunch", address, address)


driver_calls = functools.cache(DriverCalls)


def failure(code: int) -> GpuError:
    return GpuError(f"CUDA cannot launch the model: {driver.CUresult(code).name}")


class CudaGraph:
    def __init__(self, graph: Any, executable: Any) -> None:
        self._graph, self.handle = graph, int(executable)
        weakref.finalize(self, driver.cuGraphExecDestroy, executable).atexit = False
        weakref.finalize(self, driver.cuGraphDestroy, graph).atexit = False

    def join_capture(self, stream: int) -> None:
        """Become part of the graph that the caller is recording on this stream, in which no graph can be launched."""
        _, _, parent, before, *edges, count = _checked(driver.cuStreamGetCaptureInfo(stream))  # CUDA 13 adds `edges`
        status, node = driver.cuGraphAddChildGraphNode(parent, before, count, self._graph)
        if status != _SUCCESS:
            raise InputError(f"this model cannot join your CUDA graph ({status.name}). Call it outside the graph.")
        replace = int(driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES)
        _checked(driver.cuStreamUpdateCaptureDependencies(stream, [node], *[None] * len(edges), 1, replace))


class Recorder:
    """Captures graphs that never run at the same time, so that they can all use the same memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        # PyTorch hands out its own streams in rotation, so the work of another thread could be captured on one.
        (stream,) = _checked(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        self._stream = torch.cuda.ExternalStream(int(stream), device)
        torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, self._pool)  # which holds the pool until the end
        torch._C._cuda_endAllocateToPool(device.index, self._pool)
        weakref.finalize(self, torch._C._cuda_releasePool, device.index, self._pool).atexit = False
        weakref.finalize(self, driver.cuStreamDestroy, stream).atexit = False

    def capture(self, enqueue: Enqueue) -> CudaGraph | None:
        """Record what `enqueue` puts on the stream that it is given, which is also current. None if that fails."""
        stream, thread_local = self._stream.cuda_stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with _no_collection(), torch.cuda.stream(self._stream), self._allocating():
            _checked(driver.cuStreamBeginCapture(stream, thread_local))
            try:
                enqueue(stream)
                enqueued = True
            except Exception:  # the work has just run, so the cause is the capture, in which CUDA refuses much
                enqueued = False
            finally:
                status, graph = driver.cuStreamEndCapture(stream)
        if status != _SUCCESS:
            return None
        status, executable = driver.cuGraphInstantiate(graph, 0) if enqueued else (None, None)
        if status != _SUCCESS:
            driver.cuGraphDestroy(graph)
            return None
        return CudaGraph(graph, executable)

    @contextlib.contextmanager
    def _allocating(self) -> Iterator[None]:
        torch._C._cuda_beginAllocateCurrentThreadToPool(self._device.index, self._pool)
        try:
            yield
        finally:
            torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
            torch._C._cuda_releasePool(self._device.index, self._pool)


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a contiguous tensor in a recorder's pool, without a claim that would keep other graphs off it."""
    if not (tensor.is_cuda and tensor.numel()):
        return tensor
    interface = {"shape": (tensor.nbytes,), "typestr": "|u1", "data": (tensor.data_ptr(), False), "version": 2}
    memory = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
    return memory.view(tensor.dtype).view(tensor.shape)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """A destructor that waits for the GPU would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != _SUCCESS:
        raise GpuError(f"CUDA cannot record a graph: {result[0].name}")
    return result[1:]
