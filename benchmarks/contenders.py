"""The ways to run a whole job in fp16, and what is measured of each. See `benchmarks.jobs`."""

from __future__ import annotations

import dataclasses
import gc
import itertools
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import onnx
import torch

import onnxtrt
from benchmarks.tables import COMPILE, EAGER, OURS
from models.jobs import Job
from onnxtrt.core.tensors import tensor_leaves
from onnxtrt.tools.timing import rivals

Call = tuple[torch.Tensor, ...]
_PASSES, _COMPARED, _THREADS, _THREAD_SECONDS = 7, 4, 8, 0.5


@dataclasses.dataclass
class Prepared:
    """`expected` has the original's results in fp32, for the first few `calls`.

    `static_calls` get static engines. Those repeat the first call of each shape, so only one result is compared.
    """

    run: Callable[..., Any] | None
    calls: Sequence[Call]
    expected: Sequence[torch.Tensor]
    static_calls: Sequence[Call] = ()


def prepare(job: Job, contender: str, shard: int, shards: int, most_shapes: int | None) -> Prepared:
    """Static engines are many, so each of several `shards` builds those for some of the shapes."""
    shapes = list(dict.fromkeys(map(_shapes, job.calls)))[:most_shapes][shard::shards]
    calls = [tuple(tensor.cuda() for tensor in call) for call in job.calls]
    static_calls = [call for call in calls if _shapes(call) in shapes]
    calls = calls if contender in (OURS, EAGER, COMPILE) else static_calls
    model = job.model.cuda()
    expected = [model(*call).cpu() for call in calls[: _COMPARED if calls is not static_calls else 1]]
    if contender == OURS:
        fast = onnxtrt.convert(model, calls[0], shapes=job.shapes or None, precision="fp16")
        return Prepared(fast, calls, expected, static_calls)
    model, calls = model.half(), [tuple(x.half() if x.is_floating_point() else x for x in call) for call in calls]
    if contender == EAGER:
        run: Callable[..., Any] = model
    else:
        run = torch.compile(model, dynamic=True) if contender == COMPILE else _static_engines(job, model, calls)
    for call in calls:
        run(*call)
    return Prepared(run, calls, expected)


def measure(prepared: Prepared, long_run: int) -> dict[str, Any]:
    """Uses up `prepared`, since its memory is found by freeing it. Nothing else may use the GPU meanwhile."""
    run, calls, prepared.run = prepared.run, prepared.calls, None
    assert run is not None
    figures: dict[str, Any] = {"calls": len(calls), "worst_ms": _worst_ms(run, calls)}
    figures["mean_ms"] = statistics.median(_mean_ms(run, calls) for _ in range(_PASSES))
    figures["error"] = max(
        float((tensor_leaves(run(*call))[0].cpu().float() - want).abs().max() / want.abs().max())
        for call, want in zip(calls, prepared.expected, strict=False)
    )
    with tempfile.TemporaryDirectory(prefix="onnxtrt-") as folder:
        if is_ours := isinstance(run, onnxtrt.ConvertedModel):
            figures["static_calls_ms"] = statistics.median(_mean_ms(run, prepared.static_calls) for _ in range(_PASSES))
            figures |= _in_service(run, calls, long_run)
            run.save(Path(folder, "model.onnxtrt"))
        held = _megabytes_in_use()
        del run
        torch.compiler.reset()
        figures["gpu_mb"] = held - _megabytes_in_use()
        if is_ours:
            figures["worst_ms_after_load"] = _worst_ms(onnxtrt.load(Path(folder, "model.onnxtrt")), calls)
    return figures


def _in_service(fast: Any, calls: Sequence[Call], long_run: int) -> dict[str, Any]:
    before = _megabytes_in_use(collect=False)
    _mean_ms(fast, list(itertools.islice(itertools.cycle(calls), long_run)))
    return {
        "growth_mb": _megabytes_in_use(collect=False) - before,
        "threads_gain": _calls_a_second(fast, calls, _THREADS) / _calls_a_second(fast, calls, 1),
        "segments": [segment.backend for segment in fast.report.segments],
        "conversion_s": fast.report.seconds,
        "notes": fast.report.notes,
    }


def _worst_ms(run: Callable[..., Any], calls: Sequence[Call]) -> float:
    """Over enough passes for every shape to recur many times, waiting for each call."""
    return max(_mean_ms(run, [call]) for _ in range(20) for call in calls)


def _mean_ms(run: Callable[..., Any], calls: Sequence[Call]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for call in calls:
        run(*call)
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / len(calls)


def _calls_a_second(run: Callable[..., Any], calls: Sequence[Call], threads: int) -> float:
    """Each thread has a stream of its own, and waits for it after each pass."""
    barrier = threading.Barrier(threads)

    def work(_: int) -> tuple[float, float, int]:
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            barrier.wait()
            start, done = time.perf_counter(), 0
            while time.perf_counter() < start + _THREAD_SECONDS:
                for call in calls:
                    run(*call)
                stream.synchronize()
                done += len(calls)
        return start, time.perf_counter(), done

    with ThreadPoolExecutor(threads) as pool:
        starts, ends, counts = zip(*pool.map(work, range(threads)), strict=True)
    return sum(counts) / (max(ends) - min(starts))


def _megabytes_in_use(collect: bool = True) -> float:
    """On the whole card, since TensorRT allocates past PyTorch."""
    torch.cuda.synchronize()
    if collect:
        gc.collect()
        torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 1e6


def _static_engines(job: Job, model: torch.nn.Module, calls: Sequence[Call]) -> Callable[..., Any]:
    """One export, then the tuned plain route for each shape. A call replays the first call of its shape."""
    varying = [
        {axis: torch.export.Dim.DYNAMIC for axis in range(len(low)) if low[axis] != high[axis]}
        for low, _, high in job.shapes.values()
    ]
    sample = tuple(x.to("cuda", like.dtype) for x, like in zip(job.calls[0], calls[0], strict=True))
    replays: dict[tuple[torch.Size, ...], rivals.Thunk] = {}
    with tempfile.TemporaryDirectory(prefix="onnxtrt-") as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, sample, path, dynamic_shapes=tuple(varying) or None, verbose=False)
        graph = onnx.load(path, load_external_data=False)
        for call in calls:
            if _shapes(call) not in replays:
                for value, tensor in zip(graph.graph.input, call, strict=True):
                    for dimension, size in zip(value.type.tensor_type.shape.dim, tensor.shape, strict=True):
                        dimension.dim_value = size
                path.write_bytes(graph.SerializeToString())
                replays[_shapes(call)] = rivals.tuned_plain_file(path, call)
    return lambda *call: replays[_shapes(call)]()


def _shapes(call: Call) -> tuple[torch.Size, ...]:
    return tuple([tensor.shape for tensor in call])
