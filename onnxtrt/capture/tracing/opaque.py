"""Letting a trace pass through calls that cannot run on fake tensors: third-party operators and autograd.Functions."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.autograd.function import FunctionCtx, FunctionMeta
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from onnxtrt.capture.tracing.opaque_recurrent import RecurrentCalls
from onnxtrt.core.program import Call
from onnxtrt.fx.dispatch import has_fake_kernel, overload_for, qualified_name, without_dispatch_modes
from onnxtrt.fx.fakes import blank, fake_mode_of, for_all_sizes, is_fake, untraced
from onnxtrt.fx.patches import patch_attribute
from onnxtrt.fx.probing import probe
from onnxtrt.fx.proxy import OpaqueCall
from onnxtrt.runtime.calling.calls import TorchCall, free_key
from onnxtrt.runtime.calling.saved_calls import written_inputs
from onnxtrt.symbolic.graphs import TORCH_SCATTER
from onnxtrt.symbolic.registry import registered, while_tracing

_TRACEABLE = {"aten", "prim", "prims", "onnxtrt", "higher_order", "export", "profiler"}
_UNTRACEABLE = "it is an autograd.Function that cannot be traced"


@contextlib.contextmanager
def intercept_opaque_calls() -> Iterator[dict[str, Call]]:
    """Trace inside this, and hand what it yields to `export`.

    The output shapes of an opaque call are found by running it on made-up data. If the model also runs on real
    tensors inside, before it is traced, that call's real arguments are used instead.
    """
    interceptor, recurrent = _Interceptor(), RecurrentCalls()

    def attribute(function: type, name: str) -> Any:
        found = type.__getattribute__(function, name)
        return interceptor.around_forward(function, found) if name == "forward" else found

    # `apply` may have been bound long ago, as in `pool = Pool.apply`, but it looks `forward` up at each call.
    with patch_attribute(FunctionMeta, "__getattribute__", attribute), recurrent.installed(), interceptor:
        yield interceptor.calls


class _Interceptor(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[str, Call] = {}
        self._experimenting = False
        self._seen: dict[Any, list[list[torch.Tensor]]] = collections.defaultdict(list)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        substitute = while_tracing.functions.get(func)
        if substitute and _can_substitute(substitute, args, kwargs):
            result = substitute(*args, **kwargs)
            if result is not NotImplemented:
                return result
        name = qualified_name(func) if isinstance(func, OpOverload | OpOverloadPacket) else None
        if name is None or name.partition("::")[0] in _TRACEABLE or not self._is_traced(name, args, kwargs):
            return func(*args, **kwargs)
        operator = func if isinstance(func, OpOverload) else overload_for(func, args, kwargs)
        if name in TORCH_SCATTER and not registered.find(operator):
            return TORCH_SCATTER[name](*args, **kwargs)
        if has_fake_kernel(operator) or self._traces(operator, args, kwargs):
            return operator(*args, **kwargs)
        call, inputs = TorchCall.around(name, operator, args, kwargs, "it has no ONNX form and no fake kernel")
        return self._stand_in(dataclasses.replace(call, written=written_inputs(call)), inputs)

    def around_forward(self, function: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        if self._experimenting:
            return forward

        @functools.wraps(forward)
        def intercepted(*given: Any, **kwargs: Any) -> Any:
            args = given[1:] if given and isinstance(given[0], FunctionCtx) else given
            name, run = function.__name__, function.apply
            if not self._is_traced(name, args, kwargs):
                return forward(*given, **kwargs)
            if not hasattr(function, "symbolic") and self._traces(run, args, kwargs):
                return forward(*given, **kwargs)
            return self._stand_in(*TorchCall.around(name, run, args, kwargs, _UNTRACEABLE), function)

        return intercepted

    @contextlib.contextmanager
    def _experiment(self) -> Iterator[None]:
        """What runs inside is neither traced nor intercepted."""
        self._experimenting = True
        try:
            with untraced():
                yield
        finally:
            self._experimenting = False

    def _traces(self, run: Callable[..., Any], args: Any, kwargs: Any) -> bool:
        """Whether it runs on fake tensors, for all dynamic sizes."""
        mode = fake_mode_of((args, kwargs))
        assert mode is not None
        try:
            with self._experiment(), mode, for_all_sizes(mode, may_equate=True):
                args, kwargs = tree_map(blank, (args, kwargs))
                run(*args, **kwargs)
        except Exception:
            return False
        return True

    def _is_traced(self, name: str, args: Any, kwargs: Any) -> bool:
        """Whether the arguments are fake. Real ones are remembered."""
        if fake_mode_of((args, kwargs)) is not None:
            return not torch.compiler.is_dynamo_compiling() and any(map(torch.is_tensor, tree_leaves((args, kwargs))))
        tensors = [leaf.detach().cpu() for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        self._seen[name].append(tensors)
        return False

    def _stand_in(self, call: TorchCall, inputs: list[Any], function: Any = None) -> Any:
        with self._experiment(), without_dispatch_modes():
            example, opaque = probe(OpaqueCall(**vars(call), function=function), inputs, self._seen[call.name])
        key = free_key(call.name, self.calls)
        self.calls[key] = opaque
        outputs = iter(opaque.stand_in(key, inputs))
        result = tree_map(lambda leaf: next(outputs) if torch.is_tensor(leaf) else leaf, example)
        for index, output in zip(opaque.written, outputs, strict=True):
            inputs[index].copy_(output)
        return result


def _can_substitute(substitute: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Only while tracing, and not for a rare spelling of the arguments, such as `input=x`."""
    try:
        inspect.signature(substitute).bind(*args, **kwargs)
    except TypeError:
        return False
    return any(is_fake(leaf) or isinstance(leaf, torch.SymInt) for leaf in tree_leaves((args, kwargs)))
