"""The nodes whose measured values are too large or too small for a half type."""

import dataclasses
from collections.abc import Iterator, Mapping

import ml_dtypes
import numpy as np

from onnxtrt.core.threads import map_in_threads
from onnxtrt.ir.graph import Constant, Graph, Node, Tensor, graphs, number, producer, walk
from onnxtrt.precision import kinds
from onnxtrt.precision.kinds import FLOAT, floats
from onnxtrt.precision.ranges import GROWTH, Peaks

HEADROOM = 4
_LARGE_PHASE = 32  # radians; beyond it float16's values are 0.03 apart
# To these, a value that is lost to underflow is as good as zero, provided that their result is not small too.
_ABSORBING = kinds.MOVING | {"Add", "Sub", "Sum", "Max", "Exp", "Cos", "Sigmoid", "Softmax", "Softplus"}


def with_constants(graph: Graph, peaks: Peaks) -> Peaks:
    """The peaks that the functions below take."""
    read = floats(tensor for node in walk(graph) for tensor in node.inputs)
    constants = {tensor.name: tensor for tensor in read if isinstance(tensor, Constant)}
    found = dict(zip(constants, map_in_threads(constant_peak, constants.values()), strict=True))
    return dataclasses.replace(peaks, seen={**peaks.seen, **found})


def too_large(graph: Graph, peaks: Peaks, dtype: np.dtype, masked: Mapping[Node, Tensor]) -> Iterator[tuple[Node, str]]:
    limit = float(ml_dtypes.finfo(dtype).max)
    for node in walk(graph):
        for tensor in [masked[node]] if node in masked else floats([*operands(node), *node.outputs]):
            if producer(tensor) in masked:
                continue
            peak = peaks.seen.get(tensor.name, 0)
            if isinstance(tensor, Constant):
                if peak > limit:
                    yield node, f"it has a constant of {peak:.3g}"
            elif peak * HEADROOM > limit:
                yield node, f"its values reach {peak:.3g}"
            elif (peak := peaks.grown.get(tensor.name, 0)) > limit:
                yield node, f"its values reach {peak:.3g} on inputs up to {GROWTH} times as large"


def too_small(graph: Graph, peaks: Peaks, dtype: np.dtype) -> Iterator[tuple[Node, str]]:
    """Small values matter only if they reach an output or are scaled up again, not if they are added to larger ones."""
    limit = HEADROOM * float(ml_dtypes.finfo(dtype).smallest_normal)
    outputs = kinds.interface(graph)
    sensitive: set[str] = set()

    def peak_of(tensor: Tensor) -> float:
        return peaks.seen.get(tensor.name, 0)

    def is_small(tensor: Tensor) -> bool:
        return 0 < peak_of(tensor) < limit

    for node in reversed(list(walk(graph))):
        results = [tensor for tensor in floats(node.outputs) if is_small(tensor)]
        at_risk = [tensor for tensor in results if tensor.name in sensitive or tensor.name in outputs]
        if at_risk or not (results or node.operator in _ABSORBING):
            has_bias = node.op in kinds.PRODUCTS or node.op in kinds.NORMS
            count = 1 if node.op in kinds.QUANTISING else 2 if has_bias and not at_risk else None
            at_risk += filter(is_small, floats(node.inputs[:count]))
        if at_risk and node.operator not in ("Shape", "Size"):
            sensitive.update(tensor.name for tensor in at_risk)
            yield node, f"its values are as small as {min(map(peak_of, at_risk)):.3g}"


def large_phases(graph: Graph, peaks: Peaks) -> Iterator[tuple[Node, str]]:
    """The nodes that compute a large argument of Sin or Cos, as in Fourier features. Small ones need no fp32."""
    for node in walk(graph):
        if node.operator in ("Sin", "Cos") and (peak := peaks.seen.get(node.inputs[0].name, 0)) > _LARGE_PHASE:
            for member in kinds.closure([node], kinds.producers, kinds.has_one_source):
                yield from ((maker, f"it computes phases of up to {peak:.3g}") for maker in kinds.producers(member))


def unmeasured(graph: Graph, peaks: Peaks) -> Iterator[tuple[Node, str]]:
    for body in list(graphs(graph))[1:]:
        made = (tensor for node in body.nodes if node.op not in kinds.RESHAPING for tensor in node.outputs)
        if not any(tensor.name in peaks.seen for tensor in made):
            yield from ((node, "no calibration input runs it") for node in body.nodes)


def operands(node: Node) -> list[Tensor]:
    """The inputs, without constant bounds that lose nothing by being clipped to a half type's range."""

    def is_harmless(index: int, tensor: Tensor) -> bool:
        if (bound := number(tensor)) is None or not kinds.is_engine_float(tensor):
            return False
        lower = node.operator == "Max" or (node.operator == "Clip" and index == 1)
        upper = node.operator == "Min" or (node.operator == "Clip" and index == 2)
        return (lower and bound < -1) or (upper and bound > 1)

    return [tensor for index, tensor in enumerate(node.inputs) if not is_harmless(index, tensor)]


def constant_peak(tensor: Tensor) -> float:
    """The largest finite magnitude. Infinity and NaN do not count, as every float type has them."""
    values = tensor.values.astype(FLOAT, copy=False)
    peak = np.maximum(values.max(initial=0), -values.min(initial=0))
    return float(peak if np.isfinite(peak) else np.abs(values[np.isfinite(values)]).max(initial=0))
