"""A model's own checks of its values."""

from __future__ import annotations

from onnxtrt.fx.conditions import ONE_IF
from onnxtrt.symbolic.registry import symbolic
from onnxtrt.symbolic.toolkit import FLOAT, INT64, Value, cast, constant, op


@symbolic(ONE_IF.name())
def one_if(holds: Value) -> Value:
    """A lookup that leaves its table if the check fails. ONNX Runtime then raises, and an engine's guard notices."""
    return op.Gather(constant([1], FLOAT), cast(op.Not(holds), INT64))
