"""Comparing two runs of one quantised graph, in which rounding tips single values to the next level.

A tipped level is a far larger change than the rounding that caused it, and tips more in the next layer. So two right
runs can differ by more than any fixed tolerance that would be of use. How much is measured: the graph runs again with
noise the size of rounding, and the candidate may be off about as far as those runs are.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from onnxtrt.core.flops import MATRIX_OPERATORS
from onnxtrt.core.network import Network, all_nodes
from onnxtrt.reference.flow import data_tensors, tainted
from onnxtrt.validating.measure import Measure, as_array, distance
from onnxtrt.validating.scales import Scale

FINEST_NOISE = 2.0**-16  # finer noise would often tip no level at all, where another order of summing tips one
# Margins over the noise. With simulated fp16, right results were at 0.5 to 0.75 of its root mean square in a few runs,
# at 0.5 of that in many runs, and at up to 1.3 of its furthest move. An output of few values varies more by chance.
_OVER_FEW_RUNS, _OVER_MANY_RUNS, _OVER_FURTHEST, _FEW_VALUES = 1.25, 0.9, 2.5, 64
_SYSTEMATIC = 0.5  # of a difference; noise does not grow with the values, as the error of a wrong scale does
# Of the output's scale, in the root mean square, or of its integers. A model that moves further cannot be checked.
_MOST, _MOST_OF_FEW = 0.06, 0.2
_QUANTISERS = frozenset({"DynamicQuantizeLinear", "QuantizeLinear", "Round"})  # surgery may write one with Round
_LAYERS = MATRIX_OPERATORS | {"ConvInteger", "MatMulInteger", "MatMulIntegerToFloat", "QAttention", "QGemm"}
_LAYERS_THAT_QUANTISE = frozenset({"DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "QLinearConv", "QLinearMatMul"})
_REASON = "quantised values went to the next level, as many do when the reference itself is rounded"


def outputs_behind_quantisers(network: Network) -> frozenset[str]:
    """The outputs that come from a layer whose activations are quantised."""
    data = data_tensors(network)

    def results(operators: frozenset[str], among: set[str]) -> list[str]:
        nodes = (node for node in network.nodes if any(inner.op_type in operators for inner in all_nodes([node])))
        return [name for node in nodes for name in node.output if name in among]

    quantised = tainted(network, results(_QUANTISERS, data), by_value=True)
    layers = results(_LAYERS, quantised) + results(_LAYERS_THAT_QUANTISE, data)
    return frozenset(tainted(network, layers, by_value=True).intersection(network.output_names))


@dataclasses.dataclass(frozen=True)
class Noise:
    """A difference between two runs, in units of each element's scale; for integers, `usual` is the fraction."""

    usual: float
    furthest: float

    @classmethod
    def of(cls, gap: np.ndarray, scale: Scale | None) -> Noise:
        if scale is None:
            return cls(float(np.count_nonzero(gap)) / gap.size, 1.0)
        relative = gap / scale.sure
        return cls(math.sqrt(np.square(relative, dtype=np.float64).mean()), float(relative.max()))

    def over(self, noise: Noise, margin: float) -> float:
        """At most 1 if `noise` accounts for this difference."""
        if not (0 < noise.usual < math.inf):
            return math.inf
        return max(self.usual / (margin * noise.usual), self.furthest / (_OVER_FURTHEST * noise.furthest))


def excuse_tipped_levels(
    result: Measure,
    scale: Scale,
    widest: float,
    movement: Callable[[bool], np.ndarray | None],
    earlier: list[Noise],
) -> Measure:
    """A failed result, with the limit that the noise calls for if it is within that.

    `widest` is the output's scale over all trials. `movement` makes the noisy runs, more of them if it is given true.
    They are costly, so the first of the `earlier` measurements is tried before, and new ones are added there.
    """
    if result.relative is None or not math.isfinite(result.error):
        return result
    got, want = as_array(result.got), as_array(result.want)
    gap, units = distance(got, want), None if result.limit is None else scale
    own, is_few = Noise.of(gap, units), gap.size < _FEW_VALUES
    most = _MOST_OF_FEW if is_few else _MOST
    if own.usual > (most := max(most, 1 / gap.size) if units is None else most * widest / scale.top):
        return result
    if result.limit is not None and not is_few and _has_wrong_gain(got, want, scale, result.limit):
        return result
    few_runs, many_runs = (_OVER_FURTHEST, _OVER_FURTHEST) if is_few else (_OVER_FEW_RUNS, _OVER_MANY_RUNS)
    ratio = own.over(earlier[0], few_runs) if earlier else math.inf
    for thorough, margin in ((False, few_runs), (True, many_runs)):
        if ratio > 1 and (moved := movement(thorough)) is not None:
            earlier.append(Noise.of(moved, units))
            ratio = own.over(earlier[-1], margin)
    if ratio > 1:
        return result
    count = int(np.count_nonzero(result.relative > (result.limit or 0)))
    return dataclasses.replace(result, limit=result.error / max(ratio, own.usual / most)).excusing(
        result, count, _REASON
    )


def _has_wrong_gain(got: np.ndarray, want: np.ndarray, scale: Scale, limit: float) -> bool:
    ordinary = np.ones(want.shape, bool) if scale.ordinary is None else scale.ordinary
    values = want[ordinary].astype(np.float64)
    gap, centred = got[ordinary] - values, values - values.mean()
    size = float(np.linalg.norm(centred))
    return abs(float(gap @ centred)) > size * max(limit * size, _SYSTEMATIC * float(np.linalg.norm(gap)))
