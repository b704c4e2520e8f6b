"""Keeping a model without its weights, and giving it new ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from onnxtrt.capture.eager.copies import copy_model
from onnxtrt.capture.formats.exported import ExportedModule
from onnxtrt.capture.formats.method import MethodModule
from onnxtrt.core.names import listed
from onnxtrt.errors import InputError
from onnxtrt.fx.memory import is_dense

Weights = dict[str, torch.Tensor]

_WRAPPERS = ("module.", "_orig_mod.")  # what data-parallel and compiled models put before each key


def weights_of(module: torch.nn.Module, prefix: str = "") -> Weights:
    """The tensors themselves, under the keys of a state dict."""
    owner = module.owner if isinstance(module, MethodModule) else module
    owner = module.program if isinstance(module, ExportedModule) else owner
    return {key: x for key, x in owner.state_dict(prefix=prefix, keep_vars=True).items() if isinstance(x, torch.Tensor)}


def skeleton_of(model: torch.nn.Module) -> torch.nn.Module:
    """A copy whose parameters have their shapes, types and devices, but take no memory."""
    skeleton = copy_model(model, None, share_weights=True)
    for weight in weights_of(skeleton).values():
        if type(weight) is torch.nn.Parameter and is_dense(weight):
            weight.data = weight.new_zeros(()).expand(weight.shape)
    return skeleton


def checked_weights(state_dict: Any, own: Weights) -> Weights:
    """A value for each of `own`, in its type and on its device. Of tied weights, one is enough."""
    if not isinstance(state_dict, Mapping) or not state_dict:
        raise InputError(
            f"got {'an empty' if state_dict == {} else 'a'} {type(state_dict).__name__}. Give a state dict."
        )
    given = dict(state_dict)
    for prefix in 2 * _WRAPPERS:
        if given.keys().isdisjoint(own):
            given = {str(key).removeprefix(prefix): value for key, value in given.items()}
    values = {id(own[key]): value for key, value in given.items() if key in own}
    unknown = [key for key, value in given.items() if key not in own and isinstance(value, torch.Tensor | Mapping)]
    missing = [key for key, tensor in own.items() if id(tensor) not in values]
    if unknown or missing:
        found = {"has no": missing, "has the unknown": unknown}
        problem = ", and ".join(f"{text} {listed(list(map(repr, keys)), 3)}" for text, keys in found.items() if keys)
        raise InputError(
            f"the state dict {problem}. Give all the weights of a model like the original, with any LoRA merged."
        )
    for key, value in ((key, given[key]) for key in own if key in given):
        if not isinstance(value, torch.Tensor) or value.is_meta or value.shape != own[key].shape:
            raise InputError(f"'{key}' is not a tensor of shape {list(own[key].shape)}. Convert that model anew.")
        if is_dense(value) and value.isnan().any():
            raise InputError(f"'{key}' holds NaN. Check the checkpoint.")
        if value is not (tied := values[id(own[key])]) and not torch.equal(value, tied.to(value)):
            raise InputError(f"'{key}' is tied to another weight in the model, but differs from it. Convert anew.")
    return {key: values[id(tensor)].detach().to(tensor.device, tensor.dtype) for key, tensor in own.items()}


def install(own: Weights, values: Weights) -> None:
    """The old memory is not written to, since others may share it. Parameters share the new; buffers get copies."""
    for key, value in values.items():
        own[key].data = value if isinstance(own[key], torch.nn.Parameter) else value.clone()
