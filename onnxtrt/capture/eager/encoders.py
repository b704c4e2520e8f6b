"""`nn.TransformerEncoder` gives zeros at padded positions in inference, but not when it is watched or traced."""

from __future__ import annotations

import functools
from typing import Any

import torch


def keep_padding_zero(model: torch.nn.Module) -> None:
    """Make the encoders in a private copy give what they give under `torch.no_grad()`."""
    for encoder in model.modules():
        if isinstance(encoder, torch.nn.TransformerEncoder) and getattr(encoder, "use_nested_tensor", False):
            hook = functools.partial(_blank, getattr(encoder, "mask_check", True))
            encoder.layers[-1].register_forward_hook(hook, with_kwargs=True)


def _blank(checks_mask: bool, layer: torch.nn.Module, args: Any, kwargs: Any, output: torch.Tensor) -> torch.Tensor:
    mask = kwargs.get("src_key_padding_mask")
    is_fast = torch.backends.mha.get_fastpath_enabled() and not layer.training and output.dim() == 3
    if mask is None or kwargs.get("src_mask") is not None or not is_fast:
        return output
    padded = mask != 0
    if checks_mask:  # PyTorch drops the padding only if all of it is at the ends of the sequences
        padded = padded & ((padded.int().cumsum(1) > 0) == padded).all()
    return output.masked_fill(padded[..., None], 0)
