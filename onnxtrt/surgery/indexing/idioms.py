"""Short sequences of nodes that many rewrites need."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxtrt.core.dtypes import is_float
from onnxtrt.ir.emit import Decline, Emitter, Size
from onnxtrt.ir.graph import Node, Tensor, constant

# The most elements that a rewrite may spend on a tensor that grows with the product of two sizes: 512 MiB of float32.
BUDGET = 2**27
END = 2**63 - 1  # of a Slice that goes to the end of its axis
LARGEST_RANK = 8  # of a tensor in TensorRT
ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu
    Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Min Mish
    Mod Mul Neg Not Or Pow Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish
    Tan Tanh Where Xor""".split()  # noqa: SIM905
)


def check_budget(what: str, *sizes: int, budget: int = BUDGET) -> None:
    if (elements := math.prod(sizes)) > budget:
        raise Decline(f"{what} would take {elements:,} elements at the largest shapes, and the limit is {budget:,}")


def treats_elements_alone(node: Node) -> bool:
    """Whether it is safe to give the node more elements than it had. An integer division might meet a zero."""
    if node.operator in ("Div", "Mod") and constant(node.inputs[1]) is None:
        return node.inputs[0].dtype is not None and is_float(node.inputs[0].dtype)
    return node.operator in ELEMENTWISE


def extreme(dtype: np.dtype, *, largest: bool) -> np.ndarray:
    """The value that no other of its type is above, or below."""
    if is_float(dtype):
        return np.array(np.inf if largest else -np.inf, dtype)
    return np.array(np.iinfo(dtype).max if largest else np.iinfo(dtype).min, dtype)


def same_size(a: Tensor, b: Tensor, axis: int, axis_of_b: int | None = None) -> bool:
    """Whether two dimensions are known to be equal."""
    if a.shape is None or b.shape is None:
        return False
    return a.shape[axis] is not None and a.shape[axis] == b.shape[axis if axis_of_b is None else axis_of_b]


def ceil_div(op: Emitter, size: Size, divisor: Size) -> Size:
    return op.size("Div", op.size("Add", size, op.size("Sub", divisor, 1)), divisor)


def as_float(op: Emitter, size: Size) -> Tensor:
    """A float32 tensor of shape [1]."""
    return op.const([size], np.float32) if isinstance(size, int) else op.cast(size, np.float32)


def as_size(op: Emitter, tensor: Tensor) -> Size:
    """The value of a tensor with one element, of any numeric type, as a size."""
    values = constant(tensor)
    return op.Reshape(op.cast(tensor, np.int64), [1]) if values is None else int(values.item())


def element(op: Emitter, vector: Tensor, index: int) -> Size:
    """One entry of an int64 vector, as a size."""
    values = constant(vector)
    return int(values[index]) if values is not None else narrow(op, vector, 0, index, index + 1)


def reshape(op: Emitter, tensor: Tensor, sizes: Sequence[Size]) -> Tensor:
    """A Reshape to sizes that are all given. A zero among them means an empty axis."""
    result = op.Reshape(tensor, op.vector(sizes), allowzero=1)
    result.shape = [size if isinstance(size, int) else None for size in sizes]
    return result


def iota(op: Emitter, size: Size, axis: int = 0, rank: int = 1) -> Tensor:
    """0, 1, ... size - 1 in int64, along one axis of a tensor whose other dimensions are 1."""
    if isinstance(size, int):
        return op.const(np.arange(size).reshape([size if i == axis % rank else 1 for i in range(rank)]), np.int64)
    return place(op, op.Range(0, op.scalar(size), 1), axis, rank)


def place(op: Emitter, tensor: Tensor, axis: int, rank: int) -> Tensor:
    """Surround a tensor's dimensions with ones, so that they start at `axis` among `rank`."""
    own = range(axis % rank, axis % rank + op.rank(tensor))
    ones = [index for index in range(rank) if index not in own]
    return op.Unsqueeze(tensor, ones) if ones else tensor


def narrow(op: Emitter, tensor: Tensor, axis: int, start: Size, stop: Size) -> Tensor:
    return op.Slice(tensor, [start], [stop], [axis])


def select(op: Emitter, tensor: Tensor, axis: int, index: int) -> Tensor:
    """One slice, without its axis."""
    return op.Gather(tensor, index, axis=axis)


def flip(op: Emitter, tensor: Tensor, axis: int) -> Tensor:
    return op.Slice(tensor, [-1], [-(2**63) + 1], [axis], [-1])


def move_axis(op: Emitter, tensor: Tensor, source: int, target: int) -> Tensor:
    order = list(range(rank := op.rank(tensor)))
    order.insert(target % rank, order.pop(source))
    return tensor if order == sorted(order) else op.Transpose(tensor, perm=order)


def full(op: Emitter, sizes: Sequence[Size], value: Any, dtype: np.dtype) -> Tensor:
    result = op.Expand(op.const(value, dtype), op.vector(sizes))
    result.shape = [size if isinstance(size, int) else None for size in sizes]
    return result


def clamp(op: Emitter, index: Tensor, size: Size) -> Tensor:
    """The nearest valid index."""
    return op.Max(op.Min(index, op.size("Sub", size, 1)), 0)


def within(op: Emitter, index: Tensor, size: Size) -> Tensor:
    return op.And(op.Greater(index, -1), op.Less(index, size))


def from_front(op: Emitter, index: Tensor, size: Size) -> Tensor:
    """An int64 index, with negative ones counted from the back."""
    index = op.cast(index, np.int64)
    return op.Where(op.Less(index, 0), op.Add(index, size), index)


def gather_taps(op: Emitter, x: Tensor, axis: int, index: Tensor, valid: Tensor, fill: Any) -> Tensor:
    """Replace an axis by the two of `index` (position, tap), reading `fill` where a tap is not `valid`."""
    taps = op.Gather(x, op.Where(valid, index, 0), axis=axis)
    return op.Where(place(op, valid, axis, op.rank(x) + 1), taps, op.const(fill, op.dtype(x)))
