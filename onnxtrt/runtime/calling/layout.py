"""The structure of a Python value: where its tensors are, and what is fixed around them."""

from __future__ import annotations

import collections
import copy
import copyreg
import dataclasses
import enum
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from onnxtrt.errors import InputError
from onnxtrt.runtime.calling.mismatch import LayoutMismatch
from onnxtrt.runtime.calling.records import Named, Record, TupleRecord

Tensors = dict[str, torch.Tensor]
Builder = Callable[[Mapping[str, torch.Tensor]], Any]

NUMBER_TYPES = {"int": torch.int64, "float": torch.float64, "bool": torch.bool}
_SYMBOLIC = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}
_SLOT_DEPTH = 4
_ATOMS = (type, enum.Enum, types.FunctionType, types.MethodType, types.ModuleType, torch.nn.Module, str, int, float)


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A graph input or output. `kind` is "tensor", "complex" (carried as real pairs) or a key of NUMBER_TYPES."""

    name: str
    kind: str = "tensor"


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.admits(other.value)

    def admits(self, given: Any) -> bool:
        value = self.value
        if given is value:
            return True
        if isinstance(value, Named):
            return str(value) == (given if isinstance(given, Named) else Named.of(given))
        if isinstance(value, torch.device):
            return isinstance(given, torch.device)
        if isinstance(value, np.ndarray):
            return isinstance(given, np.ndarray) and np.array_equal(given, value)
        value, given = (item.item() if isinstance(item, np.generic) else item for item in (value, given))
        return type(given) is type(value) and (given == value or (given != given and value != value))


@dataclasses.dataclass(frozen=True)
class Group:
    """A container. `kind` is "tuple", "list", "dict" or "object"; the items of an object are its attributes.

    `extras` are the attributes of a dict's subclass, or a queue's `maxlen`.
    `mirrored` says that a dict's items are attributes too. `saved_class` names the class that a record stands for.
    """

    kind: str
    cls: type
    items: Mapping[Any, Layout]
    extras: Mapping[str, Layout] = dataclasses.field(default_factory=dict)
    mirrored: bool = False
    fields: tuple[str, ...] = ()
    saved_class: str = dataclasses.field(default="", compare=False)


Layout = Leaf | Constant | Group


class Describer:
    """Finds layouts, and gathers their tensors under unique names made from their paths.

    With `merge`, a tensor that is met twice has one name.
    """

    def __init__(self, taken: Iterable[str] = (), merge: bool = False) -> None:
        self.tensors = Tensors()
        self.values: list[Any] = []
        self._taken = set(taken)
        self._met: dict[int, Leaf] | None = {} if merge else None
        self._open: set[int] = set()

    def describe(self, value: Any, path: str) -> Layout:
        if isinstance(value, torch.Tensor) or type(value) in _SYMBOLIC:
            return self._leaf(value, path or "output")
        if id(value) in self._open or isinstance(value, _ATOMS):
            return Constant(value)
        if isinstance(value, set | frozenset) and any(map(torch.is_tensor, value)):
            raise InputError("a set of tensors has no order, so it cannot be an argument or a result. Use a list.")
        self._open.add(id(value))
        group = self._group(value, path)
        self._open.remove(id(value))
        return group or Constant(copy.copy(value) if isinstance(value, set | np.ndarray) else value)

    def add(self, tensor: torch.Tensor, name: str) -> str:
        return self._leaf(tensor, name).name

    def _leaf(self, value: Any, name: str) -> Leaf:
        if self._met is not None and id(value) in self._met:
            return self._met[id(value)]
        if name in self._taken and self._met is not None and not name.startswith("output"):
            name = f"output.{name}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        leaf = Leaf(name, _SYMBOLIC.get(type(value)) or ("complex" if value.is_complex() else "tensor"))
        self.tensors[name] = _carrier(leaf, value)
        self.values.append(value)
        if self._met is not None:
            self._met[id(value)] = leaf
        return leaf

    def _group(self, value: Any, path: str) -> Group | None:
        cls = type(value)
        if isinstance(value, Mapping):
            own = dict(getattr(value, "__dict__", {})) if isinstance(value, dict) else {}
            mirrored = bool(value) and all(key in own and own[key] is item for key, item in value.items())
            extras = {key: item for key, item in own.items() if not (mirrored and key in value)}
            return Group("dict", cls, self._each(value, path), self._each(extras, path), mirrored)
        if isinstance(value, tuple | list | collections.deque):
            fields = tuple(getattr(cls, "_fields", None) or getattr(cls, "__match_args__", ()))
            keys = fields if len(fields) == len(value) else range(len(value))
            items = dict(enumerate(self._each(dict(zip(keys, value, strict=True)), path).values()))
            bound = {"maxlen": Constant(value.maxlen)} if isinstance(value, collections.deque) else {}
            return Group("tuple" if isinstance(value, tuple) else "list", cls, items, bound, fields=fields)
        if dataclasses.is_dataclass(value) or hasattr(value, "__dict__") or _slots(value):
            return Group("object", cls, self._each(_attributes(value), path))
        return None

    def _each(self, items: Mapping[Any, Any], path: str) -> dict[Any, Layout]:
        return {key: self.describe(item, _join(path, key)) for key, item in items.items()}


def collect(layout: Layout, value: Any, path: str, into: Tensors) -> None:
    """Gather the tensors of `value`. Raises InputError where it departs from the layout."""
    if isinstance(layout, Leaf):
        wanted: Any = (bool, int, float, np.generic) if layout.kind in NUMBER_TYPES else torch.Tensor
        if not isinstance(value, wanted):
            raise LayoutMismatch(path, _show(value), "a tensor")
        if layout.kind == "complex" and not value.is_complex():
            raise LayoutMismatch(path, f"of type {value.dtype}", "a complex tensor")
        into[layout.name] = value if layout.kind == "tensor" else _carrier(layout, value)
    elif isinstance(layout, Constant):
        if not layout.admits(value):
            raise LayoutMismatch(path, _show(value), _show(layout.value))
    else:
        items = _items(layout, value, path)
        for key, item in layout.items.items():
            collect(item, items[key], f"{path}.{key}", into)
        for key, item in layout.extras.items():
            collect(item, getattr(value, key, None), f"{path}.{key}", into)


def builder(layout: Layout) -> Builder:
    """A function that makes the value from named tensors. The decisions are taken here, once, and not in each call."""
    if isinstance(layout, Leaf):
        name = layout.name
        if layout.kind == "tensor":
            return lambda tensors: tensors[name]
        if layout.kind == "complex":
            return lambda tensors: torch.view_as_complex(tensors[name].contiguous())
        return lambda tensors: tensors[name].item()
    if isinstance(layout, Constant):
        value = layout.value
        if isinstance(value, torch.device):
            return lambda tensors: next((tensor.device for tensor in tensors.values()), value)
        return lambda tensors: value
    if layout.kind in ("tuple", "list"):
        makers, make = [builder(item) for item in layout.items.values()], _sequence_maker(layout)
        return lambda tensors: make([maker(tensors) for maker in makers])
    items = [(key, builder(item)) for key, item in layout.items.items()]
    if layout.cls is dict:
        return lambda tensors: {key: maker(tensors) for key, maker in items}
    extras, fill = [(key, builder(item)) for key, item in layout.extras.items()], _record_maker(layout)
    return lambda tensors: fill(
        {key: maker(tensors) for key, maker in items}, {key: maker(tensors) for key, maker in extras}
    )


def overwrite(target: Any, source: Any) -> None:
    """Give a container the contents of another, keeping the inner containers that both have."""
    old, new = _contents(target), _contents(source)
    if old is None or new is None:
        return
    for key, item in new.items():
        is_alike = type(old.get(key)) is type(item) or (
            isinstance(item, Record) and _contents(old.get(key)) is not None
        )
        if is_alike and not isinstance(item, tuple) and _contents(item) is not None:
            overwrite(old[key], item)
            new[key] = old[key]
        elif isinstance(item, Named) and Named.of(old.get(key)) == item:
            new[key] = old[key]
    if isinstance(target, tuple):
        return
    if isinstance(target, list | collections.deque):
        target.clear()
        target.extend(new.values())
    elif isinstance(target, Mapping):
        for key in old.keys() - new.keys():
            del target[key]  # type: ignore[attr-defined]
        for key, item in new.items():
            target[key] = item  # type: ignore[index]
    else:
        for key, item in new.items():
            object.__setattr__(target, key, item)


def substituted(layout: Layout, replace: Callable[[Group], Layout | None]) -> Layout:
    """With each outermost group replaced, for which `replace` gives something."""
    if not isinstance(layout, Group):
        return layout
    items, extras = (
        {key: substituted(x, replace) for key, x in each.items()} for each in (layout.items, layout.extras)
    )
    return replace(layout) or dataclasses.replace(layout, items=items, extras=extras)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def groups(layout: Layout) -> Iterable[Group]:
    if isinstance(layout, Group):
        yield layout
        for item in (*layout.items.values(), *layout.extras.values()):
            yield from groups(item)


def leaves(layout: Layout) -> Iterable[Leaf]:
    inner = (item for group in groups(layout) for item in (*group.items.values(), *group.extras.values()))
    return [item for item in (layout, *inner) if isinstance(item, Leaf)]


def _contents(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, (torch.Tensor, *_ATOMS)):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list | collections.deque):
        return dict(enumerate(value))
    return _attributes(value) or None


def _attributes(value: Any) -> dict[str, Any]:
    declared = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    found = {field.name: getattr(value, field.name) for field in declared if hasattr(value, field.name)}
    return (found or _slots(value)) | getattr(value, "__dict__", {})


def _slots(value: Any) -> dict[str, Any]:
    """An object's `__slots__`, if they hold a tensor. Otherwise the object, such as a Path, counts as one constant."""
    names = copyreg._slotnames(type(value))  # type: ignore[attr-defined]
    found = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return found if _holds_tensor(found, _SLOT_DEPTH) else {}


def _holds_tensor(value: Any, depth: int) -> bool:
    """Looks `depth` objects deep, since objects may refer to each other."""
    for leaf in tree_leaves(value):
        if torch.is_tensor(leaf):
            return True
        if depth and not isinstance(leaf, _ATOMS):
            names = [*copyreg._slotnames(type(leaf)), *getattr(leaf, "__dict__", ())]  # type: ignore[attr-defined]
            if _holds_tensor([getattr(leaf, name, None) for name in names], depth - 1):
                return True
    return False


def _items(layout: Group, value: Any, path: str) -> Any:
    if layout.kind in ("tuple", "list"):
        if not isinstance(value, tuple | list | collections.deque):
            raise LayoutMismatch(path, _show(value), f"a {layout.kind}")
        if len(value) != len(layout.items):
            raise LayoutMismatch(path, f"of length {len(value)}", f"length {len(layout.items)}")
        return value
    if layout.kind == "dict":
        if not isinstance(value, Mapping):
            raise LayoutMismatch(path, _show(value), "a dict")
    elif layout.cls is Record or isinstance(value, Record) or type(value).__name__ == layout.cls.__name__:
        value = _attributes(value)
    else:
        raise LayoutMismatch(path, _show(value), f"a {layout.cls.__name__}")
    if value.keys() != layout.items.keys():
        raise LayoutMismatch(path, f"made of {list(value)}", str(list(layout.items)))
    return value


def _sequence_maker(layout: Group) -> Callable[[list[Any]], Any]:
    cls: Any = layout.cls
    if cls is TupleRecord:

        def make(items: list[Any]) -> TupleRecord:
            made = TupleRecord(items)
            vars(made).update(zip(layout.fields, items, strict=False))
            return made

        return make
    bound = layout.extras.get("maxlen")
    if issubclass(cls, collections.deque) and isinstance(bound, Constant) and bound.value is not None:
        return lambda items: cls(items, bound.value)
    return (lambda items: tuple.__new__(cls, items)) if hasattr(cls, "_fields") else cls


def _record_maker(layout: Group) -> Callable[[dict[Any, Any], dict[str, Any]], Any]:
    """No constructor is called, since the values are the ones that it produced when the model was traced."""
    cls: Any = layout.cls
    if not issubclass(cls, dict):
        return (lambda items, extras: cls(items)) if layout.kind == "dict" else _object_maker(cls)
    put = (collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict).__setitem__
    mirrored = layout.mirrored or layout.kind == "object"

    def make(items: dict[Any, Any], extras: dict[str, Any]) -> Any:
        made = cls.__new__(cls)
        for key, item in items.items():
            put(made, key, item)
        if mirrored:
            made.__dict__.update(items)
        if extras:
            made.__dict__.update(extras)
        return made

    return make


def _object_maker(cls: Any) -> Callable[[dict[Any, Any], dict[str, Any]], Any]:
    def make(items: dict[Any, Any], extras: dict[str, Any]) -> Any:
        made = cls.__new__(cls)
        for key, item in items.items():
            object.__setattr__(made, key, item)
        return made

    return make


def _carrier(leaf: Leaf, value: Any) -> torch.Tensor:
    if leaf.kind in NUMBER_TYPES:
        return torch.scalar_tensor(value, dtype=NUMBER_TYPES[leaf.kind])
    return as_real(value)


def _join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else key if isinstance(key, str) and key.isidentifier() else f"output.{key}"


def _show(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return "a tensor"
    is_simple = value is None or isinstance(value, str | int | float | enum.Enum)
    return repr(value) if is_simple else f"a {type(value).__name__}"
