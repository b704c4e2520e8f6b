"""Chains of reshapes, transpositions and selections, reduced to one of each.

The source is cut into factors, which a reshape regroups, a transposition reorders and a selection drops.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, constant, producer, static_shape
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import LARGEST_RANK
from onnxtrt.surgery.speed.patterns import permutation, sole_reader

RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")


@dataclasses.dataclass(frozen=True)
class _Factor:
    """`stride` counts elements of the source."""

    size: int
    stride: int


@rewrite(*RESHAPES, "Transpose", "Gather", kind=Kind.FOR_SPEED)
def merge_layout_chains(node: Node, op: Emitter) -> Replacement:
    """Reduces a chain of reshapes, transpositions and constant selections of fixed shapes to the fewest nodes."""
    result = node.outputs[0]
    if not _is_layout_step(node) or (result.outputs and all(map(_is_layout_step, result.outputs))):
        return None
    chain = [node]
    while (
        (earlier := producer(chain[0].inputs[0])) is not None
        and _is_layout_step(earlier)
        and _is_private(earlier.outputs[0])
    ):
        chain.insert(0, earlier)
    for start in range(len(chain) - 1):
        if (traced := _trace(chain[start:])) is not None:
            return _emit(chain[start:], *traced, op)
    return None


def _is_layout_step(node: Node) -> bool:
    if node.operator == "Gather":
        index = constant(node.inputs[1])
        if index is None or index.ndim:
            return False
    elif node.operator != "Transpose" and node.operator not in RESHAPES:
        return False
    shapes = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    return all(shape is not None and 0 not in shape for shape in shapes)


def _is_private(tensor: Tensor) -> bool:
    """Whether nothing needs the tensor as a whole, once each of its readers has a chain of its own."""
    return sole_reader(tensor) is not None or all(
        node.op == "Gather" and _is_layout_step(node) for node in tensor.outputs
    )


def _grouped(factors: Sequence[_Factor], shape: Sequence[int]) -> list[list[_Factor]] | None:
    """The factors of each axis, split where an axis ends inside one. None if it ends where none can be split."""
    waiting, axes = _joined(factors), []
    for size in shape:
        axes.append(axis := list[_Factor]())
        while size > 1:
            factor = waiting.pop(0)
            if factor.size > size and not factor.size % size:
                waiting.insert(0, rest := _Factor(factor.size // size, factor.stride))
                factor = _Factor(size, rest.size * rest.stride)
            if size % factor.size:
                return None
            axis.append(factor)
            size //= factor.size
    return axes


def _joined(factors: Sequence[_Factor]) -> list[_Factor]:
    """The factors, with neighbours merged if they are neighbours in the source too."""
    joined: list[_Factor] = []
    for factor in factors:
        if joined and joined[-1].stride == factor.size * factor.stride:
            factor = _Factor(joined.pop().size * factor.size, factor.stride)
        joined.append(factor)
    return joined


def _trace(chain: Sequence[Node]) -> tuple[list[_Factor], dict[_Factor, int]] | None:
    """The factors of the result in order, and the index chosen in each of the others."""
    factors, chosen = [_Factor(math.prod(chain[0].inputs[0].shape), 1)], dict[_Factor, int]()
    for node in chain:
        if node.op in RESHAPES:
            continue
        if (axes := _grouped(factors, node.inputs[0].shape)) is None:
            return None
        if node.op == "Transpose":
            axes = [axes[axis] for axis in permutation(node)]
        else:
            dropped = axes.pop(node.attrs.get("axis", 0))
            if len(dropped) > 1:
                return None
            chosen |= {factor: int(node.inputs[1].values) % factor.size for factor in dropped}
        factors = list(itertools.chain(*axes))
    return [factor for factor in _joined(factors) if factor.size > 1], chosen


def _emit(chain: Sequence[Node], factors: list[_Factor], chosen: dict[_Factor, int], op: Emitter) -> Tensor | None:
    x, shape = chain[0].inputs[0], list(chain[-1].outputs[0].shape)
    # Cut as the result is, if that is possible, to save the last Reshape. An axis of size 1 sorts anywhere.
    axes = _grouped(factors, shape)
    if axes is not None and all(len(axis) <= 1 for axis in axes):
        factors = [axis[0] if axis else _Factor(1, math.prod(x.shape) + place) for place, axis in enumerate(axes)]
    source = sorted([*factors, *chosen], key=lambda factor: (factor.size > 1, -factor.stride * (factor.size > 1)))
    order = [[factor for factor in source if factor not in chosen].index(factor) for factor in factors]
    moved = [axis for axis, factor in zip(order, factors, strict=True) if factor.size > 1]
    transposes = moved != sorted(moved)
    cuts = bool(chosen or transposes) and [factor.size for factor in source] != list(x.shape)
    reached = [factor.size for factor in factors] if transposes else [f.size for f in source if f not in chosen]
    reshapes = (reached if chosen or transposes else list(x.shape)) != shape
    steps = [node.op for node in chain if node.op not in RESHAPES]
    saved = steps.count("Transpose") - transposes + (("Transpose", "Gather") in itertools.pairwise(steps))
    if len(source) > LARGEST_RANK or (saved, len(chain)) <= (0, cuts + len(chosen) + transposes + reshapes):
        return None
    x = op.Reshape(x, [factor.size for factor in source]) if cuts else x
    for axis, factor in reversed(list(enumerate(source))):
        x = op.Gather(x, op.const(chosen[factor], "int64"), axis=axis) if factor in chosen else x
    x = op.Transpose(x, perm=order) if transposes else x
    return op.Reshape(x, op.const(shape, "int64")) if reshapes else x
