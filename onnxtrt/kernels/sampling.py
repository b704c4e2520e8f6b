"""Random numbers. A node with a seed has no kernel, because its numbers are those of ONNX Runtime's generator."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from onnxtrt.kernels.registry import TYPES, Ints, kernel


@functools.cache
def _generator(device: torch.device) -> torch.Generator:
    """Not PyTorch's default one, whose state belongs to the user's program."""
    generator = torch.Generator(device)
    generator.seed()
    return generator


@kernel("RandomNormal", capturable=False, dtype=TYPES)
def normal(*, device: torch.device, shape: Ints, dtype: int = 1, mean: float = 0.0, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=TYPES[dtype], device=device).normal_(mean, scale, generator=_generator(device))


@kernel("RandomNormalLike", capturable=False, dtype=TYPES)
def normal_like(x: Tensor, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0) -> Tensor:
    return x.new_empty(x.shape, dtype=TYPES.get(dtype)).normal_(mean, scale, generator=_generator(x.device))


@kernel("RandomUniform", capturable=False, dtype=TYPES)
def uniform(*, device: torch.device, shape: Ints, dtype: int = 1, low: float = 0.0, high: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=TYPES[dtype], device=device).uniform_(low, high, generator=_generator(device))


@kernel("RandomUniformLike", capturable=False, dtype=TYPES)
def uniform_like(x: Tensor, *, dtype: int = 0, low: float = 0.0, high: float = 1.0) -> Tensor:
    return x.new_empty(x.shape, dtype=TYPES.get(dtype)).uniform_(low, high, generator=_generator(x.device))


@kernel("Bernoulli", capturable=False, dtype=TYPES)
def bernoulli(x: Tensor, *, dtype: int = 0) -> Tensor:
    return (_fractions(x.shape, x.device) < x).to(TYPES.get(dtype, x.dtype))


@kernel("Multinomial", capturable=False, dtype=TYPES)
def multinomial(logits: Tensor, *, dtype: int = 6, sample_size: int = 1) -> Tensor:
    """`torch.multinomial` would answer a NaN with an assertion on the GPU, which ends all work in the process."""
    bounds = logits.double().softmax(1).cumsum(1)
    points = _fractions((len(logits), sample_size), logits.device) * bounds[:, -1:]
    return torch.searchsorted(bounds, points, right=True).clamp_max(logits.shape[1] - 1).to(TYPES[dtype])


def _fractions(shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.rand(shape, dtype=torch.float64, device=device, generator=_generator(device))
