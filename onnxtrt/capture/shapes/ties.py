"""Extending a range that is given for one input to the inputs whose sizes must equal it, or grow with it."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Mapping, Sequence

from onnxtrt.capture.eager.sandbox import Sandbox
from onnxtrt.capture.trials import feeds_at
from onnxtrt.core.signature import ShapeRange
from onnxtrt.runtime.calling.layout import Tensors
from onnxtrt.runtime.calling.python import Parameters

Axis = tuple[str, int]

_GUESSES = 24


def extended(
    start: Sandbox, parameters: Parameters, sample: Tensors, ranges: Mapping[str, ShapeRange], given: Collection[str]
) -> dict[str, ShapeRange]:
    """`given` names the inputs that have a range. An axis of another follows one if the model fails otherwise.

    An axis as long as a dynamic one and another together, as a mask is for the past and the new tokens, grows with it.
    """

    def runs(axes: Sequence[Axis], sums: Sequence[Axis], size: int) -> bool:
        change = dict.fromkeys([*axes, *sums], size - sizes_now[axes[0]])
        shapes = {
            name: tuple(old + change.get((name, axis), 0) for axis, old in enumerate(tensor.shape))
            for name, tensor in sample.items()
        }
        return any(start.fork().attempt(parameters, tensors) for tensors in feeds_at(sample, shapes))

    def followers(leaders: list[Axis], others: list[Axis], sums: list[Axis], size: int) -> list[Axis] | None:
        by_place = [[item for item in others if item[1] == axis] for axis in sorted({axis for _, axis in others})]
        subsets = (subset for count in range(1, len(others)) for subset in itertools.combinations(others, count))
        guesses = dict.fromkeys(map(tuple, ([], *by_place, others, *itertools.islice(subsets, _GUESSES))))
        found = next((list(guess) for guess in guesses if runs([*leaders, *guess], sums, size)), None)
        for axis in list(found) if found and 1 < len(found) <= _GUESSES else ():
            if runs([*leaders, *(fewer := [item for item in found or () if item != axis])], sums, size):
                found = fewer
        return found

    spans = {(name, axis): span for name in sample for axis, span in enumerate(zip(*ranges[name], strict=True))}
    sizes_now = {(name, axis): sample[name].shape[axis] for name, axis in spans}
    alike = collections.defaultdict(list)
    for (name, axis), span in spans.items():
        if span[0] != span[2]:
            alike[sample[name].shape[axis], span].append((name, axis))
    for (size, (low, opt, high)), leaders in alike.items():
        others = [key for key, span in spans.items() if key[0] not in given and span == (size,) * 3]
        sums = [key for key in spans if key[0] not in given and _is_sum(key, size, sizes_now, sample)]
        sums = [key for key in sums if all(sizes_now[key] != leading for leading, _ in alike)]
        sizes = [item for item in dict.fromkeys((2 * size, low, opt, high)) if low <= item <= high and item != size]
        # A size of 1 broadcasts, and so hides a tie.
        tries = itertools.product([sums, []] if sums else [[]], sorted(sizes, key=lambda item: item < 2))
        for grown, other in tries if others or sums else ():
            if (found := followers(leaders, others, grown, other)) is not None:
                spans |= dict.fromkeys(found, (low, opt, high))
                for key in grown:
                    spans[key] = spans[key][0] + low - size, spans[key][1] + opt - size, spans[key][2] + high - size
                break

    def end(name: str, place: int) -> tuple[int, ...]:
        return tuple(spans[name, axis][place] for axis in range(sample[name].dim()))

    return {name: (end(name, 0), end(name, 1), end(name, 2)) for name in sample}


def _is_sum(key: Axis, size: int, sizes: Mapping[Axis, int], sample: Tensors) -> bool:
    """Whether this last axis is longer than `size` by the length of another input."""
    lengths = {sizes[other] for other in sizes if other[0] != key[0] and other[1] >= min(sample[other[0]].dim() - 1, 1)}
    return key[1] == sample[key[0]].dim() - 1 and sizes[key] - size in lengths - {0}
