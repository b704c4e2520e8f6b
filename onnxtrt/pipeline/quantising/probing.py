"""Asking the builder which kinds of layer it takes in 8 bits, with one small build for each."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import TensorProto, helper

from onnxtrt import precision, surgery
from onnxtrt.core.network import Network
from onnxtrt.core.subgraph import extract, untyped
from onnxtrt.pipeline.task import Task
from onnxtrt.quantisation.calibration import Calibration
from onnxtrt.quantisation.formats import Format
from onnxtrt.quantisation.layers import Layer
from onnxtrt.quantisation.placement import Quantiser
from onnxtrt.surgery.structure.folding import fold_constants


def refused_kinds(task: Task, network: Network, layers: Sequence[Layer], form: Format) -> dict[str, str]:
    """By kind of layer, the reason. The last of each kind stands for all, since a network's first is seldom typical."""
    job, refused = task.job, {}
    shapes = task.tensor_info(network).usual_shapes(measure=True) if layers else {}
    nodes = {node.name: node for node in network.nodes}
    for kind, layer in {layer.kind: layer for layer in layers}.items():
        node = type(nodes[layer.name])()
        node.CopyFrom(nodes[layer.name])
        del node.input[2:]  # a bias may be computed
        shape = [max(size, 1) for size in shapes[layer.source]]
        source = helper.make_tensor_value_info(layer.source, TensorProto.FLOAT, shape)
        alone = surgery.operate(extract(network, [node], [source], [untyped(node.output[0])]), [fold_constants]).network
        piece = Quantiser(alone, form, {layer: Calibration(1.0)})([layer])
        with job.step(f"building {kind} in {form.name}"):
            if job.builder.supports(precision.lower(piece, precision.Assignment("fp16"))) is not None:
                refused[kind] = f"{job.target.platform['tensorrt']} does not build {kind} in {form.name} here"
    return refused
