"""Saying in words which sizes are valid. The words come from the sizes, since one rule has many formulas."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

_FEW = 4


def in_words(valid: Sequence[int], low: int, high: int) -> str | None:
    """Such as "a multiple of 4", for the valid ones of the sizes from `low` to `high`, in order. None if irregular."""
    if len(valid) < 2:
        return str(valid[0]) if valid else None
    first, last = valid[0], valid[-1]
    steps = {after - before for before, after in itertools.pairwise(valid)}
    step = min(steps)
    limits = [f"at least {first}"] * (first - step >= low) + [f"at most {last}"] * (last + step <= high)
    if steps == {1}:
        return " and ".join(limits) or None
    if steps == {step} and (len(valid) > 2 or not first % step):
        more = f"{first % step} more than " if first % step else ""
        return " and ".join([f"{more}a multiple of {step}", *limits])
    if len(valid) <= _FEW:
        return _either(valid)
    invalid = sorted(set(range(low, high + 1)) - set(valid))
    return f"other than {_either(invalid)}" if len(invalid) <= _FEW else None


def nearest_in_words(valid: Sequence[int], size: int) -> str:
    nearest = [item for item in valid if item < size][-1:] + [item for item in valid if item > size][:1]
    return f"The nearest valid {'sizes are' if nearest[1:] else 'size is'} {' and '.join(map(str, nearest))}."


def _either(sizes: Sequence[int]) -> str:
    return f"{', '.join(map(str, sizes[:-1]))} or {sizes[-1]}" if sizes[1:] else str(sizes[0])
