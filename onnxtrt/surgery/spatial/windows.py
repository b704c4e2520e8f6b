"""The geometry of a sliding window, one axis at a time."""

from __future__ import annotations

import dataclasses

from onnxtrt.ir.emit import Emitter, Size
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.surgery.indexing.idioms import ceil_div, iota


@dataclasses.dataclass(frozen=True)
class Window:
    """A window of `taps` that slides along an axis of length `size`, padded by `before` and `after`."""

    size: Size
    taps: int
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0
    ceil_mode: bool = False

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def reach(self, op: Emitter) -> Size:
        """The end padding with which rounding down gives as many windows as this mode does.

        Rounding up adds a window that overhangs, unless it would start beyond the data.
        """
        if not self.ceil_mode:
            return self.after
        return op.size("Min", op.size("Add", self.after, self.stride - 1), self.extent - 1)

    def count(self, op: Emitter) -> Size:
        padded = op.size("Add", self.before, self.reach(op), self.stride - self.extent, self.size)
        return op.size("Div", padded, self.stride)

    def positions(self, op: Emitter) -> Tensor:
        """[windows, taps]: the index that each tap reads. Those in the padding are out of range."""
        starts = op.Sub(op.Mul(iota(op, self.count(op), 0, 2), self.stride), self.before)
        return op.Add(starts, op.Mul(iota(op, self.taps, 1, 2), self.dilation))


def has_explicit_pads(node: Node) -> bool:
    """Whether `auto_pad` adds no padding of its own."""
    return node.attrs.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")


def windows_of(node: Node, op: Emitter, sizes: list[Size], kernel: list[int]) -> list[Window]:
    """One window for each spatial axis, from the attributes that pooling and convolution have in common."""
    rank, padding = len(kernel), node.attrs.get("auto_pad", "NOTSET")
    strides, dilations = node.attrs.get("strides") or [1] * rank, node.attrs.get("dilations") or [1] * rank
    pads = (padding == "NOTSET" and node.attrs.get("pads")) or [0] * 2 * rank
    ceil_mode = bool(node.attrs.get("ceil_mode", 0))
    windows = [
        Window(size, kernel[axis], strides[axis], dilations[axis], pads[axis], pads[rank + axis], ceil_mode)
        for axis, size in enumerate(sizes)
    ]
    if padding.startswith("SAME"):
        return [_same(op, window, padding == "SAME_UPPER") for window in windows]
    return windows


def _same(op: Emitter, window: Window, upper: bool) -> Window:
    covered = op.size("Mul", ceil_div(op, window.size, window.stride), window.stride)
    total = op.size("Max", op.size("Sub", op.size("Add", covered, window.extent - window.stride), window.size), 0)
    less = op.size("Div", total, 2)
    more = op.size("Sub", total, less)
    return dataclasses.replace(window, before=less if upper else more, after=more if upper else less, ceil_mode=False)
