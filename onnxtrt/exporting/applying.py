"""Calling the different kinds of symbolic function, each with the arguments that it expects."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._ops import OpOverload

from onnxtrt.errors import Untranslatable
from onnxtrt.exporting import torchlib
from onnxtrt.exporting.values import conform
from onnxtrt.symbolic.registry import Site


@dataclasses.dataclass(frozen=True)
class Use:
    """One call of an operator, its arguments as ONNX values, and which of its results are read."""

    site: Site
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    used: set[int] | None


def _complete(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Every positional argument and every keyword-only one, with the schema's defaults."""
    if not isinstance(target, OpOverload):
        return list(args), dict(kwargs)
    rest = target._schema.arguments[len(args) :]
    given = {argument.name: kwargs.get(argument.name, argument.default_value) for argument in rest}
    positional = [given.pop(argument.name) for argument in rest if not argument.kwarg_only]
    return [*args, *positional], given


@functools.cache
def _keywords(function: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(function).parameters)


def bound(function: Callable[..., Any], site: Site) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        positional, named = _complete(site.target, args, kwargs)
        named |= {"site": site, "inputs": (args, kwargs)}
        return function(*positional, **{name: item for name, item in named.items() if name in _keywords(function)})

    return call


def apply_registered(function: Callable[..., Any], use: Use) -> Any:
    """Defaults are filled in only as far as the function has parameters for them."""
    args, _ = _complete(use.site.target, use.args, use.kwargs)
    try:
        inspect.signature(function).bind_partial(*args)
        kwargs = {
            a.name: use.kwargs[a.name] for a in use.site.target._schema.arguments[len(args) :] if a.name in use.kwargs
        }
    except TypeError:
        args, kwargs = list(use.args), use.kwargs
    try:
        return function(*torchlib.plain(args), **torchlib.plain(kwargs))
    except Exception as error:
        raise Untranslatable(f"its registered symbolic function failed: {summary(error)}") from error


def apply_torchlib(function: Callable[..., Any], use: Use, last: bool) -> Any:
    try:
        return conform(torchlib.apply(function, use.site, use.args, use.kwargs), use.site.result, use.used)
    except Exception:
        if last:
            raise
        return NotImplemented


def summary(error: BaseException) -> str:
    while error.__cause__ is not None and not isinstance(error, Untranslatable):
        error = error.__cause__
    text = " ".join(str(error).split())[:200]
    return text if isinstance(error, Untranslatable) else f"{type(error).__name__}: {text}"


def reason(error: Exception) -> str:
    return str(error) if isinstance(error, Untranslatable) else f"its translation to ONNX failed: {summary(error)}"
