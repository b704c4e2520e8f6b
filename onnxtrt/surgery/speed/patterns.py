"""What the rewrites for speed look for: constant operands, linear layers and plain convolutions."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Node, Tensor, constant, producer
from onnxtrt.surgery.spatial.windows import has_explicit_pads

HIDDEN_SCORE = -1e4  # a weight of exp(-10000) is 0 in every type
_FLOATS = ("float32", "float16", "bfloat16")
ALIGNMENT = 8  # the tensor cores read 16 bytes at a time
FEW_CHANNELS = 4
TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)  # where an image's channels go
_SMALLEST_IMAGE = 56 * 56  # pixels; below this an added kernel launch costs more than a repacking saves


def sole_reader(tensor: Tensor, *operators: str) -> Node | None:
    """The only node that reads the tensor's values, if it is one of `operators` or none are given."""
    readers = [node for node in dict.fromkeys(tensor.outputs) if node.operator != "Shape"]
    return readers[0] if len(readers) == 1 and (not operators or readers[0].operator in operators) else None


def either_order(node: Node) -> Iterator[tuple[Tensor, Tensor]]:
    first, second = node.inputs
    yield first, second
    if node.op in ("Add", "Mul"):
        yield second, first


def with_constant(node: Node | None) -> tuple[Tensor, np.ndarray] | None:
    """`x` and `c` of a binary node `x op c`, where the floats `c` are constant and do not raise the rank."""
    for x, other in either_order(node) if node is not None else ():
        values = constant(other)
        if values is not None and values.dtype.name in _FLOATS and values.ndim <= len(x.shape or ()):
            return x, values
    return None


def unscaled(tensor: Tensor) -> tuple[Tensor, float]:
    """The tensor before any multiplications or divisions by a number, and what they amount to."""
    factor = 1.0
    while found := with_constant(node := producer(tensor, "Mul", "Div")):
        if node is None or found[1].size != 1 or not 0 < abs(number := float(found[1].item())) < np.inf:
            break
        tensor, factor = found[0], factor * (number if node.op == "Mul" else 1 / number)
    return tensor, factor


def along(values: np.ndarray, axis: int, size: int) -> np.ndarray | None:
    """A broadcast constant as a vector of `size`, if it varies only along `axis`, which counts from the end."""
    length = values.shape[axis] if values.ndim >= -axis else 1
    return np.broadcast_to(values.ravel(), size) if values.size == length and length in (1, size) else None


def permutation(node: Node) -> list[int]:
    """The `perm` of a Transpose, or an empty list if it is not known."""
    return list(node.attrs.get("perm") or range(len(node.inputs[0].shape or ()))[::-1])


@dataclasses.dataclass(frozen=True)
class Linear:
    """`x @ weight + bias`, with constants of shapes [K, N] and [N]."""

    x: Tensor
    weight: np.ndarray
    bias: np.ndarray | None = None

    @classmethod
    def making(cls, tensor: Tensor) -> Linear | None:
        if (node := producer(tensor, "Add", "MatMul", "Gemm")) is None:
            return None
        if node.op == "Add":
            found = with_constant(node)
            if found is None or sole_reader(found[0]) is not node or producer(found[0], "MatMul") is None:
                return None
            plain = cls.making(found[0])
            bias = None if plain is None else along(found[1], -1, plain.weight.shape[1])
            return None if plain is None or bias is None else cls(plain.x, plain.weight, bias)
        x, weight = node.inputs[0], constant(node.inputs[1])
        if weight is None or weight.ndim != 2 or weight.dtype.name not in _FLOATS or len(x.shape or ()) < 2:
            return None
        if node.attrs.get("transA") or node.attrs.get("alpha", 1) != 1 or node.attrs.get("beta", 1) != 1:
            return None
        weight = weight.T if node.attrs.get("transB") else weight
        if node.input(2) is None:
            return cls(x, weight)
        bias = constant(node.inputs[2])
        bias = None if bias is None else along(bias, -1, weight.shape[1])
        return None if bias is None else cls(x, weight, bias)

    @classmethod
    def ending(cls, node: Node) -> Linear | None:
        """The layer whose last node this is: a MatMul that a bias follows is not."""
        add = sole_reader(node.outputs[0], "Add")
        return None if add is not None and cls.making(add.outputs[0]) else cls.making(node.outputs[0])

    def emit(self, op: Emitter) -> Tensor:
        product = op.MatMul(self.x, self.weight)
        return product if self.bias is None else op.Add(product, self.bias)


@dataclasses.dataclass(frozen=True)
class Convolution:
    """An undilated 2-D convolution with constant weights and explicit `pads`: top, left, bottom, right."""

    x: Tensor
    weight: np.ndarray
    bias: np.ndarray | None = None
    strides: tuple[int, ...] = (1, 1)
    pads: tuple[int, ...] = (0, 0, 0, 0)
    group: int = 1

    @classmethod
    def making(cls, tensor: Tensor) -> Convolution | None:
        if (node := producer(tensor, "Conv")) is None or not has_explicit_pads(node):
            return None
        weight, bias = constant(node.inputs[1]), constant(node.input(2))
        if weight is None or weight.ndim != 4 or (bias is None) != (node.input(2) is None):
            return None
        if set(node.attrs.get("dilations", [1])) != {1} or weight.dtype.name not in _FLOATS:
            return None
        strides, pads = node.attrs.get("strides", (1, 1)), node.attrs.get("pads", (0, 0, 0, 0))
        return cls(node.inputs[0], weight, bias, tuple(strides), tuple(pads), node.attrs.get("group", 1))

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.weight.shape[2:]

    def emit(self, op: Emitter) -> Tensor:
        return op.Conv(
            self.x, self.weight, self.bias, strides=list(self.strides), pads=list(self.pads), group=self.group
        )


def large_convolution(node: Node) -> Convolution | None:
    """An ungrouped convolution over an image that is not known to be small."""
    conv = Convolution.making(node.outputs[0])
    if conv is None or conv.group != 1 or conv.x.shape is None:
        return None
    return conv if math.prod(image_size(conv.x) or [_SMALLEST_IMAGE]) >= _SMALLEST_IMAGE else None


def image_size(tensor: Tensor) -> tuple[int, ...] | None:
    """The height and width, if they are known now."""
    size = tuple(tensor.shape[2:]) if tensor.shape is not None else ()
    return size if len(size) == 2 and all(isinstance(extent, int) for extent in size) else None


def image_padding(tensor: Tensor) -> tuple[Tensor, str, tuple[int, ...]] | None:
    """The image, the mode ("zeros" for a constant 0) and the amounts, if the tensor is an image padded at its sides."""
    if (node := producer(tensor, "Pad")) is None or node.input(3) is not None:
        return None
    amounts, mode = constant(node.inputs[1]), node.attrs.get("mode", "constant")
    if amounts is None or amounts.shape != (8,) or amounts.min() < 0 or amounts[[0, 1, 4, 5]].any():
        return None
    value = constant(node.input(2))
    if mode == "constant" and (node.input(2) is None or (value is not None and not value.any())):
        mode = "zeros"
    return node.inputs[0], mode, tuple(amounts[[2, 3, 6, 7]].tolist())


def upsampling(tensor: Tensor) -> int | None:
    """The factor, if the tensor is an image whose every pixel was repeated along both axes."""
    if (node := producer(tensor, "Resize")) is None or node.attrs.get("mode", "nearest") != "nearest":
        return None
    how = (
        node.attrs.get("coordinate_transformation_mode", "half_pixel"),
        node.attrs.get("nearest_mode", "round_prefer_floor"),
    )
    if how != ("asymmetric", "floor") and not (how[0] == "half_pixel" and how[1].startswith("round")):
        return None
    scales, small, large = constant(node.input(2)), node.inputs[0].shape, tensor.shape
    if scales is not None and scales.size == 4 and "axes" not in node.attrs:
        factors = scales.tolist()
    elif node.input(3) is not None and image_size(tensor) and image_size(node.inputs[0]) and None not in small:
        factors = [small[0] == large[0], small[1] == large[1], large[2] / small[2], large[3] / small[3]]
    else:
        return None
    return next((scale for scale in (2, 3, 4) if factors == [1, 1, scale, scale]), None)
