"""Keeping made-up inputs to what the machine can run, however wide the range of shapes is.

The cost of a run is measured on small inputs and extrapolated, a few times over, towards the shapes that are wanted.
So no input is made, and no run starts, unless it is expected to fit.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping

import psutil

from onnxtrt import samples
from onnxtrt.core.network import Feed
from onnxtrt.core.signature import Shape, Signature
from onnxtrt.samples.choosing import Refused, label_for, shapes_of
from onnxtrt.samples.sizes import Sizes, Space

_TENSORS_AT_ONCE = 8  # of the largest size: a run holds a few, and the checks make copies
_FLOPS_PER_WRITE = 32  # a CPU does about this many in the time that it takes to write one element
_FLOPS_PER_CORE, _MOST_CORES = 6e10, 16  # about a second; a conversion runs each trial about eight times
_MOST_CPU_MEMORY = 4 << 30
_OVER_THE_SAMPLE = 2.5  # the sample has to run anyway, so inputs of twice its size always fit

_STEPS_PER_DOUBLING = 4
_NEAR = 4  # over this much growth, a cost keeps the trend that was measured
_STEEPEST = 3  # the power of the growth that is allowed for beyond that
_WORTHWHILE = 1.5  # the least growth for which the model is measured again
_DIMENSIONS_ALONE = 3


@dataclasses.dataclass(frozen=True)
class Cost:
    """What one trial needs, or may need: bytes of memory besides the weights, and arithmetic."""

    memory: float
    flops: float

    @classmethod
    def of_run(cls, flops: float, written: int, largest: int, exchanged: int) -> Cost:
        """In elements: all that the operators have `written`, the `largest` tensor, and the inputs and results."""
        return cls(4 * _TENSORS_AT_ONCE * (largest + exchanged), flops + _FLOPS_PER_WRITE * written)


def budget(device: str) -> Cost:
    """For a reference that runs on "cpu" or on "cuda:N". Inputs and results are held on the host in either case."""
    free = psutil.virtual_memory().available
    if device == "cpu":
        return Cost(min(free / 2, _MOST_CPU_MEMORY), _FLOPS_PER_CORE * min(os.cpu_count() or 1, _MOST_CORES))
    import torch

    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return Cost(min(free, torch.cuda.mem_get_info(device)[0] + cached) / 2, math.inf)


class Capacity:
    """Which shapes fit, for one model. `measure` runs it on an input, or raises Refused."""

    def __init__(self, sample: Feed, measure: Callable[[Feed], Cost], device: str = "cpu") -> None:
        self._sample, self._measure, self._device = sample, measure, device
        self._costs: dict[tuple[Shape, ...], Cost | None] = {}
        self._fitting = [shapes_of(sample)]

    def fits(self, signature: Signature, shapes: Mapping[str, Shape]) -> bool:
        return not self._reach(self._space(signature), Space(signature, shapes).sample)[1]

    def variations(self, signature: Signature) -> Iterator[samples.Variation]:
        """Those of `samples.variations`, each at the largest shapes that fit on the way to its own."""
        space, wanted = self._space(signature), samples.variations(signature, self._sample)
        largest_first = sorted(wanted, key=lambda each: each.label != samples.LARGEST)  # it may settle the others
        reached = {each.label: self._reach(space, each.sizes) for each in largest_first if each.sizes}
        for each in wanted:
            sizes, shortfall = reached.get(each.label, ({}, ""))
            if not shortfall:
                yield each
                continue
            choices = [] if sizes == space.sample else [sizes]
            if choices or not each.is_any:
                make = functools.partial(samples.feeds_of, space, self._sample, each.label, choices)
                yield dataclasses.replace(each, make=make, range_end=None, shortfall=shortfall)
            if each.label == samples.LARGEST:
                yield from self._one_dimension_large(space, sizes)

    def _one_dimension_large(self, space: Space, together: Sizes) -> Iterator[samples.Variation]:
        """A long sequence may fit in a batch of one. Dimensions with the same range move together, as if tied."""
        ranges = {symbol: (space.low[symbol], space.sample[symbol], high) for symbol, high in space.high.items()}
        distinct = list(dict.fromkeys(each for each in ranges.values() if each[1] < each[2]))
        for chosen in distinct[-_DIMENSIONS_ALONE:] if len(distinct) > 1 else ():
            wanted = space.nearest({symbol: each[2 if each == chosen else 0] for symbol, each in ranges.items()})
            sizes = self._reach(space, wanted)[0] if wanted else together
            if any(size > together[symbol] for symbol, size in sizes.items()):
                label = label_for(space.shapes(sizes))
                yield samples.Variation(label, functools.partial(samples.feeds_of, space, self._sample, label, [sizes]))

    def _reach(self, space: Space, target: Sizes) -> tuple[Sizes, str]:
        """The furthest sizes that fit on the way to `target`, and if they fall short of it, the reason."""
        shapes = space.shapes(target)
        if any(_growth(known, shapes) == 1 for known in self._fitting):
            return target, ""
        sizes, shortfall = self._climb(space, target)
        self._fitting.append(space.shapes(sizes))
        return sizes, shortfall

    def _climb(self, space: Space, target: Sizes) -> tuple[Sizes, str]:
        if (sample_cost := self._cost_of_sample) is None:
            return target, ""
        trend = _Trend(shapes_of(self._sample), sample_cost)
        here, goal = {symbol: min(size, space.sample[symbol]) for symbol, size in target.items()}, space.shapes(target)
        if not self._excess(trend.at_most(goal)):
            return target, ""
        if here != space.sample and (cost := self._cost(space, here)) is not None:
            trend = _Trend(space.shapes(here), cost)
        steps = _steps(space, here, target)
        while self._excess(trend.at_most(goal)):
            shortfall = self._excess(trend.likely(goal)) or self._excess(trend.at_most(goal))
            step = next((sizes for sizes in steps if not self._excess(trend.at_most(space.shapes(sizes)))), None)
            if step is None or _growth(space.shapes(here), space.shapes(step)) < _WORTHWHILE:
                return here, shortfall
            if (cost := self._cost(space, step)) is None:
                # The model may accept no sizes but the declared ones. Those are then worth any amount of time.
                return (here, shortfall) if trend.likely(goal).memory > self._budget.memory else (target, "")
            if self._excess(cost):
                steps = steps[steps.index(step) + _STEPS_PER_DOUBLING :]
            else:
                here, trend = step, trend.through(space.shapes(step), cost)
        return target, ""

    def _cost(self, space: Space, sizes: Sizes) -> Cost | None:
        """None if the model accepts no input of these sizes."""
        key = tuple(space.shapes(sizes).values())
        if key not in self._costs:
            costs = map(self._attempt, samples.feeds_of(space, self._sample, "cost", [sizes]))
            self._costs[key] = next(filter(None, costs), None)
        return self._costs[key]

    def _attempt(self, feed: Feed) -> Cost | None:
        try:
            return self._measure(feed)
        except Refused:
            return None

    def _excess(self, cost: Cost) -> str:
        """Why a trial of this cost does not fit; empty if it does."""
        place = "the CPU" if self._device == "cpu" else "the GPU"
        if cost.memory > self._budget.memory:
            return f"they need more memory than a check may take on {place}"
        return f"they need more arithmetic than a check may take on {place}" if cost.flops > self._budget.flops else ""

    @functools.cached_property
    def _cost_of_sample(self) -> Cost | None:
        return self._attempt(self._sample)

    @functools.cached_property
    def _budget(self) -> Cost:
        given, own = budget(self._device), self._cost_of_sample or Cost(0, 0)
        return Cost(max(given.memory, _OVER_THE_SAMPLE * own.memory), max(given.flops, _OVER_THE_SAMPLE * own.flops))

    def _space(self, signature: Signature) -> Space:
        return Space(signature, shapes_of(self._sample))


@dataclasses.dataclass(frozen=True)
class _Trend:
    """The cost at some shapes. `powers` say how the memory and the arithmetic grew with the inputs up to there."""

    shapes: Mapping[str, Shape]
    cost: Cost
    powers: tuple[float, float] | None = None

    def through(self, shapes: Mapping[str, Shape], cost: Cost) -> _Trend:
        growth = _growth(self.shapes, shapes)
        pairs = (self.cost.memory, cost.memory), (self.cost.flops, cost.flops)
        memory, flops = (max(1, math.log(max(new, 1) / max(old, 1), growth)) for old, new in pairs)
        return _Trend(shapes, cost, (memory, flops))

    def likely(self, shapes: Mapping[str, Shape]) -> Cost:
        return self._grown(_growth(self.shapes, shapes), 1)

    def at_most(self, shapes: Mapping[str, Shape]) -> Cost:
        """A term that is still too small to show, such as attention's square, may come to dominate further on."""
        growth = _growth(self.shapes, shapes)
        near = min(growth, _NEAR if self.powers else _NEAR / 2)
        return self._grown(near, growth / near)

    def _grown(self, near: float, far: float) -> Cost:
        memory, flops = (near**power * far ** max(power, _STEEPEST) for power in self.powers or (1, 1))
        return Cost(self.cost.memory * memory, self.cost.flops * flops)


def _growth(start: Mapping[str, Shape], end: Mapping[str, Shape]) -> float:
    """How many times larger an input becomes, at most. A dimension that shrinks counts as unchanged."""
    pairs = (zip(start[name], end[name], strict=True) for name in start)
    return max((math.prod(max(new / max(old, 1), 1) for old, new in axes) for axes in pairs), default=1)


def _steps(space: Space, start: Sizes, end: Sizes) -> list[Sizes]:
    """Sizes on the straight line from `end` down to `start`, each a like fraction of the one before.

    A line keeps sums between sizes true. A size stays a multiple of what its range suggests, such as a patch's side.
    """
    strides = {symbol: math.gcd(space.low[symbol], start[symbol], end[symbol]) or 1 for symbol in end}
    steps: list[Sizes] = []
    for count in range(1, _STEPS_PER_DOUBLING * max(end.values()).bit_length() + 1):
        fraction = 2 ** (-count / _STEPS_PER_DOUBLING)
        moves = {symbol: int(fraction * (end[symbol] - start[symbol])) // strides[symbol] for symbol in end}
        sizes = space.nearest({symbol: start[symbol] + moves[symbol] * strides[symbol] for symbol in end})
        if sizes and sizes not in steps[-1:]:
            steps.append(sizes)
    return steps
