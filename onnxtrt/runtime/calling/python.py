"""How a Python call maps to a graph's named tensors and back."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch

from onnxtrt.errors import InputError
from onnxtrt.runtime.calling import saved_layouts as saved
from onnxtrt.runtime.calling.known_names import KnownNames
from onnxtrt.runtime.calling.layout import (
    Builder,
    Constant,
    Group,
    Layout,
    Leaf,
    Tensors,
    builder,
    collect,
    overwrite,
    substituted,
)

_GIVEN = "the argument "


@dataclasses.dataclass(frozen=True, eq=False)
class Parameters:
    """The arguments that a model was converted for.

    `positional` names the arguments that can be given by position; the sample gave the first `by_position` so.
    `arguments` has the sample's, and `unused` the defaults of those that it left out.
    Those in `optional` may be left out of a call, and then the tensors in `kept` stand in.
    `ordered` says that the model's result depends on the order of the keys in a dict.
    `distinct` has groups of inputs for which it matters that they are separate tensors.
    `inert` has the values with which a keyword changes nothing.
    """

    positional: tuple[str, ...]
    by_position: int
    arguments: Mapping[str, Layout]
    unused: Mapping[str, Layout]
    optional: frozenset[str]
    kept: Tensors
    ordered: bool = False
    distinct: tuple[tuple[str, ...], ...] = ()
    inert: Mapping[str, tuple[bool | None, ...]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def _plain(self) -> frozenset[str] | None:
        """The required arguments, if each is just a tensor."""
        required = {name: layout for name, layout in self.arguments.items() if name not in self.optional}
        return frozenset(required) if all(layout == Leaf(name) for name, layout in required.items()) else None

    def name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        values = dict(zip(self.positional, args))  # noqa: B905 (the keyword alone costs a tenth of a call)
        values.update(kwargs)
        if len(values) != len(args) + len(kwargs):
            if twice := [name for name in self.positional[: len(args)] if name in kwargs]:
                raise InputError(f"'{twice[0]}' is given both by position and by keyword.")
            raise InputError(f"the model takes {len(self.positional)} positional arguments, but {len(args)} came.")
        return values

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensors:
        values = self.name(args, kwargs)
        if values.keys() == self._plain:
            for value in values.values():
                if not isinstance(value, torch.Tensor):
                    break
            else:
                return self._with_kept(values) if self.kept else values
        return self._bind_nested(values)

    def build(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """The arguments, by name, that hold these tensors."""
        return {name: builder(layout)(tensors) for name, layout in self.arguments.items()}

    def split(self, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Named arguments as (args, kwargs), in the way of the sample."""
        first = self.positional[: self.by_position]
        return tuple(values[name] for name in first), {key: item for key, item in values.items() if key not in first}

    def _bind_nested(self, values: Mapping[str, Any]) -> Tensors:
        tensors = Tensors()
        if self.inert:
            values = {name: x for name, x in values.items() if all(x is not same for same in self.inert.get(name, ()))}
        for name, layout in self.arguments.items():
            if name in values:
                collect(layout, values[name], name, tensors)
                if self.ordered:
                    _check_order(layout, values[name], name)
            elif name not in self.optional:
                raise InputError(f"'{name}' is missing. The model was converted for {', '.join(self.arguments)}.")
        for name in values.keys() - self.arguments.keys():
            if name in self.inert:
                raise InputError(
                    f"{name}={values[name]!r} changes the result. Convert it with a sample like this call."
                )
            if name not in self.unused:
                raise InputError(f"'{name}' is unexpected. The model was converted for {', '.join(self.arguments)}.")
            collect(self.unused[name], values[name], name, tensors)
        return self._with_kept(tensors) if self.kept else tensors

    def _with_kept(self, given: Tensors) -> Tensors:
        """The call's own come first, since the first tensor decides where the results go."""
        return given | {name: tensor for name, tensor in self.kept.items() if name not in given}


@dataclasses.dataclass(frozen=True, eq=False)
class PythonConvention:
    """`written` gives the output that holds the new value of each input that the model writes in place.

    `replaced` gives the new contents of each argument whose items the model replaces, such as a cache of keys.
    """

    parameters: Parameters
    result: Layout
    written: Mapping[str, str] = dataclasses.field(default_factory=dict)
    replaced: Mapping[str, Layout] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def _build(self) -> Builder:
        """An object in the result that has the new contents of an argument, such as a cache, is that argument."""

        def argument(group: Group) -> Leaf | None:
            alike = (name for name, new in self.replaced.items() if group.kind == "object" and group == new)
            return next((Leaf(_GIVEN + name) for name in alike if name not in self.parameters.optional), None)

        return builder(substituted(self.result, argument))

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensors:
        tensors = self.parameters.bind(args, kwargs)
        for group in self.parameters.distinct:
            if len({id(tensors[name]) for name in group}) < len(group):
                raise InputError(
                    f"one tensor is given twice among {', '.join(map(repr, group))}. That changes what the model does, "
                    "and it was converted for separate tensors. Pass a clone, or convert with a sample like this call."
                )
        return tensors

    def finish(self, outputs: Mapping[str, torch.Tensor], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if self.written:
            given = self.bind(args, kwargs)
            with torch.no_grad():
                for name, output in self.written.items():
                    given[name].copy_(outputs[output])
        if self.replaced:
            values = self.parameters.name(args, kwargs)
            for name in self.replaced.keys() & values.keys():
                overwrite(values[name], builder(self.replaced[name])(outputs))
            outputs = {**outputs, **{_GIVEN + name: value for name, value in values.items()}}
        return self._build(outputs)

    def arguments(self, inputs: Mapping[str, torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.parameters.split(self.parameters.build(inputs))

    def outputs(self, result: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensors:
        found, values = Tensors(), self.parameters.name(args, kwargs)
        if self.written:
            given = self.bind(args, kwargs)
            found |= {output: given[name] for name, output in self.written.items()}
        for name in self.replaced.keys() & values.keys():
            collect(self.replaced[name], values[name], name, found)
        collect(self.result, result, "result", found)
        return found

    def to_dict(self) -> dict[str, Any]:
        parameters = self.parameters
        return {
            "kind": "python",
            "positional": list(parameters.positional),
            "by_position": parameters.by_position,
            "arguments": _dump(parameters.arguments),
            "unused": _dump({name: item for name, item in parameters.unused.items() if saved.can_dump(item)}),
            "optional": sorted(parameters.optional),
            "kept": {name: saved.dump_tensor(tensor) for name, tensor in parameters.kept.items()},
            "ordered": parameters.ordered,
            "distinct": [list(group) for group in parameters.distinct],
            "inert": {name: list(values) for name, values in parameters.inert.items()},
            "result": saved.dump_layout(self.result, "the result"),
            "written": dict(self.written),
            "replaced": _dump(self.replaced),
        }


def from_dict(data: Mapping[str, Any], known: KnownNames | None = None) -> PythonConvention:
    """The inverse of `to_dict`. The data is untrusted: nothing that it names is imported or run."""
    try:
        parameters = Parameters(
            tuple(map(saved.text, data["positional"])),
            int(data["by_position"]),
            _load(data["arguments"], known),
            _load(data["unused"], known),
            frozenset(map(saved.text, data["optional"])),
            {name: saved.load_tensor(item) for name, item in data["kept"].items()},
            bool(data["ordered"]),
            tuple(tuple(map(saved.text, group)) for group in data.get("distinct", ())),
            {name: tuple(values) for name, values in data.get("inert", {}).items()},
        )
        written = {name: saved.text(output) for name, output in data["written"].items()}
        return PythonConvention(
            parameters, saved.load_layout(data["result"], known), written, _load(data["replaced"], known)
        )
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the saved calling convention is damaged ({error!r:.100}). Save the model again.") from error


def _dump(layouts: Mapping[str, Layout]) -> dict[str, Any]:
    return {name: saved.dump_layout(layout, f"'{name}'") for name, layout in layouts.items()}


def _load(data: Mapping[str, Any], known: KnownNames | None) -> dict[str, Layout]:
    return {name: saved.load_layout(item, known) for name, item in data.items()}


def _check_order(layout: Leaf | Constant | Group, value: Any, path: str) -> None:
    if not isinstance(layout, Group):
        return
    if layout.kind == "dict" and list(value) != list(layout.items):
        raise InputError(
            f"'{path}' has its keys in the order {list(value)}, but the model's result depends on their order, "
            f"and it was converted for {list(layout.items)}."
        )
    for key, item in layout.items.items():
        _check_order(item, getattr(value, key) if layout.kind == "object" else value[key], f"{path}.{key}")
