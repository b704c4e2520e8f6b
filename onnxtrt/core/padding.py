"""Which calls are padded up to the size of a fixed profile, and with what."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Packing:
    """The engine has an input `slots`, which is made from the input `mask`; see `surgery.packing`."""

    mask: str
    slots: str
    stride: int


@dataclasses.dataclass(frozen=True)
class Padding:
    """Padding is added at the end of an axis, and the same axes of the outputs are trimmed again.

    `axes` has, for inputs and outputs of the whole graph, the name of the padded dimension on each axis, or None.
    `fill` has the value that an input's padding holds, which is zero by default. `sizes` lists what calls are padded
    to, cheapest first; each entry has every padded dimension. A call that none holds runs as it is.
    `first` has an axis and a range for some inputs: padding that axis is exact only if all the input's elements at its
    first place are in that range. A row of a mask that hides every token, for one, may hide the padding no longer.
    Padding may at most double the product of a call's sizes and add `free`: beyond that, general kernels are faster.
    """

    axes: Mapping[str, Sequence[str | None]]
    fill: Mapping[str, float]
    sizes: Sequence[Mapping[str, int]]
    first: Mapping[str, tuple[int, float, float]] = dataclasses.field(default_factory=dict)
    free: float = sys.float_info.max
    packing: Packing | None = None

    def sizes_of(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int] | None:
        """The size of each padded dimension in these inputs. None if one is empty, or two inputs disagree on one."""
        found: dict[str, int] = {}
        for name, shape in shapes.items():
            for dimension, size in zip(self.axes.get(name, ()), shape, strict=False):
                if dimension is not None and (not size or found.setdefault(dimension, size) != size):
                    return None
        return found

    def resized(self, name: str, shape: Sequence[int], sizes: Mapping[str, int]) -> Shape:
        """The shape of this input or output when the padded dimensions have these sizes."""
        axes = self.axes.get(name) or [None] * len(shape)
        return tuple(size if axis is None else sizes[axis] for axis, size in zip(axes, shape, strict=True))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Padding:
        """The reverse of `dataclasses.asdict`, also after a trip through JSON."""
        axes = {name: tuple(axes) for name, axes in data["axes"].items()}
        sizes = [{name: int(size) for name, size in entry.items()} for entry in data["sizes"]]
        first = {name: (int(axis), low, high) for name, (axis, low, high) in data["first"].items()}
        packing = data.get("packing") and Packing(**data["packing"])
        return cls(axes, dict(data["fill"]), sizes, first, float(data["free"]), packing)
