"""Tensors whose sizes depend on the data, held as tensors of a fixed size and counts of their real rows.

A count is a polynomial in bounded symbols, and each symbol has a tensor that holds its value at run time. That gives
every axis a capacity, and shows when a size is a plain number again, as in `n + (300 - n)`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from onnxtrt.ir.analysis.polynomial import Bounded, Entry, Polynomial, add, at_most, extremes, symbol
from onnxtrt.ir.emit import Decline, Emitter, Size
from onnxtrt.ir.graph import Tensor
from onnxtrt.surgery.indexing.idioms import check_budget, full, iota, narrow, place

COUNT = np.dtype(np.int32)


@dataclasses.dataclass(frozen=True, eq=False)
class Counted:
    """`dims` has a number, a count, or None for a size that follows the inputs' shapes.

    Along an axis with a count, `tensor` has that count's capacity. The real rows come first; the rest hold anything.
    """

    tensor: Tensor
    dims: Sequence[Entry]

    @property
    def axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.dims) if isinstance(size, Polynomial)]


def capacity(size: Entry) -> int:
    if size is None:
        raise Decline("it needs a size that is known only at run time")
    return max(int(extremes(size)[1]), int(isinstance(size, Polynomial)))


class Counts:
    """The symbols of one graph. `failures` are Boolean tensors of shape [1] that make a call incomplete."""

    def __init__(self) -> None:
        self.failures: list[Tensor] = []
        self._values: dict[Hashable, Tensor] = {}
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def new(self, value: Tensor, most: int) -> Entry:
        """The count in `value`, an int64 tensor of shape [1] that is from 0 to `most`."""
        count = symbol(Bounded(f"count{len(self._values)}", 0, most))
        self._values[count] = value
        return count if most else 0

    def value(self, op: Emitter, size: Entry) -> Tensor:
        """As an int64 tensor of shape [1]."""
        if not isinstance(size, Polynomial):
            return op.const([capacity(size) if size is None else size], np.int64)
        if size not in self._values:
            terms = []
            for names, factor in size.terms:
                factors = [self._values[symbol(name)] for name in names]
                terms.append(functools.reduce(op.Mul, factors + [self.value(op, factor)] * (factor != 1 or not names)))
            self._values[size] = functools.reduce(op.Add, terms)
        return self._values[size]

    def extreme(self, op: Emitter, operator: str, a: Entry, b: Entry) -> Entry:
        """Min or Max. The same operands give the same symbol, so that sizes which are equal are seen to be."""
        if a is None or b is None:
            return None
        if at_most(a, b) or at_most(b, a):
            return a if bool(at_most(a, b)) == (operator == "Min") else b
        if (key := (operator, frozenset((a, b)))) not in self._made:
            low, high = (
                int((min if operator == "Min" else max)(ends)) for ends in zip(extremes(a), extremes(b), strict=True)
            )
            value = op.node(operator, self.value(op, a), self.value(op, b))
            self._made[key] = add(self.new(op.Sub(value, low) if low else value, high - low), low)
        return self._made[key]

    def fail_if(self, op: Emitter, condition: Tensor) -> None:
        """The call is incomplete if any element of `condition` is true."""
        if list(condition.shape or ()) != [1]:
            condition = op.Greater(op.ReduceMax(op.Reshape(op.cast(condition, COUNT), [-1])), 0)
        self.failures.append(condition)

    def common(self, op: Emitter, sizes: Sequence[Entry]) -> Entry:
        """Sizes that an operator needs to be equal. Where they are not, the original broadcasts or raises."""
        first, *others = sorted(dict.fromkeys(sizes), key=capacity)
        for other in others:
            if (key := ("equal", first, other)) not in self._made:
                self._made[key] = True
                self.fail_if(op, op.Not(op.Equal(self.value(op, first), self.value(op, other))))
        return first

    def fitted(self, op: Emitter, tensor: Tensor, dims: Sequence[Entry]) -> Counted:
        """`tensor`, cut or extended to the capacities of `dims`."""
        if op.rank(tensor) != len(dims):
            raise Decline("the rank of its result is not the expected one")
        check_budget("its result", *(capacity(size) for size in dims if size is not None))
        for axis, size in enumerate(dims):
            if size is not None and (own := tensor.shape[axis]) != (wanted := capacity(size)):
                if not isinstance(own, int):
                    raise Decline("it mixes a count with a size that is known only at run time")
                tensor = narrow(op, tensor, axis, 0, wanted) if wanted < own else extended(op, tensor, axis, wanted)
        return Counted(tensor, list(dims))

    def real(self, op: Emitter, x: Counted, axes: Sequence[int] | None = None) -> Tensor | None:
        """Which elements are real along these axes, as a mask that broadcasts to `x`. None if all are."""
        masks = []
        for axis in x.axes:
            if axes is None or axis in axes:
                if (key := ("real", x.dims[axis])) not in self._made:
                    self._made[key] = op.Less(iota(op, capacity(x.dims[axis])), self.value(op, x.dims[axis]))
                masks.append(place(op, self._made[key], axis, len(x.dims)))
        return functools.reduce(op.And, masks) if masks else None

    def filled(self, op: Emitter, x: Counted, fill: Any, axes: Sequence[int] | None = None) -> Tensor:
        """With `fill` in the rows that are not real. For Booleans, it must be false."""
        if (real := self.real(op, x, axes)) is None:
            return x.tensor
        if op.dtype(x.tensor).kind == "b":
            return op.And(real, x.tensor)
        return op.Where(real, x.tensor, fill if isinstance(fill, Tensor) else op.const(fill, x.tensor.dtype))

    def positions(self, op: Emitter, mask: Tensor, most: int) -> Counted:
        """Where a vector is true, in order. The caller sees to it that no more than `most` elements are."""
        ones = op.cast(mask, COUNT)
        ranks = op.CumSum(ones, 0)
        places = op.Where(op.And(mask, op.LessOrEqual(ranks, most)), ranks, 0)  # the others go to a spare first row
        numbers = op.cast(iota(op, op.dim(mask, 0)), COUNT)
        found = op.ScatterElements(full(op, [most + 1], 0, COUNT), places, numbers)
        count = self.new(op.cast(op.Min(op.ReduceSum(ones), most), np.int64), most)
        return self.fitted(op, op.cast(narrow(op, found, 0, 1, most + 1), np.int64), [count])


def extended(op: Emitter, tensor: Tensor, axis: int, length: Size) -> Tensor:
    """With zeros after its rows. Unlike Pad, this takes every type."""
    sizes = op.dims(tensor)
    sizes[axis] = op.size("Sub", length, sizes[axis])
    result = op.Concat(tensor, full(op, sizes, 0, op.dtype(tensor)), axis=axis)
    known = length if isinstance(length, int) else None
    result.shape = [known if index == axis else size for index, size in enumerate(tensor.shape)]
    return result
