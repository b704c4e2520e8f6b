"""What PyTorch's dispatcher knows about an operator, and ways around the modes that watch operators."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import _disable_current_modes

# A mode has no public way to pause.
without_dispatch_modes = _disable_current_modes


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Operators run on real tensors, unseen by function modes as well as dispatch modes."""
    with torch._C.DisableTorchFunction(), without_dispatch_modes():
        yield


def in_autograd_function() -> bool:
    """A mode can tell that an autograd.Function is running only from forward-mode gradients being off."""
    return not torch._C._is_fwd_grad_enabled()


def qualified_name(operator: OpOverload | OpOverloadPacket) -> str:
    """As in "aten::add". A packet has no schema to ask."""
    return operator._schema.name if isinstance(operator, OpOverload) else operator._qualified_op_name


def overload_for(packet: OpOverloadPacket, args: Any, kwargs: Any) -> OpOverload:
    """The overload that a call of the packet would run, without running it."""
    names = packet.overloads()
    name = names[0] if len(names) == 1 else torch._C._jit_resolve_packet(qualified_name(packet), *args, **kwargs)
    return getattr(packet, name)


def has_fake_kernel(operator: OpOverload) -> bool:
    """`custom_op` always registers one, which only raises unless the user has given theirs."""
    if definition := OPDEFS.get(operator.name()):
        return definition._abstract_fn is not None
    is_known = torch._C._dispatch_has_kernel(operator.name())
    return is_known and operator.has_kernel_for_dispatch_key(torch.DispatchKey.Meta)


def is_composite(operator: OpOverload) -> bool:
    """Whether PyTorch implements it with other operators. Trying `decompose` instead would need arguments."""
    return operator._can_decompose()


def pytorch_decomposition(target: Any) -> Callable[..., Any] | None:
    """The public table, `torch.export.default_decompositions`, has only those that lead to core ATen."""
    if not isinstance(target, OpOverload):
        return None
    if is_composite(target):
        return target.decompose
    return _core_decompositions().get(target) or torch._decomp.decomposition_table.get(target)


@functools.cache
def _core_decompositions() -> dict[Any, Callable[..., Any]]:
    return torch._decomp._core_aten_decompositions_post_autograd()
