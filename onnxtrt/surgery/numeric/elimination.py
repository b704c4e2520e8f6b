"""Determinants and inverses of small matrices, which TensorRT lacks, by unrolled Gauss-Jordan elimination."""

import functools

import numpy as np

from onnxtrt.ir.emit import Decline, Emitter
from onnxtrt.ir.graph import Node, Tensor
from onnxtrt.ir.passes import Kind, Replacement, rewrite
from onnxtrt.surgery.indexing.idioms import narrow

_LARGEST_ORDER = 16


@rewrite("Det", kind=Kind.WHEN_REJECTED, accuracy="rounding")
def expand_determinant(node: Node, op: Emitter) -> Replacement:
    """Write Det of matrices up to 16 by 16 as the product of the pivots of an unrolled elimination."""
    x = node.inputs[0]
    _, pivots = _eliminate(op, op.cast(x, np.float32), _order(op, x))
    return op.cast(op.Squeeze(functools.reduce(op.Mul, pivots), [-2, -1]), op.dtype(x))


@rewrite("com.microsoft.Inverse", kind=Kind.ALWAYS, accuracy="rounding")
def expand_inverse(node: Node, op: Emitter) -> Replacement:
    """Write the inverse of matrices up to 16 by 16 as an unrolled elimination with row exchanges.

    A singular matrix gives NaN.
    """
    x = node.inputs[0]
    order = _order(op, x)
    identity = op.Expand(np.eye(order, dtype=np.float32), op.dims(x))
    solved, pivots = _eliminate(op, op.Concat(op.cast(x, np.float32), identity, axis=-1), order)
    singular = functools.reduce(op.Or, [op.Equal(pivot, 0) for pivot in pivots])
    return op.cast(op.Where(singular, np.nan, narrow(op, solved, -1, order, 2 * order)), op.dtype(x))


def _order(op: Emitter, x: Tensor) -> int:
    order = next((size for size in op.dims(x)[-2:] if isinstance(size, int)), None)
    if order is None or not 0 < order <= _LARGEST_ORDER:
        raise Decline(f"only matrices of a fixed size up to {_LARGEST_ORDER} by {_LARGEST_ORDER} are unrolled")
    return order


def _eliminate(op: Emitter, matrix: Tensor, order: int) -> tuple[Tensor, list[Tensor]]:
    """Reduce the first `order` columns to the identity. Each pivot is negated if rows were exchanged for it."""
    rows, pivots = np.arange(order, dtype=np.int64)[:, None], []
    for step in range(order):
        column = narrow(op, matrix, -1, step, step + 1)
        # ArgMax can pass over a NaN, and would then pick a row that has been a pivot already.
        candidates = op.Where(rows < step, -1, op.Where(op.IsNaN(column), np.inf, op.Abs(column)))
        best = op.ArgMax(candidates, axis=-2)
        is_best = op.Equal(best, rows)
        chosen = op.ReduceSum(op.Where(is_best, matrix, 0), [-2])
        matrix = op.Where(is_best, narrow(op, matrix, -2, step, step + 1), matrix)
        pivot = narrow(op, chosen, -1, step, step + 1)
        chosen = op.Div(chosen, op.Where(op.Equal(pivot, 0), 1, pivot))
        matrix = op.Where(rows == step, chosen, op.Sub(matrix, op.Mul(narrow(op, matrix, -1, step, step + 1), chosen)))
        pivots.append(op.Where(op.Equal(best, step), pivot, op.Neg(pivot)))
    return matrix, pivots
