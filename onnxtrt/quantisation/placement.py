"""Writing QuantizeLinear and DequantizeLinear (Q and DQ) in the form that TensorRT fuses."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from onnxtrt.core.network import Network
from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Tensor
from onnxtrt.ir.passes import Context
from onnxtrt.ir.serde import to_graph, to_network
from onnxtrt.quantisation.calibration import Calibration
from onnxtrt.quantisation.formats import Format
from onnxtrt.quantisation.layers import Layer


class Quantiser:
    """Makes copies of one float graph with any of its calibrated layers quantised.

    Each layer gets a pair of its own, with one scale for its input and one for each output channel of its weights.
    Biases stay in floats.
    """

    def __init__(self, network: Network, form: Format, calibrations: Mapping[Layer, Calibration]) -> None:
        self._network, self._form, self._calibrations = network, form, calibrations
        self._weights: dict[Hashable, tuple[np.ndarray, np.ndarray]] = {}

    def __call__(self, layers: Iterable[Layer]) -> Network:
        graph = to_graph(self._network)
        context, by_name = Context(graph), {layer.name: layer for layer in layers}
        by_add = {layer.residual.add: (layer, layer.residual.skip) for layer in by_name.values() if layer.residual}
        stored: dict[Hashable, list[Tensor]] = {}
        nodes = []
        for node in graph.nodes:
            op = Emitter(context, node)
            if (layer := by_name.get(node.name)) is not None:
                found, x = self._calibrations[layer], node.inputs[0]
                # Layers that share their weights share the quantised ones too, unless they scale them.
                if (key := (layer.weights, layer.axis) if found.multipliers is None else layer) not in stored:
                    if key not in self._weights:
                        self._weights[key] = self._quantised(node.inputs[1].values, layer.axis, found.multipliers)
                    stored[key] = [op.const(array) for array in self._weights[key]]
                levels, scale = stored[key]
                zero = np.zeros(scale.shape, self._form.dtype)
                node.inputs[0] = self._pair(
                    op, x if found.multipliers is None else op.Mul(x, found.multipliers), found.source
                )
                node.inputs[1] = op.DequantizeLinear(levels, scale, zero, axis=layer.axis)
            elif node.name in by_add:
                layer, skip = by_add[node.name]
                place = [tensor.name for tensor in node.inputs].index(skip)
                node.inputs[place] = self._pair(op, node.inputs[place], self._calibrations[layer].skip or 0)
            nodes += [*op.nodes, node]
        graph.nodes = nodes
        return to_network(graph)

    def _pair(self, op: Emitter, x: Tensor, peak: float) -> Tensor:
        scale, zero = op.const(self._form.scale(peak)), op.const(0, self._form.dtype)
        return op.DequantizeLinear(op.QuantizeLinear(x, scale, zero), scale, zero)

    def _quantised(self, weights: np.ndarray, axis: int, divisors: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        weights = weights if divisors is None else weights / np.expand_dims(divisors, axis)
        others = tuple(other for other in range(weights.ndim) if other != axis)
        scale = self._form.scale(np.abs(weights).max(others, keepdims=True))
        return self._form.levels(weights, scale), scale.reshape(-1)
