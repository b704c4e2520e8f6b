"""What is known about the tensors of a graph beyond their types."""

from __future__ import annotations

import math

import numpy as np

from onnxtrt.ir.analysis.polynomial import Entry, Polynomial, symbol
from onnxtrt.ir.graph import Constant, Tensor, static_shape

_TRACKED_ELEMENTS = 64
_TRACKED_TYPES = (np.dtype(np.int64), np.dtype(np.int32), np.dtype(bool))


class Facts:
    """`values` has the tensors that are constant in effect, and `partial` the entries of those made of sizes."""

    def __init__(self) -> None:
        self.values: dict[str, np.ndarray] = {}
        self.partial: dict[str, np.ndarray] = {}
        self._polynomials: dict[str, Polynomial] = {}

    def value(self, tensor: Tensor | None) -> np.ndarray | None:
        if tensor is None:
            return None
        return tensor.values if isinstance(tensor, Constant) else self.values.get(tensor.name)

    def entries(self, tensor: Tensor | None) -> np.ndarray | None:
        """An array of Entry objects, for a tensor that is small enough to be a shape."""
        if tensor is None or not is_tracked(tensor):
            return None
        if (values := self.value(tensor)) is not None:
            return values.astype(object)
        return self.partial[tensor.name] if tensor.name in self.partial else np.full(tensor.shape, None)

    def vector(self, tensor: Tensor | None) -> list[Entry] | None:
        entries = self.entries(tensor)
        return None if entries is None else entries.ravel().tolist()

    def dims(self, tensor: Tensor) -> list[Entry] | None:
        if tensor.shape is None:
            return None
        return [self._polynomials.get(size) or symbol(size) if isinstance(size, str) else size for size in tensor.shape]

    def label(self, entry: Entry) -> int | str | None:
        """An entry in the form that a tensor's shape holds."""
        if isinstance(entry, Polynomial):
            self._polynomials.setdefault(name := str(entry), entry)
            return name
        return None if entry is None or entry < 0 else int(entry)

    def record(self, tensor: Tensor, entries: np.ndarray) -> None:
        if not all(isinstance(entry, int) for entry in entries.flat):
            self.partial[tensor.name] = entries
        elif all(abs(entry) < 2**63 for entry in entries.flat):
            self.values[tensor.name] = entries.astype(np.int64).astype(tensor.dtype)

    def forget(self, tensor: Tensor) -> None:
        self.values.pop(tensor.name, None)
        self.partial.pop(tensor.name, None)


def is_tracked(tensor: Tensor) -> bool:
    if tensor.dtype is None or tensor.dtype not in _TRACKED_TYPES:
        return False
    shape = static_shape(tensor)
    return shape is not None and math.prod(shape) <= _TRACKED_ELEMENTS
