"""Fourier transforms. A CUDA graph cannot hold them, because PyTorch may free a cuFFT plan that the graph uses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxtrt.kernels.registry import kernel, single


def _numbers(x: Tensor) -> Tensor:
    """The last axis holds a real number, or the two parts of a complex one."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x.squeeze(-1) if x.shape[-1] == 1 else torch.complex(*x.unbind(-1))


def _forward(x: Tensor, length: int, axis: int, onesided: int) -> Tensor:
    if onesided and not x.is_complex():
        return torch.view_as_real(torch.fft.rfft(x, length, axis))
    spectrum = torch.fft.fft(x, length, axis)
    return torch.view_as_real(spectrum.narrow(axis, 0, length // 2 + 1) if onesided else spectrum)


@kernel("DFT", "length axis", capturable=False)
def dft(x: Tensor, length: Any = None, axis: Any = None, *, opset: int, inverse: int = 0, onesided: int = 0) -> Tensor:
    axis = range(x.ndim)[(1 if opset < 20 else -2) if axis is None else single(axis)]
    signal, length = _numbers(x), single(length)
    if not inverse:
        return _forward(signal, x.shape[axis] if length is None else length, axis, onesided).to(x.dtype)
    if onesided:
        return torch.fft.irfft(signal, length, axis).unsqueeze(-1).to(x.dtype)
    return torch.view_as_real(torch.fft.ifft(signal, length, axis).resolve_conj()).to(x.dtype)


@kernel("STFT", "step length", capturable=False)
def stft(x: Tensor, step: Any, window: Tensor | None = None, length: Any = None, *, onesided: int = 1) -> Tensor:
    length = single(length) if window is None else len(window)
    frames = _numbers(x if x.ndim == 3 else x.unsqueeze(-1)).unfold(1, length, single(step))
    return _forward(frames if window is None else frames * window, length, 2, onesided).to(x.dtype)
