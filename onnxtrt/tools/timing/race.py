"""Timing several ways to run one model, side by side."""

from __future__ import annotations

import dataclasses
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onnxtrt.core.tensors import tensor_leaves
from onnxtrt.runtime.timing import time_in_turns

Thunk = Callable[[], Any]

_WARM_UP, _ROUNDS, _CALLS = 5, 10, 20


@dataclasses.dataclass
class Result:
    """`error` is the largest difference from the reference over its scale. `failure` replaces the figures."""

    name: str
    milliseconds: float = 0.0
    error: float = 0.0
    preparation_seconds: float = 0.0
    gpu_megabytes: float = 0.0
    failure: str = ""


class Race:
    """`enter` each contender, at any time; then `run`, with nothing else on the GPU."""

    def __init__(self, reference: Sequence[torch.Tensor]) -> None:
        self._reference = [tensor.cpu() for tensor in reference]
        self.results: dict[str, Result] = {}
        self._thunks: dict[str, Thunk] = {}

    @torch.no_grad()
    def enter(self, name: str, prepare: Callable[[], Thunk]) -> None:
        """Preparation lasts until the calls are warm. One that raises is recorded, and does not stop the others."""
        result = self.results[name] = Result(name)
        start = time.perf_counter()
        try:
            thunk = prepare()
            for _ in range(_WARM_UP):
                outputs = thunk()
            torch.cuda.synchronize()
            result.preparation_seconds = time.perf_counter() - start
            result.error = max(map(_error, tensor_leaves(outputs), self._reference))
        except Exception as error:
            result.failure = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        else:
            self._thunks[name] = thunk

    @torch.no_grad()
    def run(self) -> list[Result]:
        """The median of synchronised calls, in interleaved rounds. Frees the contenders, to measure their memory."""
        times = time_in_turns(list(self._thunks.values()), _ROUNDS, _CALLS, warm_up=1)
        for name, seconds in zip(list(self._thunks), times, strict=True):
            self.results[name].milliseconds = 1e3 * statistics.median(seconds)
            self.results[name].gpu_megabytes = self._memory_of(name) / 2**20
        return list(self.results.values())

    def _memory_of(self, name: str) -> int:
        """The bytes that are freed when a contender is deleted, plus those that one call needs while it runs."""
        held, tensors = _memory_in_use(), torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        self._thunks[name]()
        temporary = torch.cuda.max_memory_allocated() - tensors
        del self._thunks[name]
        if "compile" in name:
            torch.compiler.reset()  # which holds the compiled graphs
        return held - _memory_in_use() + temporary


def _error(got: torch.Tensor, want: torch.Tensor) -> float:
    if not want.numel():
        return 0.0
    got, want = got.cpu().double(), want.double()
    return float(((got - want).abs().max() / want.abs().max().clamp(min=1e-30)).nan_to_num(float("inf")))


def _memory_in_use() -> int:
    """The device's used memory, less what PyTorch's allocator and CUDA's pool keep in reserve for anyone."""
    from cuda.bindings import driver

    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    shared = (block for block in torch.cuda.memory_snapshot() if not any(block["segment_pool_id"]))  # no CUDA graph's
    spare = sum(block["total_size"] - block["allocated_size"] for block in shared)
    pool, names = driver.cuDeviceGetMemPool(torch.cuda.current_device())[1], driver.CUmemPool_attribute
    reserved, used = (
        int(driver.cuMemPoolGetAttribute(pool, name)[1])
        for name in (names.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, names.CU_MEMPOOL_ATTR_USED_MEM_CURRENT)
    )
    free, total = torch.cuda.mem_get_info()
    return total - free - spare - (reserved - used)
