"""Giving ONNX values the types and shapes that PyTorch traced, and rejecting those that cannot have them."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import torch

from onnxtrt.errors import Untranslatable
from onnxtrt.fx.fakes import simplified
from onnxtrt.symbolic.recorder import new_value
from onnxtrt.symbolic.toolkit import BOOL, FLOAT, INT64, Value, cast, is_value, onnx_type, op


def value_like(fake: Any) -> Value:
    value = new_value()
    value.dtype, value.shape = _dtype(fake), ir.Shape(_dimensions(fake))
    return value


def conform(result: Any, fake: Any, used: set[int] | None = None) -> Any:
    """`result` with the type and shape of `fake`. Of several results, only those in `used` matter."""
    if isinstance(fake, (list, tuple)):
        results = list(result) if isinstance(result, (list, tuple)) else [result]
        if len(results) != len(fake):
            raise Untranslatable(f"its ONNX form has {len(results)} results, not {len(fake)}")
        return [
            conform(item, like) if used is None or index in used else None
            for index, (item, like) in enumerate(zip(results, fake, strict=True))
        ]
    if isinstance(result, (list, tuple)) and len(result) == 1:
        result = result[0]
    if fake is None or (isinstance(result, (bool, int, float)) and not isinstance(fake, torch.Tensor)):
        return result
    if result is None:
        raise Untranslatable("its symbolic function returned None for a result that the model uses")
    if not is_value(result):
        raise Untranslatable(f"its symbolic function returned {type(result).__name__}, not an ONNX value")
    return _conform_value(result, _dtype(fake), _dimensions(fake))


def _conform_value(value: Value, dtype: ir.DataType, dimensions: list[int | str]) -> Value:
    if value.shape is not None and not dimensions and list(value.shape) == [1]:
        value = op.Squeeze(value, [0])
    if value.shape is not None and not _agree(list(value.shape), dimensions):
        raise Untranslatable(f"its ONNX form has the shape {value.shape}, not {dimensions}")
    value = cast(value, dtype)
    value.dtype = dtype
    if value.producer() is not None:
        value.shape = ir.Shape(dimensions)
    return value


def _agree(found: list[Any], wanted: list[int | str]) -> bool:
    return len(found) == len(wanted) and all(
        one == other
        for one, other in zip(found, wanted, strict=True)
        if isinstance(one, int) and isinstance(other, int)
    )


def _dtype(fake: Any) -> ir.DataType:
    if isinstance(fake, torch.Tensor):
        return onnx_type(fake.dtype)
    if isinstance(fake, (bool, torch.SymBool)):
        return BOOL
    return INT64 if isinstance(fake, (int, torch.SymInt)) else FLOAT


def _dimensions(fake: Any) -> list[int | str]:
    if not isinstance(fake, torch.Tensor):
        return []
    sizes = [simplified(size) for size in fake.shape] + [2] * fake.is_complex()
    return [size if isinstance(size, int) else str(size) for size in sizes]
