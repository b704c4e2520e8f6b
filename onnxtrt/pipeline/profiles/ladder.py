"""Choosing the few sizes that get a fixed profile.

A call is taken to cost its volume, which is the product of its padded sizes, plus a fixed amount for starting its
kernels. The general kernels cost twice as much. Sizes are added one by one, each the one that saves the most.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from onnxtrt.samples.sizes import Sizes

_GENERAL = 2.0
_WORTH_A_PROFILE = 0.02  # of the mean cost; each profile takes seconds to compile and check
_FILLED = 0.9  # of the slots of packed rows, since texts seldom fit exactly
_MOST_POINTS = 1500


def volume(sizes: Mapping[str, int]) -> int:
    return math.prod(sizes.values())


def choose_sizes(
    ranges: Mapping[str, tuple[int, int]],
    start: Sequence[Sizes],
    overhead: float,
    count: int,
    allowed: Callable[[Sizes], bool],
    real: float | None = None,
) -> list[Sizes]:
    """`start` and more, at most `count` in all and the cheapest first. `overhead` is the fixed cost, as a volume.

    With `real`, the two dimensions are rows and tokens, and texts are packed: only that fraction of a call needs room.
    """
    names, per_axis = list(ranges), max(int(_MOST_POINTS ** (1 / len(ranges))), 2)
    steps = [_round_sizes(*ranges[name], per_axis, [sizes[name] for sizes in start]) for name in names]
    candidates = [
        sizes for point in itertools.product(*steps) if allowed(sizes := dict(zip(names, point, strict=True)))
    ]
    calls = np.array(list(itertools.product(*(_likely_sizes(*ranges[name], per_axis) for name in names))))
    needed = calls.prod(1, float) if real is None else np.maximum(calls.prod(1, float) * real / _FILLED, calls[:, 1])
    ideal = overhead + needed

    def slowdown(sizes: Sizes) -> np.ndarray:
        within = calls <= [sizes[name] for name in names]
        holds = within.all(1) if real is None else within[:, 1] & (needed <= volume(sizes))
        return np.where(holds, np.minimum((overhead + volume(sizes)) / ideal, _GENERAL), _GENERAL)

    chosen, options = list(start), np.array([slowdown(sizes) for sizes in candidates])
    best = np.min([np.full(len(calls), _GENERAL), *map(slowdown, chosen)], 0)
    while candidates and len(chosen) < count:
        means = np.minimum(options, best).mean(1)
        if means[index := int(means.argmin())] > (1 - _WORTH_A_PROFILE) * best.mean():
            break
        chosen.append(candidates[index])
        best = np.minimum(best, options[index])
    return sorted(chosen, key=volume)


def _round_sizes(low: int, high: int, most: int, also: Sequence[int]) -> list[int]:
    """Powers of two and the sizes halfway between them, which fill the tiles of a kernel."""
    sizes = sorted(
        size for power in range(high.bit_length()) for size in (1 << power, 3 << power) if low <= size < high
    )
    return sorted({*sizes[:: -math.ceil(max(len(sizes), 1) / most)], *also, high})


def _likely_sizes(low: int, high: int, count: int) -> list[int]:
    """Spread evenly in the square root, between equal chances for each size and for each order of magnitude."""
    roots = np.linspace(math.sqrt(max(low, 1)), math.sqrt(high), min(count, 64))
    return np.round(roots**2).astype(int).tolist()
