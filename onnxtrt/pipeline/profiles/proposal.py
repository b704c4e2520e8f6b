"""Which fixed profiles a built part should get, and how calls are padded up to them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from onnxtrt.core.network import Network, Shape
from onnxtrt.core.padding import Padding
from onnxtrt.core.segments import TENSORRT, Profile, Segment
from onnxtrt.core.signature import within
from onnxtrt.ir.padding import Verdict
from onnxtrt.pipeline.profiles.dimensions import Dimensions, load, shapes_inside
from onnxtrt.pipeline.profiles.ladder import choose_sizes, volume
from onnxtrt.pipeline.task import Task
from onnxtrt.samples.choosing import shapes_of
from onnxtrt.samples.sizes import Sizes

MOST_PROFILES = 9
_MOST_GIVEN = 4  # of them, for the user's own shapes


@dataclasses.dataclass(frozen=True)
class Proposal:
    """The `segments` have all their profiles, and a plan only if they are unchanged. `sizes` are the fixed ones."""

    segments: Sequence[Segment]
    padding: Padding | None
    sizes: Sequence[Sizes]


def propose(
    task: Task, network: Network, segments: Sequence[Segment], dimensions: Dimensions, verdict: Verdict
) -> Proposal | None:
    """The usual shape and the user's own come first. The padded dimensions then get more sizes, at the usual others."""
    exact, usual = verdict.exact, dimensions.usual
    seen = [dimensions.sizes_in(feed) for feed in task.validator.feeds]
    given = [dimensions.sizes_in(trial.feed) for trial in task.part.trials if trial.given]

    def can_be_checked(sizes: Sizes) -> bool:
        """Trials stop short of a range that the machine cannot run."""
        return dimensions.allows(sizes) and any(volume(sizes) <= volume(other) for other in seen)

    def others(sizes: Sizes) -> tuple[int, ...]:
        return tuple(size for name, size in sizes.items() if name not in exact)

    largest: dict[tuple[int, ...], Sizes] = {others(usual): usual}
    for sizes in given:
        if others(sizes) != others(usual):
            largest[others(sizes)] = max(largest.get(others(sizes), sizes), sizes, key=volume)
    wanted = [sizes for sizes in largest.values() if can_be_checked(sizes)][: 1 + _MOST_GIVEN]
    padding = None
    if exact and can_be_checked(usual):
        start = {name: usual[name] for name in exact}
        overhead = volume(start) / max(load(network, dimensions.shapes(usual)), 1e-9)
        ranges, count = {name: dimensions.ranges[name] for name in exact}, MOST_PROFILES - len(wanted) + 1
        ladder = choose_sizes(ranges, [start], overhead, count, lambda sizes: can_be_checked(usual | sizes))
        wanted = [*(usual | sizes for sizes in ladder), *wanted[1:]]
        entries = {tuple(sizes[name] for name in exact): None for sizes in wanted}
        listed = sorted((dict(zip(exact, entry, strict=True)) for entry in entries), key=volume)
        padding = Padding(verdict.axes, verdict.fill, listed, verdict.first, overhead)
    return _proposal(network, segments, dimensions, padding, wanted)


def propose_planned(
    task: Task, network: Network, segments: Sequence[Segment], dimensions: Dimensions, verdict: Verdict
) -> Proposal | None:
    """Just the shapes that the part asks for, and no padding."""
    feeds = (feed for feed in task.validator.feeds if shapes_of(feed) in task.part.planned)
    return _proposal(network, segments, dimensions, None, list(map(dimensions.sizes_in, feeds)))


def _proposal(
    network: Network,
    segments: Sequence[Segment],
    dimensions: Dimensions,
    padding: Padding | None,
    wanted: Sequence[Sizes],
) -> Proposal | None:
    is_whole = len(segments) == 1
    known = [(dict if is_whole else functools.partial(shapes_inside, network))(dimensions.shapes(s)) for s in wanted]
    changed = [with_profiles(segment, known) for segment in segments]
    return None if changed == list(segments) else Proposal(changed, padding, wanted)


def with_profiles(segment: Segment, known: Sequence[Mapping[str, Shape]]) -> Segment:
    """An engine whose inputs' sizes depend on the data keeps its general profile alone."""
    if segment.backend != TENSORRT:
        return segment
    general, profiles = segment.profiles[0].shapes, list(segment.profiles)
    for shapes in known:
        if all(name in shapes and within(shapes[name], low, high) for name, (low, _, high) in general.items()):
            profile = Profile({name: (shapes[name], shapes[name], shapes[name]) for name in general})
            profiles += [] if profile in profiles else [profile]
    return segment if len(profiles) == len(segment.profiles) else Segment(TENSORRT, segment.network, profiles)
