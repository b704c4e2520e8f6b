"""What is known of a tensor when one dimension of the inputs is padded, and the arithmetic on that knowledge."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from onnxtrt.ir.analysis.polynomial import Entry
from onnxtrt.ir.padding import intervals
from onnxtrt.ir.padding.intervals import LARGE, ZERO, Interval, choose, interval

# The kinds of position along a padded axis. REAL is any position that the call has, the first one included.
FIRST, REAL, PADDED = range(3)
_WITHOUT_SCORES = np.array([False, True])


class Inexact(Exception):
    """A node's result at the real positions may change with the padding. The message says how, after the node's name.

    With `by_value`, that depends on what the padding holds, so that another fill value may help.
    """

    def __init__(self, reason: str, by_value: bool = False) -> None:
        super().__init__(reason)
        self.by_value = by_value


@dataclasses.dataclass(frozen=True)
class Contents:
    """A tensor that holds at its real positions what it would hold without the padding.

    `axes` are those that grow with the padding. Where a reshape has merged the dimension with others, the value is the
    product of the sizes merged in front of it, and otherwise 1.

    `values` has size 3 on those axes, for FIRST, REAL and PADDED, and size 1 on the others. It ends with one more axis
    of two entries: the bounds of the values, and the bounds if the results of products and normalisations are taken as
    zero. The second shows what a mask adds to attention scores, which are themselves unbounded.
    """

    axes: Mapping[int, Entry]
    values: Interval

    @classmethod
    def of(cls, rank: int, axes: Mapping[int, Entry], values: Interval) -> Contents:
        shape = [*(3 if axis in axes else 1 for axis in range(rank)), 2]
        return cls(axes, values.map(lambda array: np.broadcast_to(array, shape)))

    @property
    def rank(self) -> int:
        return self.values.low.ndim - 1

    @property
    def bounds(self) -> Interval:
        return self.values.take(-1, 0)

    @property
    def apart_from_scores(self) -> Interval:
        return self.values.take(-1, 1)

    def holding(self, values: Interval) -> Contents:
        return Contents.of(self.rank, self.axes, values)

    def moved(self, rank: int, places: Mapping[int, int], outer: Mapping[int, Entry] | None = None) -> Contents:
        """In a tensor of this rank, with each padded axis at a new place. `outer` has new values for `axes`."""
        order = sorted(self.axes, key=places.__getitem__)
        order += [axis for axis in range(self.rank + 1) if axis not in order]
        axes = {places[axis]: (outer or self.axes)[axis] for axis in self.axes}
        shape = [*(3 if axis in axes else 1 for axis in range(rank)), 2]
        return Contents(axes, self.values.map(lambda array: array.transpose(order).reshape(shape)))

    def widened(self, rank: int) -> Contents:
        """With the axes that broadcasting puts in front."""
        return self if rank == self.rank else self.moved(rank, {axis: axis + rank - self.rank for axis in self.axes})

    def dropping(self, axis: int, values: Interval) -> Contents:
        return Contents.of(self.rank, {other: outer for other, outer in self.axes.items() if other != axis}, values)

    def where_real(self, holds: np.ndarray, axis: int) -> bool:
        """Whether something holds at the real positions of all padded axes other than this one."""
        return bool(
            holds[tuple(slice(PADDED if a in self.axes and a != axis else None) for a in range(self.rank))].all()
        )

    def require_unpadded(self, axes: Iterable[int], action: str = "works along") -> None:
        if any(axis % self.rank in self.axes for axis in axes):
            raise Inexact(f"{action} that axis")


def scores(values: Interval) -> Interval:
    """The result of a product or a normalisation, from its bounds."""
    return choose(_WITHOUT_SCORES & values.is_finite & (values.low < 0) & (values.high > 0), ZERO, values)


def combine(function: Callable[..., Interval], *operands: Contents) -> Contents:
    """An elementwise function of the operands' `values`, with broadcasting."""
    rank = max(operand.rank for operand in operands)
    widened = [operand.widened(rank) for operand in operands]
    axes: dict[int, Entry] = {}
    for axis, outer in (item for operand in widened for item in operand.axes.items()):
        if axes.setdefault(axis, outer) != outer:
            raise Inexact("pairs real positions with padded ones")
    return Contents.of(rank, axes, function(*(operand.values for operand in widened)))


def summed(x: Contents, axes: Sequence[int]) -> Contents:
    """The sum over these axes, none of them empty, which keep a size of 1."""
    for axis in set(axes) & x.axes.keys():
        if not x.where_real(x.bounds.take(axis, PADDED).equals(0), axis):
            raise Inexact("adds up along that axis, and the padding may not be zero there", by_value=True)
        rest = intervals.multiply(x.values.hull(axis), interval(0, LARGE))
        rest = dataclasses.replace(rest, nan=x.values.hull(axis).nan | (rest.high - rest.low == np.inf))
        x = x.dropping(axis, intervals.add(x.values.take(axis, FIRST), rest))
    return x.holding(intervals.multiply(x.values, interval(1, LARGE)))


def contracted(operands: Sequence[Contents], labels: Sequence[Sequence[object]], result: Sequence[object]) -> Contents:
    """A sum of products, with a label for each axis of the operands and of the result, as in Einsum."""
    order = list(dict.fromkeys([*result, *(label for names in labels for label in names)]))
    aligned = [
        operand.moved(len(order), {axis: order.index(names[axis]) for axis in operand.axes})
        for operand, names in zip(operands, labels, strict=True)
    ]
    terms = combine(lambda *factors: functools.reduce(intervals.multiply, factors), *aligned)
    total = summed(terms, range(len(result), len(order)))
    return total.holding(scores(total.bounds)).moved(len(result), {axis: axis for axis in total.axes})
