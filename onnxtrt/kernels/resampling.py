"""Resizing and sampling images."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onnxtrt.kernels.registry import Ints, Unsupported, kernel

_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "tf_half_pixel_for_nn")
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "round_prefer_floor": lambda places: torch.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: torch.floor(places + 0.5),
}


@kernel(
    "Resize",
    "roi scales sizes",
    since=11,
    antialias=(0,),
    coordinate_transformation_mode=_COORDINATES,
    exclude_outside=(0,),
    keep_aspect_ratio_policy=("stretch",),
    mode=("nearest", "linear", "cubic"),
    nearest_mode=_ROUNDINGS,
)
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    """One axis at a time. Coordinates are in float32, as in ONNX Runtime, so that they round to the same pixels."""
    if not x.numel() or (mode != "nearest" and not x.is_floating_point()):
        raise Unsupported("it interpolates integers, or an empty tensor")
    plan = []
    for axis, wanted in zip(axes or range(x.ndim), sizes or scales or (), strict=True):
        old = np.float32(x.shape[axis])
        factor = np.float32(wanted) / old if sizes else np.float32(wanted)
        plan.append((axis, int(wanted if sizes else factor * old), float(factor)))
    if all(size == x.shape[axis] for axis, size, _ in plan):
        return x
    result = x.float() if mode != "nearest" and x.itemsize < 4 else x
    for axis, size, scale in plan:
        if scale == 1:
            continue
        last = x.shape[axis] - 1
        places = _source_places(size, last + 1, scale, coordinate_transformation_mode, x.device)
        if mode == "nearest":
            result = result.index_select(axis, _ROUNDINGS[nearest_mode](places).long().clamp(0, last))
            continue
        places = places.clamp(0, last) if mode == "linear" else places
        taps = []
        for offset in (0, 1) if mode == "linear" else (-1, 0, 1, 2):
            pixels = places.floor() + offset
            distance = (pixels - places).abs().reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
            weights = 1 - distance if mode == "linear" else _cubic(distance, cubic_coeff_a)
            taps.append(result.index_select(axis, pixels.long().clamp(0, last)) * weights)
        result = sum(taps[1:], taps[0])
    return result.to(x.dtype)


def _source_places(new: int, old: int, scale: float, mode: str, device: torch.device) -> Tensor:
    places = torch.arange(new, dtype=torch.float32, device=device)
    if new == 1 and mode in ("align_corners", "pytorch_half_pixel"):
        return places
    # A GPU would multiply by the reciprocal of a Python number, which rounds differently.
    divisor = places.new_full((), new - 1 if mode == "align_corners" else scale)
    if mode in ("align_corners", "asymmetric"):
        return places * (old - 1 if mode == "align_corners" else 1) / divisor
    return (places + 0.5) / divisor - (0 if mode == "tf_half_pixel_for_nn" else 0.5)


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return torch.where(distance <= 1, near, ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a)


@kernel("GridSample", floats=True, mode=("linear", "bilinear", "nearest"))
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    if x.ndim not in (4, 5) or not x.numel():
        raise Unsupported(f"PyTorch cannot sample the shape {list(x.shape)}")
    wide, mode = torch.promote_types(x.dtype, torch.float32), "nearest" if mode == "nearest" else "bilinear"
    return F.grid_sample(x.to(wide), grid.to(wide), mode, padding_mode, bool(align_corners)).to(x.dtype)
