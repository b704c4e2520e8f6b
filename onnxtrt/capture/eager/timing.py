"""Plain calls of a model on the GPU, to time it by."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from onnxtrt.capture.eager.copies import copy_model
from onnxtrt.capture.eager.sandbox import Sandbox, seeded
from onnxtrt.capture.eager.visits import Visit
from onnxtrt.core.program import Contender
from onnxtrt.runtime.calling.layout import Tensors
from onnxtrt.runtime.calling.python import Parameters


@contextlib.contextmanager
def plain_calls(
    start: Sandbox, placed: torch.nn.Module | None, parameters: Parameters, sample: Tensors, is_pure: bool
) -> Iterator[Contender]:
    """Each call is the model's first, on a private copy, with PyTorch's settings as the user has them.

    `placed` is the user's model if that is on the GPU, since it may need some of its tensors to stay on the CPU.
    """
    assert start.gpu is not None
    copies = functools.partial(copy_model, *((start.model, start.gpu) if placed is None else (placed, None)))
    model = functools.cache(copies) if is_pure else copies

    def prepare() -> Callable[[], object]:
        inputs = {name: tensor.to(start.gpu, copy=True) for name, tensor in sample.items()}
        args, kwargs = parameters.split(parameters.build(inputs))
        return functools.partial(model(), *args, **kwargs)

    with seeded(0), torch.random.fork_rng([start.gpu]), torch.no_grad(), Visit(start.model, start.outside):
        yield prepare
