"""Names with trtexec's wildcard, in which `*` stands for any text."""

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

T = TypeVar("T")


def matches(pattern: str, name: str) -> bool:
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name, re.DOTALL) is not None


def expanded(given: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    """An exact name wins over a pattern, and a later pattern over an earlier one. A key that matches nothing stays."""
    result: dict[str, T] = {}
    for pattern in sorted(given, key=names.__contains__):
        found = [pattern] if pattern in names else [name for name in names if matches(str(pattern), name)]
        result |= dict.fromkeys(found or [pattern], given[pattern])
    return result
