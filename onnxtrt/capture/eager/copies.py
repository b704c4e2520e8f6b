"""Private copies of a model, so that the user's own is never changed."""

from __future__ import annotations

import copy
import types
from typing import Any

import torch

from onnxtrt.capture.eager import outside, slots
from onnxtrt.capture.formats.script import ScriptedModule
from onnxtrt.errors import InputError
from onnxtrt.fx.memory import is_dense, storage_address

_COPYABLE = (torch.nn.Module, dict, list, tuple, str, int, float, types.NoneType, types.MethodType)


def copy_model(model: torch.nn.Module, device: torch.device | None, share_weights: bool = False) -> torch.nn.Module:
    """A deep copy with its tensors on `device`, or where they are, and with TorchScript turned into Python.

    With `share_weights`, parameters that need not move keep their memory, and the caller must not write to them.
    """
    if isinstance(model, torch.jit.ScriptModule):
        model = ScriptedModule(model)
    values = list(slots.walk(model).values())
    memo: dict[Any, Any] = {}
    storages: dict[int, torch.UntypedStorage] = {}
    for value in values:
        if id(value) in memo:
            continue
        if isinstance(value, torch.Tensor):
            memo[id(value)] = _copy_tensor(value, device or value.device, share_weights, storages)
        elif isinstance(value, torch.jit.ScriptModule):
            memo[id(value)] = copy_model(value, device, share_weights)
        elif not _can_copy(value):
            memo[id(value)] = value
    inside = {id(value) for value in values if isinstance(value, torch.nn.Module | torch.Tensor | dict | list)}
    inside |= {id(value) for value in values if slots.is_record(value)}
    hooks = slots.hooks_of(values)
    # A hook that holds no part of the model goes on filling the user's own lists.
    memo |= {id(hook): hook for hook in hooks if inside.isdisjoint(outside.Reach([hook]).seen)}
    cells: dict[int, types.CellType] = {}
    # Hooks and lambdas may hold parts of the model, and `deepcopy` would leave them pointing at the original.
    functions = (item for item in (*values, *hooks) if isinstance(item, types.FunctionType) and id(item) not in memo)
    closures = {item: _reopen(item, inside, cells) for item in functions if item.__closure__ or item.__defaults__}
    memo |= {id(function): duplicate for function, duplicate in closures.items()}
    try:
        duplicate = copy.deepcopy(model, memo)
    except Exception as error:
        raise InputError(
            f"the model cannot be copied ({error}), and only a copy is worked on. Remove what copy.deepcopy rejects."
        ) from error
    for function, reopened in closures.items():
        _rebind(function, reopened, memo)
    for layer in list(memo.values()):  # the model may be any object that holds modules
        # A quantised convolution's own way of copying keeps the original's bias.
        if hasattr(type(layer), "set_weight_bias") and hasattr(type(layer), "bias"):
            _repack(layer)
    return duplicate


def _repack(layer: Any) -> None:
    if isinstance(bias := layer.bias(), torch.nn.Parameter):
        layer.set_weight_bias(layer.weight(), bias.detach().clone())


def storage_id(tensor: torch.Tensor) -> int:
    """The same for tensors that share memory, for as long as one of them lives."""
    return storage_address(tensor) if _is_plain(tensor) else id(tensor)


def _is_plain(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _copy_tensor(
    tensor: torch.Tensor, device: torch.device, share_weights: bool, storages: dict[int, torch.UntypedStorage]
) -> torch.Tensor:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise InputError("the model has weights without values. Load them, or call a lazy model once, and convert it.")
    is_weight = isinstance(tensor, torch.nn.Parameter)
    if not _is_plain(tensor) or tensor.is_conj() or tensor.is_neg():
        duplicate = tensor.detach().clone().to(device)
    elif is_weight and share_weights and tensor.device == device:
        duplicate = tensor.detach()
    else:
        # Whole storages are copied, so that a view of another attribute remains one.
        if (key := storage_id(tensor)) not in storages:
            source = tensor.untyped_storage()
            storages[key] = torch.UntypedStorage(source.nbytes(), device=device).copy_(source)
        duplicate = torch.empty(0, dtype=tensor.dtype, device=device)
        duplicate.set_(storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())
    duplicate = torch.nn.Parameter(duplicate, requires_grad=False) if is_weight else duplicate
    vars(duplicate).update({key: item for key, item in vars(tensor).items() if key not in vars(duplicate)})
    return duplicate


def _can_copy(value: Any) -> bool:
    """False for such things as locks and open files, which copies share."""
    if isinstance(value, types.ModuleType):
        return False
    if isinstance(value, _COPYABLE) or hasattr(value, "__deepcopy__"):
        return True
    try:
        copy.copy(value)
    except Exception:
        return False
    return True


def _reopen(function: types.FunctionType, inside: set[int], made: dict[int, types.CellType]) -> types.FunctionType:
    """A variable that holds a part of the model gets a new cell. The others stay shared with the code around them."""

    def cell_for(old: types.CellType) -> types.CellType:
        values = (getattr(value, "__self__", value) for value in outside.Holder(old, "").read().values())
        return old if inside.isdisjoint(map(id, values)) else made.setdefault(id(old), types.CellType())

    cells = tuple(map(cell_for, function.__closure__ or ()))
    duplicate = types.FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
    duplicate.__kwdefaults__ = function.__kwdefaults__
    vars(duplicate).update(vars(function))
    return duplicate


def _rebind(function: types.FunctionType, duplicate: types.FunctionType, memo: dict[Any, Any]) -> None:
    def copied(value: Any) -> Any:
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, copied(value.__self__))
        return memo.get(id(value), value)

    duplicate.__defaults__ = function.__defaults__ and tuple(map(copied, function.__defaults__))
    for old, new in zip(function.__closure__ or (), duplicate.__closure__ or (), strict=True):
        if new is not old:
            new.cell_contents = copied(old.cell_contents)
