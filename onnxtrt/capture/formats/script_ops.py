"""TorchScript's operators. Those on numbers and containers run in Python, so that sizes stay symbolic."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from onnxtrt.capture.tracing.substitutes import length, to_float, to_int
from onnxtrt.fx.torchscript import overload_name

Operator = Callable[[list[Any]], Any]


@dataclasses.dataclass(frozen=True)
class Number:
    """A size or a constant that `torch.jit.trace` recorded as a tensor without dimensions."""

    value: Any

    @property
    def is_integer(self) -> bool:
        return isinstance(self.value, int | torch.SymInt)


def plain(value: Any) -> Any:
    if not isinstance(value, Number):
        return value
    return torch.scalar_tensor(value.value, dtype=torch.int64 if value.is_integer else torch.float64)


def tuple_class(node: Any) -> type:
    """The fields of a named tuple show only in the text of the node that makes it."""
    text = str(node).partition(" : ")[2].partition(" = ")[0]
    outer = text.removeprefix("NamedTuple(")[:-1]
    while (shorter := re.sub(r"\([^()]*\)", "", outer)) != outer:
        outer = shorter
    return _named_tuple(tuple(re.findall(r"(\w+) : ", outer))) if text.startswith("NamedTuple(") else tuple


@functools.cache
def _named_tuple(names: tuple[str, ...]) -> type:
    return collections.namedtuple("Result", names)


def is_instance(value: Any, types: list[Any]) -> bool:
    wanted = tuple(_CLASSES.get(item.kind(), ()) for item in types)
    return isinstance(value, wanted) and (bool in wanted or not isinstance(value, bool))


def operator_for(node: Any) -> Operator | None:
    """None for the nodes that give a program its structure."""
    namespace, _, name = node.kind().partition("::")
    text = node.schema()
    on_tensors = any(value.type().kind() == "TensorType" for value in node.inputs())
    if namespace in ("aten", "prim"):
        if name in _ON_NUMBERS:
            return lambda args: _ON_NUMBERS[name](args[0].value if isinstance(args[0], Number) else args[0])
        function = _ANYWHERE.get(name) or _without_kernel(name, text, on_tensors)
        if function is not None:
            return lambda args: function(*map(plain, args))
    if text == "(no schema)" or name in ("ModuleContainerIndex", "TupleUnpack"):
        return None
    target = getattr(getattr(getattr(torch.ops, namespace), name), overload_name(text))
    return functools.partial(_call, name.rstrip("_") if namespace == "aten" else "", target)


def _without_kernel(name: str, text: str, on_tensors: bool) -> Callable[..., Any] | None:
    takes_tensor_first = text.partition("(")[2].startswith("Tensor") and "[]" not in text.partition(" ")[0]
    if takes_tensor_first:
        return _TENSOR_PROPERTIES.get(name)
    if name in _CONTAINERS:
        return _CONTAINERS[name]
    return None if on_tensors or "Tensor" in text.rpartition("->")[2].replace("Tensor[]", "") else _SCALARS.get(name)


def _call(name: str, target: Any, args: list[Any]) -> Any:
    if any(isinstance(item, Number) for item in args):
        if (number := _integer_arithmetic(name, args)) is not None:
            return number
        # A Python number has the same effect as the tensor here, and keeps doubles out of the graph.
        first, second = args[0], args[1] if len(args) > 1 else None
        is_simple = name in ("add", "sub", "mul", "div") and isinstance(first, torch.Tensor) and first.dim() > 0
        if is_simple and isinstance(second, Number) and (second.is_integer or first.is_floating_point()):
            args = [first, second.value, *args[2:]]
    positional, keywords = [], {}
    for argument, value in zip(target._schema.arguments, map(plain, args), strict=False):
        if value is not None and (table := _ENUMS.get(str(argument.real_type).removeprefix("Optional[").rstrip("]"))):
            value = table[value]
        if argument.kwarg_only:
            keywords[argument.name] = value
        else:
            positional.append(value)
    return target(*positional, *map(plain, args[len(target._schema.arguments) :]), **keywords)


def _integer_arithmetic(name: str, args: list[Any]) -> Number | None:
    """Sums, products and quotients of sizes."""
    values = [item.value if isinstance(item, Number) else item for item in args]
    if not all(isinstance(value, int | torch.SymInt | str) for value in values):
        return None
    match name, values:
        case "add" | "sub", [left, right, scale]:
            return Number(_SCALARS[name](left, right * scale))
        case "rsub", [left, right, scale]:
            return Number(right - left * scale)
        case "mul" | "remainder", [left, right]:
            return Number(_SCALARS[name](left, right))
        case ("floor_divide", [left, right]) | ("div", [left, right, "floor"]):
            return Number(left // right)
        case "neg", [value]:
            return Number(-value)
        case "detach", [value]:
            return Number(value)
    return None


def _raise(message: Any, *_: Any) -> None:
    raise RuntimeError(message)


def _extreme(pick: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(pick, values if len(values) > 1 else values[0])


def _changing(method: str) -> Callable[..., Any]:
    def change(container: Any, *args: Any) -> Any:
        getattr(container, method)(*args)
        return container

    return change


def _tensor(data: Any, dtype: int | None, device: Any, *_: Any) -> torch.Tensor:
    return torch.tensor(data, dtype=None if dtype is None else _DTYPES[dtype], device=device)


_DTYPES = {
    number: getattr(torch, name)
    for number, name in enumerate(
        "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool "  # noqa: SIM905
        "qint8 quint8 qint32 bfloat16".split()
    )
}
_CLASSES: dict[str, Any] = {
    "BoolType": bool,
    "DictType": dict,
    "FloatType": (float, torch.SymFloat),
    "IntType": (int, torch.SymInt),
    "ListType": list,
    "NoneType": type(None),
    "StringType": str,
    "TensorType": torch.Tensor,
    "TupleType": tuple,
}
_ENUMS: dict[str, Any] = {
    "ScalarType": _DTYPES,
    "Layout": [torch.strided, torch.sparse_coo, torch.sparse_csr],
    "MemoryFormat": [torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d],
}
_ON_NUMBERS: dict[str, Callable[[Any], Any]] = {
    "Bool": bool,
    "Float": to_float,
    "FloatImplicit": to_float,
    "Int": to_int,
    "IntImplicit": to_int,
    "NumToTensor": lambda value: torch.tensor(value) if isinstance(value, bool) else Number(value),
    "ScalarImplicit": lambda value: value.item() if isinstance(value, torch.Tensor) else value,
}
_ANYWHERE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Print", "Uninitialized", "warn"), lambda *values: None),
    **dict.fromkeys(("_unwrap_optional", "unchecked_cast", "unchecked_unwrap_optional"), lambda value: value),
    "RaiseException": _raise,
    "TupleIndex": operator.getitem,
    "__interpolate": F.interpolate,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    # PyTorch 2.11 cannot trace this one on dynamic sizes. Its last arguments only choose among cuDNN's kernels.
    "_convolution": lambda *args: torch.convolution(*args[:9]),
    "format": lambda text, *values: text.format(*("?" if torch.is_tensor(item) else item for item in values)),
    "is_scripting": lambda: True,
    "len": length,
    "tensor": _tensor,
    "tolist": lambda tensor, *_: tensor.tolist(),
}
_TENSOR_PROPERTIES: dict[str, Callable[..., Any]] = {
    **{name: operator.attrgetter(name) for name in ("device", "is_cuda", "is_nested", "requires_grad")},
    **{name: operator.methodcaller(name) for name in ("cpu", "cuda", "dim", "is_floating_point", "numel")},
    "data": torch.Tensor.detach,
    "dtype": lambda tensor: next(number for number, dtype in _DTYPES.items() if dtype == tensor.dtype),
    "shape": lambda tensor: list(tensor.shape),
    "size": lambda tensor, *axis: tensor.size(*axis) if axis else list(tensor.shape),
}
_CONTAINERS: dict[str, Callable[..., Any]] = {
    **{name: _changing(name) for name in ("append", "clear", "extend", "insert", "reverse", "update")},
    "Delete": operator.delitem,
    "__contains__": operator.contains,
    "__getitem__": operator.getitem,
    "_set_item": _changing("__setitem__"),
    "copy": copy.copy,
    "dict": dict,
    "get": lambda table, *args: table.get(*args),
    "items": lambda table: list(table.items()),
    "keys": list,
    "list": list,
    "pop": lambda container, *args: container.pop(*args),
    "setdefault": lambda table, *args: table.setdefault(*args),
    "slice": lambda items, *bounds: items[slice(*bounds)],
    "values": lambda table: list(table.values()),
}
_SCALARS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "abs")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "__and__", "__or__")},
    "__derive_index": lambda iteration, start, step: start + iteration * step,
    "__not__": operator.not_,
    "__range_length": lambda *bounds: len(range(*bounds)),
    "add_": operator.iadd,
    "ceil": math.ceil,
    "div": operator.truediv,
    "floor": math.floor,
    "max": _extreme(torch.sym_max),
    "min": _extreme(torch.sym_min),
    "pow": lambda base, exponent: torch.sym_float(base) ** exponent,
    "remainder": operator.mod,
    "sqrt": torch.sym_sqrt,
}
