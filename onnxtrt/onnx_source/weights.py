"""Taking a model's large tensors out of its protocol buffer, or out of the files beside it."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxtrt.core.network import INLINE_BYTES, Feed, Network, all_graphs, all_nodes, initializer, model_nodes, subgraphs
from onnxtrt.errors import InputError
from onnxtrt.onnx_source.formats import head_of
from onnxtrt.onnx_source.structure import unused

_FREE_INITIALIZERS_IR = 4  # before it, each initializer had to be a graph input too
_PACKED_BITS = {"INT2": 2, "INT4": 4, "FLOAT4": 4, "FLOAT6": 6}


def separate_weights(model: onnx.ModelProto, path: Path | None) -> Network:
    """A network that holds all of its data itself. `path` is the model's file. Takes `model` apart."""
    source, weights = _Source(path), Feed()
    nodes = list(all_nodes(model.graph.node))
    bodies = all_graphs(model.graph)[1:]
    taken = {name for node in nodes for name in node.output}
    taken.update(value.name for graph in (model.graph, *bodies) for value in (*graph.input, *graph.initializer))

    def lift(tensor: TensorProto, hint: str) -> str:
        name = unused(hint, taken)
        model.graph.initializer.append(initializer(name, source.values(tensor), weights))
        return name

    for tensor in model.graph.initializer:
        tensor.CopyFrom(initializer(tensor.name, source.values(tensor), weights))
    # Only the main graph's initializers can be held apart, so a large constant elsewhere becomes an Identity of one.
    for node in nodes:
        if _is_large_constant(node):
            node.input.append(lift(node.attribute[0].t, f"{node.output[0]}_value"))
            node.op_type = "Identity"
            node.ClearField("attribute")
    for body in bodies:
        inputs = {value.name for value in body.input}
        for index, tensor in reversed(list(enumerate(body.initializer))):
            if _is_large(tensor) and tensor.name not in inputs:
                body.node.append(helper.make_node("Identity", [lift(tensor, f"{tensor.name}_value")], [tensor.name]))
                del body.initializer[index]
    for tensor in _inner_tensors(model):
        tensor.CopyFrom(numpy_helper.from_array(source.values(tensor), tensor.name))
    model.ir_version = max(model.ir_version, _FREE_INITIALIZERS_IR)
    return Network(model, weights).copy()  # a message keeps the memory of cleared fields for as long as it lives


def _is_large(tensor: TensorProto) -> bool:
    return math.prod(tensor.dims) > INLINE_BYTES


def _is_large_constant(node: onnx.NodeProto) -> bool:
    standard = node.op_type == "Constant" and node.domain in ("", "ai.onnx")
    return standard and len(node.attribute) == len(node.output) == 1 and _is_large(node.attribute[0].t)


def _inner_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Every tensor but the main graph's dense initializers."""
    sparse = list(model.graph.sparse_initializer)
    attributes = [attribute for function in model.functions for attribute in function.attribute_proto]
    for node in model_nodes(model):
        attributes += node.attribute
        for body in subgraphs(node):
            yield from body.initializer
            sparse += body.sparse_initializer
    for attribute in attributes:
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        sparse += [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else attribute.sparse_tensors
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


class _Source:
    """Reads tensors. External data is copied, not mapped: the user may export over the file while the model lives."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._file = functools.cache(self._find)

    def values(self, tensor: TensorProto) -> np.ndarray:
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("a size is negative")
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor)
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError, OSError) as error:
            raise InputError(
                f"the data of the tensor '{tensor.name}' is damaged ({error}). Download or export the model again."
            ) from error

    def _external(self, tensor: TensorProto) -> np.ndarray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file = self._file(entries.get("location", ""))
        dtype, kind = helper.tensor_dtype_to_np_dtype(tensor.data_type), TensorProto.DataType.Name(tensor.data_type)
        packed = next((bits for part, bits in _PACKED_BITS.items() if part in kind), None)
        length = (math.prod(tensor.dims) * (packed or 8 * dtype.itemsize) + 7) // 8
        offset = int(entries.get("offset", 0))
        if offset < 0 or int(entries.get("length", length)) not in (0, length):
            raise ValueError("its offset or length does not match its shape")
        if offset + length > file.stat().st_size:
            raise InputError(f"the external data file {file} is truncated. Download or export the model again.")
        data = np.fromfile(file, np.uint8, length, offset=offset)
        if packed:
            inline = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
            return numpy_helper.to_array(inline)
        return data.view(dtype).reshape(tuple(tensor.dims))

    def _find(self, location: str) -> Path:
        if self._path is None:
            raise InputError(f"the ModelProto has external data in '{location}'. Pass the model's path instead.")
        # Download caches link a model and its data into one other folder, so that is the model's folder too.
        folders = [Path(os.path.realpath(self._path.parent)), Path(os.path.realpath(self._path)).parent]
        candidates = [Path(os.path.realpath(folder / location)) for folder in folders]
        file = next((candidate for candidate in candidates if candidate.exists()), candidates[0])
        if not any(map(file.is_relative_to, folders)):
            raise InputError(
                f"the external data '{location}' lies outside the model's folder, {folders[0]}, and is not read. "
                "Save the model with its data beside it."
            )
        if not file.exists():
            raise InputError(f"the external data '{location}' is missing. Copy it into {folders[0]}.")
        head_of(file)
        return file
