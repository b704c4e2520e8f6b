"""CUDA graphs through the driver, with their memory in a pool of PyTorch's allocator.

PyTorch's own capture ties in its random generator: other threads cannot draw numbers meanwhile, and a failed capture
leaves it unusable. Its `MemPool` ends the process if it is collected during any capture, so pools are used by their id.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from cuda.bindings import driver

from onnxtrt.errors import InputError
from onnxtrt.runtime import copy_nodes, fill_nodes
from onnxtrt.runtime.copy_nodes import CopyNode
from onnxtrt.runtime.driver import SUCCESS, checked, load_kernel
from onnxtrt.runtime.runner import Enqueue

# PyTorch keeps a workspace for cuBLAS for each stream that it has seen, so recorders take over each other's streams.
_idle_streams = collections.defaultdict[torch.device, list[torch.cuda.Stream]](list)


class CudaGraph:
    def __init__(self, graph: Any, executable: Any) -> None:
        self._graph, self.handle = graph, int(executable)
        weakref.finalize(self, driver.cuGraphExecDestroy, executable).atexit = False
        weakref.finalize(self, driver.cuGraphDestroy, graph).atexit = False

    def launch(self, stream: int) -> None:
        checked(driver.cuGraphLaunch(self.handle, stream))

    def join_capture(self, stream: int) -> None:
        """Become part of the graph that the caller is recording on this stream, in which no graph can be launched."""
        _, _, parent, before, *edges, count = checked(driver.cuStreamGetCaptureInfo(stream))  # CUDA 13 adds `edges`
        status, node = driver.cuGraphAddChildGraphNode(parent, before, count, self._graph)
        if status != SUCCESS:
            raise InputError(f"this model cannot join your CUDA graph ({status.name}). Call it outside the graph.")
        replace = int(driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES)
        checked(driver.cuStreamUpdateCaptureDependencies(stream, [node], *[None] * len(edges), 1, replace))


class Recorder:
    """Captures graphs that never run at the same time, so that they can all use the same memory."""

    def __init__(self, device: torch.device, uses_cublas: bool) -> None:
        self._device, self._pool, self._uses_cublas = device, _new_pool(device), uses_cublas
        self._copy_kernel = load_kernel(copy_nodes.KERNEL, b"copy", device.index)
        self._fill_kernel = load_kernel(fill_nodes.KERNEL, b"fill", device.index)
        self._stream = _own_stream(device)
        weakref.finalize(self, torch._C._cuda_releasePool, device.index, self._pool).atexit = False
        weakref.finalize(self, _idle_streams[device].append, self._stream).atexit = False

    def capture(self, enqueue: Enqueue) -> CudaGraph | None:
        """Record what `enqueue` puts on the stream that it is given, which is also current. None if that fails."""
        stream, thread_local = self._stream.cuda_stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        if self._uses_cublas:
            self._reserve_workspace()
        with _no_collection(), torch.cuda.stream(self._stream), _allocating(self._device, self._pool):
            checked(driver.cuStreamBeginCapture(stream, thread_local))
            try:
                enqueue(stream)
                enqueued = True
            except Exception:  # the work has just run, so the cause is the capture, in which CUDA refuses much
                enqueued = False
            finally:
                status, graph = driver.cuStreamEndCapture(stream)
        if status != SUCCESS:
            return None
        if enqueued:
            fill_nodes.replace_memsets(graph, self._fill_kernel)
        status, executable = driver.cuGraphInstantiate(graph, 0) if enqueued else (None, None)
        if status != SUCCESS:
            driver.cuGraphDestroy(graph)
            return None
        return CudaGraph(graph, executable)

    def add_copy(self) -> CopyNode:
        """To the graph that is being captured."""
        return CopyNode(self._copy_kernel, self._stream.cuda_stream)

    def _reserve_workspace(self) -> None:
        """Have the stream's workspace for cuBLAS allocated in a pool that is never released.

        PyTorch drops every workspace when `torch.compile` records a graph. One in the pool of the stream's previous
        recorder would then go back to the driver, while this one's graphs still write to it.
        """
        with torch.cuda.stream(self._stream), _allocating(self._device, _lasting_pool(self._device)):
            matrix = torch.empty(16, 16, dtype=torch.float16, device=self._device)
            torch.mm(matrix, torch.addmm(matrix[0], matrix, matrix))  # with a bias, cuBLASLt serves
        self._stream.synchronize()


def _own_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch hands out its own streams in rotation, so the work of another thread could be captured on one."""
    with contextlib.suppress(IndexError):
        return _idle_streams[device].pop()
    (stream,) = checked(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
    return torch.cuda.ExternalStream(int(stream), device)


def _new_pool(device: torch.device) -> Any:
    """It is held until it is released once."""
    pool = torch.cuda.graph_pool_handle()
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    torch._C._cuda_endAllocateToPool(device.index, pool)
    return pool


_lasting_pool = functools.cache(_new_pool)


@contextlib.contextmanager
def _allocating(device: torch.device, pool: Any) -> Iterator[None]:
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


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
