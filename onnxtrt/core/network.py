"""An ONNX model with its large weights held apart, which is how every stage passes graphs on.

Protocol buffers stop at 2 GB and copy on every touch. Here the graph stays small, and stages share the weights.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxtrt.core.files import PathLike, atomic_open

Feed = dict[str, np.ndarray]
Shape = tuple[int, ...]

# A call that has no ONNX form is a node of this domain and type; its attribute `key` names it in a side table.
CALL_DOMAIN, CALL_OP = "onnxtrt.torch", "Call"

MAX_NESTING = 24  # of If, Loop and Scan bodies; protocol buffers themselves give up near 32
INLINE_BYTES = 4096
SINGLE_FILE_BYTES = 2**31 - 2**27
_ALIGNMENT = 4096
_MODULE_KEY, _SOURCE_KEY = "onnxtrt.module", "onnxtrt.source"
# Types of less than a byte are packed in a file and unpacked in NumPy, so their bytes cannot be shared.
_UNSHAREABLE = {
    number
    for name, number in TensorProto.DataType.items()
    if name.endswith(("INT4", "INT2", "STRING")) or name.startswith(("FLOAT4", "FLOAT6"))
}


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a node comes from: a module path such as `layer1.0.conv`, and `file.py:12: the line's text`."""

    module: str = ""
    source: str = ""

    @classmethod
    def of(cls, node: onnx.NodeProto) -> Origin:
        metadata = {entry.key: entry.value for entry in node.metadata_props}
        return cls(metadata.get(_MODULE_KEY, ""), metadata.get(_SOURCE_KEY, ""))

    @property
    def place(self) -> str:
        """The words to put after a node's name."""
        return (f" in {self.module}" if self.module else "") + (f" ({self.source})" if self.source else "")

    def metadata(self) -> dict[str, str]:
        return {key: value for key, value in ((_MODULE_KEY, self.module), (_SOURCE_KEY, self.source)) if value}

    def stamp(self, node: onnx.NodeProto) -> None:
        kept = {entry.key: entry.value for entry in node.metadata_props} | self.metadata()
        helper.set_metadata_props(node, kept)


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """`model` has a stub (see `initializer`) for each array in `weights`. Treat both as read-only."""

    model: onnx.ModelProto
    weights: Feed = dataclasses.field(default_factory=dict)

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        """The inputs that must be fed: those that are not initializers too."""
        given = {tensor.name for tensor in self.model.graph.initializer}
        return [value for value in self.model.graph.input if value.name not in given]

    @property
    def input_names(self) -> list[str]:
        return [value.name for value in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return [value.name for value in self.model.graph.output]

    @property
    def nodes(self) -> Sequence[onnx.NodeProto]:
        return self.model.graph.node

    @property
    def opset(self) -> int:
        return next((entry.version for entry in self.model.opset_import if entry.domain in ("", "ai.onnx")), 0)

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.weights.values())

    def constant(self, tensor: TensorProto) -> np.ndarray:
        """The values of one of this network's initializers."""
        return self.weights[tensor.name] if tensor.name in self.weights else numpy_helper.to_array(tensor)

    def copy(self) -> Network:
        """A network whose graph and weight table may be edited; the arrays are shared."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        return Network(model, dict(self.weights))

    def with_outputs(self, outputs: Iterable[onnx.ValueInfoProto]) -> Network:
        result = self.copy()
        result.model.graph.ClearField("output")
        result.model.graph.output.extend(outputs)
        return result

    def to_proto(self) -> onnx.ModelProto:
        """A self-contained model, which can be serialised only below 2 GB."""
        model = self.copy().model
        for tensor in model.graph.initializer:
            if tensor.name in self.weights:
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
                tensor.raw_data = self.weights[tensor.name].tobytes()
        return model

    def write_weights(self, file: BinaryIO, location: str) -> onnx.ModelProto:
        """Write the weights to `file`, and return the graph that finds them under the name `location`."""
        model, offset = self.copy().model, 0
        for tensor in model.graph.initializer:
            if tensor.name in self.weights:
                data = raw_bytes(self.weights[tensor.name])
                padding = -offset % _ALIGNMENT
                file.write(bytes(padding))
                file.write(data)
                locate_weight(tensor, location=location, offset=offset + padding, length=len(data))
                offset += padding + len(data)
        return model

    def save(self, path: PathLike) -> None:
        """Write an ONNX file; near 2 GB and above, with the weights in `<name>.data` beside it."""
        with atomic_open(path) as file:
            if self.weight_bytes + self.model.ByteSize() < SINGLE_FILE_BYTES:
                file.write(self.to_proto().SerializeToString())
                return
            with atomic_open(os.fspath(path) + ".data") as data:
                file.write(self.write_weights(data, Path(path).name + ".data").SerializeToString())
                file.flush()


def initializer(name: str, array: np.ndarray, weights: Feed) -> TensorProto:
    """The initializer for `array`: the tensor itself if small, else a stub, with the array put in `weights`."""
    data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    if array.nbytes <= INLINE_BYTES or data_type in _UNSHAREABLE:
        return numpy_helper.from_array(array, name)
    weights[name] = np.ascontiguousarray(array)
    stub = TensorProto(name=name, dims=array.shape, data_type=data_type)
    locate_weight(stub, location="#weights")  # onnx's checker takes a leading "#" to mean "in memory"
    return stub


def cast_feed(network: Network, feed: Mapping[str, np.ndarray]) -> Feed:
    """The feed in this network's input types, which surgery may have changed."""
    types = {value.name: value.type.tensor_type.elem_type for value in network.inputs}
    return {name: feed[name].astype(helper.tensor_dtype_to_np_dtype(code), copy=False) for name, code in types.items()}


def take_ownership(networks: Iterable[Network]) -> None:
    """Copy the weights that still live in the user's model or file, either of which may change later."""
    copies: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    for network in networks:
        for name, array in network.weights.items():
            owner: object = array
            while isinstance(owner, np.ndarray) and owner.base is not None:
                owner = owner.base
            if not isinstance(owner, np.ndarray | bytes):
                if id(array) not in copies:
                    copies[id(array)] = array, np.array(array)
                network.weights[name] = copies[id(array)][1]


def raw_bytes(array: np.ndarray) -> memoryview:
    """An array's bytes, without a copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def declared_types(graph: onnx.GraphProto) -> dict[str, int]:
    """The element type of each tensor that the graph declares or stores; 0 for what is not a plain tensor."""
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def is_call(node: onnx.NodeProto) -> bool:
    return node.domain == CALL_DOMAIN


def is_random(node: onnx.NodeProto) -> bool:
    """Whether a node, or one in its bodies, may make random numbers."""
    return any(
        inner.op_type.startswith("Random") or inner.op_type in ("Bernoulli", "Dropout", "Multinomial")
        for inner in all_nodes([node])
    )


def call_key(node: onnx.NodeProto) -> str:
    return next(attribute.s.decode() for attribute in node.attribute if attribute.name == "key")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield attribute.g
        elif attribute.type == onnx.AttributeProto.GRAPHS:
            yield from attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those in their bodies at any depth."""
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from all_nodes(body.node)


def model_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """The nodes of the main graph and of the model's functions, at any depth."""
    return all_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)])


def all_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """The graph, then its bodies at any depth."""
    return [graph, *(body for node in all_nodes(graph.node) for body in subgraphs(node))]


def reads(node: onnx.NodeProto) -> list[str]:
    """Every tensor that a node needs, those that its bodies capture included."""
    names = [name for name in node.input if name]
    for body in subgraphs(node):
        local = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
        local.update(name for inner in body.node for name in inner.output)
        needed = [name for inner in body.node for name in reads(inner)] + [value.name for value in body.output]
        names += [name for name in needed if name not in local]
    return list(dict.fromkeys(names))


def operator_of(node: onnx.NodeProto) -> str:
    return call_key(node) if is_call(node) else f"{node.domain}.{node.op_type}".lstrip(".")


def describe(node: onnx.NodeProto) -> str:
    """A node in the user's terms: its operator and name, its module and its source line."""
    return f"{operator_of(node)} '{node.name or ', '.join(node.output)}'{Origin.of(node).place}"


def locate_weight(tensor: TensorProto, **entries: str | int) -> None:
    """Mark a tensor's data as external: a `location`, and perhaps an `offset` and a `length`."""
    tensor.data_location = TensorProto.EXTERNAL
    tensor.ClearField("external_data")
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
