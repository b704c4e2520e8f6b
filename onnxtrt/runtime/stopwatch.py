"""Timing work by the GPU's own clock, for choices that turn on a few microseconds.

A timed call includes more of the host's time than a small layer takes, and on a shared GPU also the wait for a turn.
Events inside a CUDA graph see neither.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from onnxtrt.runtime.timing import time_in_turns

_ROUNDS = 8


def least_seconds(calls: Sequence[Callable[[], object]], repeats: int = 1) -> list[float]:
    """What each call takes on the current GPU at best, since other work there only ever adds time.

    Each must have run before, and is repeated back to back. If one cannot be captured, the host's clock times all.
    """
    from onnxtrt.runtime.cuda_graph import Recorder  # it loads the CUDA driver's bindings

    recorder = Recorder(torch.device("cuda", torch.cuda.current_device()), uses_cublas=True)
    start, end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))

    def between_events(call: Callable[[], object]) -> Callable[[int], None]:
        def enqueue(stream: int) -> None:
            start.record()
            for _ in range(repeats):
                call()
            end.record()

        return enqueue

    graphs = [graph for call in calls if (graph := recorder.capture(between_events(call)))]
    if len(graphs) < len(calls):
        return list(map(min, time_in_turns(calls, _ROUNDS, repeats)))
    least, stream = [float("inf")] * len(calls), torch.cuda.current_stream()
    for _ in range(_ROUNDS):
        for index, graph in enumerate(graphs):
            graph.launch(stream.cuda_stream)
            stream.synchronize()
            least[index] = min(least[index], 1e-3 * start.elapsed_time(end) / repeats)
    return least
