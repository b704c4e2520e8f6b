"""Handing images from one segment to the next with their channels last, as the kernels on both sides hold them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxtrt.core.network import Network, Shape
from onnxtrt.core.segments import TENSORRT, Profile, Segment
from onnxtrt.core.subgraph import extract
from onnxtrt.surgery.hot_layers.pixel_rows import TO_FIRST, TO_LAST, on_pixel_rows


def images_in(network: Network, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """The tensors that have the batch, height and width of a convolution's input or result.

    One that only looks like an image costs two transpositions, and changes no result.
    """
    convolutions = (node for node in network.nodes if node.op_type == "Conv")
    known = (shapes.get(name, ()) for node in convolutions for name in (node.input[0], node.output[0]))
    frames = {(shape[0], *shape[2:]) for shape in known if len(shape) == 4}
    return {name: shape for name, shape in shapes.items() if len(shape) == 4 and (shape[0], *shape[2:]) in frames}


def with_channels_last(segment: Segment, images: Mapping[str, Shape], kept: Collection[str] = ()) -> Segment:
    """The segment, taking and giving those of the `images` that are not `kept` under new names, as [pixel, channel].

    With four axes at an engine's ends, TensorRT would fuse nothing into the products there.
    """
    network, first, last = segment.network, list[onnx.NodeProto](), list[onnx.NodeProto]()
    shapes, declared = list[onnx.TensorProto](), list[onnx.ValueInfoProto]()

    def turned(value: onnx.ValueInfoProto, is_input: bool) -> onnx.ValueInfoProto:
        if value.name not in images or value.name in kept:
            return value
        rows, image, shape = (f"{value.name}~{role}" for role in ("channels_last", "image", "seam"))
        sizes, element_type = [images[value.name][axis] for axis in TO_LAST], value.type.tensor_type.elem_type
        flat = [math.prod(sizes[:3]), sizes[3]]
        if is_input:
            first.append(helper.make_node("Reshape", [rows, shape], [image], image))
            first.append(helper.make_node("Transpose", [image], [value.name], rows, perm=TO_FIRST))
        else:
            last.append(helper.make_node("Transpose", [value.name], [image], image, perm=TO_LAST))
            last.append(helper.make_node("Reshape", [image, shape], [rows], rows))
        shapes.append(numpy_helper.from_array(np.array(sizes if is_input else flat, np.int64), shape))
        declared.append(helper.make_tensor_value_info(image, element_type, sizes))
        return helper.make_tensor_value_info(rows, element_type, flat)

    inputs = [turned(value, is_input=True) for value in network.inputs]
    outputs = [turned(value, is_input=False) for value in network.model.graph.output]
    changed = extract(network, [*first, *network.nodes, *last], inputs, outputs)
    changed.model.graph.initializer.extend(shapes)
    changed.model.graph.value_info.extend(declared)
    changed = on_pixel_rows(changed) if segment.backend == TENSORRT else changed
    return dataclasses.replace(segment, network=changed, profiles=[Profile()] if segment.profiles else ())
