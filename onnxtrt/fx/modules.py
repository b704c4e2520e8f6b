"""The insides of `torch.nn.Module`. The public methods run the user's overrides, or cannot list or replace things."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch
from torch.fx._pytree import tree_flatten_spec

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
_EVERY_MODULE_HAS = frozenset(vars(torch.nn.Module()))
# A call under `no_grad` does not read these.
UNREAD_TABLES = {name for name in _EVERY_MODULE_HAS if "backward" in name or "state_dict" in name or "_set" in name}
_BOOKKEEPING = _EVERY_MODULE_HAS - {"training"} | {"_compiled_call_impl", "_flat_weight_refs"}
_GRAPH_BOOKKEEPING = _BOOKKEEPING | {"_graph", "meta"}


def members(module: torch.nn.Module) -> dict[str, Any]:
    """Its weights, buffers, submodules and attributes, without PyTorch's own records."""
    hidden = _GRAPH_BOOKKEEPING if isinstance(module, torch.fx.GraphModule) else _BOOKKEEPING
    registered = {key: item for name in MEMBER_TABLES for key, item in vars(module)[name].items()}
    return registered | {key: item for key, item in vars(module).items() if key not in hidden}


def route(module: torch.nn.Module, function: Callable[..., Any]) -> None:
    """Send a module's calls, hooks and all, to `function`, in the way that `Module.compile` does."""
    vars(module)["_compiled_call_impl"] = function


def call_unrouted(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def use_plain_state_dict(module: torch.nn.Module) -> None:
    """The tracer asks for the state dict, for which a quantised layer would unpack its weights."""
    vars(module)["_save_to_state_dict"] = types.MethodType(torch.nn.Module._save_to_state_dict, module)


def compiled_from(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module that `torch.compile` made this one from, if it did."""
    return getattr(module, "_orig_mod", None)


def positional_count(program: Any) -> int:
    """For `ExportedProgram.module()`, whose signature does not say which arguments it must get by position."""
    return program._in_spec.child(0).num_children


def flat_arguments(program: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The values for the placeholders in the graph of an `ExportedProgram.module()`."""
    return tree_flatten_spec((args, kwargs), program._in_spec)


def detach_for_data(graph: torch.fx.Graph) -> None:
    """Dynamo records `.data` as a private function, which a second trace cannot follow."""
    for node in graph.nodes:
        if getattr(node.target, "__name__", "") == "_get_data_attr":
            node.target = torch.detach
