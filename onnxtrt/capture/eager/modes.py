"""Ways of watching and steering a model's operators while it runs."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from onnxtrt.capture.eager.copies import storage_id
from onnxtrt.capture.formats import observers
from onnxtrt.capture.source import place_in
from onnxtrt.fx.dispatch import in_autograd_function, without_modes
from onnxtrt.runtime.calling.calls import written_arguments
from onnxtrt.runtime.calling.cuda_only import call_on_any_device

_CPU = torch.device("cpu")
_ASSIGNMENTS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ior__", "__iand__"}
_SQUEEZES = (torch.squeeze, torch.Tensor.squeeze, torch.ops.aten.squeeze.default, torch.ops.aten.squeeze.dim)


class WeightWritten(BaseException):
    """The model is about to write to memory that it shares with the user's. A model's `except` must not hide this."""


class OnCpu(TorchFunctionMode):
    """Keeps a model on the CPU although its code names a GPU. `is_foreign` is as for `Watcher`.

    `raised` has the places at which an operator has raised an error.
    """

    is_foreign = False

    def __init__(self) -> None:
        super().__init__()
        self.raised: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # the body of a torch.cond
            return func(*args, **kwargs)
        self.is_foreign |= _is_foreign(func)
        if torch.cuda.is_initialized():
            if _is_in_place(func) and args and isinstance(args[0], torch.Tensor) and args[0].is_cuda:
                # The write has to reach the tensor itself, and not a copy on the CPU.
                return func(args[0], *(_to_device(item, args[0].device) for item in args[1:]), **kwargs)
            args = tuple(map(_to_cpu, args))
        if getattr(func, "__name__", "").startswith(observers.FUSED):
            args = observers.without_writes(args)
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.to:
            args = (args[0], *(_CPU if _is_gpu(item) else item for item in args[1:2]), *args[2:])
        elif func is torch.Tensor.type and len(args) > 1 and "cuda" in str(args[1]):
            name = args[1] if isinstance(args[1], str) else args[1].__name__
            args = (args[0], getattr(torch, name.rpartition(".")[2]).dtype, *args[2:])
            func = torch.Tensor.to
        elif isinstance(func, torch._ops.OpOverload):
            args = tuple(_CPU if isinstance(item, torch.device) and _is_gpu(item) else item for item in args)
        if _is_gpu(kwargs.get("device")):
            kwargs = {**kwargs, "device": _CPU}
        try:
            return call_on_any_device(func, args, kwargs)
        except Exception:
            self.raised.add(place_in(traceback.walk_stack(sys._getframe())).text)
            raise


class Explicit(TorchFunctionMode):
    """Rewrites two things that the tracer would miss: uses of `Tensor.data`, and which dimensions `squeeze` drops."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SQUEEZES and args and not torch.compiler.is_dynamo_compiling():
            return _squeeze(*args, **(kwargs or {}))
        if getattr(func, "__self__", None) is not torch.Tensor.data:
            return func(*args, **(kwargs or {}))
        if func.__name__ == "__get__":
            return args[0].detach()
        if args[0].shape != args[1].shape or args[0].dtype != args[1].dtype:
            raise NotImplementedError("assigning to .data changes a tensor's shape or type")
        return args[0].copy_(args[1])


class Watcher(TorchDispatchMode):
    """Notes the memory that is written, and stops before a write to `protected` memory.

    `tainted` starts as the inputs' memory and grows by what is computed from their values, not just their shapes.
    `read` has the memory that operators were given, and `before_write` is told of each write beforehand.
    `sized_by_data` says that an operator has run whose result's shape depends on values.
    `is_foreign` says that a third-party operator or an autograd.Function has run.
    """

    supports_higher_order_operators = True

    def __init__(
        self, protected: Collection[int], inputs: Iterable[torch.Tensor], before_write: Callable[[set[int]], None]
    ) -> None:
        super().__init__()
        self.protected, self.before_write = protected, before_write
        self.written: set[int] = set()
        self.read: set[int] = set()
        self.tainted = set(map(storage_id, inputs))
        self.sized_by_data = self.is_foreign = False
        self._in_python = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        targets = set(map(storage_id, _tensors(written_arguments(func, args, kwargs))))
        if not targets.isdisjoint(self.protected):
            raise WeightWritten
        if targets - self.written:
            self.before_write(targets)
        self.written |= targets
        result = func(*args, **kwargs)
        name = func.__name__.partition(".")[0]
        sources = set(map(storage_id, _tensors((*args, *kwargs.values()))))
        self.read |= sources
        made = set(map(storage_id, _tensors([result]))) - sources
        reads_values = not name.startswith("new_") and not name.endswith("_like")
        if self._in_python or (reads_values and not sources.isdisjoint(self.tainted)):
            self.tainted |= made | targets
            self._in_python |= name == "_local_scalar_dense"
        else:
            self.tainted -= made
        self.is_foreign |= _is_foreign(func)
        self.sized_by_data |= _is_sized_by_data(name, func, args)
        return result


def _squeeze(tensor: torch.Tensor, *dims: Any, dim: Any = None) -> torch.Tensor:
    """Asks whether each dynamic size is 1, which leaves a guard."""
    given = dims[0] if len(dims) == 1 else dims or dim
    axes = range(tensor.dim()) if given is None else given if isinstance(given, list | tuple) else [given]
    sizes: Any = tensor.shape
    chosen = [axis for axis in axes if sizes and (free_unbacked_symbols(sizes[axis]) or sizes[axis] == 1)]
    return tensor.squeeze(chosen[0] if len(chosen) == 1 else chosen) if chosen else torch.ops.aten.alias(tensor)


def _is_foreign(func: Any) -> bool:
    is_operator = isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return (is_operator and not str(func).startswith(("aten.", "prim."))) or in_autograd_function()


def _is_sized_by_data(name: str, func: Any, args: Any) -> bool:
    if name == "index":
        return any(index.dtype is torch.bool for index in _tensors(args[1]))
    return name == "nms" or torch.Tag.dynamic_output_shape in getattr(func, "tags", ())


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _to_cpu(value: Any) -> Any:
    """A tensor that is not part of the model, such as a global, is still on the GPU."""
    if type(value) in (list, tuple) and any(isinstance(item, torch.Tensor) and item.is_cuda for item in value):
        return type(value)(map(_to_cpu, value))
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    with without_modes():
        return value.detach().cpu()


def _is_in_place(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))


def _to_device(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, torch.Tensor) else value


def _is_gpu(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
