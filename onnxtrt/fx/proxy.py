"""The operator that stands in a traced program for a call that cannot be traced."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from onnxtrt.runtime.calling.calls import TorchCall, measures

_tokens = itertools.count()
_live: weakref.WeakValueDictionary[int, OpaqueCall] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class OpaqueCall(TorchCall):
    """A call that `opaque` can name for as long as somebody keeps it. `function` is its autograd.Function, if any."""

    dtypes: tuple[torch.dtype, ...] = ()
    function: Any = None

    def stand_in(self, key: str, inputs: Sequence[Any]) -> list[torch.Tensor]:
        _live[token := next(_tokens)] = self
        tensors = [item for item in inputs if isinstance(item, torch.Tensor)]
        numbers = [item for item in inputs if not isinstance(item, torch.Tensor)]
        return torch.ops.onnxtrt.opaque.default(key, token, tensors, numbers)

    def inputs(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        """The inputs in order, from the two lists that the operator takes."""
        next_tensor, next_number = iter(tensors).__next__, iter(numbers).__next__
        return [next_number() if slot.kind == "number" else next_tensor() for slot in self.slots]


def _run(key: str, token: int, tensors: list[torch.Tensor], numbers: list[Any]) -> list[torch.Tensor]:
    call = _live[token]
    return [leaf.clone() for leaf in tree_leaves(call.run(call.inputs(tensors, numbers))) if torch.is_tensor(leaf)]


def _fake(key: str, token: int, tensors: list[torch.Tensor], numbers: list[Any]) -> list[torch.Tensor]:
    call = _live[token]
    known, context = measures(call.inputs(tensors, numbers)), torch.library.get_ctx()
    return [
        tensors[0].new_empty(
            [extent.of(known) if extent else context.new_dynamic_size() for extent in shape], dtype=dtype
        )
        for shape, dtype in zip(call.shapes or (), call.dtypes, strict=True)
    ]


torch.library.define("onnxtrt::opaque", "(str key, int token, Tensor[] tensors, Scalar[] numbers) -> Tensor[]")
torch.library.impl("onnxtrt::opaque", "CompositeExplicitAutograd", _run)
torch.library.register_fake("onnxtrt::opaque", _fake)
OPAQUE = torch.ops.onnxtrt.opaque.default
