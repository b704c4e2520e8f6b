"""Between the report's dataclasses and plain JSON values."""

import dataclasses
import functools
import math
import numbers
import typing
from typing import Any

_type_hints = functools.cache(typing.get_type_hints)


def to_plain(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become None."""
    if isinstance(value, str | bool | None):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else None
    if dataclasses.is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return to_plain(value.tolist()) if hasattr(value, "tolist") else str(value)


def from_plain(kind: Any, value: Any) -> Any:
    """A value of the type `kind`. Skips keys that it does not know, and raises TypeError for anything else amiss."""
    container, items = typing.get_origin(kind), typing.get_args(kind)
    if type(None) in items:
        return None if value is None else from_plain(items[0], value)
    if container is list and isinstance(value, list):
        return [from_plain(items[0], item) for item in value]
    if container is dict and isinstance(value, dict):
        return {from_plain(str, key): from_plain(items[1], item) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return kind(
            **{name: from_plain(hint, value[name]) for name, hint in _type_hints(kind).items() if name in value}
        )
    if kind is float and value is None:
        return math.inf
    if type(value) is int and abs(value) >= 2**1023:
        raise TypeError("a number is too large")
    if type(value) is kind or (kind is float and type(value) is int):
        return kind(value)
    raise TypeError(f"found {type(value).__name__} in place of {kind.__name__}")
