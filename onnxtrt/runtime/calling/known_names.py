"""Finding the classes and functions that a saved model names among those that exist already. Nothing is imported."""

from __future__ import annotations

import enum
import functools
import inspect
import sys
from typing import Any

from onnxtrt.errors import InputError
from onnxtrt.runtime.calling.records import Named


class KnownNames:
    @functools.cached_property
    def _classes(self) -> dict[str, type]:
        """Of two with one name, as when a notebook's cell has run twice, the later one."""
        found: dict[str, type] = {}
        waiting, seen = [object], set[int]()
        for base in waiting:
            fresh = [cls for cls in type.__subclasses__(base) if id(cls) not in seen]
            seen.update(map(id, fresh))
            waiting += fresh
            found |= {str(Named.of(cls)): cls for cls in fresh}
        return found

    def class_named(self, name: str, base: Any) -> type:
        if not issubclass(cls := self._classes.get(name, type(None)), base) or name not in self._classes:
            raise InputError(f"the saved model takes or returns a {name}. Import that class before loading it.")
        return cls

    def value_named(self, name: Named) -> Any:
        """A class, a member of an enum or a function. Otherwise the name, which still matches an argument."""
        holder, _, last = name.rpartition(".")
        enums = (cls for cls in self._classes.values() if issubclass(cls, enum.Enum) and cls.__qualname__ == holder)
        member = next((cls[last] for cls in enums if last in cls.__members__), None)
        found = self._classes.get(name, member)
        found = inspect.getattr_static(sys.modules.get(holder), last, None) if found is None else found
        return found if Named.of(found) == name else name
