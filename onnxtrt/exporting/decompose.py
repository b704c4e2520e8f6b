"""Tracing one operator's decomposition into a small graph of simpler operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from onnxtrt.exporting.functional import mutates
from onnxtrt.fx.fakes import SYMBOLIC, FakeTensorMode, blank, decomposing
from onnxtrt.symbolic.registry import Site


class Declined(Exception):
    """The decomposition returned NotImplemented."""


def trace(function: Callable[..., Any], site: Site, mode: FakeTensorMode) -> torch.fx.GraphModule:
    """A functional graph for `function(*site.args, **site.kwargs)`. Its inputs are the leaves that are `traced`."""
    leaves, structure = tree_flatten((site.args, site.kwargs))

    def run(*inputs: Any) -> Any:
        given = iter(inputs)
        args, kwargs = tree_unflatten([next(given) if traced(leaf) else leaf for leaf in leaves], structure)
        result = function(*args, **kwargs)
        if result is NotImplemented:
            raise Declined
        return list(result) if isinstance(result, (list, tuple)) else [result]

    with decomposing(mode):
        inputs = [blank(leaf) for leaf in leaves if traced(leaf)]
        module = make_fx(run)(*inputs)
        if any(map(mutates, module.graph.nodes)):
            module = make_fx(torch.func.functionalize(module))(*inputs)
    return module


def has_bfloat16(site: Site) -> bool:
    """Whether the operator computes with such tensors, and would do the same with wider ones."""
    if not isinstance(site.target, torch._ops.OpOverload) or site.target.namespace != "aten" or site.target.is_view:
        return False
    return any(torch.is_tensor(leaf) and leaf.dtype == torch.bfloat16 for leaf in tree_leaves(site.args))


def in_float32(operator: Callable[..., Any]) -> Callable[..., Any]:
    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype == torch.bfloat16 else tensor

    return lambda *args, **kwargs: operator(*tree_map_only(torch.Tensor, widened, args), **kwargs)


def traced(leaf: Any) -> bool:
    return isinstance(leaf, (torch.Tensor, *SYMBOLIC))
