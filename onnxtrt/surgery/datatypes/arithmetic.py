"""The wider types that carry the integer types which TensorRT lacks, and wrapping round as the narrow ones do."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from onnxtrt.core.integers import remainder
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Tensor, constant, producer

INT32, INT64, UINT8, UINT32, UINT64 = map(np.dtype, (np.int32, np.int64, np.uint8, np.uint32, np.uint64))

# The type that holds the values of each type that TensorRT lacks. For uint64 it holds the same bits.
CARRIERS: dict[np.dtype, np.dtype] = {
    **dict.fromkeys(map(np.dtype, (np.int8, np.uint8, np.int16, np.uint16)), INT32),
    **dict.fromkeys((UINT32, UINT64), INT64),
}


def carried(op: Emitter, tensor: Tensor) -> Tensor:
    """The tensor in a type that TensorRT has."""
    dtype = op.dtype(tensor)
    values = constant(tensor)
    if values is not None and dtype in CARRIERS:
        return op.const(values.astype(CARRIERS[dtype]))
    return op.cast(tensor, CARRIERS.get(dtype, dtype))


def wrap(op: Emitter, x: Tensor, dtype: np.dtype) -> Tensor:
    """What `x` becomes in a narrower integer type, still in the type of `x`."""
    span = 1 << 8 * dtype.itemsize
    rest = remainder(op, x, span)
    return rest if dtype.kind == "u" else op.Where(op.Less(rest, span // 2), rest, op.Sub(rest, span))


def is_clipped_to(tensor: Tensor, dtype: np.dtype) -> bool:
    """Whether a Clip shows that the values are within the range of an integer type."""
    if (clip := producer(tensor, "Clip")) is None:
        return False
    limits = ml_dtypes.iinfo(dtype)
    bounds = (constant(clip.input(index)) for index in (1, 2))
    return all(bound is not None and limits.min <= bound.item() <= limits.max for bound in bounds)
