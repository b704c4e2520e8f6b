"""uint8 inputs and outputs, which stay a byte an element although the graph between them carries them in int32."""

from __future__ import annotations

import numpy as np

from onnxtrt.ir.emit import Emitter
from onnxtrt.ir.graph import Tensor, Variable, graphs, producer
from onnxtrt.ir.passes import Context, rewire
from onnxtrt.surgery.datatypes.arithmetic import INT32, UINT8, is_clipped_to


def keep_uint8_ends(context: Context, kept: set[str]) -> int:
    """Put a Cast next to each uint8 input and output, and add its name to `kept`. Returns how many needed one.

    The Casts go through float, the one conversion of uint8 that every TensorRT documents.
    """
    graph, count = context.graph, 0
    inner = {tensor.name for body in graphs(graph) if body is not graph for tensor in body.outputs}
    outputs = {tensor.name for tensor in graph.outputs}
    for tensor in graph.inputs:
        if tensor.dtype == UINT8 and not any(tensor.name in names for names in (kept, inner, outputs)):
            kept.add(tensor.name)
            count += _cast_input(context, tensor)
    for tensor in graph.outputs:
        if tensor.dtype == UINT8 and tensor.inputs and tensor.name not in kept and tensor.name not in inner:
            kept.add(tensor.name)
            count += _cast_output(context, tensor)
    return count


def _cast_input(context: Context, tensor: Tensor) -> bool:
    readers = [node for node in dict.fromkeys(tensor.outputs) if node.operator != "Cast"]
    if not readers:
        return False
    op = Emitter(context, readers[0])
    wide = op.cast(op.cast(tensor, np.float32), INT32)
    for node in readers:
        for index, other in enumerate(node.inputs):
            if other is tensor:
                node.inputs[index] = wide
    context.graph.nodes[:0] = op.nodes
    return True


def _cast_output(context: Context, tensor: Tensor) -> bool:
    cast = producer(tensor, "Cast")
    if cast is not None and not tensor.outputs and is_clipped_to(cast.inputs[0], UINT8):
        return False
    maker = tensor.inputs[0]
    value = Variable(context.graph.names.fresh(f"{tensor.name}~carried"), UINT8, tensor.shape)
    maker.outputs[[other is tensor for other in maker.outputs].index(True)] = value
    rewire(tensor, value)
    op = Emitter(context, maker)
    clipped = op.Clip(op.cast(value, np.float32), 0, 255)  # the Clip tells the next round that this is done
    op.assign(tensor, op.cast(clipped, UINT8))
    context.graph.nodes += op.nodes
    return True
