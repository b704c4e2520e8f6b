"""Saying which layers of a built part run in 8 bits, why the others do not, and how to change that."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from onnxtrt.core.flops import MATRIX_OPERATORS
from onnxtrt.core.network import CALL_DOMAIN
from onnxtrt.core.segments import TENSORRT
from onnxtrt.ir.graph import Node, constant, walk
from onnxtrt.ir.serde import to_graph
from onnxtrt.pipeline.counting.graph import node_flops
from onnxtrt.pipeline.engines import Build
from onnxtrt.pipeline.task import Choice, Task
from onnxtrt.quantisation.inspection import dequantiser, eight_bit_type, is_quantised, is_quantised_layer
from onnxtrt.report.data import LayerInfo, NodeNote, QuantisationInfo
from onnxtrt.report.wording import counted

_RETURNED = "it went back to fp16, to meet the tolerance"
_REFUSED = "TensorRT refuses it, or computes it wrongly, in 8 bits"
_FORM = "TensorRT has no 8-bit kernel for the way it is quantised"
_SELECTING = {"Compress", "NonMaxSuppression", "NonZero", "TopK", "Unique"}
_OTHER_RELEASE = "Another release or card may build them"
_WAYS_OUT = {
    _REFUSED: f"This TensorRT refuses such layers in 8 bits, or computes them wrongly. {_OTHER_RELEASE}; else convert "
    "the float model in fp16.",
    _FORM: "TensorRT needs 8-bit activations, and constant 8-bit weights without zero points. Quantise the weights "
    "symmetrically, or convert the float model with --int8 and --inputs (in Python: precision='int8' and `inputs`).",
}


def describe_quantisation(task: Task, build: Build) -> QuantisationInfo | None:
    """None for a part that neither is quantised nor was to be."""
    if task.choice is None and not is_quantised(task.part.network):
        return None
    choice, layers = task.choice or Choice(""), list(_layers(task, build))
    original = list(walk(to_graph(task.part.network)))
    types = [layer.precision for layer in layers] + list(map(eight_bit_type, filter(is_quantised_layer, original)))
    name = choice.precision or next(filter(None, types), "int8")
    share = sum(layer.share for layer in layers if layer.precision)
    share = 1.0 if layers and all(layer.precision for layer in layers) else share
    lost = [*_lost(choice, layers), *_hidden_by_selection(choice, original)]
    return QuantisationInfo(name, task.part.name, share, choice.calibration_calls, layers, lost)


def after_rebuild(earlier: QuantisationInfo, found: Sequence[QuantisationInfo]) -> QuantisationInfo:
    """What the new engines run in 8 bits, with what was known of the layers when the model was converted."""
    if not found:
        return dataclasses.replace(earlier, quantised_ms=None, fp16_ms=None)
    known, layers = {layer.node.name: layer for layer in earlier.layers}, []
    for layer in found[0].layers:
        old = known.get(layer.node.name, layer)
        node = layer.node if old.precision or layer.precision else old.node
        layers.append(dataclasses.replace(layer, node=node, sensitivity=old.sensitivity))
    lost = list(dict.fromkeys([*earlier.lost, *found[0].lost]))
    return dataclasses.replace(found[0], calibration_calls=earlier.calibration_calls, layers=layers, lost=lost)


def _layers(task: Task, build: Build) -> Iterator[LayerInfo]:
    """A node with bodies, or a call into PyTorch, counts as one layer."""
    partition, choice = build.partition, task.choice or Choice("")
    info, network = partition.tensor_info, partition.network
    work = node_flops(network, info.usual_shapes(measure=True), info.usual_feed, task.part.calls)
    inside = {network.nodes[i].name for backend, indices in partition.groups if backend == TENSORRT for i in indices}
    nodes = {node.name: node for node in to_graph(network).nodes}
    original = list(walk(to_graph(task.part.network)))
    meant = {node.name for node in original if is_quantised_layer(node)}
    replaced = [name for name in (*choice.sensitivities, *choice.reasons, *sorted(meant)) if name not in nodes]
    by_stem, unchanged = {_stem(name): name for name in replaced}, {node.name for node in original}
    found = [
        (proto, nodes[proto.name], amount)
        for proto, amount in zip(network.nodes, work, strict=True)
        if _products(nodes[proto.name]) or proto.domain == CALL_DOMAIN
    ]
    total = sum(amount for _, _, amount in found) or 1.0
    for proto, node, amount in found:
        name = node.name if node.name in unchanged else by_stem.get(_stem(node.name), "")
        types = set(map(eight_bit_type, _products(node)))
        precision = types.pop() if len(types) == 1 and node.name in inside else ""
        if precision:
            reason = ""
        elif node.name not in inside:
            reason = "it runs outside TensorRT"
        elif name in meant:
            reason = _REFUSED if task.choice or _was_refused(build, node) else _FORM
        else:
            reason = _RETURNED if name in choice.returned else choice.reasons.get(name) or _left_alone(node, task)
        yield LayerInfo(NodeNote.of(proto, reason), precision, amount / total, choice.sensitivities.get(name))


def _stem(name: str) -> str:
    """A rewrite names its nodes after the one that they replace."""
    return name.partition("~")[0]


def _products(node: Node) -> list[Node]:
    inner = (each for body in node.bodies for each in walk(body))
    return [each for each in (node, *inner) if each.operator in MATRIX_OPERATORS]


def _was_refused(build: Build, layer: Node) -> bool:
    """One refused convolution stands for all, so they are not each among the nodes that the builder named."""
    recipe = build.recipe
    is_any = any(entry.name == "expand_qdq_of_rejected_layer" for entry in recipe.rewrites)
    return (is_any and layer.op.startswith("Conv")) or _stem(layer.name) in map(_stem, recipe.offered)


def _left_alone(node: Node, task: Task) -> str:
    if node.bodies:
        return "it is a branch or a loop"
    if task.choice is None:
        has_weights = any(constant(found.inputs[0]) is not None for found in map(dequantiser, node.inputs) if found)
        return "only its weights are quantised" if has_weights else "the model does not quantise it"
    return "only products and convolutions with constant fp32 or half weights are quantised"


def _hidden_by_selection(choice: Choice, nodes: Sequence[Node]) -> Iterator[str]:
    if choice.returned and (found := sorted({node.operator for node in nodes} & _SELECTING)):
        yield (
            f"{counted(len(choice.returned), 'layer')} went back to fp16. After {' and '.join(found)}, a small error "
            "can reorder or drop whole rows, which counts as a large one. More may stay quantised if the model ends "
            "before that step; for an ONNX file, name the tensors there with --outputs."
        )


def _lost(choice: Choice, layers: Sequence[LayerInfo]) -> Iterator[str]:
    counts = collections.Counter(layer.node.reason for layer in layers)
    for reason in filter(counts.get, choice.refused.values()):
        yield f"{reason}, so {counted(counts[reason], 'layer')} stayed in fp16. {_OTHER_RELEASE}."
    for reason, way_out in _WAYS_OUT.items():
        if count := counts[reason]:
            yield f"The quantisation of {counted(count, 'layer')} is imitated in floats, and gains no speed. {way_out}"
