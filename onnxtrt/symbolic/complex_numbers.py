"""Complex tensors, which ONNX holds as pairs of reals in a last axis."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from onnxtrt.symbolic.registry import Site, complex_decomposition, complex_symbolic
from onnxtrt.symbolic.toolkit import Value, constant

# These act on the real and imaginary parts alike.
_LINEAR = (
    *("view.default", "reshape", "_unsafe_view", "flatten.using_ints", "unflatten.int"),
    *("squeeze", "unsqueeze", "expand"),
    *("permute", "transpose.int", "t", "slice.Tensor", "select.int", "flip", "roll", "repeat", "unfold", "diagonal"),
    *("index.Tensor", "index_select", "gather", "split.Tensor", "split_with_sizes", "unbind.int", "cat", "stack"),
    *("slice_scatter", "select_scatter", "copy", "index_put", "neg", "sum", "mean", "cumsum", "tril", "triu"),
    *("zeros", "zeros_like", "new_zeros", "empty.memory_format", "empty_like", "new_empty"),
)
_INDEXING = {"aten::index", "aten::index_select", "aten::gather", "aten::index_put"}
_BILINEAR = ("mm", "bmm", "matmul", "mv", "dot")


def parts(item: Any) -> tuple[Any, Any]:
    if not isinstance(item, Tensor):
        return (item.real, item.imag) if isinstance(item, complex) else (item, 0)
    if not item.is_complex():
        return item, torch.zeros_like(item)
    pairs = torch.view_as_real(item)
    return pairs[..., 0], pairs[..., 1]


@complex_symbolic("view_as_real", "view_as_complex", "view_as_real_copy", "view_as_complex_copy", "clone", "alias")
@complex_symbolic("contiguous", "detach", "resolve_conj", "resolve_neg", "lift_fresh_copy")
def same_pairs(x: Value, *_: Any) -> Value:
    return x


@complex_symbolic("_conj", "conj", "_conj_physical", "conj_physical")
def conjugate(x: Value) -> Value:
    return x * constant([1, -1], x.dtype)


@complex_decomposition("complex")
def paired(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


@complex_decomposition("real", "imag")
def one_part(z: Tensor, *, site: Site) -> Tensor:
    return parts(z)[site.name == "aten::imag"]


@complex_decomposition(*_LINEAR)
def linear(*_: Any, site: Site, inputs: tuple[Any, Any]) -> Any:
    takes_indices = site.name in _INDEXING

    def part(which: int, item: Any) -> Any:
        if isinstance(item, torch.dtype):
            return item.to_real()
        is_data = isinstance(item, Tensor) and (not takes_indices or item.is_complex() or item.is_floating_point())
        return parts(item)[which] if is_data else item

    results = [site.target(*a, **k) for a, k in (tree_map(functools.partial(part, which), inputs) for which in (0, 1))]
    wanted = tree_leaves(site.result)[0].dtype
    return tree_map(paired, *results) if wanted.is_complex else results[0]


@complex_decomposition("_to_copy", "to", "type_as", "prims::convert_element_type")
def retyped(z: Tensor, *_: Any, site: Site) -> Tensor:
    real, imaginary = parts(z)
    dtype = site.result.dtype
    if dtype == torch.bool:
        return (real != 0) | (imaginary != 0)
    return paired(real.to(dtype.to_real()), imaginary.to(dtype.to_real())) if dtype.is_complex else real.to(dtype)


@complex_decomposition("add.Tensor", "add.Scalar", "sub.Tensor", "sub.Scalar")
def add(z: Any, w: Any, factor: Any = 1, *, alpha: Any = 1, site: Site) -> Tensor:
    combine = operator.add if site.name == "aten::add" else operator.sub
    return paired(*map(combine, parts(z), parts(w if factor * alpha == 1 else w * (factor * alpha))))


@complex_decomposition("mul.Tensor", "mul.Scalar", *_BILINEAR)
def product(z: Any, w: Any, *, site: Site) -> Tensor:
    times = operator.mul if site.name == "aten::mul" else site.target
    (a, b), (c, d) = parts(z), parts(w)
    if not _is_complex(w):
        return paired(times(a, c), times(b, c))
    if not _is_complex(z):
        return paired(times(a, c), times(a, d))
    return paired(times(a, c) - times(b, d), times(a, d) + times(b, c))


@complex_decomposition("div.Tensor", "div.Scalar")
def quotient(z: Any, w: Any) -> Tensor:
    (a, b), (c, d) = parts(z), parts(w)
    if not _is_complex(w):
        return paired(a / c, b / c)
    length = abs(w)
    c, d = c / length, d / length
    return paired((a * c + b * d) / length, (b * c - a * d) / length)


@complex_decomposition("abs")
def magnitude(z: Tensor) -> Tensor:
    return torch.hypot(*parts(z))


@complex_decomposition("angle")
def angle(z: Tensor) -> Tensor:
    return torch.atan2(*reversed(parts(z)))


@complex_decomposition("polar")
def polar(length: Tensor, turn: Tensor) -> Tensor:
    return paired(length * turn.cos(), length * turn.sin())


@complex_decomposition("exp")
def exponential(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return polar(real.exp(), imaginary)


@complex_decomposition("where.self")
def where(condition: Tensor, z: Tensor, w: Tensor) -> Tensor:
    return paired(*(torch.where(condition, a, b) for a, b in zip(parts(z), parts(w), strict=True)))


@complex_decomposition("constant_pad_nd")
def pad(z: Tensor, amounts: Any, fill: Any) -> Tensor:
    return paired(*(F.pad(part, amounts, value=value) for part, value in zip(parts(z), parts(fill), strict=True)))


def _is_complex(item: Any) -> bool:
    return item.is_complex() if isinstance(item, Tensor) else isinstance(item, complex)
