"""trtexec's `--profile`: several sets of shape flags, and the one range that the model is converted for."""

from __future__ import annotations

import argparse
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from onnxtrt.cli.values import parse_shapes, shape_ranges
from onnxtrt.core.signature import ShapeRange
from onnxtrt.errors import InputError

_SHAPE_LISTS = ("min_shapes", "opt_shapes", "max_shapes")


class StartProfile(argparse.Action):
    """Records how many of each shape flag came before this one."""

    def __call__(self, parser: Any, flags: argparse.Namespace, index: Any, option: Any = None) -> None:
        flags.profile = [*flags.profile, (index, [len(getattr(flags, name)) for name in _SHAPE_LISTS])]


def given_profiles(flags: argparse.Namespace) -> list[dict[str, ShapeRange]]:
    """In the order of their indices."""
    if not flags.profile:
        return []
    indices, starts = zip(*flags.profile, strict=True)
    if any(starts[0]) or sorted(indices) != list(range(len(indices))):
        raise InputError("number the profiles from 0, each before its shapes: --profile=0 --minShapes=... --profile=1")
    lists, found = [getattr(flags, name) for name in _SHAPE_LISTS], {}
    for index, first, end in zip(indices, starts, [*starts[1:], map(len, lists)], strict=True):
        texts = (given[a:b] for given, a, b in zip(lists, first, end, strict=True))
        low, opt, high = (parse_shapes(f"--profile={index}", each) for each in texts)
        found[index] = shape_ranges(low, opt, high, {})
    ranks = [{name: {len(shape) for shape in ends} for name, ends in each.items()} for each in found.values()]
    if not ranks[0] or any(each != ranks[0] for each in ranks) or any(len(rank) > 1 for rank in ranks[0].values()):
        raise InputError("the profiles do not match. Give shapes for the same inputs, of the same rank, in each.")
    for index, name, ends in ((i, *item) for i, each in found.items() for item in each.items()):
        if not all(a <= b <= c for a, b, c in zip(*ends, strict=True)):
            raise InputError(f"in --profile={index}, each dimension of '{name}' must have min <= opt <= max.")
    return [found[index] for index in sorted(found)]


def covering(given: Sequence[Mapping[str, ShapeRange]]) -> dict[str, ShapeRange]:
    """A range that holds all of the profiles, with the first one's usual shapes.

    Its ends must be shapes that the model takes. So a size that is the sum or the product of two others in every
    profile, as a decoder's mask is of its past and its new tokens, is that at the ends too.
    """
    shapes = {name: [shape for each in given for shape in each[name]] for name in given[0]}
    axes = {name: list(zip(*each, strict=True)) for name, each in shapes.items()}
    ends = {sizes: (min(sizes), max(sizes)) for each in axes.values() for sizes in each}
    varying = [sizes for sizes, (low, high) in ends.items() if low != high]
    for (a, b), combine in itertools.product(itertools.combinations(varying, 2), (operator.add, operator.mul)):
        if (result := tuple(map(combine, a, b))) in ends and result not in (a, b):
            ends[result] = combine(min(a), min(b)), combine(max(a), max(b))
    return {
        name: (tuple(ends[sizes][0] for sizes in axes[name]), usual, tuple(ends[sizes][1] for sizes in axes[name]))
        for name, (_, usual, _) in given[0].items()
    }
