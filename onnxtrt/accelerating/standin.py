"""Copies of the user's object that share its weights, and the modules inside them."""

from __future__ import annotations

from typing import Any

import torch

from onnxtrt.capture.eager import slots
from onnxtrt.capture.eager.copies import copy_model
from onnxtrt.capture.weights import Weights, weights_of
from onnxtrt.errors import InputError
from onnxtrt.fx.memory import is_dense
from onnxtrt.runtime.model import ConvertedModel


def copy_of(subject: Any) -> Any:
    return copy_model(subject, None, share_weights=True)


def checked_copy_of(subject: Any) -> Any:
    kind = type(subject).__name__
    if isinstance(subject, ConvertedModel) or "onnxtrt" in getattr(subject, "__dict__", ()):
        raise InputError("this model is converted already. Give the original.")
    if isinstance(subject, torch.jit.ScriptModule):
        raise InputError("TorchScript has no Python to keep. Give it to onnxtrt.convert.")
    if not hasattr(subject, "__dict__") or not modules_of(subject):
        raise InputError(f"got a {kind} with no module in its attributes. Give a module, or an object that holds some.")
    copy = copy_of(subject)
    for weight in state_of(copy).values():
        # Writes to a mapped file leave no mark, so each call would have to read all of it.
        if type(weight) is torch.nn.Parameter and is_dense(weight) and not weight.untyped_storage().resizable():
            weight.data = weight.data.clone()
    return copy


def modules_of(subject: Any) -> dict[str, torch.nn.Module]:
    """Each module once, by its shortest path. A subject that is a module has the name of its class."""
    found: dict[int, tuple[str, torch.nn.Module]] = {}
    for path, value in sorted(slots.walk(subject).items(), key=lambda item: len(item[0])):
        if isinstance(value, torch.nn.Module):
            found.setdefault(id(value), (slots.label(path) or type(subject).__name__, value))
    return dict(found.values())


def home_of(subject: Any) -> torch.device:
    """The first GPU that holds a weight, or else the CPU."""
    weights = (weight for module in modules_of(subject).values() for weight in module.parameters(recurse=False))
    return next((weight.device for weight in weights if weight.is_cuda), torch.device("cpu"))


def weight_groups(subject: Any) -> list[Weights]:
    """Those of each outermost module, under the keys of a state dict that has the module's path in front."""
    groups, inner = [], set[int]()
    for name, module in modules_of(subject).items():
        if id(module) not in inner:
            inner.update(map(id, module.modules()))
            groups.append(weights_of(module, "" if module is subject else f"{name}."))
    return groups


def state_of(subject: Any) -> Weights:
    return {key: tensor for group in weight_groups(subject) for key, tensor in group.items()}
