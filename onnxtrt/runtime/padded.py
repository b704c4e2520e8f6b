"""Padding and trimming tensors."""

from collections.abc import Sequence

import torch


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
