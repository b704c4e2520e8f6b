"""The operators of object detectors. Some have a kernel only where torchvision is installed."""

from __future__ import annotations

import importlib.util
import math
from typing import Any

import torch
from torch import Tensor

from onnxtrt.kernels.indexing import inside
from onnxtrt.kernels.registry import Ints, Unsupported, kernel, single

_HAS_TORCHVISION = importlib.util.find_spec("torchvision") is not None
_PAIRS = 2**22  # of boxes that are compared at once


@kernel("NonMaxSuppression", "most iou_threshold score_threshold", capturable=False)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Any = None,
    iou_threshold: Any = None,
    score_threshold: Any = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    """Rows of image, class and box. Of equal scores the earlier box comes first."""
    most, overlap = single(most or 0), single(iou_threshold or 0.0)
    if not 0 <= overlap <= 1:
        raise ValueError(f"the IoU threshold {overlap} is not between 0 and 1")
    if boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(f"boxes of the shape {list(boxes.shape)} cannot have scores of the shape {list(scores.shape)}")
    if most <= 0 or not scores.numel():
        return scores.new_empty((0, 3), dtype=torch.int64)
    a, b = boxes.float().chunk(2, -1)
    corners = torch.cat([a - b / 2, a + b / 2] if center_point_box else [a.minimum(b), a.maximum(b)], -1)
    if score_threshold is None:
        order, alive = scores.argsort(dim=-1, descending=True, stable=True), torch.ones_like(scores, dtype=torch.bool)
    else:
        passes = scores > single(score_threshold)
        order = torch.where(passes, scores, -math.inf).argsort(dim=-1, descending=True, stable=True)
        order = order[..., : int(passes.sum(-1).max())]
        alive = passes.gather(-1, order)
    ranked = corners[torch.arange(len(corners), device=order.device)[:, None, None], order]
    kept = _survivors(ranked.flatten(0, 1), alive.flatten(0, 1), overlap, most).view(order.shape)
    image, label, rank = (kept & (kept.cumsum(-1) <= most)).nonzero().unbind(1)
    return torch.stack([image, label, order[image, label, rank]], 1)


def _survivors(boxes: Tensor, alive: Tensor, overlap: float, most: int) -> Tensor:
    """Which of the `alive` boxes stay, in groups that are each sorted by score. Only the first `most` are certain.

    All groups advance together, by a block of boxes at a time. Within a block, the boxes that no survivor suppresses
    are found again until they stop changing. That settles at least one more box each time, and usually takes a few.
    """
    groups, count = alive.shape
    if groups == 1 and _HAS_TORCHVISION:  # every box of a lone group is alive
        from torchvision.ops import nms

        falling = torch.arange(count, 0, -1, dtype=boxes.dtype, device=boxes.device)
        return torch.zeros_like(alive).index_fill_(1, nms(boxes[0], falling, overlap), True)
    alive, step = alive.clone(), max(math.isqrt(_PAIRS // groups), 16)
    for start in range(0, count, step):
        block, candidates = boxes[:, start : start + step], alive[:, start : start + step]
        for earlier in range(0, start, step):
            hits = _overlaps(boxes[:, earlier : earlier + step], block, overlap)
            candidates &= ~(hits & alive[:, earlier : earlier + step, None]).any(1)
        hits, kept = _overlaps(block, block, overlap).triu(1), candidates
        while not torch.equal(kept, kept := candidates & ~(hits & kept[:, :, None]).any(1)):
            pass
        candidates.copy_(kept)
        if ((alive[:, : start + step].sum(1) >= most) | ~alive[:, start + step :].any(1)).all():
            break
    return alive


def _overlaps(a: Tensor, b: Tensor, threshold: float) -> Tensor:
    """For each pair, whether its intersection over union is above the threshold."""
    a, b = a[:, :, None], b[:, None]
    common = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp_min_(0).prod(-1)
    areas = [(box[..., 2:] - box[..., :2]).prod(-1) for box in (a, b)]
    return common / (areas[0] + areas[1] - common) > threshold


def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    checked: bool,
    opset: int,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    import torchvision  # noqa: F401  (it registers the operator)

    if checked and (images < 0).any():
        raise IndexError("the index of an image is negative")
    wide = torch.promote_types(x.dtype, torch.float32)
    rois = torch.cat([inside(images, len(x), checked)[:, None].to(wide), boxes.to(wide)], 1)
    aligned = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    settings = spatial_scale, output_height, output_width, sampling_ratio, aligned
    return torch.ops.torchvision.roi_align(x.to(wide), rois, *settings).to(x.dtype)


def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    offset_group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    from torchvision.ops import deform_conv2d

    if x.ndim != 4:
        raise Unsupported("torchvision has a deformable convolution only in two dimensions")
    top, left, bottom, right = pads or [0] * 4
    if (top, left) != (bottom, right):
        x, top, left = torch.nn.functional.pad(x, [left, right, top, bottom]), 0, 0
    return deform_conv2d(x, offset, weight, bias, strides or [1, 1], (top, left), dilations or [1, 1], mask)


if _HAS_TORCHVISION:
    kernel("RoiAlign", mode=("avg",))(roi_align)
    kernel("DeformConv")(deform_conv)
