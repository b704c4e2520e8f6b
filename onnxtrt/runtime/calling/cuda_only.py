"""Running an operator that has only a CUDA kernel on tensors that are on the CPU, as those of a trace are."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from onnxtrt.core.tensors import tensor_leaves

_ASKS_FOR_GPU = re.compile(r"cuda|gpu|'CPU' backend|cpu tensor|on (the )?cpu|not implemented for '", re.IGNORECASE)
_TOP_K = torch.topk, torch.Tensor.topk, torch.ops.aten.topk.default


def call_on_any_device(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """If the call fails for want of a GPU, it is made there. Its results and its writes come back to the CPU.

    Other failures are not tried again, because a bad index on the GPU ends the use of CUDA in the whole process.
    `topk` always runs there: which of several equal values it keeps differs by device, and the GPU's choice serves.
    """
    if function in _TOP_K and not torch.compiler.is_compiling() and _can_move(args, kwargs):
        return _call_on_gpu(function, args, kwargs)
    try:
        return function(*args, **kwargs)
    except Exception as error:
        if not (_can_move(args, kwargs) and _asks_for_gpu(error)):
            raise
    return _call_on_gpu(function, args, kwargs)


def _call_on_gpu(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    tensors = tensor_leaves((args, kwargs))
    with torch._C.DisableTorchFunction():  # capture has a mode that would keep everything on the CPU
        copies = {id(tensor): tensor.cuda() for tensor in tensors}
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: copies[id(tensor)], (args, kwargs))
        result = function(*args, **kwargs)
        for tensor in tensors:
            if has_changed(tensor, after := copies[id(tensor)].cpu()):
                tensor.copy_(after)
        originals = {id(copies[id(tensor)]): tensor for tensor in tensors}
        return tree_map_only(
            torch.Tensor, lambda item: originals[id(item)] if id(item) in originals else item.cpu(), result
        )


def has_changed(old: torch.Tensor, new: torch.Tensor) -> bool:
    return not bool(((old == new) | ((old != old) & (new != new))).all())


def _can_move(args: Any, kwargs: Any) -> bool:
    tensors = tensor_leaves((args, kwargs))
    return torch.cuda.is_available() and bool(tensors) and all(map(_is_real_on_cpu, tensors))


def _is_real_on_cpu(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.device.type == "cpu"


def _asks_for_gpu(error: Exception) -> bool:
    """`assert x.is_cuda` has no message, so the line that raised counts as well."""
    line = traceback.extract_tb(error.__traceback__)[-1].line if isinstance(error, AssertionError) else ""
    return _ASKS_FOR_GPU.search(f"{error} {line}") is not None
