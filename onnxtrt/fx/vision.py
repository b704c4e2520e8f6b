"""Stand-ins for the parts of torchvision's detectors that branch on the number of boxes, or loop over it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from onnxtrt.fx.patches import patch_attribute, patch_global

_MOST_WITH_PLAIN_OFFSETS = 4000  # coordinates; above that, torchvision may suppress class by class


@contextlib.contextmanager
def vision_stand_ins(scopes: Iterable[dict[str, Any]]) -> Iterator[None]:
    """`scopes` are the globals of the user's code, which may have imported a function by name."""
    with contextlib.ExitStack() as stack:
        if (ops := sys.modules.get("torchvision.ops")) is not None:
            original, pool = ops.boxes.batched_nms, getattr(ops.poolers, "_multiscale_roi_align", None)
            for scope in {id(each): each for each in (vars(ops), vars(ops.boxes), *scopes)}.values():
                for name in [name for name, value in scope.items() if value is original]:
                    stack.enter_context(patch_global(scope, name, _batched_nms))
            if pool is not None:
                stack.enter_context(patch_global(vars(ops.poolers), pool.__name__, functools.partial(_pooled, pool)))
        if (helpers := sys.modules.get("torchvision.models.detection._utils")) is not None:
            stack.enter_context(patch_attribute(helpers.BoxCoder, "decode", _decode))
        yield


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Classes are moved apart, as torchvision does for few boxes. For many, negative coordinates count as well."""
    boxes, scores = (each.to(torch.promote_types(each.dtype, torch.float32)) for each in (boxes, scores))
    coordinates = boxes.flatten()
    largest = torch.nn.functional.pad(coordinates, (0, 1), value=-math.inf).max()
    least = torch.nn.functional.pad(coordinates, (0, 1)).min()
    has_many = torch.scalar_tensor(boxes.numel(), device=boxes.device) > _MOST_WITH_PLAIN_OFFSETS
    offsets = idxs.to(boxes) * (torch.where(has_many, largest - least, largest) + 1)
    return torch.ops.torchvision.nms(boxes + offsets[:, None], scores, iou_threshold)


def _decode(coder: Any, rel_codes: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    """The original leaves out its reshapes if there are no boxes, because -1 is ambiguous then."""
    anchors = torch.cat(list(boxes))
    count = anchors.shape[0]
    width = rel_codes.numel() // count if isinstance(count, int) and count else rel_codes.shape[-1]
    return coder.decode_single(rel_codes.reshape(count, width), anchors).reshape(count, width // 4, 4)


def _pooled(
    original: Callable[..., Tensor],
    levels: Sequence[Tensor],
    boxes: Sequence[Tensor],
    bins: Sequence[int],
    ratio: int,
    scales: Sequence[float],
    mapper: Callable[[Sequence[Tensor]], Tensor],
) -> Tensor:
    """RoiAlign on a feature pyramid. All levels form one table of pixels, so that each box is sampled only once."""
    sizes = [[level.shape[2], level.shape[3]] for level in levels]
    if len(levels) == 1 or ratio <= 0 or not all(isinstance(n, int) for level in levels for n in level.shape):
        return original(levels, boxes, bins, ratio, scales, mapper)
    channels, device = levels[0].shape[1], levels[0].device
    table = torch.cat([level.permute(0, 2, 3, 1).reshape(-1, channels) for level in levels])
    starts = itertools.accumulate((level.numel() // channels for level in levels[:-1]), initial=0)
    chosen = mapper(boxes)
    layouts = torch.tensor([[start, *size] for start, size in zip(starts, sizes, strict=True)], device=device)
    start, height, width = (layouts[:, column][chosen][:, None] for column in range(3))
    images = torch.cat([torch.full_like(each[:, :1], n, dtype=torch.long) for n, each in enumerate(boxes)])
    corners = torch.cat(list(boxes)).float() * torch.tensor(scales, device=device)[chosen][:, None]
    rows = _taps(corners[:, 1:2], corners[:, 3:4], height, bins[0], ratio)
    columns = _taps(corners[:, 0:1], corners[:, 2:3], width, bins[1], ratio)
    first = start + images * height * width
    corners_of_samples = [
        table[(first + row * width)[:, :, None] + column[:, None]] * (a[:, :, None] * b[:, None])[..., None].to(table)
        for (row, a), (column, b) in itertools.product(rows, columns)
    ]
    samples = sum(corners_of_samples[1:], corners_of_samples[0])
    return samples.reshape(-1, bins[0], ratio, bins[1], ratio, channels).mean((2, 4)).permute(0, 3, 1, 2).contiguous()


def _taps(low: Tensor, high: Tensor, size: Tensor, bins: int, ratio: int) -> list[tuple[Tensor, Tensor]]:
    """The two pixels beside each sample on one axis, and their weights. A sample too far outside has no weight."""
    steps = (torch.arange(bins * ratio, device=low.device) + 0.5) / (bins * ratio)
    position = low + (high - low).clamp(min=1) * steps
    is_valid = (position >= -1) & (position <= size)
    position = torch.minimum(torch.where(is_valid, position, 0).clamp(min=0), size - 1)
    before = position.floor()
    fraction, index = position - before, before.long()
    return [(index, (1 - fraction) * is_valid), (torch.minimum(index + 1, size - 1), fraction * is_valid)]
