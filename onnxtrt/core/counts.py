"""The outputs that a graph gains when its data-dependent sizes become fixed-size tensors and counts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# After an output's name: an int32 vector with the shape of its real part. The rest of the output is zeros.
SHAPE_SUFFIX = ".shape"
# An int32 vector of one element, which is 1 if the call needed more than the graph has room for.
INCOMPLETE = "onnxtrt.incomplete"
# In the name of each tensor that says which boxes overlap, so that what leads to it keeps its precision.
OVERLAPS = "~overlaps"
# Likewise for each tensor that says which boxes have better scores than others.
RANKING = "~ranking"


def added_outputs(results: Mapping[str, Any]) -> list[str]:
    shapes = (name + SHAPE_SUFFIX for name in results)
    return [name for name in (INCOMPLETE, *shapes) if name in results]


def trimmed(results: Mapping[str, Any], numbers: Mapping[str, list[int]]) -> dict[str, Any] | None:
    """The original's outputs, given the values of the added ones. None if the call was incomplete."""
    if any(numbers.get(INCOMPLETE, ())):
        return None
    found = {name: value for name, value in results.items() if name not in numbers}
    for name in found:
        if (shape := numbers.get(name + SHAPE_SUFFIX)) is not None:
            found[name] = found[name][tuple(map(slice, shape))]
    return found
