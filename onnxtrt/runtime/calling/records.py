"""What stands in for the user's classes in a saved model, which imports nothing."""

from __future__ import annotations

import enum
import types
from typing import Any


class Named(str):
    """Stands for a class, a function or a member of an enum."""

    @classmethod
    def of(cls, value: Any) -> Named | None:
        if isinstance(value, enum.Enum):
            return cls(f"{type(value).__qualname__}.{value.name}")
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType) and "<lambda>" not in repr(value):
            return cls(f"{value.__module__}.{value.__qualname__}")
        return None


class Record(dict):
    """What a saved model returns in place of a dataclass or a Hugging Face output: read by attribute, key or index."""

    def __getitem__(self, key: Any) -> Any:
        is_position = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return self.to_tuple()[key] if is_position else super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(dict.values(self))


class TupleRecord(tuple):
    """What a saved model returns in place of a named tuple: read by attribute, key or index, or unpacked."""

    def __getitem__(self, key: Any) -> Any:
        return vars(self)[key] if isinstance(key, str) else super().__getitem__(key)
