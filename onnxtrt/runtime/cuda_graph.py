"""CUDA graphs through the driver.

PyTorch's own capture ties in its random generator and allocator, and a failed capture leaves both unusable.
"""

from __future__ import annotations

import weakref
from typing import Any

from cuda.bindings import driver

from onnxtrt.errors import EngineError, GpuError
from onnxtrt.runtime.runner import Enqueue

_SUCCESS = driver.CUresult.CUDA_SUCCESS


class CudaGraph:
    def __init__(self, executable: Any) -> None:
        self._executable = executable
        weakref.finalize(self, driver.cuGraphExecDestroy, executable).atexit = False

    @classmethod
    def capture(cls, enqueue: Enqueue) -> CudaGraph | None:
        """Record what `enqueue` puts on the stream that it is given. None if that cannot be captured."""
        status, stream = driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        if status != _SUCCESS:
            return None
        try:
            driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            try:
                enqueue(int(stream))
                enqueued = True
            except (EngineError, GpuError):  # CUDA refuses some work only while it is being captured
                enqueued = False
            finally:
                status, graph = driver.cuStreamEndCapture(stream)
        finally:
            driver.cuStreamDestroy(stream)
        if status != _SUCCESS:
            return None
        status, executable = driver.cuGraphInstantiate(graph, 0) if enqueued else (None, None)
        driver.cuGraphDestroy(graph)
        return cls(executable) if status == _SUCCESS else None

    def launch(self, stream: int) -> None:
        (status,) = driver.cuGraphLaunch(self._executable, stream)
        if status != _SUCCESS:
            raise GpuError(f"CUDA cannot launch the engine: {status.name}")
