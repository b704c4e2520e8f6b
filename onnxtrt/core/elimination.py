"""Unrolled Gauss-Jordan elimination with row exchanges, in standard ONNX operators.

`op` makes the nodes, for the exporter or for a rewrite. No matrix product is used, as TensorRT may round one to TF32.
"""

import functools
import math
from typing import Any


def solve(op: Any, augmented: Any, rows: Any, order: int) -> Any:
    """The solution of `A @ solution = B`, given A and B side by side. A singular A gives NaN."""
    reduced, pivots = eliminate(op, augmented, rows, order)
    singular = functools.reduce(op.Or, [op.Equal(pivot, 0) for pivot in pivots])
    return op.Where(singular, math.nan, op.Slice(reduced, [order], [2**63 - 1], [-1]))


def eliminate(op: Any, matrix: Any, rows: Any, order: int) -> tuple[Any, list[Any]]:
    """Reduce the first `order` columns to the identity. Each pivot is negated if rows were exchanged for it.

    `rows` has the row numbers as an int64 column.
    """
    pivots = []
    for step in range(order):
        column, row = ([step], [step + 1], [-1]), ([step], [step + 1], [-2])
        # ArgMax can pass over a NaN, and would then pick a row that has been a pivot already.
        values = op.Slice(matrix, *column)
        candidates = op.Where(op.Less(rows, step), -1, op.Where(op.IsNaN(values), math.inf, op.Abs(values)))
        best = op.ArgMax(candidates, axis=-2)
        is_best = op.Equal(best, rows)
        chosen = op.ReduceSum(op.Where(is_best, matrix, 0), [-2])
        matrix = op.Where(is_best, op.Slice(matrix, *row), matrix)
        pivot = op.Slice(chosen, *column)
        chosen = op.Div(chosen, op.Where(op.Equal(pivot, 0), 1, pivot))
        matrix = op.Where(op.Equal(rows, step), chosen, op.Sub(matrix, op.Mul(op.Slice(matrix, *column), chosen)))
        pivots.append(op.Where(op.Equal(best, step), pivot, op.Neg(pivot)))
    return matrix, pivots
