"""Copies inside a CUDA graph whose source, target and size are set anew before a launch.

Launching a copy of its own costs the host twice as much as launching a whole graph, and leaves gaps on the GPU.
"""

from __future__ import annotations

import ctypes
from typing import Any

from cuda.bindings import driver

from onnxtrt.runtime.driver import checked, driver_calls, failure

ALIGNMENT = 16  # of both addresses
_THREADS = 256
# Each thread copies 16 bytes at once, and the last what is left, byte by byte. The driver compiles this for any GPU.
KERNEL = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry copy(.param .u64 target, .param .u64 source, .param .u64 size) {
    .reg .pred test;
    .reg .u32 block, thread, a, b, c, d;
    .reg .u64 offset, into, from;
    .reg .s64 left;
    mov.u32 block, %ctaid.x;
    mov.u32 thread, %tid.x;
    mul.wide.u32 offset, block, 4096;
    mad.wide.u32 offset, thread, 16, offset;
    ld.param.u64 into, [target];
    ld.param.u64 from, [source];
    ld.param.s64 left, [size];
    add.u64 into, into, offset;
    add.u64 from, from, offset;
    sub.s64 left, left, offset;
    setp.lt.s64 test, left, 16;
    @test bra BYTES;
    ld.global.v4.u32 {a, b, c, d}, [from];
    st.global.v4.u32 [into], {a, b, c, d};
    ret;
BYTES:
    setp.le.s64 test, left, 0;
    @test ret;
    ld.global.u8 a, [from];
    st.global.u8 [into], a;
    add.u64 into, into, 1;
    add.u64 from, from, 1;
    sub.s64 left, left, 1;
    bra BYTES;
}
"""


class _Launch(ctypes.Structure):
    """The driver's CUDA_KERNEL_NODE_PARAMS."""

    _fields_ = (
        ("function", ctypes.c_void_p),
        ("blocks", ctypes.c_uint),
        ("other_sizes", ctypes.c_uint * 6),  # the rest of the grid, the block, and the shared memory
        ("arguments", ctypes.c_void_p),
        ("unused", ctypes.c_void_p * 3),
    )


class CopyNode:
    """Added to the graph that is being captured on `stream`. It copies nothing until it is `set`."""

    def __init__(self, kernel: int, stream: int) -> None:
        self.current = 0, 0, 0
        self._values = (ctypes.c_uint64 * 3)()
        self._arguments = (ctypes.c_void_p * 3)(*(ctypes.addressof(self._values) + 8 * index for index in range(3)))
        arguments, sizes = ctypes.addressof(self._arguments), (1, 1, _THREADS, 1, 1, 0)
        self._launch = _Launch(kernel, 1, sizes, arguments)
        self._address, calls = ctypes.addressof(self._launch), driver_calls(keep_gil=True)
        self._update = calls.update_kernel_node
        if code := calls.launch_kernel(kernel, 1, *sizes, stream, arguments, None):
            raise failure(code)
        last_nodes: Any = checked(driver.cuStreamGetCaptureInfo(stream))[3]
        self._node = int(last_nodes[0])

    def set(self, graph: int, copy: tuple[int, int, int]) -> None:
        """Make the later launches of the executable `graph` do this copy: target, source and number of bytes."""
        values = self._values
        values[0], values[1], values[2] = copy
        self._launch.blocks = copy[2] // (ALIGNMENT * _THREADS) + 1
        if code := self._update(graph, self._node, self._address):
            raise failure(code)
        self.current = copy
