"""Which layers go back to fp16: those that hurt most, and as few of them as a bounded search can find."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from onnxtrt.core.deadline import Deadline
from onnxtrt.quantisation.layers import Layer

_TRIES = 12


def sensitivities(layers: Sequence[Layer], error: Callable[[Sequence[Layer]], float], runs: int) -> dict[Layer, float]:
    """The error that each layer brings alone. With fewer `runs` than layers, neighbours share a run and its error."""
    size, found = math.ceil(len(layers) / max(runs, 1)), dict[Layer, float]()
    for start in range(0, len(layers), size):
        block = layers[start : start + size]
        found |= dict.fromkeys(block, error(block) / math.sqrt(len(block)))  # independent errors add in squares
    return found


def most_that_pass(
    ranked: Sequence[Layer], passes: Callable[[Sequence[Layer]], bool], deadline: Deadline
) -> Sequence[Layer]:
    """The longest tail of `ranked` that was seen to pass; it may be empty. `ranked` has the most harmful layer first.

    The number of layers left out doubles until the rest pass, and is then narrowed by bisection while time remains.
    """
    failed, passed = -1, len(ranked)
    for _ in range(_TRIES):
        if passed - failed == 1 or (deadline.has_passed and passed < len(ranked)):
            break
        middle = (failed + passed + 1) // 2
        is_growing = passed == len(ranked) and not deadline.has_passed
        count = min(max(2 * failed, failed + 1), middle) if is_growing else min(middle, passed - 1)
        if passes(ranked[count:]):
            passed = count
        else:
            failed = count
    return ranked[passed:]
