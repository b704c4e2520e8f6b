"""NumPy forms of the operators that constants most often pass through, since opening a session costs far more."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxtrt.ir.graph import Node, fill_value

# Takes the node, whose output has a static shape, and its inputs. Returns None for a case that it does not cover.
Kernel = Callable[..., Any]


def window(size: int, start: int, end: int, step: int) -> slice:
    """ONNX's Slice on one axis. Going backwards, it clamps a start before the first element and Python does not."""
    return slice(max(start, -size) if step < 0 else start, end, step)


def _slice(node: Node, data: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    index = [slice(None)] * data.ndim
    for place, axis in enumerate(range(len(starts)) if axes is None else axes):
        step = 1 if steps is None else int(steps[place])
        index[axis] = window(data.shape[axis], int(starts[place]), int(ends[place]), step)
    return data[tuple(index)]


def _reshape(node: Node, data: np.ndarray, *_: Any) -> np.ndarray:
    return data.reshape(node.outputs[0].shape)


def _cast(node: Node, data: np.ndarray, *_: Any) -> np.ndarray | None:
    target = node.outputs[0].dtype
    plain = all(dtype.name == "bfloat16" or _is_plain(dtype) for dtype in (data.dtype, target))
    return data.astype(target) if plain else None


def _is_plain(dtype: np.dtype) -> bool:
    return dtype.isbuiltin != 2 and dtype.kind in "biuf"


def _divide(node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind not in "iu":
        return a / b
    if not b.all():
        raise ZeroDivisionError
    return (a - np.fmod(a, b)) // b


def _range(node: Node, start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> np.ndarray | None:
    return np.arange(start.item(), limit.item(), delta.item()) if start.dtype.kind == "i" else None


def _fill(node: Node, shape: np.ndarray) -> np.ndarray:
    return np.full(node.outputs[0].shape, fill_value(node))


def _apply(function: Callable[..., Any]) -> Kernel:
    return lambda node, *inputs: function(*inputs)


# These only move the elements of their first input (Concat: of every input), so they work on entries too.
MOVES: dict[str, Kernel] = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshape),
    "Concat": lambda node, *parts: np.concatenate(parts, node.attrs["axis"]),
    "Expand": lambda node, data, _: np.broadcast_to(data, node.outputs[0].shape),
    "Gather": lambda node, data, indices: np.take(data, indices, node.attrs.get("axis", 0)),
    "Slice": _slice,
    "Transpose": lambda node, data: data.transpose(node.attrs.get("perm")),
}
KERNELS: dict[str, Kernel] = {
    **MOVES,
    "Abs": _apply(np.abs),
    "Add": _apply(np.add),
    "And": _apply(np.logical_and),
    "Cast": _cast,
    "Ceil": _apply(np.ceil),
    "ConstantOfShape": _fill,
    "Cos": _apply(np.cos),
    "Div": _divide,
    "Equal": _apply(np.equal),
    "Exp": _apply(np.exp),
    "Floor": _apply(np.floor),
    "Greater": _apply(np.greater),
    "GreaterOrEqual": _apply(np.greater_equal),
    "Less": _apply(np.less),
    "LessOrEqual": _apply(np.less_equal),
    "Log": _apply(np.log),
    "Max": lambda node, *inputs: functools.reduce(np.maximum, inputs),
    "Min": lambda node, *inputs: functools.reduce(np.minimum, inputs),
    "Mul": _apply(np.multiply),
    "Neg": _apply(np.negative),
    "Not": _apply(np.logical_not),
    "Or": _apply(np.logical_or),
    "Pow": lambda node, base, power: np.power(base, power) if base.dtype.kind == "f" else None,
    "Range": _range,
    "Reciprocal": _apply(np.reciprocal),
    "Relu": lambda node, data: np.maximum(data, 0),
    "Sin": _apply(np.sin),
    "Sqrt": _apply(np.sqrt),
    "Sub": _apply(np.subtract),
    "Tanh": _apply(np.tanh),
    "Where": _apply(np.where),
}
