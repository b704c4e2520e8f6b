"""Modes for the eager runs that need a GPU, or are faster on one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.function import FunctionMeta
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from onnxtrt.core.tensors import tensor_leaves
from onnxtrt.fx.patches import patch_attribute
from onnxtrt.runtime.calling.calls import written_arguments
from onnxtrt.runtime.calling.cuda_only import call_on_any_device

_CPU = torch.device("cpu")
_ASSERTING = {"_assert_async", "bernoulli", "bernoulli_", "binary_cross_entropy", "multinomial", "poisson"}
_COPYING = {"_to_copy", "copy_"}


class NeedsCpu(BaseException):
    """The call would not compute on the GPU what it does on the CPU. A model's `except` must not hide this."""


class OnGpu(TorchDispatchMode):
    """Runs operators on `device` although the model makes some of its tensors on the CPU.

    Those that take integers, or assert something of their values, run on the CPU. Validation makes its inputs up, and
    a bad index raises an error there, whereas on the GPU it ends the use of CUDA in the whole process.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__.partition(".")[0]
        tensors = tensor_leaves((args, kwargs))
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        if is_view or name in _COPYING or all(tensor.device != self._device for tensor in tensors):
            return func(*args, **kwargs)
        is_risky = name in _ASSERTING or any(map(_holds_integers, tensors))
        place = _CPU if is_risky and not (name == "embedding" and _has_rows(*args[:2])) else self._device
        if all(tensor.device == place for tensor in tensors):
            return func(*args, **kwargs)
        moved = {id(tensor): tensor.to(place) for tensor in tensors}
        moved_args, moved_kwargs = tree_map_only(torch.Tensor, lambda tensor: moved[id(tensor)], (args, kwargs))
        result = func(*moved_args, **moved_kwargs)
        written = {
            id(moved[id(tensor)]): tensor.copy_(moved[id(tensor)])
            for tensor in tree_leaves(written_arguments(func, args, kwargs))
            if tensor is not None
        }
        return tree_map_only(torch.Tensor, lambda item: written.get(id(item), item.to(self._device)), result)


class AsOnCpu(TorchFunctionMode):
    """Stops a call that may take another course than its trace, which is made on the CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            raise NeedsCpu
        try:
            return func(*args, **(kwargs or {}))
        except Exception as error:
            raise NeedsCpu from error


@contextlib.contextmanager
def functions_on_any_device() -> Iterator[None]:
    """Lets an autograd.Function that insists on CUDA tensors run among others on the CPU."""
    look_up = FunctionMeta.__getattribute__

    def attribute(function: Any, name: str) -> Any:
        found = look_up(function, name)
        if name != "forward":
            return found
        return functools.wraps(found)(lambda *args, **kwargs: call_on_any_device(found, args, kwargs))

    is_needed = torch.cuda.is_available()
    with patch_attribute(FunctionMeta, "__getattribute__", attribute) if is_needed else contextlib.nullcontext():
        yield


def _has_rows(table: torch.Tensor, ids: torch.Tensor) -> bool:
    """Asking is far quicker than taking a vocabulary's table to the CPU."""
    ids = ids.cpu()
    return bool(((ids >= 0) & (ids < len(table))).all())


def _holds_integers(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)
