"""What symbolic functions are written with. Every value knows its type and rank; a size is an int or a 0-D value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset20
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.onnx._internal.exporter._core import torch_dtype_to_onnx_dtype

op: Any = opset20
Value = Any  # an ir.Value with Python's arithmetic operators
Size = Any  # an int, or a 0-D int64 Value

OPSET = 20
INT64, INT32, FLOAT, BOOL = ir.DataType.INT64, ir.DataType.INT32, ir.DataType.FLOAT, ir.DataType.BOOL
DOUBLE = ir.DataType.DOUBLE
END = 2**63 - 1
EXPRESSION = "expression"  # in the metadata of a size: its formula in the tracer's symbols, as text


def onnx_type(dtype: torch.dtype) -> ir.DataType:
    """Complex tensors travel as pairs of reals in a last axis."""
    return torch_dtype_to_onnx_dtype(dtype.to_real() if dtype.is_complex else dtype)


def is_value(item: Any) -> bool:
    return isinstance(item, ir.Value)


def all_fixed(*items: Any) -> bool:
    return not any(isinstance(item, (ir.Value, torch.SymInt, torch.SymFloat)) for item in items)


def constant(values: Any, dtype: ir.DataType) -> Value:
    """Integers wrap and floats overflow, as they do in PyTorch."""
    with np.errstate(over="ignore", invalid="ignore"):
        return op.Constant(value=ir.tensor(np.asarray(values).astype(dtype.numpy())))


def cast(item: Any, dtype: ir.DataType | torch.dtype) -> Value:
    """A value or a Python number, as a value of this type."""
    dtype = onnx_type(dtype) if isinstance(dtype, torch.dtype) else ir.DataType(dtype)
    if not is_value(item):
        return constant(item, dtype)
    return item if item.dtype == dtype else op.Cast(item, to=dtype)


def rank(x: Value) -> int:
    return len(x.shape)


def size(x: Value, axis: int) -> Size:
    length = x.shape[axis]
    return length if isinstance(length, int) else op.Gather(op.Shape(x), axis % rank(x))


def sizes(x: Value) -> list[Size]:
    return [size(x, axis) for axis in range(rank(x))]


def vector(items: Sequence[Size]) -> Value:
    """Sizes as one 1-D int64 value."""
    if all_fixed(*items):
        return constant(list(items), INT64)
    pieces = [op.Reshape(cast(item, INT64), [1]) if is_value(item) else constant([item], INT64) for item in items]
    return op.Concat(*pieces, axis=0) if len(pieces) > 1 else pieces[0]


def filled(shape: Sequence[Size], item: Any, dtype: ir.DataType | torch.dtype) -> Value:
    return op.Expand(cast(item, dtype), vector(shape)) if shape else cast(item, dtype)


def cut(x: Value, axis: int, start: Size, end: Size, step: Size = 1) -> Value:
    return op.Slice(x, vector([start]), vector([end]), [axis % rank(x)], vector([step]))


def along(x: Value, axis: int, dimensions: int) -> Value:
    """A 1-D value, shaped to broadcast along `axis`."""
    others = [other for other in range(dimensions) if other != axis % dimensions]
    return op.Unsqueeze(x, others) if others else x


def count_to(end: Size) -> Value:
    return op.Range(constant(0, INT64), end, constant(1, INT64)) if is_value(end) else constant(np.arange(end), INT64)


def select(condition: Value, chosen: Value, other: Value) -> Value:
    """Where, also for booleans, which ONNX Runtime's does not take."""
    if chosen.dtype == BOOL:
        return op.Or(op.And(condition, chosen), op.And(op.Not(condition), other))
    return op.Where(condition, chosen, other)


def known(condition: Any) -> bool:
    """Whether a condition on symbolic sizes holds for all of them."""
    return statically_known_true(condition)


def spread(items: Any, count: int) -> list[Any]:
    """PyTorch's `int[2]` arguments may come as one number."""
    items = list(items) if isinstance(items, (list, tuple)) else [items]
    return items * count if len(items) == 1 else items


def upper_bound(length: Any) -> int | None:
    """The most that a size of a fake tensor can be."""
    if isinstance(length, int):
        return length
    upper = length.node.shape_env.bound_sympy(length.node.expr).upper
    return int(upper) if upper.is_Integer and upper < 2**31 else None


def may_be_zero(length: Any) -> bool:
    """Whether a fake tensor's size may be 0. `known(length > 0)` will not do: PyTorch assumes it of every input."""
    if isinstance(length, int):
        return not length
    return bool(length.node.shape_env.bound_sympy(length.node.expr).lower <= 0)


def larger(one: Size, other: Size) -> Size:
    return max(one, other) if all_fixed(one, other) else op.Max(one, other)


def smaller(one: Size, other: Size) -> Size:
    return min(one, other) if all_fixed(one, other) else op.Min(one, other)


def quotient(total: Size, divisor: Size) -> Size:
    """Rounded down, for sizes that are not negative."""
    return total // divisor if all_fixed(total, divisor) else op.Div(cast(total, INT64), divisor)


def join(pieces: Sequence[Value], axis: int) -> Value:
    return op.Concat(*pieces, axis=axis) if len(pieces) > 1 else pieces[0]


def transposed(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == sorted(order) else op.Transpose(x, perm=list(order))


def reshaped(x: Value, shape: Sequence[Size]) -> Value:
    """As in PyTorch, a 0 means an empty axis."""
    return op.Reshape(x, vector(shape), allowzero=int(any(is_value(item) or item == 0 for item in shape)))


def countable(x: Value) -> Value:
    """Booleans and narrow integers as int32, which arithmetic takes everywhere."""
    return cast(x, INT32) if not x.dtype.is_floating_point() and x.dtype.itemsize < 4 else x


def with_rank(x: Value, wanted: int) -> Value:
    """Add or drop leading axes of size 1."""
    axes = list(range(abs(wanted - rank(x))))
    return x if not axes else op.Unsqueeze(x, axes) if wanted > rank(x) else op.Squeeze(x, axes)
