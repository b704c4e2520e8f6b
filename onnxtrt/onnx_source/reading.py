"""From a file or a ModelProto to a Network that later stages can trust to be well formed."""

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnxtrt.core.files import PathLike
from onnxtrt.core.network import Network
from onnxtrt.errors import InputError
from onnxtrt.onnx_source import formats, structure
from onnxtrt.onnx_source.efficient_nms import define_efficient_nms
from onnxtrt.onnx_source.origins import stamp_origins
from onnxtrt.onnx_source.weights import separate_weights

_PROTOBUF_LIMIT = 2**31
_IR_VERSION_TAG = b"\x08"  # the first field of a serialised model


def read_network(model: PathLike | onnx.ModelProto) -> Network:
    """The model as written, but with its nodes sorted, uniquely named and marked with their origins."""
    if isinstance(model, onnx.ModelProto):
        structure.check_depth(model)
        path, proto = None, onnx.ModelProto()
        proto.CopyFrom(model)
    else:
        path = Path(model)
        proto = _parse(path)
        structure.check_depth(proto)
    name = path or "the model"
    if not proto.graph.output:
        raise InputError(
            f"{name} has no graph with outputs: it is truncated, or not ONNX. Download or export it again."
        )
    if not proto.opset_import:
        raise InputError(f"{name} names no opset: it is probably truncated. Download or export it again.")
    structure.check_names(proto)
    define_efficient_nms(proto)
    network = separate_weights(proto, path)
    stamp_origins(network.model)
    structure.name_nodes(network.model.graph)
    structure.sort_nodes(network.model.graph)
    return network


def _parse(path: Path) -> onnx.ModelProto:
    formats.require_onnx(path)
    if os.path.getsize(path) >= _PROTOBUF_LIMIT:
        raise InputError(f"{path} is over 2 GB, which no ONNX file can be. Save the model with external data.")
    data = path.read_bytes()
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise InputError(f"{path} {structure.TOO_DEEP}") from error
        if data.startswith(_IR_VERSION_TAG):
            raise InputError(f"{path} is a truncated or damaged ONNX file. Download or export it again.") from error
        raise InputError(
            f"{path} is not an ONNX model. Give a file that torch.onnx.export or the like wrote."
        ) from error
