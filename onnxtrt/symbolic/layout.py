"""Operators that only move, select or retype elements."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._prims_common import is_contiguous_or_false

from onnxtrt.errors import Untranslatable
from onnxtrt.symbolic.creation import FILL
from onnxtrt.symbolic.embedding import without_negative_indices
from onnxtrt.symbolic.registry import Site, symbolic
from onnxtrt.symbolic.toolkit import (
    END,
    INT64,
    Size,
    Value,
    all_fixed,
    along,
    cast,
    constant,
    count_to,
    cut,
    is_value,
    join,
    known,
    larger,
    onnx_type,
    op,
    quotient,
    rank,
    reshaped,
    size,
    sizes,
    smaller,
    spread,
    transposed,
    vector,
)
from onnxtrt.symbolic.windows import gathered_window, is_from_data, window_of


@symbolic("to", "_to_copy", "type_as", "clone", "contiguous", "alias", "detach", "lift_fresh", "lift_fresh_copy")
@symbolic("resolve_conj", "resolve_neg", "positive", "prims::convert_element_type")
def retyped(x: Value, *_: Any, site: Site) -> Value:
    return cast(x, site.result.dtype)


@symbolic("view.default", "reshape", "_unsafe_view", "view_copy.default")
def reshape(x: Value, shape: Sequence[Size], *, site: Site) -> Value:
    """A -1 is replaced by the size where that is fixed, which is right for empty tensors too."""
    fixed = [want if isinstance(want, int) else given for given, want in zip(shape, site.result.shape, strict=True)]
    if any(item == -1 for item in fixed if not is_value(item)):
        return op.Reshape(x, vector(fixed))
    return reshaped(x, fixed)


@symbolic("reshape_as", "view_as")
def reshape_like(x: Value, other: Value) -> Value:
    return reshaped(x, sizes(other))


@symbolic("view.dtype", "view_copy.dtype", "prims::view_of_dtype")
def reinterpret(x: Value, dtype: torch.dtype) -> Value:
    if onnx_type(dtype) != x.dtype:
        raise Untranslatable("ONNX cannot read the bits of one type as another")
    return x


@symbolic("flatten.using_ints")
def flatten(x: Value, first: int, last: int) -> Value:
    if not rank(x):
        return reshaped(x, [1])
    shape, first, last = sizes(x), first % rank(x), last % rank(x)
    merged = functools.reduce(operator.mul, shape[first : last + 1])
    return x if first == last else reshaped(x, [*shape[:first], merged, *shape[last + 1 :]])


@symbolic("squeeze")
def squeeze(x: Value, axes: Any = None, *, site: Site) -> Value:
    wanted = range(rank(x)) if axes is None else [axis % rank(x) for axis in spread(axes, 1) if rank(x)]
    gone = [axis for axis in wanted if known(site.args[0].shape[axis] == 1)]
    return op.Squeeze(x, gone) if gone else x


@symbolic("expand")
def expand(x: Value, shape: Sequence[Size], *, site: Site) -> Value:
    own = [None] * (len(shape) - rank(x)) + list(site.args[0].shape)
    kept = [length is not None and known(length == want) for length, want in zip(own, site.result.shape, strict=True)]
    return x if all(kept) else op.Expand(x, vector([1 if same else n for same, n in zip(kept, shape, strict=True)]))


@symbolic("copy")
def copy(x: Value, source: Any, *_: Any) -> Value:
    source = cast(source, x.dtype)
    return source if source.shape == x.shape else op.Expand(source, vector(sizes(x)))


@symbolic("cat.default", "concat.default", "concatenate.default")
def concatenate(pieces: Sequence[Value], axis: int, *, site: Site) -> Value:
    """An empty 1-D tensor may stand beside tensors of any shape."""
    kept = [piece for piece in pieces if list(piece.shape) != [0]] or pieces[:1]
    kept = [piece for piece in kept if piece.shape[axis] != 0] or kept[:1]
    return join([cast(piece, site.result.dtype) for piece in kept], axis % site.result.ndim)


@symbolic("stack")
def stack(pieces: Sequence[Value], axis: int, *, site: Site) -> Value:
    axis %= site.result.ndim
    return join([op.Unsqueeze(cast(piece, site.result.dtype), [axis]) for piece in pieces], axis)


@symbolic("slice.Tensor", "slice_copy.Tensor")
def sliced(x: Value, axis: int, start: Size | None, end: Size | None, step: Size, *, site: Site) -> Value:
    start, end = 0 if start is None else start, END if end is None else end
    if all_fixed(start, end, step) and (start, step) == (0, 1) and end >= END:
        return x
    if (window := window_of(x, axis, start, end, step, site)) is not None:
        return window
    result = cut(x, axis, start, end, step)
    result.meta[FILL] = x.meta.get(FILL)
    return result


@symbolic("narrow.default")
def narrow(x: Value, axis: int, start: Size, length: Size, *, site: Site) -> Value:
    start = from_front(start, site.args[2], size(x, axis))
    if is_from_data(site.args[2]) and not is_from_data(site.args[3]):
        return gathered_window(x, axis, start, length, op.GreaterOrEqual(start, 0))
    return cut(x, axis, start, start + length)


@symbolic("select.int", "select_copy.int")
def pick(x: Value, axis: int, index: Size, *, site: Site) -> Value:
    result = op.Gather(x, cast(from_front(index, site.args[2], size(x, axis)), INT64), axis=axis % rank(x))
    result.meta[FILL] = x.meta.get(FILL)
    return without_negative_indices(result)


@symbolic("unbind.int")
def unbind(x: Value, axis: int, *, site: Site) -> list[Value]:
    return [op.Gather(x, index, axis=axis % rank(x)) for index in range(len(site.result))]


@symbolic("split.Tensor", "unsafe_split.Tensor")
def split(x: Value, length: Size, axis: int, *, site: Site) -> list[Value]:
    return split_into(x, [length] * len(site.result), axis)


@symbolic("chunk", "unsafe_chunk")
def chunk(x: Value, count: int, axis: int, *, site: Site) -> list[Value]:
    return split(x, quotient(size(x, axis) + (count - 1), count), axis, site=site)


@symbolic("split_with_sizes", "unsafe_split_with_sizes", "split.sizes")
def split_into(x: Value, lengths: Sequence[Size], axis: int) -> list[Value]:
    ends = list(itertools.accumulate(lengths))
    return [cut(x, axis, start, end) for start, end in zip([0, *ends], ends, strict=False)]


@symbolic("roll")
def roll(x: Value, shifts: Sequence[Size], axes: Sequence[int]) -> Value:
    if not axes:
        return reshaped(roll(reshaped(x, [math.prod(sizes(x))]), shifts, [0]), sizes(x))
    for shift, axis in zip(spread(shifts, 1), spread(axes, 1), strict=True):
        length = larger(size(x, axis), 1)
        point = -shift % length if all_fixed(shift, length) else op.Mod(cast(-shift, INT64), length)
        x = x if all_fixed(point) and not point else join([cut(x, axis, point, END), cut(x, axis, 0, point)], axis)
    return x


@symbolic("unfold", "unfold_copy")
def windows(x: Value, axis: int, length: Size, step: Size) -> Value:
    if not rank(x):
        return cut(reshaped(x, [1]), 0, 0, length)
    axis %= rank(x)
    stop = size(x, axis) - length + 1
    starts = (
        constant(np.arange(0, stop, step), INT64) if all_fixed(stop, step) else op.Range(0, cast(stop, INT64), step)
    )
    gathered = op.Gather(x, op.Unsqueeze(starts, [1]) + count_to(length), axis=axis)
    return transposed(gathered, [*(other for other in range(rank(x) + 1) if other != axis + 1), axis + 1])


@symbolic("diagonal.default", "diagonal_copy.default")
def diagonal(x: Value, offset: int, first: int, second: int) -> Value:
    """Uses Gather. PyTorch's exporter multiplies by a mask, which turns an infinity beside the diagonal into NaN."""
    first, second = first % rank(x), second % rank(x)
    others = [axis for axis in range(rank(x)) if axis not in (first, second)]
    rows, columns, top, left = size(x, first), size(x, second), max(-offset, 0), max(offset, 0)
    flat = reshaped(transposed(x, [*others, first, second]), [*(size(x, axis) for axis in others), rows * columns])
    steps = count_to(larger(smaller(rows - top, columns - left), 0))
    return op.Gather(flat, steps * (columns + 1) + (top * columns + left), axis=len(others))


@symbolic("as_strided", "as_strided_copy")
def strided(x: Value, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None, *, site: Site) -> Value:
    """It addresses memory, so the elements are first put in the order that they have there."""
    fake = site.args[0]
    order = list(range(fake.ndim) if is_contiguous_or_false(fake) else fake.dim_order())
    if not is_contiguous_or_false(fake.permute(order)) or not isinstance(fake.storage_offset(), int):
        raise Untranslatable("it reads the memory around a tensor")
    places = cast(0 if offset is None else offset - fake.storage_offset(), INT64)
    for axis, (length, stride) in enumerate(zip(shape, strides, strict=True)):
        places = places + along(count_to(length) * stride, axis, len(shape))
    return op.Gather(op.Reshape(transposed(x, order), [-1]), places)


def from_front(index: Size, fake: Any, length: Size) -> Size:
    """An index that may count from the end, as one that does not."""
    if known(fake >= 0):
        return index
    return index + length if known(fake < 0) else op.Where(op.Less(index, 0), index + length, index)
