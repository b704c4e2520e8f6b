"""Calling the CUDA driver. Importing this loads its bindings, which only a machine with a GPU needs."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from onnxtrt.errors import GpuError

SUCCESS = driver.CUresult.CUDA_SUCCESS
_API_VERSION = 12000  # that of CUDA whose signatures `DriverCalls` declares


class DriverCalls:
    """The driver's functions that every call needs. Each takes plain integers, and returns zero or an error's code.

    Handing Python's global lock from thread to thread costs more than a small model's whole call, so they can keep it.
    """

    def __init__(self, keep_gil: bool) -> None:
        prototype, address = ctypes.PYFUNCTYPE if keep_gil else ctypes.CFUNCTYPE, ctypes.c_void_p

        def find(name: bytes, *arguments: Any) -> Callable[..., int]:
            return prototype(ctypes.c_int, *arguments)(int(checked(driver.cuGetProcAddress(name, _API_VERSION, 0))[0]))

        self.launch = find(b"cuGraphLaunch", address, address)
        self.launch_kernel = find(b"cuLaunchKernel", address, *[ctypes.c_uint] * 7, address, address, address)
        self.update_kernel_node = find(b"cuGraphExecKernelNodeSetParams", address, address, address)


driver_calls = functools.cache(DriverCalls)


@functools.cache
def load_kernel(ptx: bytes, name: bytes, device: int) -> int:
    """The device must be current, and no capture may be under way."""
    (module,) = checked(driver.cuModuleLoadData(ptx + b"\0"))
    return int(checked(driver.cuModuleGetFunction(module, name))[0])


def checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """What a function of the bindings returns, without its status."""
    if result[0] != SUCCESS:
        raise failure(int(result[0]))
    return result[1:]


def failure(code: int) -> GpuError:
    return GpuError(f"CUDA cannot run the model as a graph: {driver.CUresult(code).name}")
