"""Matrices. Small ones are inverted and solved by Gauss-Jordan elimination with pivoting."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxtrt.errors import Untranslatable
from onnxtrt.symbolic.registry import Site, decomposition, symbolic
from onnxtrt.symbolic.toolkit import Value, cast, is_value, known, op

_LARGEST = 8


def _eliminate(matrix: Tensor, others: Tensor) -> Tensor:
    """The solution of `matrix @ solution = others`. It uses no matrix product, which TensorRT may round to TF32."""
    order = matrix.shape[-1]
    if not isinstance(order, int) or not 0 < order <= _LARGEST:
        raise Untranslatable(f"only matrices of a fixed order up to {_LARGEST} are solved in ONNX")
    batch = torch.broadcast_shapes(matrix.shape[:-2], others.shape[:-2])
    rows = torch.cat([item.expand(*batch, -1, -1) for item in (matrix, others)], -1)
    numbers = torch.arange(order)[:, None]
    for column in range(order):
        best = rows[..., column:, column : column + 1].abs().argmax(-2, keepdim=True) + column
        pivot = torch.where(numbers == best, rows, 0).sum(-2, keepdim=True)
        rows = torch.where(numbers == best, rows[..., column : column + 1, :], rows)
        pivot = pivot / pivot[..., column : column + 1]
        rows = torch.where(numbers == column, pivot, rows - rows[..., column : column + 1] * pivot)
    return rows[..., order:]


@decomposition("linalg_inv", "inverse")
def inverse(matrix: Tensor) -> Tensor:
    return _eliminate(matrix, torch.eye(matrix.shape[-1], dtype=matrix.dtype))


@decomposition("linalg_inv_ex")
def inverse_and_status(matrix: Tensor, *_: Any) -> tuple[Tensor, None]:
    return inverse(matrix), None


@decomposition("linalg_solve")
def solve(matrix: Tensor, others: Tensor, *, left: bool, site: Site) -> Tensor:
    if not left:
        return _eliminate(matrix.mT, others.mT).mT
    if site.result.ndim < max(matrix.ndim, others.ndim):
        return _eliminate(matrix, others.unsqueeze(-1)).squeeze(-1)
    return _eliminate(matrix, others)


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
    if site.target._schema.name == "aten::addbmm":
        product = op.ReduceSum(product, [0], keepdims=0)
    return product * cast(alpha, product.dtype)


@decomposition("mT")
def transpose_matrices(x: Tensor) -> Tensor:
    """The exporter writes an Einsum, which hides from later stages that values are only moved."""
    return x.transpose(-2, -1) if x.ndim else x
