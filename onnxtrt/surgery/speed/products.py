"""Linear layers: fewer and larger ones, with fewer transpositions around them."""

import dataclasses
from collections.abc import Callable

import numpy as np

from onnxtrt.surgery.emit import Emitter
from onnxtrt.surgery.ir import Node, Tensor, constant, graphs, producer
from onnxtrt.surgery.passes import Context, Kind, Replacement, graph_pass, rewrite
from onnxtrt.surgery.speed.layouts import RESHAPES
from onnxtrt.surgery.speed.patterns import Linear, permutation, sole_reader

_LINEAR = ("MatMul", "Gemm", "Add")
_ALIGNMENT = 8  # the tensor cores read 16 bytes at a time


@graph_pass("MatMul", "Gemm", kind=Kind.FOR_SPEED, accuracy="rounding")
def merge_projections(context: Context) -> int:
    """Computes three or more linear layers of one input, such as Q, K and V, as one product and a Split."""
    return _merge(context, lambda count: count > 2)


@graph_pass("MatMul", "Gemm", kind=Kind.FOR_SPEED, accuracy="rounding")
def merge_paired_products(context: Context) -> int:
    """Computes two linear layers of one input, such as a gate and what it gates, as one product and a Split."""
    return _merge(context, lambda count: count == 2)


def _merge(context: Context, wanted: Callable[[int], bool]) -> int:
    groups: dict[Node, dict[Node, Linear]] = {}
    for body in graphs(context.graph):
        by_input: dict[str, dict[Node, Linear]] = {}
        for node in body.nodes:
            layer = Linear.ending(node) if node.operator in _LINEAR else None
            if layer is not None and not layer.weight.shape[1] % _ALIGNMENT:
                by_input.setdefault(layer.x.name, {})[node] = layer
        groups |= {node: group for group in by_input.values() if wanted(len(group)) for node in group}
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
    """On every path, by way of nodes that only reshape or select."""
    return bool(tensor.outputs) and all(
        node.operator == "Transpose"
        or (node.operator in (*RESHAPES, "Gather") and _precedes_transpose(node.outputs[0]))
        for node in tensor.outputs
    )


@rewrite("Reshape", "Gather", kind=Kind.FOR_SPEED)
def split_after_heads(node: Node, op: Emitter) -> Replacement:
    """Cuts a packed Q, K, V product into heads before it is split, which takes one copying kernel instead of three.

    Reshape(Split(x)[i], [.., heads, width])  ->  Split(Reshape(x, [.., all heads, width]))[i]

    Each part writes the same two nodes, which are shared afterwards.
    """
    source, shape = producer(node.inputs[0], "Split", "Reshape"), node.outputs[0].shape
    if source is None or Linear.making(packed := source.inputs[0]) is None or not shape or None in shape:
        return None
    rank, width = len(packed.shape or ()), shape[-1]
    if len(shape) != rank + 1 or list(shape[:-2]) != list(packed.shape[:-1]) or not isinstance(width, int):
        return None
    if (node.op, source.op) == ("Reshape", "Split") and source.attrs.get("axis", 0) in (-1, rank - 1):
        if any(
            user.op != "Reshape" or (user.outputs[0].shape or [0])[-1] != width
            for part in source.outputs
            for user in part.outputs
        ):
            return None
        sizes = [part.shape[-1] if part.shape else None for part in source.outputs]
        index = [part.name for part in source.outputs].index(node.inputs[0].name)
    elif (node.op, source.op) == ("Gather", "Reshape") and node.attrs.get("axis", 0) in (-3, rank - 1):
        place, cut = constant(node.inputs[1]), node.inputs[0].shape
        if place is None or place.ndim or not cut or cut[-3] != 3:
            return None
        sizes, index = [packed.shape[-1] // 3] * 3, int(place)
    else:
        return None
    if len(sizes) < 3 or not width or not all(isinstance(size, int) and not size % width for size in sizes):
        return None
    heads = [size // width for size in sizes]
    return op.Split(op.Reshape(packed, [*[0] * (rank - 1), sum(heads), width]), heads, axis=-2, outputs=len(heads))[
        index
    ]
