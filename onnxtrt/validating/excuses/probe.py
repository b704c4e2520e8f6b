"""Running a network with rounding-sized noise, to learn how far its results may move with no fault at all."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from onnxtrt.core.deadline import Deadline
from onnxtrt.core.network import Feed, Network
from onnxtrt.core.program import Call
from onnxtrt.errors import ConversionError
from onnxtrt.reference import open_reference
from onnxtrt.reference.flow import element_types
from onnxtrt.reference.runner import Reference
from onnxtrt.validating.excuses.noise import is_narrowed, with_rounding
from onnxtrt.validating.limits import Rounding
from onnxtrt.validating.measure import as_array, furthest_moves

_RUNS = 3
_RUNS_FOR_FEW_VALUES = 8  # with few values to look at, the noise may happen to be small in all of three runs
_THOROUGH_RUNS = 20
_FEW = 64
_MANY = 1 << 20  # with this many values, one run shows how far noise moves them
_SMALL_WEIGHTS = 1 << 22
_SECONDS_PER_RUN = 2  # on average; a slower model gets fewer runs, which can only excuse less


class Probe:
    """Answers are kept, because a search checks candidate after candidate on the same feeds.

    `progress` is told of each costly run, in a few words. `open_graph` runs this network and its disturbed forms.
    """

    def __init__(
        self,
        network: Network,
        calls: Mapping[str, Call] | None = None,
        progress: Callable[[str], None] = lambda step: None,
        open_graph: Callable[..., Reference] = open_reference,
    ) -> None:
        self.network, self.calls, self.progress, self.open_graph = network, calls, progress, open_graph
        self._known: dict[tuple[int, Rounding, tuple[str, ...], bool, int], tuple[Feed, Feed]] = {}

    @functools.cached_property
    def types(self) -> dict[str, int]:
        return element_types(self.network)

    def values(self, feed: Feed, tensors: Sequence[str]) -> Feed:
        return self.open_graph(self.network, self.calls, tensors).run(feed) if tensors else {}

    def movement(self, feed: Feed, rounding: Rounding, plain: Feed, thorough: bool = False, runs: int = 0) -> Feed:
        """The furthest that each element of these tensors moves from its `plain` value; infinite if the shape does."""
        key = (id(feed), rounding, tuple(plain), thorough, runs)
        if key not in self._known:
            moved = self._move(feed, rounding, plain, thorough, runs)
            self._known[key] = feed, moved  # while the feed is held, no other object can get its id
        return self._known[key][1]

    def _move(self, feed: Feed, rounding: Rounding, plain: Feed, thorough: bool, runs: int) -> Feed:
        numbers = {name: value for name, value in plain.items() if as_array(value).dtype.kind not in "OSU"}
        noisy = self.open_graph(with_rounding(self.network, self.types, rounding), self.calls, list(numbers))
        sizes = [as_array(value).size for value in plain.values()]
        few = self.network.weight_bytes < _SMALL_WEIGHTS and any(size < _FEW for size in sizes)
        count = 1 if sum(sizes) >= _MANY else _THOROUGH_RUNS if thorough else _RUNS_FOR_FEW_VALUES if few else _RUNS
        moved = furthest_moves(plain, self._runs(noisy, feed, runs or count))
        for name in self.network.input_names:
            if name in plain and is_narrowed(self.types.get(name), rounding):
                moved[name] = np.abs(plain[name]) * rounding.element
        return moved

    def _runs(self, noisy: Reference, feed: Feed, count: int) -> Iterator[Feed]:
        deadline = Deadline(_SECONDS_PER_RUN * count)
        for number in range(1, count + 1):
            self.progress(f"measuring how far rounding moves the results, run {number} of {count}")
            with contextlib.suppress(ConversionError):  # noise that breaks the run explains nothing
                yield noisy.run(feed)
            if deadline.has_passed:
                return
