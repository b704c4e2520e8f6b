"""Random weights that behave as trained ones do, so that checks and timings on them mean something."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

Example = tuple[nn.Module, tuple[torch.Tensor, ...]]


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """The same draws every time, and the caller's own are left as they were."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        yield


def vary_vectors(model: nn.Module) -> None:
    """Move biases off 0 and scales off 1. Left there, they could be optimised away, or lost without anyone noticing."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.02)


def fit_batch_norms(model: nn.Module, images: torch.Tensor) -> None:
    """Take the running statistics from `images`.

    A scale and shift of one half keep most values on the linear side of a ReLU. At the usual 1 and 0, a deep random
    network is chaotic, and turns rounding into errors of several per cent.
    """
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
        nn.init.normal_(norm.weight, 0.5, 0.02)
        nn.init.normal_(norm.bias, 0.5, 0.02)
    model.train()(images)
