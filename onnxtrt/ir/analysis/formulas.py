"""A graph's sizes as formulas of its inputs' dimensions, for people to read, with their values at given sizes.

The sweep gives a size that is not a polynomial a new symbol where it first appears. This follows such symbols back
through strides and broadcasts.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

from onnxtrt.core.signature import evaluate
from onnxtrt.ir.analysis import analyse
from onnxtrt.ir.analysis.polynomial import Bounded, Entry, Polynomial
from onnxtrt.ir.graph import Graph, Node

_WINDOWS = ("AveragePool", "Conv", "LpPool", "MaxPool")
_BROADCASTS = ("Add", "And", "Div", "Equal", "Greater", "Less", "Max", "Min", "Mul", "Or", "Pow", "Sub", "Sum", "Where")
_LONGEST = 80  # characters; a longer formula helps nobody


@dataclasses.dataclass(frozen=True)
class Size:
    """`(base + offset) // divisor`, which one stride after another keeps in this form. `value` is that of `base`."""

    base: str
    value: int
    offset: int = 0
    divisor: int = 1

    def __int__(self) -> int:
        return (self.value + self.offset) // self.divisor

    def __str__(self) -> str:
        text = f"{self.base} {'+' if self.offset > 0 else '-'} {abs(self.offset)}" if self.offset else self.base
        return text if self.divisor == 1 else f"{_grouped(text)} // {self.divisor}"

    def strided(self, offset: int, stride: int) -> Size:
        return Size(self.base, self.value, self.offset + offset * self.divisor, self.divisor * stride)


class Formulas:
    """`inputs` has, for each symbol in the shapes of the graph's inputs, its name for the reader and its value."""

    def __init__(self, graph: Graph, inputs: Mapping[Bounded, Size]) -> None:
        self._facts = analyse(graph, list(inputs))
        self._inputs = {str(name): size for name, size in inputs.items()}
        self._symbols = dict(self._inputs)
        self.tensors = {tensor.name: tensor for node in graph.nodes for tensor in (*node.inputs, *node.outputs)}
        for node in graph.nodes:
            for tensor in node.outputs:
                for axis, label in enumerate(tensor.shape or ()):
                    if isinstance(label, str) and label not in self._symbols:
                        is_new = label == f"{tensor.name}.{axis}"
                        found = self._derived(node, axis) if is_new else self._declared(label) if node.domain else None
                        self._symbols |= {label: found} if found else {}

    def of(self, name: str) -> list[Size | None] | None:
        """None for a size that is not known, and for a rank that is not."""
        dims = self._facts.dims(self.tensors[name]) if name in self.tensors else None
        return None if dims is None else list(map(self._size, dims))

    def _size(self, entry: Entry) -> Size | None:
        if not isinstance(entry, Polynomial):
            return None if entry is None else Size(str(entry), int(entry))
        if not all(name in self._symbols for names, _ in entry.terms for name in names):
            return None
        offset = sum(count for names, count in entry.terms if not names)
        terms = [([self._symbols[name] for name in names], count) for names, count in entry.terms if names]
        if len(terms) == 1 and len(terms[0][0]) == terms[0][1] == 1:
            return terms[0][0][0].strided(offset, 1)
        texts = (" * ".join([str(count)] * (count != 1) + [_grouped(str(x)) for x in sizes]) for sizes, count in terms)
        value = sum(count * math.prod(map(int, sizes)) for sizes, count in terms)
        return Size(" + ".join(texts).replace("+ -", "- "), value, offset)

    def _declared(self, label: str) -> Size | None:
        """A PyTorch operator declares its results' sizes as expressions of the inputs' symbols."""
        try:
            value = int(evaluate(label, {name: int(size) for name, size in self._inputs.items()}))
        except (ArithmeticError, SyntaxError, ValueError):
            return None
        return Size(re.sub(r"\w+", lambda word: str(self._inputs.get(word[0], word[0])), label), value)

    def _derived(self, node: Node, axis: int) -> Size | None:
        shapes = [self.of(tensor.name) for tensor in node.inputs if tensor.name]
        if not shapes or shapes[0] is None:
            return None
        if node.operator in _BROADCASTS and None not in shapes:
            axis -= len(node.outputs[0].shape)
            sizes = {shape[axis] for shape in shapes if shape and len(shape) >= -axis} - {Size("1", 1)}
            return sizes.pop() if len(sizes) == 1 else None
        if node.operator not in (*_WINDOWS, "ConvTranspose") or axis < 2 or (size := shapes[0][axis]) is None:
            return None
        return _after_window(node, size, axis - 2, len(shapes[0]) - 2)


def spelled(sizes: Sequence[Size | None] | None) -> str:
    if sizes is None:
        return "?"
    return f"[{', '.join('?' if size is None or len(str(size)) > _LONGEST else str(size) for size in sizes)}]"


def _after_window(node: Node, size: Size, place: int, count: int) -> Size | None:
    attrs = node.attrs
    kernel = attrs.get("kernel_shape") or (node.inputs[1].shape or ())[2:]
    if len(kernel) != count or not isinstance(kernel[place], int) or "output_shape" in attrs:
        return None
    stride, pads = attrs.get("strides", [1] * count)[place], attrs.get("pads", [0] * 2 * count)[place::count]
    reach = (kernel[place] - 1) * attrs.get("dilations", [1] * count)[place] + 1
    is_same = attrs.get("auto_pad", "").startswith("SAME")
    if node.operator == "ConvTranspose":
        offset = 0 if is_same else reach - stride - sum(pads) + attrs.get("output_padding", [0] * count)[place]
        if stride == 1:
            return size.strided(offset, 1)
        return Size(f"{stride} * {_grouped(str(size))}", stride * int(size), offset)
    if is_same:
        return size.strided(stride - 1, stride)
    offset = sum(pads) - reach + stride
    if attrs.get("ceil_mode"):  # but no window starts in the padding
        offset = min(offset + stride - 1, pads[0] + stride - 1)
    return size.strided(offset, stride)


def _grouped(text: str) -> str:
    return f"({text})" if " " in text else text
