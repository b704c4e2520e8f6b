"""What the judge may ask about a result that fails the plain comparison. With no evidence there is no excuse."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Protocol

from onnxtrt.core.network import Feed, Shape
from onnxtrt.validating.limits import Rounding

# How many disturbed runs have been made at each attempt to match. Most faults are plain after the first few.
RUNS = (4, 12, 28, 64)
# The size of each run's disturbance, in turn, as a fraction of the most that rounding explains.
SIZES = (1, 1 / 2, 1, 1 / 8)


@dataclasses.dataclass(frozen=True)
class Nearness:
    """What counts as a near-tie: as far as `rounding` moves a tensor, but no more than `most` of its scale.

    A value that no arithmetic has touched is exact. It ties only with `exact_too`, and only if it is equal.
    """

    rounding: Rounding
    most: float
    exact_too: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Alternatives:
    """The results of real `runs` in which near-ties went the other way.

    `rankings` has the shape of each ranking's indices, with the ranked axis last. With `detections`, any output may be
    a list. `proven` marks a run that is known to be a valid reordering, however many places it changes. `opaque` marks
    runs of Python that cannot be inspected, in which only the order and the presence of rows may differ.
    """

    runs: Sequence[Feed]
    reason: str
    rankings: Collection[Shape] = ()
    proven: bool = False
    opaque: bool = False
    detections: bool = False


class Evidence(Protocol):
    """One call, which can be made again with disturbances. `plain` is what it gives without them."""

    @property
    def plain(self) -> Feed: ...

    def movement(self, rounding: Rounding, thorough: bool = False) -> Feed:
        """The furthest that rounding moves each element of `plain`; infinite if it changes the shape."""

    def alternatives(self, nearness: Nearness, other: Feed, failed: Collection[str]) -> Iterator[Alternatives]:
        """To explain the `failed` ones of the results `other`. Lazy, since runs are costly."""
