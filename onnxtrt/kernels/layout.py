"""Operators that make, measure, reshape, cut and join tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxtrt.kernels.registry import Ints, Unsupported, kernel, single

kernel("Concat")(lambda *parts, axis: torch.cat([x for x in parts if x.numel()] or parts, axis))
kernel("Expand", "shape")(lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)))
kernel("Identity")(lambda x: x)
kernel("Shape")(lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64, device="cpu"))
kernel("Size")(lambda x: torch.tensor(x.numel(), device="cpu"))
kernel("Tile", "repeats")(lambda x, repeats: x.repeat(repeats))
kernel("Transpose")(lambda x, *, perm=None: x.permute(perm or list(reversed(range(x.ndim)))))
kernel("Trilu", "k")(lambda x, k=None, *, upper=1: (torch.triu if upper else torch.tril)(x, single(k) or 0))


@kernel("Constant")
def constant(
    *,
    value: Tensor | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
) -> Tensor:
    if value is not None:
        return value
    if value_int is not None or value_ints is not None:
        return torch.tensor(value_ints if value_int is None else value_int, dtype=torch.int64, device="cpu")
    return torch.tensor(value_floats if value_float is None else value_float, dtype=torch.float32, device="cpu")


@kernel("ConstantOfShape", "shape")
def constant_of_shape(shape: Ints, *, value: Tensor | None = None) -> Tensor:
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape {shape} has a negative size")
    return (torch.zeros((), dtype=torch.float32) if value is None else value.reshape(())).expand(shape)


@kernel("Range", capturable=False)
def range_(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    first, last, step = (x.item() for x in (start, limit, delta))
    count = max(math.ceil((last - first) / step), 0)
    if not start.is_floating_point():
        return (first + step * torch.arange(count, device=start.device)).to(start.dtype)
    if start.itemsize < 4:
        raise Unsupported("the range is in half precision")
    # ONNX Runtime adds the step again and again, and NumPy's running sum rounds in the same way.
    steps = torch.full((count,), step, dtype=start.dtype, device="cpu")
    steps[:1] = first
    return torch.from_numpy(steps.numpy().cumsum()).to(start.device)


@kernel("Reshape", "shape")
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)]
    if -1 in sizes and 0 in sizes:
        raise Unsupported("a size is to be inferred for an empty tensor")
    return x.reshape(sizes)


@kernel("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@kernel("Squeeze", "axes")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    if axes is None or axes == []:
        return x.squeeze()
    chosen = {axis % x.ndim: x.shape[axis] for axis in _listed(axes)}
    if any(size != 1 for size in chosen.values()):
        raise ValueError(f"the axes {axes} of the shape {list(x.shape)} do not all have size 1")
    return x.squeeze(list(chosen))


@kernel("Unsqueeze", "axes")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    rank = x.ndim + len(_listed(axes))
    for axis in sorted(axis + rank if axis < 0 else axis for axis in _listed(axes)):
        x = x.unsqueeze(axis)
    return x


def _listed(axes: Ints | int) -> Ints:
    return axes if isinstance(axes, list) else [axes]


@kernel("Slice", "starts ends axes steps")
def slice_(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        size = x.shape[axis]
        if step < 0:
            # Unlike Python, ONNX moves a start that lies before the tensor to its first element. ONNX Runtime takes
            # the largest integer to mean the far end in either direction.
            end = -size - 1 if end in (2**31 - 1, 2**63 - 1) else end
            start, end, _ = slice(max(start, -size), end, step).indices(size)
            x, start, end = x.flip(axis), size - 1 - start, size - 1 - end
        x = x[(slice(None),) * (axis % x.ndim) + (slice(*slice(start, end, min(abs(step), size + 1)).indices(size)),)]
    return x


@kernel("Split", "split", outputs=None)
def split_(
    x: Tensor, split: Ints | None = None, *, outputs: int, axis: int = 0, num_outputs: int = 0
) -> Sequence[Tensor]:
    size = x.shape[axis]
    each = -(-size // outputs)
    return x.split(split or [each] * (outputs - 1) + [size - each * (outputs - 1) if num_outputs else each], axis)


@kernel("Pad", "pads value axes", mode=("constant", "reflect", "edge", "wrap"))
def pad(x: Tensor, pads: Ints, value: Any = None, axes: Ints | None = None, *, mode: str = "constant") -> Tensor:
    half = len(pads) // 2
    for axis, before, after in zip(range(x.ndim) if axes is None else axes, pads[:half], pads[half:], strict=True):
        if not before and not after:
            continue
        size = x.shape[axis]
        if max(-before, 0) + max(-after, 0) > size:
            raise Unsupported("the pads remove more than there is")
        x = x.narrow(axis, max(-before, 0), size + min(before, 0) + min(after, 0))
        size, before, after = x.shape[axis], max(before, 0), max(after, 0)
        if mode == "constant":
            edges = [x.new_full((), single(value or 0)).expand(_resized(x, axis, count)) for count in (before, after)]
            x = torch.cat([edges[0], x, edges[1]], axis)
            continue
        if not size or (mode == "reflect" and max(before, after) >= size):
            raise Unsupported("the pads are wider than what they repeat")
        places = torch.arange(-before, size + after, device=x.device)
        if mode == "reflect":
            places = size - 1 - (size - 1 - places.abs()).abs()
        x = x.index_select(axis, places % size if mode == "wrap" else places.clamp(0, size - 1))
    return x


def _resized(x: Tensor, axis: int, size: int) -> Ints:
    shape = list(x.shape)
    shape[axis] = size
    return shape


@kernel("DepthToSpace", mode=("DCR", "CRD"))
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, x.shape[1] // blocksize**2)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@kernel("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int) -> Tensor:
    return F.pixel_unshuffle(x, blocksize).unflatten(1, (x.shape[1], blocksize**2)).transpose(1, 2).flatten(1, 2)
