"""Tracing one operator's decomposition into a small graph of simpler operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_unflatten

from onnxtrt.exporting.functional import mutates
from onnxtrt.fx.fakes import SYMBOLIC, blank, for_all_sizes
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

    with mode, enable_python_dispatcher(), for_all_sizes(mode), torch.no_grad():
        inputs = [blank(leaf) for leaf in leaves if traced(leaf)]
        module = make_fx(run)(*inputs)
        if any(map(mutates, module.graph.nodes)):
            module = make_fx(torch.func.functionalize(module))(*inputs)
    return module


def traced(leaf: Any) -> bool:
    return isinstance(leaf, (torch.Tensor, *SYMBOLIC))


def pytorch_decomposition(target: Any) -> Callable[..., Any] | None:
    if not isinstance(target, OpOverload):
        return None
    if target._can_decompose():
        return target.decompose
    return _core_decompositions().get(target) or torch._decomp.decomposition_table.get(target)


@functools.cache
def _core_decompositions() -> dict[Any, Callable[..., Any]]:
    return torch._decomp._core_aten_decompositions_post_autograd()
