"""Turning what a user gives for an input into an array of the type that the model declares."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxtrt.core.dtypes import is_float
from onnxtrt.core.network import Feed
from onnxtrt.errors import InputError


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Match a call's arguments with the model's inputs."""
    if len(args) > len(names):
        problem = f"{len(args)} inputs were given"
    elif unknown := [name for name in kwargs if name not in names]:
        problem = f"there is no input '{unknown[0]}'"
    elif twice := [name for name in names[: len(args)] if name in kwargs]:
        problem = f"the input '{twice[0]}' was given twice"
    elif missing := [name for name in names[len(args) :] if name not in kwargs]:
        problem = f"the input '{missing[0]}' is missing"
    else:
        return dict(zip(names, [*args, *(kwargs[name] for name in names[len(args) :])], strict=True))
    raise InputError(f"{problem}. The model takes {', '.join(map(repr, names)) or 'no inputs'}.")


def as_feed(call: Any, dtypes: Mapping[str, np.dtype]) -> Feed:
    """A private copy of a call, which is one value, a tuple of them in order, or a mapping by name."""
    names = list(dtypes)
    if isinstance(call, Mapping):
        values = by_name(names, (), call)
    else:
        several = isinstance(call, tuple) or (isinstance(call, list) and all(hasattr(item, "shape") for item in call))
        values = by_name(names, call if several else [call], {})
    return {name: np.array(as_array(name, value, dtypes[name]), order="C") for name, value in values.items()}


def as_array(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    """Raises InputError if more than rounding would be lost."""
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        from onnxtrt.core.tensors import to_numpy

        value = to_numpy(value)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"'{name}' is not an array. Give a tensor or a NumPy array of {dtype.name}.") from error
    if array.dtype == dtype:
        return array
    problem = f"'{name}' has type {array.dtype.name}, but the model takes {dtype.name}"
    if array.dtype.kind not in "biu" and (not is_float(array.dtype) or array.dtype.kind == "c" != dtype.kind):
        raise InputError(f"{problem}. Give a tensor or a NumPy array of that type.")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        kept = np.isfinite(cast) == np.isfinite(array) if is_float(dtype) else cast == array
    if not kept.all():
        raise InputError(f"{problem}, which cannot hold {array[~kept].flat[0]}. Give data of that type.")
    return cast
