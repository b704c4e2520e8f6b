"""Recording ONNX nodes, each checked against the standard and given its output types as it is made."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnxscript import evaluator
from torch.onnx._internal.exporter._building import OpRecorder
from torch.onnx._internal.exporter._tensors import SymbolicTensor

from onnxtrt.errors import Untranslatable
from onnxtrt.symbolic.toolkit import OPSET, Value, cast, op

_IMPORTS = [onnx.helper.make_opsetid("", OPSET)]
_SHAPE_SIZED = 64  # constants up to this many elements may decide a shape
_SAMPLING_MODES = {"bilinear": "linear", "bicubic": "cubic"}  # renamed in opset 20
_numbers = itertools.count()


class Recorder(OpRecorder):
    """The evaluator under which `onnxscript.opset20.Relu(x)` adds a node to `nodes`."""

    def __init__(self) -> None:
        super().__init__(op, {})

    def eval_op(self, operator: Any, args: Any, kwargs: Any) -> Any:
        return self.eval(operator.op_schema, args, kwargs)

    def _call_op(self, op_signature: Any, named_inputs: Any, named_attrs: Any, num_outputs: int) -> Any:
        standard = op_signature.domain == ""
        if standard and op_signature.name == "CastLike":
            source, like = named_inputs["input"], named_inputs["target_type"]
            if getattr(like, "dtype", None) is not None and isinstance(source, (ir.Value, int, float)):
                return [cast(source, like.dtype)]
        if standard and op_signature.name == "GridSample":
            mode = getattr(named_attrs["mode"], "value", named_attrs["mode"])
            named_attrs["mode"] = _SAMPLING_MODES.get(mode, mode)
        outputs = super()._call_op(op_signature, named_inputs, named_attrs, num_outputs)
        _complete(self.nodes[-1])
        return outputs


def new_value() -> Value:
    return SymbolicTensor(op, name=f"v{next(_numbers)}")


def emit(op_type: str, inputs: Sequence[Any], outputs: int, domain: str = "", **attributes: Any) -> list[Value]:
    """Add a node that onnxscript cannot spell: one of another domain, or with any number of outputs."""
    recorder = evaluator.default()
    assert isinstance(recorder, Recorder)
    values = [new_value() for _ in range(outputs)]
    recorder.nodes.append(
        ir.Node(domain, op_type, inputs, ir.convenience.convert_attributes(attributes), outputs=values)
    )
    _complete(recorder.nodes[-1])
    return values


@functools.cache
def schema_of(op_type: str) -> onnx.defs.OpSchema:
    try:
        return onnx.defs.get_schema(op_type, OPSET)
    except onnx.defs.SchemaError:
        raise Untranslatable(f"ONNX has no operator {op_type} at opset {OPSET}") from None


def _complete(node: ir.Node) -> None:
    for value in node.outputs:
        value.name = f"v{next(_numbers)}"
    if node.domain or node.op_type in ("If", "Loop", "Scan"):
        return
    if "Sequence" in node.op_type:
        raise Untranslatable("its ONNX form needs sequences")
    if node.op_type == "Constant" and "value" in node.attributes:
        value, tensor = node.outputs[0], node.attributes["value"].as_tensor()
        value.dtype, value.shape, value.const_value = tensor.dtype, ir.Shape(tensor.shape.numpy()), tensor
    elif all(value is None or value.type is not None for value in node.inputs):
        _infer(node)


def _infer(node: ir.Node) -> None:
    types, data = {}, {}
    for value in node.inputs:
        if value is not None:
            types[str(value.name)] = ir.serde.serialize_value(value).type
            if value.const_value is not None and value.const_value.size <= _SHAPE_SIZED:
                data[str(value.name)] = ir.serde.serialize_tensor(value.const_value)
    found = onnx.shape_inference.infer_node_outputs(
        schema_of(node.op_type), ir.serde.serialize_node(node), types, data, opset_imports=_IMPORTS
    )
    for value in node.outputs:
        if (proto := found.get(str(value.name))) is not None:
            value.type = ir.serde.deserialize_type_proto_for_type(proto)
            value.shape = ir.serde.deserialize_type_proto_for_shape(proto)
