"""Handing tensors from one segment to the next as matrices, in the order that the kernels on both sides use."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxtrt.core.network import Network, Shape
from onnxtrt.core.segments import TENSORRT, Profile, Segment
from onnxtrt.core.subgraph import extract
from onnxtrt.surgery.hot_layers import Layer
from onnxtrt.surgery.hot_layers.rows import on_rows
from onnxtrt.surgery.speed.patterns import TO_LAST

_TOKENS_FIRST = (0, 2, 1, 3)


class Seams:
    """For the cuts around these `layers` of one network, whose tensors have these fixed `shapes`.

    `images` are the tensors that have the batch, height and width of a convolution's input or result. One that only
    looks like an image costs two transpositions, and changes no result.
    """

    def __init__(self, network: Network, shapes: Mapping[str, Shape], layers: Iterable[Layer]) -> None:
        convolutions = (node for node in network.nodes if node.op_type == "Conv")
        known = (shapes.get(name, ()) for node in convolutions for name in (node.input[0], node.output[0]))
        frames = {(shape[0], *shape[2:]) for shape in known if len(shape) == 4}
        self._shapes = {name: shape for name, shape in shapes.items() if len(shape) > 2 and all(shape)}
        self.images = {name for name, shape in self._shapes.items() if (shape[0], *shape[2:]) in frames}
        self._orders = dict.fromkeys(self.images, TO_LAST)
        self._orders |= {layer.query: _TOKENS_FIRST for layer in layers if layer.query}

    def fitted(self, segment: Segment, kept: Collection[str] = ()) -> Segment:
        """The segment, taking and giving each tensor that is not `kept` with two axes, and then under a new name.

        An image is [pixel, channel]. A query has each token's heads side by side, since attention lays out its result
        like its query, and the next layer reads it so.
        """
        network, first, last = segment.network, list[onnx.NodeProto](), list[onnx.NodeProto]()
        shapes, declared = list[onnx.TensorProto](), list[onnx.ValueInfoProto]()

        def flattened(value: onnx.ValueInfoProto, is_input: bool) -> onnx.ValueInfoProto:
            if (name := value.name) not in self._shapes or name in kept:
                return value
            rows, whole, shape = f"{name}~rows", name, f"{name}~seam"
            sizes, element_type = self._shapes[name], value.type.tensor_type.elem_type
            turns = []
            if order := self._orders.get(name):
                whole, sizes = f"{name}~transposed", tuple(sizes[axis] for axis in order)
                source, target, perm = (whole, name, np.argsort(order).tolist()) if is_input else (name, whole, order)
                turns.append(helper.make_node("Transpose", [source], [target], whole, perm=perm))
            flat = math.prod(sizes[:-1]), sizes[-1]
            if is_input:
                first.extend([helper.make_node("Reshape", [rows, shape], [whole], rows), *turns])
            else:
                last.extend([*turns, helper.make_node("Reshape", [whole, shape], [rows], rows)])
            shapes.append(numpy_helper.from_array(np.array(sizes if is_input else flat, np.int64), shape))
            declared.append(helper.make_tensor_value_info(whole, element_type, sizes))
            return helper.make_tensor_value_info(rows, element_type, flat)

        inputs = [flattened(value, is_input=True) for value in network.inputs]
        outputs = [flattened(value, is_input=False) for value in network.model.graph.output]
        changed = extract(network, [*first, *network.nodes, *last], inputs, outputs)
        changed.model.graph.initializer.extend(shapes)
        changed.model.graph.value_info.extend(declared)
        changed = on_rows(changed) if segment.backend == TENSORRT else changed
        return dataclasses.replace(segment, network=changed, profiles=[Profile()] if segment.profiles else ())
