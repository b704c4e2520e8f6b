"""Choosing the range of each activation from real data.

ONNX Runtime's calibrators need the model as a file that it can run alone, and hold every activation of every call. The
histograms here have fixed bins, so each call is counted and dropped.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from onnxtrt.core.network import Feed, Network
from onnxtrt.core.program import Call
from onnxtrt.quantisation.formats import Format
from onnxtrt.quantisation.layers import Layer
from onnxtrt.quantisation.smoothing import Channels, multipliers
from onnxtrt.reference.fast import open_fast_reference

# A magnitude's bin is the upper half of its float32 bits, so bins are under 1% wide at any scale.
_FINITE_BINS = 0x7F80
_UPPER_EDGES = (np.arange(1, _FINITE_BINS + 1, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
_FRACTIONS = np.geomspace(1, 1 / 16, 65)  # of the largest magnitude, at which the range may end


@dataclasses.dataclass(frozen=True)
class Calibration:
    """For one layer: the magnitudes that the largest level stands for, in its input and in its skip connection.

    A range is 0 if the tensor held nothing but zeros. The input is first scaled by any `multipliers` of its channels.
    """

    source: float
    skip: float | None = None
    multipliers: np.ndarray | None = None


def calibrate(
    network: Network, layers: Sequence[Layer], feeds: Sequence[Feed], calls: Mapping[str, Call], form: Format
) -> dict[Layer, Calibration]:
    tensors = list(dict.fromkeys(name for layer in layers for name in layer.activations))
    reference = open_fast_reference(network, calls, tensors)
    smoothed = _smoothing(network, layers, map(reference.run, feeds)) if form.is_integer else {}
    # Layers that read a tensor as it is share its histogram.
    keys = {layer: (layer.source, layer if layer in smoothed else None) for layer in layers}
    wanted = [*keys.values(), *((layer.residual.skip, None) for layer in layers if layer.residual)]
    counts = {key: np.zeros(_FINITE_BINS, np.int64) for key in wanted}
    for values in map(reference.run, feeds):
        for (name, layer), found in counts.items():
            found += histogram(values[name] if layer is None else values[name] * smoothed[layer])
    ranges = {key: best_range(found, form) for key, found in counts.items()}
    return {
        layer: Calibration(
            ranges[key], ranges[layer.residual.skip, None] if layer.residual else None, smoothed.get(layer)
        )
        for layer, key in keys.items()
    }


def _smoothing(network: Network, layers: Sequence[Layer], runs: Iterable[Feed]) -> dict[Layer, np.ndarray]:
    stored = {tensor.name: tensor for tensor in network.model.graph.initializer}
    weights = {
        layer: np.moveaxis(network.constant(stored[layer.weights]), layer.axis, 1)
        for layer in layers
        if layer.is_linear
    }
    channels = {layer.source: Channels(len(matrix)) for layer, matrix in weights.items()}
    for values in runs if channels else ():
        for name, seen in channels.items():
            seen.add(values[name])
    found = {layer: multipliers(channels[layer.source], matrix) for layer, matrix in weights.items()}
    return {layer: scale for layer, scale in found.items() if scale is not None}


def histogram(values: np.ndarray) -> np.ndarray:
    """Infinities and NaNs are left out, and so are zeros, which every range holds exactly."""
    bins = np.abs(values, dtype=np.float32).reshape(-1).view(np.uint32) >> 16
    counts = np.bincount(bins, minlength=_FINITE_BINS)[:_FINITE_BINS]
    counts[0] = 0
    return counts


def best_range(counts: np.ndarray, form: Format) -> float:
    """For int8, the range with the least squared error from rounding and clipping. fp8 gains nothing by clipping."""
    (used,) = np.nonzero(counts[:-1])
    if not used.size:
        return 0.0
    sizes, weights = _UPPER_EDGES[used], counts[used]
    if not form.is_integer:
        return float(sizes[-1])
    ranges = sizes[-1] * _FRACTIONS[:, None]
    rounding = np.minimum(np.square(ranges / form.largest) / 12, np.square(sizes))
    errors = np.where(sizes > ranges, np.square(sizes - ranges) + rounding, rounding) @ weights
    return float(ranges[errors.argmin(), 0])
