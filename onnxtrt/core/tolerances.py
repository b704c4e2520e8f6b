"""How far a result may be off, given the precision that it was computed in."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING

import onnx
from onnx import TensorProto

from onnxtrt.core.network import Network, all_nodes, reads
from onnxtrt.core.options import EIGHT_BITS

if TYPE_CHECKING:
    import torch

CPU_TOLERANCE = 1e-3
TOLERANCES = {"fp32": 1e-2, "fp16": 3e-2, "bf16": 1e-1}
_CAST_TOLERANCES = {"fp16": 1e-2, "bf16": 3e-2}  # for values that are cast to the type, but not computed in it
# The spacing of each type's values; for fp32 a few times that, since long sums lose more than one rounding.
SPACING = {"fp32": 2.0**-21, "fp16": 2.0**-10, "bf16": 2.0**-7}
_HALF_TYPES: dict[int, str] = {TensorProto.FLOAT16: "fp16", TensorProto.BFLOAT16: "bf16"}
_DECISIONS = {"ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"}


def is_close(got: torch.Tensor, want: torch.Tensor, tolerance: float = 1e-4) -> bool:
    """Whether no element is off by more than `tolerance` times the largest finite magnitude in `want`.

    A few roundings of the tensors' type are always allowed. Shapes, types, NaNs, infinities and values that are not
    floats must match exactly.
    """
    import torch  # reading an ONNX file does without it

    if got.shape != want.shape or got.dtype != want.dtype:
        return False
    if not got.is_floating_point() or not got.numel():
        return torch.equal(got, want)
    tolerance = max(tolerance, 4 * torch.finfo(got.dtype).eps)
    got, want = got.double(), want.double()
    scale = want.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(got, want, rtol=0, atol=tolerance * scale, equal_nan=True)


@dataclasses.dataclass(frozen=True)
class Precision:
    """The coarsest type on the way to a tensor, and the tolerance that this calls for: 0 where it calls for none."""

    name: str = "fp32"
    tolerance: float = 0.0

    @classmethod
    def computed_in(cls, name: str | None) -> Precision:
        """What an 8-bit model does not quantise is in fp16."""
        name = "fp16" if name in EIGHT_BITS else name
        return cls() if name in (None, "fp32") else cls(name, TOLERANCES[name])

    @classmethod
    def coarsest(cls, precisions: Iterable[Precision]) -> Precision:
        found = [cls(), *precisions]
        return cls(coarsest(*(each.name for each in found)), max(each.tolerance for each in found))


def coarsest(*precisions: str | None) -> str:
    return max((precision or "fp32" for precision in precisions), key=SPACING.__getitem__)


def own_precision(network: Network) -> str:
    """The coarsest type on the way to any output."""
    return Precision.coarsest(output_precisions(network).values()).name


def output_precisions(network: Network) -> dict[str, Precision]:
    """A half type counts only for the outputs whose values pass through it. Weights that are only stored in one do not.

    A comparison of half values may go either way at a near-tie, but it adds no error to the values that it selects.
    """
    graph = network.model.graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    half = {name: _HALF_TYPES[number] for name, number in types.items() if number in _HALF_TYPES}
    found: dict[str, Precision] = {}
    for node in network.nodes:
        if node.op_type in ("Shape", "Size"):
            continue
        sources, made = [found[name] for name in reads(node) if name in found], _half_types_made(node)
        if node.op_type == "Cast":
            half |= dict.fromkeys(node.output, made[0]) if made else {}
            sources += [Precision(name, _CAST_TOLERANCES[name]) for name in made]
        else:
            sources += map(Precision.computed_in, [*made, *(half[name] for name in reads(node) if name in half)])
        if sources:
            result = Precision.coarsest(sources)
            found |= dict.fromkeys(node.output, Precision(result.name) if node.op_type in _DECISIONS else result)
    return {
        name: Precision.coarsest([found.get(name, Precision()), Precision.computed_in(half.get(name))])
        for name in network.output_names
    }


def _half_types_made(node: onnx.NodeProto) -> list[str]:
    """By the casts in a node or in its bodies."""
    targets = (attribute.i for inner in all_nodes([node]) for attribute in inner.attribute if attribute.name == "to")
    return [_HALF_TYPES[number] for number in targets if number in _HALF_TYPES]
