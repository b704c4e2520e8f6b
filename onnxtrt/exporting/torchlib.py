"""The translations that come with PyTorch's own exporter, for the operators that have none here."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from onnxtrt.runtime.calling.operators import full_name
from onnxtrt.symbolic.registry import Site
from onnxtrt.symbolic.toolkit import cast, is_value, onnx_type

# These give a wrong result for some arguments. PyTorch's decomposition is used, or else the operator stays in PyTorch.
_DISTRUSTED = {
    f"aten::{name}"
    for name in (
        *("_embedding_bag", "_embedding_bag_forward_only", "embedding_bag", "embedding_renorm", "bincount", "histc"),
        *("_unique", "_unique2", "unique_consecutive", "unique_dim", "multinomial", "sym_storage_offset"),
        *("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_functional", "logit", "linspace"),
        *("cross_entropy_loss", "nll_loss", "nll_loss_forward", "mse_loss", "heaviside", "isclose", "xlogy"),
    )
}
# These compute in the type of their result.
_WIDENING = {
    f"aten::{name}"
    for name in ("softmax", "_softmax", "log_softmax", "_log_softmax", "logsumexp", "linalg_vector_norm", "lerp")
}


def find(target: Any) -> Callable[..., Any] | None:
    if not isinstance(target, OpOverload) or target._schema.name in _DISTRUSTED:
        return None
    return _functions().get(full_name(target).removesuffix(".default"))


def apply(function: Callable[..., Any], site: Site, args: Any, kwargs: Any) -> Any:
    """Call one of them. They leave type promotion to the caller."""
    promotes = torch.Tag.pointwise in site.target.tags or site.target._schema.name in _WIDENING
    if promotes and isinstance(site.result, torch.Tensor) and site.result.dtype != torch.bool:
        kinds = [str(argument.type) for argument in site.target._schema.arguments]
        args = [
            cast(item, site.result.dtype) if is_value(item) or (kind == "Tensor" and item is not None) else item
            for item, kind in zip(args, kinds, strict=False)
        ]
    kwargs = {name: -1 if name == "dtype" and item is None else item for name, item in kwargs.items()}
    return function(*plain(args), **plain(kwargs))


def plain(arguments: Any) -> Any:
    """Arguments as symbolic functions take them: an ONNX type for a dtype, and text for a device or a layout."""
    if isinstance(arguments, dict):
        return {name: plain(item) for name, item in arguments.items()}
    if isinstance(arguments, (list, tuple)):
        return [plain(item) for item in arguments]
    if isinstance(arguments, torch.dtype):
        return onnx_type(arguments)
    return str(arguments) if isinstance(arguments, (torch.device, torch.layout, torch.memory_format)) else arguments


@functools.cache
def _functions() -> dict[str, Callable[..., Any]]:
    """From the registry itself: `get_torchlib_ops` compiles every function to list it, which takes a second."""
    from onnxscript.function_libs.torch_lib import ops, registration  # noqa: F401 (importing them registers them)

    return {name: entry.overloads[0] for name, entry in registration.default_registry.items() if entry.overloads}
