"""Padding calls up to the sizes of fixed profiles, and trimming their results."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from onnxtrt.core.padding import Padding, Shape
from onnxtrt.core.segments import Segment

_SHAPES_KEPT = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class PaddedCall:
    """How calls of one set of shapes are padded from their `sizes` to `larger`, so that the inputs have `shapes`.

    `conditions` are those of `Padding.first` that apply.
    """

    padding: Padding
    sizes: Mapping[str, int]
    larger: Mapping[str, int]
    shapes: Mapping[str, Shape]
    conditions: Mapping[str, tuple[int, float, float]]

    def pad(self, values: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
        fill = self.padding.fill
        return {name: padded(values[name], shape, fill.get(name, 0), device) for name, shape in self.shapes.items()}

    def real_shape(self, name: str, tensor: torch.Tensor) -> Shape:
        """That of a padded input or output, without the padding."""
        return self.padding.resized(name, tensor.shape, self.sizes)

    def is_exact_for(self, values: Mapping[str, torch.Tensor]) -> bool:
        """This reads from the GPU, which is not possible while the caller records a CUDA graph."""
        for name, (axis, low, high) in self.conditions.items():
            if values[name].is_cuda and torch.cuda.is_current_stream_capturing():
                return False
            if not all(low <= value <= high for value in values[name].select(axis, 0).reshape(-1).tolist()):
                return False
        return True


class Padder:
    """Decides how each call is padded. `inputs` names the inputs of the whole graph."""

    def __init__(self, padding: Padding, inputs: Sequence[str], segments: Sequence[Segment]) -> None:
        self._padding, self._inputs = padding, inputs
        profiles = (profile for segment in segments for profile in segment.profiles[1:] if profile.is_fixed)
        fixed = ({name: tuple(p.shapes[name][0]) for name in inputs if name in p.shapes} for p in profiles)
        self._fixed = [shapes for shapes in fixed if shapes.keys() & padding.axes.keys()]
        self._known: dict[tuple[Shape, ...], PaddedCall | None] = {}

    def __call__(self, shapes: tuple[Shape, ...], values: Mapping[str, torch.Tensor]) -> PaddedCall | None:
        """`shapes` are those of the inputs, in order. None if the call runs as it is."""
        try:
            call = self._known[shapes]
        except KeyError:
            if len(self._known) >= _SHAPES_KEPT:
                self._known.clear()
            call = self._known[shapes] = self._choose(dict(zip(self._inputs, shapes, strict=True)))
        return call if call is None or not call.conditions or call.is_exact_for(values) else None

    def blank_calls(self, usual: Mapping[str, torch.Tensor], device: torch.device) -> Iterator[dict[str, torch.Tensor]]:
        """A call of each size, largest first, with only padding in the padded inputs. The rest is as in `usual`."""
        padding = self._padding
        for sizes in reversed(padding.sizes):
            values = dict(usual)
            for name in padding.axes.keys() & usual.keys():
                shape, fill = padding.resized(name, usual[name].shape, sizes), padding.fill.get(name, 0)
                values[name] = torch.empty(shape, dtype=usual[name].dtype, device=device).fill_(fill)
            yield values

    def _choose(self, shapes: Mapping[str, Shape]) -> PaddedCall | None:
        """Padding pays only if it leads to a fixed profile, and that also depends on the axes that are not padded."""
        padding = self._padding
        if not (sizes := padding.sizes_of(shapes)):
            return None
        for larger in padding.sizes:
            if any(size > larger[name] for name, size in sizes.items()):
                continue
            if math.prod(larger.values()) > 2 * math.prod(sizes.values()) + padding.free:
                break
            result = {name: padding.resized(name, shape, larger) for name, shape in shapes.items()}
            if not self._fixed or any(fixed.items() <= result.items() for fixed in self._fixed):
                first = [(name, rule) for name, rule in padding.first.items() if name in shapes]
                first = [] if padding.packing else first  # the Packer has looked at the data
                conditions = {name: rule for name, rule in first if shapes[name][rule[0]] != result[name][rule[0]]}
                return PaddedCall(padding, sizes, larger, result, conditions)
        return None


def corner(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The view of this shape that begins at the first element."""
    return tensor[tuple(map(slice, shape))]


def margin(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """One view that covers all that is outside the corner. If several axes are padded, it covers the corner too."""
    axes = [axis for axis, size in enumerate(shape) if size != tensor.shape[axis]]
    if len(axes) != 1:
        return tensor
    return tensor.narrow(axes[0], shape[axes[0]], tensor.shape[axes[0]] - shape[axes[0]])


def padded(tensor: torch.Tensor, shape: Sequence[int], fill: float, device: torch.device) -> torch.Tensor:
    if tensor.shape == tuple(shape):
        return tensor
    result = torch.empty(shape, dtype=tensor.dtype, device=device)
    margin(result, tensor.shape).fill_(fill)
    corner(result, tensor.shape).copy_(tensor)
    return result


def trimmed(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    if tensor.shape == tuple(shape):
        return tensor
    return corner(tensor, shape).clone(memory_format=torch.contiguous_format)
