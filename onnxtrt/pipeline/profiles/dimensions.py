"""The dynamic dimensions of a part's inputs, and the graph's shapes and work at given sizes of them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from onnxtrt.core.flops import MATRIX_OPERATORS, flops
from onnxtrt.core.network import Feed, Network, Shape
from onnxtrt.core.signature import Signature
from onnxtrt.ir.graph import static_shape
from onnxtrt.ir.padding import analysed
from onnxtrt.samples.sizes import Sizes

# A kernel with this much arithmetic takes about as long as starting it does. It follows from the times of ResNet-50
# and BERT-base at their smallest shapes, and is halved because most cards are slower than the one that they ran on.
_FLOPS_PER_LAUNCH = 1e9
_FLOPS_PER_ELEMENT = 20  # what an operator costs that only reads and writes, given that most of them are fused
_NODES_PER_KERNEL = 10


class Dimensions:
    """`axes` has a size or the name of a dimension for each axis of each input.

    Dimensions that have one range and are equal in all `feeds` count as one, since many files name each axis anew.
    That is safe: a call in which they differ is not padded, and matches no fixed profile.
    """

    def __init__(self, signature: Signature, feeds: Sequence[Feed]) -> None:
        self._signature = signature
        self.axes: dict[str, list[int | str]] = {}
        self.ranges: dict[str, tuple[int, int]] = {}
        self.usual: Sizes = {}
        names: dict[object, str] = {}
        for spec in signature.inputs:
            self.axes[spec.name] = axes = list[int | str](spec.low)
            own = set[str]()
            for axis, (low, usual, high) in enumerate(zip(spec.low, spec.opt, spec.high, strict=True)):
                if low != high:
                    look = low, high, *(feed[spec.name].shape[axis] for feed in feeds)
                    symbol, place = spec.symbols[axis], f"{spec.name}.shape[{axis}]"
                    name = names.get(symbol) or (names[look] if names.get(look, place) not in (*own, place) else place)
                    axes[axis] = names[symbol or place] = name
                    names.setdefault(look, name)
                    own.add(name)
                    least, most = self.ranges.get(name, (low, high))
                    self.ranges[name] = max(least, low), min(most, high)
                    self.usual.setdefault(name, usual)

    def shapes(self, sizes: Mapping[str, int]) -> dict[str, Shape]:
        return {name: tuple(sizes[x] if isinstance(x, str) else x for x in axes) for name, axes in self.axes.items()}

    def sizes_in(self, feed: Feed) -> Sizes:
        pairs = (pair for name, axes in self.axes.items() for pair in zip(axes, feed[name].shape, strict=True))
        return {axis: size for axis, size in pairs if isinstance(axis, str)}

    def allows(self, sizes: Mapping[str, int]) -> bool:
        return all(sizes.values()) and self._signature.problem(self.shapes(sizes)) is None


def shapes_inside(network: Network, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
    """The shape of every tensor for which it follows from those of the inputs."""
    graph = analysed(network, inputs, {}).graph
    tensors = (tensor for node in graph.nodes for tensor in (*node.inputs, *node.outputs) if tensor.name)
    return dict(inputs) | {tensor.name: shape for tensor in tensors if (shape := static_shape(tensor)) is not None}


def load(network: Network, inputs: Mapping[str, Shape]) -> float:
    """Roughly how long the graph computes at these shapes, over how long it takes to start its kernels."""
    shapes = shapes_inside(network, inputs)
    products = [node.op_type in MATRIX_OPERATORS for node in network.nodes]
    work = (
        flops(n, shapes) * (1 if big else _FLOPS_PER_ELEMENT) for n, big in zip(network.nodes, products, strict=True)
    )
    return math.fsum(work) / (_FLOPS_PER_LAUNCH * max(sum(products), len(products) / _NODES_PER_KERNEL, 1))
