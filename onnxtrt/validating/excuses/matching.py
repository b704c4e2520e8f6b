"""Holding results against the real alternatives that near-ties allow."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from onnxtrt.core.network import Feed
from onnxtrt.validating.excuses.evidence import Alternatives
from onnxtrt.validating.excuses.reordering import is_beyond_reordering, match_rows
from onnxtrt.validating.measure import is_within

_FEW_ELEMENTS = 16
_MOST_ELEMENTS = 0.15  # of an output that has more


@dataclasses.dataclass(frozen=True, eq=False)
class Match:
    """For the outputs that near-ties can change: what each ought to be if they went as `other` has them, and how many
    of its elements that changes."""

    expected: Feed
    changed: Mapping[str, int]


def varying_outputs(plain: Feed, runs: Sequence[Feed], limits: Mapping[str, float | None]) -> list[str]:
    def differs(name: str, run: Feed) -> bool:
        value = run.get(name, plain[name])
        return value.shape != plain[name].shape or not is_within(value, plain[name], limits[name]).all()

    return [name for name in limits if any(differs(name, run) for run in runs)]


def match(other: Feed, plain: Feed, alternatives: Alternatives, limits: Mapping[str, float | None]) -> Match | None:
    """`limits` has the outputs to match, jointly. The caller still has to compare `other` with the result."""
    runs = [{name: run.get(name, plain[name]) for name in limits} for run in (plain, *alternatives.runs)]
    lists = [name for name in limits if not alternatives.proven and _is_list(name, [other, *runs], alternatives)]
    rows = match_rows(other, runs, {name: limits[name] for name in lists}, alternatives)
    if rows is None:
        return None
    expected, changed = rows
    if rest := {name: limit for name, limit in limits.items() if name not in lists}:
        chosen = runs[1] if alternatives.proven else _match_elements(other, runs, rest)
        if chosen is None:
            return None
        for name, limit in rest.items():
            if chosen[name].shape != plain[name].shape:
                return None
            expected[name] = chosen[name]
            changed[name] = int(np.count_nonzero(~is_within(chosen[name], plain[name], limit)))
            if not alternatives.proven and _is_too_many(changed[name], plain[name].size):
                return None
    return Match(expected, changed)


def is_hopeless(other: Feed, plain: Feed, alternatives: Alternatives, limits: Mapping[str, float | None]) -> bool:
    """Whether one of the failed outputs in `limits` differs in more places than near-ties may ever excuse."""
    results = [other, plain, *({**plain, **run} for run in alternatives.runs)]
    lists = {name: limit for name, limit in limits.items() if _is_list(name, results, alternatives)}
    differing = {name: ~is_within(other[name], plain[name], limits[name]) for name in limits.keys() - lists.keys()}
    too_many = any(_is_too_many(int(np.count_nonzero(each)), each.size) for each in differing.values())
    return too_many or is_beyond_reordering(other, plain, lists, alternatives)


def _is_too_many(count: int, size: int) -> bool:
    return count > max(_FEW_ELEMENTS, _MOST_ELEMENTS * size)


def _is_list(name: str, results: Sequence[Feed], alternatives: Alternatives) -> bool:
    """Whether the output's rows come out of a filter or a ranking, so that they can move."""
    shape = results[0][name].shape
    if alternatives.opaque or any(result[name].shape != shape for result in results):
        return True
    return results[0][name].size > 1 and (alternatives.detections or any(r[-1] in shape for r in alternatives.rankings))


def _match_elements(other: Feed, runs: Sequence[Feed], limits: Mapping[str, float | None]) -> Feed | None:
    """Elements that change in the same runs hang on the same near-tie, so they must all follow one run.

    Different near-ties may follow different runs, since there are too many combinations to run them all.
    """
    plain = runs[0]
    changes = {
        name: np.stack([~is_within(run[name], plain[name], limits[name]).ravel() for run in runs]) for name in limits
    }
    places = {name: np.flatnonzero(changes[name].any(0)) for name in limits}
    signatures = np.concatenate([np.packbits(changes[name][:, places[name]], axis=0) for name in limits], axis=1)
    groups = np.unique(signatures, axis=1, return_inverse=True)[1].ravel()

    def follows(run: Feed) -> np.ndarray:
        close = [is_within(other[name], run[name], limits[name]).ravel()[places[name]] for name in limits]
        return np.bincount(groups, ~np.concatenate(close)) == 0

    followed = np.stack([follows(run) for run in runs])
    if not followed.any(0).all():
        return None
    sources = np.split(followed.argmax(0)[groups], np.cumsum([len(places[name]) for name in limits])[:-1])
    expected = {name: plain[name].copy() for name in limits}
    for name, source in zip(limits, sources, strict=True):
        for index in np.unique(source):
            at = places[name][source == index]
            expected[name].flat[at] = runs[index][name].flat[at]
    return expected
