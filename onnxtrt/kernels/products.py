"""Matrix products and determinants."""

from __future__ import annotations

import torch
from torch import Tensor

from onnxtrt.kernels.registry import Unsupported, kernel

kernel("MatMul", floats=True)(lambda a, b: torch.matmul(a, b))
kernel("Det", capturable=False)(lambda x: x.to(torch.promote_types(x.dtype, torch.float32)).det().to(x.dtype))


@kernel("Gemm", floats=True)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if a.ndim != 2:
        raise Unsupported("the first operand is not a matrix")
    a, b = a.T if transA else a, b.T if transB else b
    if c is not None:
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    return a @ b if alpha == 1 else alpha * (a @ b)


@kernel("Einsum", floats=True)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    if "->" not in equation and not equation.islower():
        raise Unsupported("the equation leaves the order of its capital letters open")
    return torch.einsum(equation.replace(" ", ""), *operands)
