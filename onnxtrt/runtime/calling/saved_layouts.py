"""Layouts as JSON. Reading makes only plain containers, records and tensors, whatever the data says."""

from __future__ import annotations

import base64
import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from onnxtrt.core.tensors import dtype_name, to_numpy, to_torch, torch_dtype
from onnxtrt.errors import ConversionError
from onnxtrt.runtime.calling.known_names import KnownNames
from onnxtrt.runtime.calling.layout import NUMBER_TYPES, Constant, Group, Layout, Leaf
from onnxtrt.runtime.calling.records import Named, Record, TupleRecord

_CLASSES: dict[tuple[str, str], type] = {
    ("tuple", "plain"): tuple,
    ("tuple", "size"): torch.Size,
    ("tuple", "record"): TupleRecord,
    ("list", "plain"): list,
    ("dict", "plain"): dict,
    ("dict", "ordered"): collections.OrderedDict,
    ("dict", "record"): Record,
    ("object", "record"): Record,
}
_BASES = {"tuple": tuple, "list": (list, collections.deque), "dict": Mapping, "object": object}


def dump_layout(layout: Layout, place: str) -> dict[str, Any]:
    if isinstance(layout, Leaf):
        return {"leaf": layout.name, "kind": layout.kind}
    if isinstance(layout, Constant):
        return _dump_value(layout.value, place)
    known = {cls: form for (kind, form), cls in _CLASSES.items() if kind == layout.kind}
    is_record = layout.kind in ("dict", "object") or layout.fields
    return {
        "group": layout.kind,
        "form": known.get(layout.cls, "record" if is_record else "plain"),
        "class": layout.saved_class or Named.of(layout.cls),
        "items": [[_dump_value(key, place), dump_layout(item, place)] for key, item in layout.items.items()],
        "extras": {key: dump_layout(item, place) for key, item in layout.extras.items()},
        "mirrored": layout.mirrored,
        "fields": list(layout.fields),
    }


def can_dump(layout: Layout) -> bool:
    try:
        dump_layout(layout, "")
    except ConversionError:
        return False
    return True


def load_layout(data: Mapping[str, Any], known: KnownNames | None = None) -> Layout:
    """With `known`, the user's own classes take the place of records."""
    if "leaf" in data:
        if data["kind"] not in ("tensor", "complex", *NUMBER_TYPES):
            raise ValueError("unknown kind of value")
        return Leaf(text(data["leaf"]), data["kind"])
    if "group" not in data:
        value = _load_value(data)
        return Constant(known.value_named(value) if known and isinstance(value, Named) else value)
    kind, cls = data["group"], _CLASSES[data["group"], data["form"]]
    if known and data.get("class"):
        cls = known.class_named(text(data["class"]), _BASES[kind])
    items = {_load_value(key): load_layout(item, known) for key, item in data["items"]}
    extras = {_attribute(key): load_layout(item, known) for key, item in data["extras"].items()}
    mirrored = bool(data["mirrored"])
    if kind in ("tuple", "list") and list(items) != list(range(len(items))):
        raise ValueError("a sequence with gaps")
    if kind == "object" or mirrored:
        items = {_attribute(key): item for key, item in items.items()}
    return Group(
        kind, cls, items, extras, mirrored, tuple(map(_attribute, data["fields"])), text(data.get("class") or "")
    )


def dump_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    data = base64.b64encode(to_numpy(tensor).tobytes()).decode()
    return {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape), "data": data}


def load_tensor(data: Mapping[str, Any]) -> torch.Tensor:
    dtype = np.dtype(dtype_name(torch_dtype(data["dtype"])))
    return to_torch(np.frombuffer(base64.b64decode(data["data"]), dtype).reshape(data["shape"]))


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a name is not text")
    return value


def _attribute(name: Any) -> str:
    if text(name).startswith("__"):
        raise ValueError("a special attribute")
    return name


def _dump_value(value: Any, place: str) -> dict[str, Any]:
    value = value.item() if isinstance(value, np.generic) else value
    if named := value if isinstance(value, Named) else Named.of(value):
        return {"named": str(named)}
    if value is None or isinstance(value, bool | int | str):
        return {"value": value}
    if isinstance(value, float):
        return {"float": repr(value)}  # JSON has no infinity
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    if isinstance(value, torch.device):
        return {"device": None}
    if isinstance(value, tuple):
        return {"tuple": [_dump_value(item, place) for item in value]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {"array": dump_tensor(to_torch(value))}
    raise ConversionError(
        f"the model cannot be saved, because {place} holds a {type(value).__name__}, which is arbitrary Python. "
        "Convert a wrapper that takes and returns only tensors, numbers, text and containers of them."
    )


def _load_value(data: Mapping[str, Any]) -> Any:
    match data:
        case {"value": None | int() | str() as value}:
            return value
        case {"float": str() as number}:
            return float(number)
        case {"named": str() as name}:
            return Named(name)
        case {"dtype": str() as name}:
            return torch_dtype(name)
        case {"device": None}:
            return torch.device("cpu")
        case {"tuple": list() as items}:
            return tuple(map(_load_value, items))
        case {"array": array}:
            return to_numpy(load_tensor(array))
    raise ValueError("unknown kind of constant")
