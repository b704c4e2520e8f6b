"""Running an autograd.Function's `symbolic` method, which is written for the TorchScript exporter's `g.op`."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import torch

from onnxtrt.core.tensors import to_numpy
from onnxtrt.errors import Untranslatable
from onnxtrt.symbolic.recorder import emit, schema_of
from onnxtrt.symbolic.toolkit import OPSET, is_value, op


class LegacyGraph:
    opset = OPSET

    def op(self, name: str, *args: Any, outputs: int = 1, **typed: Any) -> Any:
        domain, _, op_type = name.rpartition("::")
        if domain not in ("", "onnx", "ai.onnx"):
            raise Untranslatable(f"{name} is not a standard ONNX operator, so its result could not be checked")
        schema = schema_of(op_type)
        inputs = [item if item is None or is_value(item) else _constant(item) for item in args]
        attributes = {key.rpartition("_")[0]: _attribute(key.rpartition("_")[2], item) for key, item in typed.items()}
        for position, parameter in enumerate(schema.inputs):
            if parameter.name in attributes:  # an attribute in older opsets, such as `axes`
                inputs += [None] * (position - len(inputs)) + [_constant(attributes.pop(parameter.name))]
        results = emit(op_type, inputs, outputs, **attributes)
        return results[0] if outputs == 1 else tuple(results)


def _constant(item: Any) -> Any:
    return op.Constant(value=_attribute("t", item))


def _attribute(kind: str, item: Any) -> Any:
    if kind == "t":
        return ir.tensor(to_numpy(torch.as_tensor(item)))
    convert = {"i": int, "f": float, "s": str}[kind]
    return [convert(entry) for entry in item] if isinstance(item, (list, tuple)) else convert(item)
