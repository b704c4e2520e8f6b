"""What a call of a PyTorch model costs, which decides how large a made-up call may be."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from onnxtrt.capture.arguments import tensors_in
from onnxtrt.capture.eager.sandbox import Sandbox
from onnxtrt.core.network import Feed
from onnxtrt.core.signature import ShapeRange
from onnxtrt.core.tensors import as_tensors
from onnxtrt.fx.flops import FlopCounter
from onnxtrt.runtime.calling.layout import Tensors
from onnxtrt.runtime.calling.python import Parameters
from onnxtrt.samples.capacity import Capacity, Cost
from onnxtrt.samples.choosing import Refused


def capacity_of(start: Sandbox, parameters: Parameters, sample: Feed) -> Capacity:
    """Each call is made on a fork of `start`, unless that is on a GPU: there its calls have changed nothing."""

    def measure(feed: Feed) -> Cost:
        sandbox, tensors = start if start.is_on_gpu else start.fork(), as_tensors(feed)
        with FlopCounter() as counter:
            run = sandbox.attempt(parameters, tensors)
        if run is None:
            raise Refused("the model fails in PyTorch")
        exchanged = sum(tensor.numel() for tensor in (*tensors.values(), *tensors_in(run.result).values()))
        return Cost.of_run(counter.flops, counter.written, counter.largest, exchanged)

    return Capacity(sample, measure, str(start.gpu) if start.is_on_gpu else "cpu")


def extrapolated(
    inner: Mapping[str, ShapeRange], outer: Mapping[str, ShapeRange], calls: Sequence[Tensors]
) -> dict[str, ShapeRange]:
    """A submodule's ranges, as seen in these calls of the whole model, carried on to the top of the `outer` ranges.

    A dimension follows one of the model's if the two grew by the same factor.
    """
    remaining: dict[Fraction, Fraction] = {}
    for name, (_, _, high) in outer.items():
        for sizes, top in zip(zip(*(call[name].shape for call in calls), strict=True), high, strict=True):
            if min(sizes) < max(sizes) < top:
                grown = Fraction(max(sizes), max(min(sizes), 1))
                remaining[grown] = max(Fraction(top, max(sizes)), remaining.get(grown, Fraction(1)))

    def further(low: int, high: int) -> int:
        return math.ceil(high * remaining.get(Fraction(high, max(low, 1)), 1)) if low < high else high

    return {name: (low, opt, tuple(map(further, low, high))) for name, (low, opt, high) in inner.items()}
