"""Linear layers: fewer and larger ones, with fewer transpositions around them."""

import dataclasses
import math

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, constant, graphs, number, producer
from onnxtrt.ir.passes import Context, Kind, Replacement, graph_pass, rewrite
from onnxtrt.surgery.speed.layouts import RESHAPES
from onnxtrt.surgery.speed.patterns import ALIGNMENT, Linear, permutation, sole_reader

_LINEAR = ("MatMul", "Gemm", "Add")


@graph_pass("MatMul", "Gemm", kind=Kind.FOR_SPEED, accuracy="rounding")
def merge_projections(context: Context) -> int:
    """Computes three or more linear layers of one input, such as Q, K and V, as one product and a Split."""
    groups: dict[Node, dict[Node, Linear]] = {}
    for body in graphs(context.graph):
        by_input: dict[str, dict[Node, Linear]] = {}
        for node in body.nodes:
            layer = Linear.ending(node) if node.operator in _LINEAR else None
            if layer is not None and not layer.weight.shape[1] % ALIGNMENT:
                by_input.setdefault(layer.x.name, {})[node] = layer
        groups |= {node: group for group in by_input.values() if len(group) > 2 for node in group}
    parts: dict[Node, Tensor] = {}

    def rule(node: Node, op: Emitter) -> Replacement:
        if node not in parts:
            layers = list(groups[node].values())
            sizes = [layer.weight.shape[1] for layer in layers]
            weight = np.concatenate([layer.weight for layer in layers], axis=1)
            biases = [np.zeros_like(layer.weight[0]) if layer.bias is None else layer.bias for layer in layers]
            bias = np.concatenate(biases) if any(layer.bias is not None for layer in layers) else None
            # An earlier merge may have replaced the input that was recorded.
            current = Linear.making(node.outputs[0]) or layers[0]
            merged = Linear(current.x, weight, bias).emit(op)
            parts.update(zip(groups[node], op.Split(merged, sizes, axis=-1, outputs=len(sizes)), strict=True))
        return parts[node]

    return context.apply_rule(rule, groups.__contains__) if groups else 0


@rewrite("Reshape", kind=Kind.FOR_SPEED, accuracy="rounding")
def unflatten_gemm(node: Node, op: Emitter) -> Replacement:
    """Moves the Reshape that restores a Gemm's batch axes ahead of it, to merge with the one that joined them."""
    rows, shape = node.inputs[0], node.outputs[0].shape
    layer = Linear.making(rows) if producer(rows, "Gemm") and sole_reader(rows) is node else None
    if layer is None or not producer(layer.x, *RESHAPES) or not shape or shape[-1] != layer.weight.shape[1]:
        return None
    if len(shape) < 3 or not all(isinstance(size, int) and size for size in shape):
        return None
    return dataclasses.replace(layer, x=op.Reshape(layer.x, [*shape[:-1], len(layer.weight)])).emit(op)


def _keeps_last_axis(transpose: Node | None) -> bool:
    order = permutation(transpose) if transpose is not None else []
    return bool(order) and order[-1] == len(order) - 1


@rewrite(*_LINEAR, "Transpose", kind=Kind.FOR_SPEED, accuracy="rounding")
def gather_transposes(node: Node, op: Emitter) -> Replacement:
    """Moves a Transpose of the batch axes across a linear layer to join one on the other side.

    torch.nn.MultiheadAttention puts the sequence first before its projections and back after them.
    """
    if node.op == "Transpose":
        layer = Linear.making(node.inputs[0]) if sole_reader(node.inputs[0]) is node else None
        if layer is None or not _keeps_last_axis(node) or not _follows_transpose(layer.x):
            return None
        return dataclasses.replace(layer, x=op.Transpose(layer.x, perm=permutation(node))).emit(op)
    layer = Linear.ending(node)
    before = producer(layer.x, "Transpose") if layer is not None and sole_reader(layer.x) else None
    if layer is None or before is None or not _keeps_last_axis(before) or not _precedes_transpose(node.outputs[0]):
        return None
    return op.Transpose(dataclasses.replace(layer, x=before.inputs[0]).emit(op), perm=permutation(before))


def _follows_transpose(tensor: Tensor) -> bool:
    while sole_reader(tensor) and (node := producer(tensor, *RESHAPES)) is not None:
        tensor = node.inputs[0]
    return bool(sole_reader(tensor) and producer(tensor, "Transpose"))


def _precedes_transpose(tensor: Tensor) -> bool:
    """Whether every use of the tensor reaches a Transpose, by way of nodes that only reshape or select."""
    return bool(tensor.outputs) and all(
        node.operator == "Transpose"
        or (node.operator in (*RESHAPES, "Gather") and _precedes_transpose(node.outputs[0]))
        for node in tensor.outputs
    )


@rewrite("Reshape", "Gather", kind=Kind.FOR_SPEED)
def split_after_heads(node: Node, op: Emitter) -> Replacement:
    """Cuts a packed Q, K, V product into heads before it is split, which takes one copying kernel instead of three.

    Reshape(x[.., a:b], [.., heads, width])  ->  Reshape(x, [.., all heads, width])[.., a / width:b / width, :]

    Each part writes the same Reshape, which is shared afterwards.
    """
    source, shape = producer(node.inputs[0], "Split", "Slice", "Reshape"), list(node.outputs[0].shape or ())
    if source is None or Linear.making(packed := source.inputs[0]) is None or None in shape or packed.shape is None:
        return None
    *outer, total = packed.shape
    if shape[:-2] != outer or len(shape) != len(outer) + 2 or not all(isinstance(n, int) and n for n in shape[-2:]):
        return None
    heads, width = shape[-2:]
    start = _first_column(node, source)
    if start is None or start % width or not isinstance(total, int) or total % width or total <= heads * width:
        return None
    cut = op.Reshape(packed, [*[0] * len(outer), total // width, width])
    return op.Slice(cut, [start // width], [start // width + heads], [-2])


def _first_column(node: Node, source: Node) -> int | None:
    """Where, on the last axis of what `source` reads, the adjacent values that `node` makes begin."""
    packed, part = source.inputs[0].shape, node.inputs[0].shape
    if part is None or (node.op == "Gather") != (source.op == "Reshape"):
        return None
    if node.op == "Gather":
        place = constant(node.inputs[1])
        thirds = node.attrs.get("axis", 0) in (-3, len(part) - 3) and part[-3] == 3
        return int(place) % 3 * math.prod(part[-2:]) if thirds and place is not None and not place.ndim else None
    if source.op == "Split":
        sizes = [(tensor.shape or [None])[-1] for tensor in source.outputs]
        index = [tensor.name for tensor in source.outputs].index(node.inputs[0].name)
        last = source.attrs.get("axis", 0) in (-1, len(packed) - 1)
        return sum(sizes[:index]) if last and all(isinstance(size, int) for size in sizes) else None
    numbers = list(map(number, source.inputs[1:]))
    if len(numbers) < 3 or None in numbers:
        return None
    start, end, axis, *step = numbers
    plain = axis in (-1, len(packed) - 1) and step in ([], [1]) and isinstance(packed[-1], int)
    return range(packed[-1])[start:end].start if plain else None
