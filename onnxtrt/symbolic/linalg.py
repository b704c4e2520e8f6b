"""Matrices. ONNX has no inverse, so small ones are inverted and solved by Gauss-Jordan elimination."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxtrt.core import elimination
from onnxtrt.errors import Untranslatable
from onnxtrt.symbolic.registry import Site, decomposition, symbolic
from onnxtrt.symbolic.toolkit import (
    Value,
    along,
    cast,
    constant,
    count_to,
    is_value,
    known,
    op,
    rank,
    sizes,
    transposed,
    vector,
)

_LARGEST = 8


def _order(matrix: Value) -> int:
    if not isinstance(order := matrix.shape[-1], int) or not 0 < order <= _LARGEST:
        raise Untranslatable(f"only matrices of a fixed order up to {_LARGEST} are solved in ONNX")
    return order


def _solution(matrix: Value, others: Value) -> Value:
    """Of `matrix @ solution = others`. The batch axes of the two are broadcast against each other."""
    order = _order(matrix)
    sides = [op.Expand(x, vector([*sizes(y)[:-2], 1, 1])) for x, y in ((matrix, others), (others, matrix))]
    return elimination.solve(op, op.Concat(*sides, axis=-1), along(count_to(order), 0, 2), order)


@symbolic("linalg_inv", "inverse")
def inverse(matrix: Value) -> Value:
    return _solution(matrix, constant(np.eye(_order(matrix)), matrix.dtype))


@symbolic("linalg_inv_ex")
def inverse_and_status(matrix: Value, *_: Any) -> list[Value | None]:
    return [inverse(matrix), None]


@symbolic("linalg_solve")
def solve(matrix: Value, others: Value, *, left: bool, site: Site) -> Value:
    if not left:
        solution = _solution(_transposed(matrix, rank(matrix)), _transposed(others, rank(others)))
        return _transposed(solution, site.result.ndim)
    if site.result.ndim < max(rank(matrix), rank(others)):
        return op.Squeeze(_solution(matrix, op.Unsqueeze(others, [-1])), [-1])
    return _solution(matrix, others)


def _transposed(x: Value, dimensions: int) -> Value:
    return transposed(x, [*range(dimensions - 2), dimensions - 1, dimensions - 2])


@symbolic("linalg_det", "det")
def determinant(matrix: Value) -> Value:
    return op.Det(matrix)


@symbolic("_linalg_det")
def determinant_and_factors(matrix: Value) -> list[Value | None]:
    return [op.Det(matrix), None, None]


@decomposition("linalg_slogdet", "slogdet")
def signed_log_determinant(matrix: Tensor) -> Any:
    """Only for small matrices, as the determinant of a large one overflows."""
    if not known(matrix.shape[-1] <= 4):
        raise Untranslatable("only the determinants of small matrices fit a float")
    value = torch.ops.aten._linalg_det(matrix)[0]
    return value.sign(), value.abs().log()


@symbolic("addmm.default", "addmv.default", "baddbmm.default", "addbmm.default")
def product_without_addend(_: Value, x: Value, y: Value, *, beta: Any, alpha: Any, site: Site) -> Any:
    """With `beta=0` PyTorch does not read the addend, which is often uninitialised and may hold NaN."""
    if is_value(beta) or beta:
        return NotImplemented
    product = op.MatMul(x, y)
    if site.name == "aten::addbmm":
        product = op.ReduceSum(product, [0], keepdims=0)
    return product * cast(alpha, product.dtype)


@decomposition("mT")
def transpose_matrices(x: Tensor) -> Tensor:
    """The exporter writes an Einsum, which hides from later stages that values are only moved."""
    return x.transpose(-2, -1) if x.ndim else x
