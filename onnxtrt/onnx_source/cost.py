"""What a run of an ONNX model costs, which decides how large a made-up input may be."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import onnx

from onnxtrt.core.flops import flops
from onnxtrt.core.network import Feed, Network, Shape
from onnxtrt.errors import ConversionError
from onnxtrt.reference.flow import element_types, tainted
from onnxtrt.reference.shapes import ShapeProbe
from onnxtrt.samples.capacity import Cost
from onnxtrt.samples.choosing import Refused, shapes_of
from onnxtrt.surgery import operate
from onnxtrt.surgery.structure import functions, opset


class Meter:
    """An If or a Loop counts only with the tensors that enter and leave it."""

    def __init__(self, network: Network) -> None:
        self._given = network

    def __call__(self, feed: Feed) -> Cost:
        """Raises Refused if the model does not run on this input."""
        try:
            network, shapes = self._network, self._probe.run(feed)[0] | shapes_of(feed)
        except ConversionError as error:
            raise Refused(str(error)) from error
        varying = tainted(network, feed)
        sizes = [math.prod(shape) for name, shape in shapes.items() if name in varying]
        exchanged = sum(math.prod(shapes.get(name, ())) for name in (*feed, *network.output_names))
        shapes |= {tensor.name: tuple(tensor.dims) for tensor in network.model.graph.initializer}
        sizes += [_attention_scores(node, shapes) for node in network.nodes if "Attention" in node.op_type]
        return Cost.of_run(sum(flops(node, shapes) for node in network.nodes), sum(sizes), max(sizes), exchanged)

    @functools.cached_property
    def _network(self) -> Network:
        if not self._given.model.functions:
            return self._given
        return operate(self._given, [opset.raise_opset, functions.inline_local_functions]).network

    @functools.cached_property
    def _probe(self) -> ShapeProbe:
        network = self._network
        typed = element_types(network)
        return ShapeProbe(network, None, [name for node in network.nodes for name in node.output if name in typed])


def _attention_scores(node: onnx.NodeProto, shapes: Mapping[str, Shape]) -> int:
    """The elements of the matrix that a fused attention holds inside, for each head, query and key."""
    query = shapes.get(node.input[0], ())
    if len(query) < 3:
        return 0
    heads = next((attribute.i for attribute in node.attribute if attribute.name in ("num_heads", "q_num_heads")), 1)
    keys = [shapes.get(name, ()) for name in (*node.input[1:2], *node.output[1:2])]  # the latter includes the past
    length = max((key[-2] for key in keys if len(key) > 2), default=query[-2])
    return math.prod(query[:-1]) * (heads if len(query) == 3 else 1) * length
