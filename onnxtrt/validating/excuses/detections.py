"""The other detections that a model may rightly give, because scores or overlaps are within rounding of each other.

The dense predictions, such as a score for every anchor and class, are moved by as much as rounding was measured to
move each of them. The model's own filtering and suppression then runs on those. Moving the operands of each decision
instead would not do: after a filter their number varies, and boxes are often far apart by class.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from onnxtrt.core.network import Feed, Network
from onnxtrt.errors import ConversionError
from onnxtrt.reference.flow import FLOAT_TYPES, data_tensors, tainted
from onnxtrt.validating.excuses.evidence import Alternatives, Nearness
from onnxtrt.validating.excuses.noise import with_rounding
from onnxtrt.validating.excuses.probe import Probe
from onnxtrt.validating.limits import FINEST, Rounding
from onnxtrt.validating.measure import numeric, scale_of

_REASON = "detections came, went or changed places at near-ties of their scores or overlaps"
# At each attempt: the runs of the whole model that measure the rounding, and the runs of the post-processing so far.
_EFFORTS = ((2, 4), (2, 12), (2, 28), (8, 64), (8, 160))
_SIZES = (1 / 2, 1 / 4, 1, 1 / 2)  # of the noise in turn. The measured moves are several times those of a real engine.

Downstream = Callable[[Network, Feed], Callable[[Feed], Feed]]


def other_detections(
    probe: Probe, feed: Feed, nearness: Nearness, deciding: Sequence[int], downstream: Downstream
) -> Iterator[Alternatives]:
    """`deciding` has the positions of the nodes that make discrete choices."""
    values = probe.values(feed, _predictions(probe, deciding))
    # A second stage, such as a box head, rounds too. The arithmetic on boxes stays in fp32.
    rest = with_rounding(probe.network, probe.types, Rounding(FINEST.element, nearness.rounding.matrix))
    run, random, sizes = downstream(rest, values), np.random.default_rng(0), itertools.cycle(_SIZES)
    runs: list[Feed] = []
    for measurements, count in _EFFORTS:
        moved = probe.movement(feed, nearness.rounding, values, runs=measurements)
        reaches = {name: _reach(numeric(values[name]), moved[name], nearness) for name in values}
        if not any(reach.any() for reach in reaches.values()):
            return
        for size in itertools.islice(sizes, count - len(runs)):
            noise = {
                name: size * each * random.standard_normal(each.shape, np.float32) for name, each in reaches.items()
            }
            with contextlib.suppress(ConversionError):
                runs.append(run({name: np.asarray(value + noise[name], value.dtype) for name, value in values.items()}))
        yield Alternatives(list(runs), _REASON, detections=True)


def _predictions(probe: Probe, deciding: Sequence[int]) -> list[str]:
    """The earliest real numbers that a choice is made from, or that are picked from by one."""
    network = probe.network
    chosen = tainted(network, (name for position in deciding for name in network.nodes[position].output))
    dense = data_tensors(network) - chosen
    readers = (node for node in network.nodes if not chosen.isdisjoint(node.output))
    found = [name for node in readers for name in node.input if name in dense and probe.types.get(name) in FLOAT_TYPES]
    later = tainted(network, (name for node in network.nodes if set(node.input) & set(found) for name in node.output))
    return [name for name in dict.fromkeys(found) if name not in later]


def _reach(value: np.ndarray, moved: np.ndarray, nearness: Nearness) -> np.ndarray:
    """A score that has saturated at 1 moves as its neighbours do. What no arithmetic has touched stays."""
    if moved.any():
        moved = np.maximum(moved, np.abs(value) * nearness.rounding.element)
    return np.where(np.isfinite(value), np.minimum(moved, nearness.most * scale_of(value).top), 0).astype(np.float32)
