"""Names of nodes, tensors and modules: making unique ones, and listing them in a message."""

from collections.abc import Iterable, Sequence


class Names:
    """Hands out names that are not in use. A hint that is taken gets `separator` and a number."""

    def __init__(self, taken: Iterable[str] = (), separator: str = "_") -> None:
        self._taken, self._separator = set(taken), separator
        self._counts: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self._taken:
            self._counts[hint] = self._counts.get(hint, 0) + 1
            name = f"{hint}{self._separator}{self._counts[hint]}"
        self._taken.add(name)
        return name


def listed(names: Sequence[str], shown: int) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
