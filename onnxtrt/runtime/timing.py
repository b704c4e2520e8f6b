"""Timing calls that run on the GPU."""

import time
from collections.abc import Callable, Sequence

import torch


def time_in_turns(
    calls: Sequence[Callable[[], object]], rounds: int, repeats: int = 1, warm_up: int = 0
) -> list[list[float]]:
    """The seconds that each call takes until the current GPU is idle again, `rounds * repeats` times over.

    The calls take turns, so that a change in the GPU's clock or load touches all alike. A turn begins with `warm_up`
    calls that are not timed.
    """
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, times in zip(calls, seconds, strict=True):
            for number in range(warm_up + repeats):
                start = time.perf_counter()
                call()
                torch.cuda.synchronize()
                if number >= warm_up:
                    times.append(time.perf_counter() - start)
    return seconds
