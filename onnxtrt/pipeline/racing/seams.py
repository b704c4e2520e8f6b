"""Handing images from one segment to the next with their channels last, as the kernels on both sides hold them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

import onnx
from onnx import helper

from onnxtrt.core.network import Network, Shape
from onnxtrt.core.segments import Profile, Segment
from onnxtrt.core.subgraph import extract

_LAST, _FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def images_in(network: Network, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """The tensors that have the batch, height and width of a convolution's input or result.

    One that only looks like an image costs two transpositions, and changes no result.
    """
    convolutions = (node for node in network.nodes if node.op_type == "Conv")
    known = (shapes.get(name, ()) for node in convolutions for name in (node.input[0], node.output[0]))
    frames = {(shape[0], *shape[2:]) for shape in known if len(shape) == 4}
    return {name: shape for name, shape in shapes.items() if len(shape) == 4 and (shape[0], *shape[2:]) in frames}


def with_channels_last(segment: Segment, images: Mapping[str, Shape], kept: Collection[str] = ()) -> Segment:
    """The segment, taking and giving those of the `images` that are not `kept` under new names."""
    network, first, last = segment.network, list[onnx.NodeProto](), list[onnx.NodeProto]()

    def turned(value: onnx.ValueInfoProto, is_input: bool) -> onnx.ValueInfoProto:
        if value.name not in images or value.name in kept:
            return value
        name = f"{value.name}~channels_last"
        source, target, order = (name, value.name, _FIRST) if is_input else (value.name, name, _LAST)
        (first if is_input else last).append(helper.make_node("Transpose", [source], [target], name, perm=order))
        shape = [images[value.name][axis] for axis in _LAST]
        return helper.make_tensor_value_info(name, value.type.tensor_type.elem_type, shape)

    inputs = [turned(value, is_input=True) for value in network.inputs]
    outputs = [turned(value, is_input=False) for value in network.model.graph.output]
    changed = extract(network, [*first, *network.nodes, *last], inputs, outputs)
    return dataclasses.replace(segment, network=changed, profiles=[Profile()] if segment.profiles else ())
