"""A bound method of a module, such as `vae.decode`, as a module."""

from __future__ import annotations

import inspect
from typing import Any

import torch


class MethodModule(torch.nn.Module):
    def __init__(self, method: Any) -> None:
        super().__init__()
        self.owner, self.function = method.__self__, method.__func__
        self.call_signature, self.training = inspect.signature(method), False

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.owner, *args, **kwargs)


def owner_of(model: Any) -> torch.nn.Module | None:
    """The module that this is a method of, if it is one."""
    return model.__self__ if inspect.ismethod(model) and isinstance(model.__self__, torch.nn.Module) else None
