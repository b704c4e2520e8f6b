"""Kernels in place of a CUDA graph's small memsets.

TensorRT, cuBLASLt and cuDNN clear a few counters before many of their kernels. In a graph, the step from a kernel to a
memset and back takes longer than a kernel that writes the same bytes.
"""

from __future__ import annotations

import ctypes
from typing import Any

from cuda.bindings import driver

from onnxtrt.runtime.driver import checked

_KIND = driver.CUgraphNodeType
_THREADS = 256
_MOST_BYTES = 1 << 20
_NO_EDGE_DATA = [None] if driver.CUDA_VERSION >= 13000 else []  # an argument that CUDA 13 adds
# Each thread writes four bytes. The driver compiles this for any GPU.
KERNEL = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry fill(.param .u64 target, .param .u32 word, .param .u32 count) {
    .reg .pred test;
    .reg .u32 block, index, value, end;
    .reg .u64 into;
    mov.u32 block, %ctaid.x;
    mov.u32 index, %tid.x;
    mad.lo.u32 index, block, 256, index;
    ld.param.u32 end, [count];
    setp.ge.u32 test, index, end;
    @test ret;
    ld.param.u64 into, [target];
    ld.param.u32 value, [word];
    mad.wide.u32 into, index, 4, into;
    st.global.u32 [into], value;
    ret;
}
"""


def replace_memsets(graph: Any, kernel: int) -> None:
    """Those of whole words in one row, in a graph that is not yet instantiated."""
    kinds = {node: checked(driver.cuGraphNodeGetType(node))[0] for node in _listed(driver.cuGraphGetNodes, graph)}
    if not {_KIND.CU_GRAPH_NODE_TYPE_MEM_ALLOC, _KIND.CU_GRAPH_NODE_TYPE_MEM_FREE}.isdisjoint(kinds.values()):
        return  # CUDA removes no node from such a graph
    for node in (node for node, kind in kinds.items() if kind == _KIND.CU_GRAPH_NODE_TYPE_MEMSET):
        (memset,) = checked(driver.cuGraphMemsetNodeGetParams(node))
        target, size = int(memset.dst), memset.width * memset.elementSize
        if memset.height != 1 or target % 4 or size % 4 or not 0 < size <= _MOST_BYTES:
            continue
        element = memset.value.to_bytes(4, "little")[: memset.elementSize]
        word = int.from_bytes(element * (4 // memset.elementSize), "little")
        launch = driver.CUDA_KERNEL_NODE_PARAMS()
        launch.func, launch.gridDimX, launch.blockDimX = kernel, -(-size // (4 * _THREADS)), _THREADS
        launch.gridDimY = launch.gridDimZ = launch.blockDimY = launch.blockDimZ = 1
        launch.kernelParams = (target, word, size // 4), (ctypes.c_uint64, ctypes.c_uint32, ctypes.c_uint32)
        before = _listed(driver.cuGraphNodeGetDependencies, node)
        after = _listed(driver.cuGraphNodeGetDependentNodes, node)
        (fill,) = checked(driver.cuGraphAddKernelNode(graph, before, len(before), launch))
        checked(driver.cuGraphAddDependencies(graph, [fill] * len(after), after, *_NO_EDGE_DATA, len(after)))
        checked(driver.cuGraphDestroyNode(node))


def _listed(query: Any, owner: Any) -> list[Any]:
    count = checked(query(owner, 0))[-1]
    return list(checked(query(owner, count))[0]) if count else []
