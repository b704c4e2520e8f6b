"""Whatever a job returns, as named arrays that can be compared."""

from __future__ import annotations

import numbers
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from onnxtrt import generation
from onnxtrt.capture.eager import slots
from onnxtrt.core.network import Feed
from onnxtrt.core.tensors import to_numpy


def as_arrays(result: Any) -> Feed:
    """Plain values at the same place in the items of a list make one array, such as `result.*.score`.

    Text becomes its checksum, and the pixels of an image object become fractions, which may be off by a rounding.
    """
    arrays: Feed = {}
    columns: dict[str, list[Any]] = {}
    for path, column, value in _leaves(result, "result", "result", frozenset()):
        if isinstance(value, np.ndarray):
            arrays[path] = value
        else:
            columns.setdefault(column, []).append(value)
    return arrays | {name: np.array(values) for name, values in columns.items()}


def _leaves(value: Any, path: str, column: str, outer: frozenset[int]) -> Iterator[tuple[str, str, Any]]:
    if id(value) in outer or isinstance(value, torch.nn.Module) or generation.is_cache(value):
        return
    if isinstance(value, torch.Tensor):
        yield path, column, to_numpy(value.detach().to_dense()).copy()
    elif isinstance(value, np.ndarray) and value.dtype.kind not in "OSU":
        yield path, column, value.copy()
    elif isinstance(value, str | bytes):
        yield path, column, zlib.crc32(repr(value).encode())
    elif isinstance(value, numbers.Real | np.bool_):
        yield path, column, value if isinstance(value, numbers.Integral | np.bool_) else np.float32(value)
    elif isinstance(value, list | tuple | np.ndarray):
        for index, item in enumerate(np.ravel(value) if isinstance(value, np.ndarray) else value):
            inner = index if isinstance(value, tuple) else "*"
            yield from _leaves(item, f"{path}.{index}", f"{column}.{inner}", outer | {id(value)})
    elif hasattr(value, "__array_interface__"):
        pixels = np.array(value)
        yield path, column, pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels
    elif isinstance(value, Mapping) or slots.is_record(value):
        for key, item in (value if isinstance(value, Mapping) else slots.attributes(value)).items():
            yield from _leaves(item, f"{path}.{key}", f"{column}.{key}", outer | {id(value)})
