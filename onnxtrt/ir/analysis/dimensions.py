"""Output shapes that depend on sizes known only as symbols, which onnx's inference gives up on."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxtrt.ir.analysis.entries import product
from onnxtrt.ir.analysis.facts import Facts
from onnxtrt.ir.analysis.kernels import window
from onnxtrt.ir.analysis.polynomial import Entry, add, at_most, divide, multiply, subtract
from onnxtrt.ir.graph import Node

Dims = list[Entry]
_TO_THE_END = 2**31 - 1  # exporters write this or more for "no end"
SHAPED_LIKE_INPUT = ("GroupNormalization", "MeanVarianceNormalization")  # onnx has no inference for these


def _size(entry: Entry) -> Entry:
    """The entry, if it cannot be negative."""
    return entry if at_most(0, entry) else None


def _reshape(node: Node, facts: Facts, dims: Dims | None) -> Dims | None:
    if (target := facts.vector(node.inputs[1])) is None:
        return None
    if not node.attrs.get("allowzero"):
        target = [(dims[axis] if dims else None) if size == 0 else size for axis, size in enumerate(target)]
    sizes = [_size(size) for size in target]
    if sizes.count(None) == 1 and dims is not None:
        sizes[sizes.index(None)] = _remaining(dims, [size for size in sizes if size is not None])
    return sizes


def _remaining(dims: Dims, taken: Dims) -> Entry:
    dims, divisors = list(dims), []
    for size in taken:
        if size in dims and size != 0:
            dims.remove(size)
        else:
            divisors.append(size)
    return divide(product(dims), product(divisors))


def _expand(node: Node, facts: Facts, dims: Dims | None) -> Dims | None:
    if dims is None or (target := facts.vector(node.inputs[1])) is None:
        return None
    rank = max(len(dims), len(target))
    ones: Dims = [1] * rank
    return [_broadcast(a, b) for a, b in zip((ones + dims)[-rank:], (ones + target)[-rank:], strict=True)]


def _broadcast(a: Entry, b: Entry) -> Entry:
    if a == 1 or b == 1 or a == b:
        return b if a == 1 else a
    return a if isinstance(a, int) else b if isinstance(b, int) else None


def _range(node: Node, facts: Facts, dims: Dims | None) -> Dims | None:
    start, limit, delta = ((facts.vector(tensor) or [None])[0] for tensor in node.inputs)
    return [_size(divide(subtract(limit, start), delta))]


def _slice(node: Node, facts: Facts, dims: Dims | None) -> Dims | None:
    starts, ends = facts.vector(node.inputs[1]), facts.vector(node.inputs[2])
    if dims is None or starts is None or ends is None:
        return None
    axes = _integers(node, facts, 3, range(len(starts)))
    steps = _integers(node, facts, 4, [1] * len(starts))
    if axes is None:
        return None
    for place, axis in enumerate(axes):
        dims[axis] = _sliced(dims[axis], starts[place], ends[place], steps[place]) if steps else None
    return dims


def _sliced(size: Entry, start: Entry, end: Entry, step: int) -> Entry:
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(range(size)[window(size, start, end, step)])
    if step < 0:
        return size if (step, start) == (-1, -1) and at_most(end, -_TO_THE_END) else None
    start, end = _position(start, size), _position(end, size)
    return _size(divide(subtract(end, start), step))


def _position(index: Entry, size: Entry) -> Entry:
    """The position that an index of Slice stands for, if clamping treats it the same for every size."""
    if at_most(size, index) or at_most(_TO_THE_END, index):
        return size
    if at_most(index, -1):
        return _size(add(index, size))
    return _size(index) if at_most(index, size) else None


def _concat(node: Node, facts: Facts, dims: Dims | None) -> Dims | None:
    parts = [part for part in map(facts.dims, node.inputs) if part is not None]
    if dims is None or len(parts) < len(node.inputs):
        return None
    sizes: Dims = [None] * len(dims)
    sizes[node.attrs["axis"]] = functools.reduce(add, [part[node.attrs["axis"]] for part in parts])
    return sizes


def _flatten(node: Node, facts: Facts, dims: Dims | None) -> Dims | None:
    axis = node.attrs.get("axis", 1)
    return None if dims is None else [product(dims[:axis]), product(dims[axis:])]


def _tile(node: Node, facts: Facts, dims: Dims | None) -> Dims | None:
    repeats = facts.vector(node.inputs[1])
    return None if dims is None or repeats is None else list(map(multiply, dims, repeats))


def _pad(node: Node, facts: Facts, dims: Dims | None) -> Dims | None:
    pads = facts.vector(node.inputs[1])
    if dims is None or pads is None or (axes := _integers(node, facts, 3, range(len(dims)))) is None:
        return None
    for place, axis in enumerate(axes):
        dims[axis] = add(dims[axis], add(pads[place], pads[place + len(axes)]))
    return dims


def _resize(node: Node, facts: Facts, dims: Dims | None) -> Dims | None:
    if dims is None:
        return None
    axes = node.attrs.get("axes", range(len(dims)))
    sizes, scales = facts.vector(node.input(3)), facts.value(node.input(2))
    if sizes and node.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    for place, axis in enumerate(axes):
        scalable = scales is not None and scales.size
        dims[axis] = sizes[place] if sizes else _scaled(dims[axis], scales, place) if scalable else None
    return dims


def _scaled(size: Entry, scales: Any, place: int) -> Entry:
    """Runtimes multiply in float32, and onnx's inference in float64, which may round down one further."""
    if isinstance(size, int):
        return int(np.float32(size) * scales[place])
    return multiply(size, int(scales[place])) if float(scales[place]).is_integer() else None


def _top_k(node: Node, facts: Facts, dims: Dims | None) -> Dims | None:
    if dims is not None:
        dims[node.attrs.get("axis", -1)] = (facts.vector(node.inputs[1]) or [None])[0]
    return dims


def _integers(node: Node, facts: Facts, index: int, default: Any) -> list[int] | None:
    if node.input(index) is None:
        return list(default)
    values = facts.value(node.input(index))
    return None if values is None else values.ravel().tolist()


# Each is given the dimensions of the first input, and gives those of every output.
RULES: dict[str, Callable[[Node, Facts, Dims | None], Dims | None]] = {
    **dict.fromkeys(SHAPED_LIKE_INPUT, lambda node, facts, dims: dims),
    "Concat": _concat,
    "ConstantOfShape": lambda node, facts, dims: facts.vector(node.inputs[0]),
    "Expand": _expand,
    "Flatten": _flatten,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Tile": _tile,
    "TopK": _top_k,
}
