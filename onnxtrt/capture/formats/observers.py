"""The fused observer and fake quantiser of quantisation-aware training, once its observer is switched off.

It still writes its scale in every call, always the same one, which would pass for state that the graph must carry.
"""

from __future__ import annotations

from typing import Any

import torch

from onnxtrt.fx.dispatch import without_modes

FUSED = "fused_moving_avg_obs_fake_quant"
_BUFFERS = slice(3, 7)  # the least and the largest value seen, the scale and the zero point


def without_writes(args: Any) -> Any:
    """The arguments for a call in eager PyTorch."""
    return args if args[1].any() else (*args[:3], *(buffer.clone() for buffer in args[_BUFFERS]), *args[7:])


def parameters(func: Any, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
    """In a trace: the scale, zero point, axis and least and largest level. None if it does not quantise."""
    x, (observes, quantises), (_, low, high, axis, *flags) = args[0], (flag.tolist() for flag in args[1:3]), args[7:]
    if any(observes):
        raise NotImplementedError("an observer is on: call model.apply(torch.ao.quantization.disable_observer)")
    if not any(quantises):
        return None
    is_per_channel = flags[0] if flags else kwargs.get("per_row_fake_quant", False)
    values = [(buffer.tolist(), buffer.dtype) for buffer in args[_BUFFERS]]
    with without_modes():  # PyTorch's own kernel works out the scale
        switches = torch.zeros(1, dtype=torch.int64), torch.ones(1, dtype=torch.int64)
        buffers = [torch.tensor(value, dtype=dtype) for value, dtype in values]
        blank = torch.zeros([int(size) if is_per_channel else 1 for size in x.shape])
        func(blank, *switches, *buffers, *args[7:], **kwargs)
    return buffers[2], buffers[3], axis if is_per_channel else None, low, high
