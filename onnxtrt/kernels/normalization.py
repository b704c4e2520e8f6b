"""Normalization layers, in inference."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxtrt.kernels.registry import kernel


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


@kernel("BatchNormalization", training_mode=(0,), spatial=(1,))
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    factor = scale.to(wide) / (variance.to(wide) + epsilon).sqrt()
    return torch.addcmul(_per_channel(bias - mean * factor, x), x, _per_channel(factor, x)).to(x.dtype)


@kernel("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.addcmul(_per_channel(bias, x), F.layer_norm(x, x.shape[2:], eps=epsilon), _per_channel(scale, x))


@kernel("GroupNormalization", since=21, stash_type=(1,))
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    groups = x.unflatten(1, (num_groups, x.shape[1] // num_groups))
    normal = F.layer_norm(groups, groups.shape[2:], eps=epsilon).flatten(1, 2)
    return torch.addcmul(_per_channel(bias, x), normal, _per_channel(scale, x))


@kernel("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    shape = x.shape[axis:]
    if all(part is None or (part.shape, part.dtype) == (shape, x.dtype) for part in (scale, bias)):
        return F.layer_norm(x, shape, scale, bias, epsilon)
    scaled = F.layer_norm(x, shape, eps=epsilon) * scale
    return scaled if bias is None else scaled + bias


@kernel("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return F.rms_norm(x, x.shape[axis:], eps=epsilon).to(scale.dtype) * scale


@kernel("LpNormalization", p=(1, 2))
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return torch.where(norm == 0, 0, x / norm)
