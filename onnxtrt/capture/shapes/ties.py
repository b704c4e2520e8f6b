"""Extending a range that is given for one input to the inputs whose sizes must equal it."""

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
    """`given` names the inputs that have a range. An axis of another follows one if the model fails otherwise."""

    def runs(axes: Sequence[Axis], size: int) -> bool:
        shapes = {
            name: tuple(size if (name, axis) in axes else old for axis, old in enumerate(tensor.shape))
            for name, tensor in sample.items()
        }
        return any(start.fork().attempt(parameters, tensors) for tensors in feeds_at(sample, shapes))

    def followers(leaders: list[Axis], others: list[Axis], size: int) -> list[Axis] | None:
        by_place = [[item for item in others if item[1] == axis] for axis in sorted({axis for _, axis in others})]
        subsets = (subset for count in range(1, len(others)) for subset in itertools.combinations(others, count))
        guesses = dict.fromkeys(map(tuple, ([], *by_place, others, *itertools.islice(subsets, _GUESSES))))
        found = next((list(guess) for guess in guesses if runs([*leaders, *guess], size)), None)
        for axis in list(found) if found and 1 < len(found) <= _GUESSES else ():
            if runs([*leaders, *(fewer := [item for item in found or () if item != axis])], size):
                found = fewer
        return found

    spans = {(name, axis): span for name in sample for axis, span in enumerate(zip(*ranges[name], strict=True))}
    alike = collections.defaultdict(list)
    for (name, axis), span in spans.items():
        if span[0] != span[2]:
            alike[sample[name].shape[axis], span].append((name, axis))
    for (size, (low, opt, high)), leaders in alike.items():
        others = [key for key, span in spans.items() if key[0] not in given and span == (size,) * 3]
        sizes = [item for item in dict.fromkeys((2 * size, low, opt, high)) if low <= item <= high and item != size]
        # A size of 1 broadcasts, and so hides a tie.
        for other in sorted(sizes, key=lambda item: item < 2) if others else ():
            if (found := followers(leaders, others, other)) is not None:
                spans |= dict.fromkeys(found, (low, opt, high))
                break

    def end(name: str, place: int) -> tuple[int, ...]:
        return tuple(spans[name, axis][place] for axis in range(sample[name].dim()))

    return {name: (end(name, 0), end(name, 1), end(name, 2)) for name in sample}
