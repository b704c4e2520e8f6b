"""Determinants and inverses of small matrices, which TensorRT lacks, by unrolled Gauss-Jordan elimination."""

import functools

import numpy as np

from onnxtrt.core.elimination import eliminate, solve
from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Kind, Replacement, rewrite

_LARGEST_ORDER = 16


@rewrite("Det", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_determinant(node: Node, op: Emitter) -> Replacement:
    """Write Det of matrices up to 16 by 16 as the product of the pivots of an unrolled elimination."""
    rows = _rows(op, x := node.inputs[0])
    _, pivots = eliminate(op, op.cast(x, np.float32), rows, len(rows))
    return op.cast(op.Squeeze(functools.reduce(op.Mul, pivots), [-2, -1]), op.dtype(x))


@rewrite("com.microsoft.Inverse", kind=Kind.ALWAYS, accuracy="rounding")
def expand_inverse(node: Node, op: Emitter) -> Replacement:
    """Write the inverse of matrices up to 16 by 16 as an unrolled elimination with row exchanges.

    A singular matrix gives NaN.
    """
    rows = _rows(op, x := node.inputs[0])
    augmented = op.Concat(op.cast(x, np.float32), op.Expand(np.eye(len(rows), dtype=np.float32), op.dims(x)), axis=-1)
    return op.cast(solve(op, augmented, rows, len(rows)), op.dtype(x))


def _rows(op: Emitter, x: Tensor) -> np.ndarray:
    """The row numbers, as a column."""
    order = next((size for size in op.dims(x)[-2:] if isinstance(size, int)), None)
    if order is None or not 0 < order <= _LARGEST_ORDER:
        raise Decline(f"only matrices of a fixed size up to {_LARGEST_ORDER} by {_LARGEST_ORDER} are unrolled")
    return np.arange(order, dtype=np.int64)[:, None]
