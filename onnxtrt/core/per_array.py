"""Doing something once for each weight, although many forms of a network share it."""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")


class PerArray(Generic[T]):
    """Computes a value once for each array, and keeps it for as long as something else keeps the array alive."""

    def __init__(self, compute: Callable[[np.ndarray], T]) -> None:
        self._compute = compute
        self._known: dict[int, tuple[weakref.ref[np.ndarray], T]] = {}

    def __getitem__(self, array: np.ndarray) -> T:
        known, key = self._known, id(array)
        if key not in known:
            known[key] = weakref.ref(array, lambda _: known.pop(key, None)), self._compute(array)
        return known[key][1]

    def clear(self) -> None:
        self._known.clear()
